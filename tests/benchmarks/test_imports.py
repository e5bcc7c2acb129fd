"""CI runs few of the benchmarks, so a rename in the product could break the others unnoticed."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULES = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_imports_and_says_what_it_is(name):
    assert importlib.import_module(name).__doc__

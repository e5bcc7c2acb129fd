"""Marks for single cases of a test."""

import pytest

EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    """A case that only `make test-exhaustive` runs. Other cases of its test run the same code in CI."""
    return pytest.param(*values, marks=EXHAUSTIVE)

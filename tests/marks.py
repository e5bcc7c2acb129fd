"""Marks for tests that CI has no time for."""

import pytest

EXHAUSTIVE = (pytest.mark.slow, pytest.mark.exhaustive)


def exhaustive(*values):
    """A case that only `make test-exhaustive` runs. Other cases of its test run the same code in CI."""
    return pytest.param(*values, marks=EXHAUSTIVE)

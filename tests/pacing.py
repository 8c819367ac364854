"""Leaving some of a test's cases to the nox session `slow`."""

import pytest


def slowly(values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def seeds(start, stop):
    """A third of them run by default."""
    cut = start + (stop - start + 2) // 3
    return [*range(start, cut), *slowly(range(cut, stop))]

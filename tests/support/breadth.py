"""Leaving a test's breadth to the exhaustive run."""

import pytest


def by_default(cases, *kept):
    """The cases as parameters, of which only those that are `kept` are in the default run."""
    assert all(each in cases for each in kept)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in kept else pytest.mark.exhaustive,
        )
        for case in cases
    ]

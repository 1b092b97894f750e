"""Marking part of a parametrized test as slow. CONTRIBUTING.md says what belongs in the quick run."""

import pytest


def slow(*cases):
    """Return these cases marked `slow`, as in `parametrize("fault", ["crash", *slow("hang", "nan")])`."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]

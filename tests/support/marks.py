"""How much of a test the quick run takes. CONTRIBUTING.md has the rules."""

import pytest
from hypothesis import settings


def slow(*cases):
    """Return these cases marked `slow`, as in `parametrize("fault", ["crash", *slow("hang", "nan")])`."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in cases]


def more_examples(factor, **options):
    """Return Hypothesis settings with a multiple of the usual examples, of which the quick run takes a fifth."""
    return settings(max_examples=factor * settings.default.max_examples, **options)

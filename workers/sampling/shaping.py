"""Stages that change every score."""

import math

import numpy as np

from engine_wire.options.sampler_settings import MIN_TEMPERATURE
from workers.sampling.candidates import Candidates


def temperature(candidates: Candidates, value: float) -> Candidates:
    """The scores are not shifted first, because a repetition penalty that comes later goes by their signs."""
    return candidates.rescored(candidates.scores / np.float32(max(value, MIN_TEMPERATURE)))


def dynamic_temperature(candidates: Candidates, low: float, high: float, exponent: float) -> Candidates:
    if len(candidates) == 1:
        return candidates
    doubt = min(max(candidates.entropy / math.log(len(candidates)), 0.0), 1.0)
    return temperature(candidates, low + (high - low) * doubt**exponent)


def smoothing(candidates: Candidates, factor: float, curve: float) -> Candidates:
    below = candidates.shifted.astype(np.float64)  # where its cube cannot overflow
    drop = factor * below * below * ((3 - curve) / 2 - (curve - 1) / 2 * below)
    return candidates.rescored((candidates.scores.max() - drop).astype(np.float32))

"""Calibrating the shared head's terminals, by one slope and one shift."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...heads.base import HeldOut

LOG_SLOPES = (-2.0, 2.0)
SHIFTS = (-3.0, 3.0)


def match_confidence(held_out: Sequence[HeldOut], probabilities: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The slope makes the first terminal as sure as it is often right, and the shift keeps their number true.

    The slope of least loss would be too sure wherever some rows are far off. Each row's terminals come best first.
    """
    logits = torch.cat([part.outputs for part in held_out])
    target = torch.cat([part.target for part in held_out])
    weights = torch.cat([part.weights for part in held_out])
    logits, target, weights = logits[weights > 0], target[weights > 0], weights[weights > 0]
    rows = float(weights.sum())
    if not rows:
        return 1.0, 0.0

    def count(slope: float, shift: float) -> float:
        return float(probabilities(slope * logits + shift).sum(1) @ weights)

    expected = count(1, 0)
    wanted_count = expected + _beyond_chance(float(target.float().sum(1) @ weights) - expected, variance=expected)
    middle = float(logits[:, 0].median())

    def shift_for(slope: float) -> float:
        pivot = (1 - slope) * middle
        return pivot + _solve(lambda shift: count(slope, pivot + shift) / wanted_count - 1, SHIFTS)

    def confidence(log_slope: float) -> float:
        slope = math.exp(log_slope)
        return float(probabilities(slope * logits + shift_for(slope))[:, 0] @ weights) / rows

    sure = confidence(0)
    right = (float(target[:, 0].float() @ weights) + sure) / (rows + 1)
    wanted = sure + _beyond_chance(right - sure, variance=sure * (1 - sure) / rows)

    slope = math.exp(_solve(lambda log_slope: confidence(log_slope) - wanted, LOG_SLOPES))
    return slope, shift_for(slope)


def _beyond_chance(gap: float, variance: float) -> float:
    """The gap, shrunk by how much of it the few rows alone would explain."""
    return gap * max(0, 1 - variance / max(gap**2, 1e-12))


def _solve(rising: Callable[[float], float], bounds: tuple[float, float]) -> float:
    """Its root, or the bound that comes nearest. 0 if that is good enough, or if nothing helps."""
    from scipy.optimize import brentq

    at_zero = rising(0)
    if abs(at_zero) < 1e-3:
        return 0

    bound = bounds[0] if at_zero > 0 else bounds[1]
    at_bound = rising(bound)
    if at_zero * at_bound < 0:
        return brentq(rising, 0, bound, xtol=0.005)
    return bound if abs(at_bound) < abs(at_zero) / 2 else 0

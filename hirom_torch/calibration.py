"""Corrections and choices that are fitted on held-out rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit
from torch import Tensor

from .metrics import PrecisionCurve

LEVEL_GROUPS = 6  # deeper levels share the last group
SHARED_SPREAD = 0.5  # prior deviations: of the correction that all labels share,
LEVEL_SPREAD = 0.1  # and of each level's departure from it
LEAST_SLOPE = 0.05


class Cells(NamedTuple):
    """The eligible cells of held-out rows."""

    label: np.ndarray
    logit: np.ndarray
    on: np.ndarray


def base_logits(positives: Tensor, eligible: Tensor) -> Tensor:
    """The logit of each label's rate where its parents are on, kept off 0 and 1."""
    return ((positives + 0.2) / (eligible - positives + 0.8)).log().float()


def fit_calibration(cells: Cells, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A slope and a shift for each label's logit.

    Most labels are too rare to be calibrated alone. So one logistic regression on the logit serves all
    labels, each level may depart from it a little, and each label then gets a shift that is shrunk by how
    much the labels really differ (empirical Bayes).
    """
    groups = depths.clip(max=LEVEL_GROUPS) - 1
    terms = np.stack([cells.logit, np.ones_like(cells.logit)], axis=1).astype(float)
    members = [groups[cells.label] == group for group in range(LEVEL_GROUPS)]
    weights = _fit_levels([(terms[inside], cells.on[inside]) for inside in members])[groups]
    weights[weights[:, 0] < LEAST_SLOPE] = [1, 0]  # a few unlucky rows must not flatten or reverse the ranking
    fitted = expit((terms * weights[cells.label]).sum(1))
    surplus = np.bincount(cells.label, cells.on - fitted, len(depths))
    information = np.bincount(cells.label, fitted * (1 - fitted), len(depths))
    spread = np.clip((surplus**2 - information).sum() / max((information**2).sum(), 1e-9), 0, 0.5)
    own = (surplus * spread / (1 + information * spread)).clip(-1, 1)
    return weights[:, 0], weights[:, 1] + own


def _fit_levels(levels: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Newton's method for two weights a level, under a prior centred on no correction."""
    count = len(levels)
    covariance = SHARED_SPREAD**2 * np.ones((count, count)) + LEVEL_SPREAD**2 * np.eye(count)
    precision, centre = np.kron(np.linalg.inv(covariance), np.eye(2)), np.tile([1.0, 0.0], count)

    def objective(weights: np.ndarray) -> float:
        losses = (np.logaddexp(0, x @ w * (1 - 2.0 * on)).sum() for (x, on), w in zip(levels, weights.reshape(-1, 2)))
        return sum(losses) + (weights - centre) @ precision @ (weights - centre) / 2

    weights, value = centre, objective(centre)
    for _ in range(30):
        gradient, hessian = precision @ (weights - centre), precision.copy()
        for level, (x, on) in enumerate(levels):
            own = slice(2 * level, 2 * level + 2)
            fitted = expit(x @ weights[own])
            gradient[own] += (fitted - on) @ x
            hessian[own, own] += (x.T * (fitted * (1 - fitted))) @ x
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-4:
            break
        while (trial := objective(weights - step)) > value and np.abs(step).max() > 1e-9:
            step /= 2
        weights, value = weights - step, trial
    return weights.reshape(-1, 2)


def best_f1_miss_cost(curve: PrecisionCurve) -> float:
    """The miss cost whose threshold gives the best micro-F1."""
    if not len(curve.thresholds):
        return 1.0
    # For calibrated marginals the best threshold is half the best F1, so never above one half. Cleanly
    # separated rows would otherwise put it just below 1.
    return max(1.0, miss_cost_below(float(curve.thresholds[curve.f1().argmax()])))


def miss_cost_below(threshold: float) -> float:
    """A miss cost at which a marginal equal to `threshold` is just predicted."""
    return 1 / max(threshold * (1 - 1e-5), 1e-300) - 1

"""Platt scaling for many labels at once, most of which are too rare to be calibrated alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..hierarchy import Hierarchy
from .base import HeldOut

LEVEL_GROUPS = 6  # deeper levels share the last group
SHARED_SPREAD = 0.5  # prior standard deviations: of the correction that all labels share,
LEVEL_SPREAD = 0.1  # and of each level's departure from it
LEAST_SLOPE = 0.05
MOST_EXAMPLES = 4_000_000


class Examples(NamedTuple):
    """One entry for each held-out row and label that the loss looks at."""

    label: np.ndarray
    logit: np.ndarray
    on: np.ndarray
    weight: np.ndarray


def platt_scaling(
    held_out: Sequence[HeldOut], counted: Callable[[Tensor, Tensor | None], Tensor], hierarchy: Hierarchy
) -> tuple[Tensor, Tensor]:
    """`counted` picks the cells to learn from, given a target and what is known of it."""
    parts = []
    count = 0
    for logits, target, known, weights in held_out:
        row, label = counted(target, known).nonzero().T
        parts.append((label, logits[row, label], target[row, label], weights[row]))
        count += len(row)
        if count > MOST_EXAMPLES:
            break

    examples = Examples(*(torch.cat(column).cpu().numpy() for column in zip(*parts)))
    slope, shift = fit_platt(examples, hierarchy.depths.numpy())
    return torch.from_numpy(slope).float(), torch.from_numpy(shift).float()


def fit_platt(examples: Examples, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A slope and a shift for each label's logit.

    One logistic regression on the logit serves all labels, each level may depart from it a little, and
    each label then gets a shift that is shrunk by how much the labels really differ (empirical Bayes).
    """
    from scipy.special import expit

    groups = depths.clip(max=LEVEL_GROUPS) - 1
    logits = examples.logit.astype(float)
    level_slopes, level_shifts = _fit_levels(logits, examples.on, examples.weight, groups[examples.label])

    # A few unlucky rows must not flatten or reverse the ranking.
    is_trusted = level_slopes >= LEAST_SLOPE
    slope = np.where(is_trusted, level_slopes, 1)[groups]
    shift = np.where(is_trusted, level_shifts, 0)[groups]

    fitted = expit(slope[examples.label] * logits + shift[examples.label])
    surplus = np.bincount(examples.label, examples.weight * (examples.on - fitted), len(depths))
    information = np.bincount(examples.label, examples.weight * fitted * (1 - fitted), len(depths))

    variance = np.clip((surplus**2 - information).sum() / max((information**2).sum(), 1e-9), 0, 0.5)
    own_shift = (surplus * variance / (1 + information * variance)).clip(-1, 1)
    return slope, shift + own_shift


def _fit_levels(logits: np.ndarray, on: np.ndarray, counts: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The slopes and the shifts of the levels, under a normal prior centred on no correction."""
    from scipy.optimize import minimize
    from scipy.special import expit

    covariance = SHARED_SPREAD**2 + LEVEL_SPREAD**2 * np.eye(LEVEL_GROUPS)
    precision = np.kron(np.eye(2), np.linalg.inv(covariance))
    centre = np.repeat([1.0, 0.0], LEVEL_GROUPS)

    def corrected(weights: np.ndarray) -> np.ndarray:
        return weights[group] * logits + weights[LEVEL_GROUPS + group]

    def by_level(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, counts * values, LEVEL_GROUPS)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = corrected(weights)
        pull = precision @ (weights - centre)
        loss = np.logaddexp(0, np.where(on, -scores, scores)) @ counts + (weights - centre) @ pull / 2

        errors = expit(scores) - on
        return loss, np.concatenate([by_level(errors * logits), by_level(errors)]) + pull

    def hessian(weights: np.ndarray) -> np.ndarray:
        fitted = expit(corrected(weights))
        curvature = fitted * (1 - fitted)
        squared, mixed, plain = (np.diag(by_level(curvature * logits**power)) for power in (2, 1, 0))
        return np.block([[squared, mixed], [mixed, plain]]) + precision

    result = minimize(loss_and_gradient, centre, jac=True, hess=hessian, method="trust-exact", tol=0.01)
    return result.x.reshape(2, LEVEL_GROUPS)

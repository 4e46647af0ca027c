"""One sigmoid per label, which learns only from the rows that have the label's parents, and their Platt scaling."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..hierarchy import Hierarchy
from .base import HeldOut, LinearHead

LEVEL_GROUPS = 6  # deeper levels share the last group
SHARED_SPREAD = 0.5  # prior standard deviations: of the correction that all labels share,
LEVEL_SPREAD = 0.1  # and of each level's departure from it
LEAST_SLOPE = 0.05
MOST_EXAMPLES = 4_000_000


class SigmoidHead(LinearHead):
    """Masked sigmoids: the head for rows that can have any closed set of labels."""

    def first_bias(self) -> np.ndarray:
        """One label among siblings.

        From a half each, the first steps would go to switching them all off, through the backbone, and undo what that
        has learned.
        """
        families = self.hierarchy.structure.main_parent + 1
        siblings = np.bincount(families)[families] - 1
        return -np.log(siblings.clip(min=1))

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        self.bias.data.copy_(base_logits(positives, eligible))

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        return platt_scaling(held_out, self.learned, self.hierarchy)


def base_logits(positives: Tensor, eligible: Tensor) -> Tensor:
    """The logit of each label's rate where its parents are on, kept off 0 and 1."""
    return ((positives + 0.2) / (eligible - positives + 0.8)).log().float()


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
    slope, shift = fit_platt(examples_of(held_out, counted), hierarchy.depths.numpy())
    return torch.from_numpy(slope).float(), torch.from_numpy(shift).float()


def examples_of(held_out: Sequence[HeldOut], counted: Callable[[Tensor, Tensor | None], Tensor]) -> Examples:
    parts = []
    count = 0
    for logits, target, known, weights in held_out:
        row, label = counted(target, known).nonzero().T
        parts.append((label, logits[row, label], target[row, label], weights[row]))
        count += len(row)
        if count > MOST_EXAMPLES:
            break

    return Examples(*(torch.cat(column).cpu().numpy() for column in zip(*parts)))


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

"""A miss cost from a goal. Each function takes held-out (marginals, target) batches."""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ..errors import InputError
from .curves import PrecisionCurve

Batches = Iterable[tuple[Tensor, Tensor]]


class OutOfReach(InputError):
    """A goal needs labels that have probability 0."""


def miss_cost_for_size(batches: Batches, mean_labels: float, rows: int) -> float:
    """The least miss cost that predicts this many labels a row, ancestors included."""
    wanted = max(1, round(mean_labels * rows))
    top = np.zeros(0, np.float32)
    for marginals, _ in batches:
        top = np.concatenate([top, marginals.numpy().ravel()])
        top = np.partition(top, -wanted)[-wanted:] if len(top) > wanted else top
    if len(top) < wanted or top.min() == 0:
        raise OutOfReach(f"no miss cost gives {mean_labels:g} labels a row: the model rules out too many labels")
    return miss_cost_below(float(top.min()))


def miss_cost_for_miss_rate(batches: Batches, miss_rate: float, row_weights: np.ndarray | None = None) -> float:
    """The least miss cost at which a new row is expected to lose at most this share of its labels.

    This is conformal risk control (Angelopoulos et al., 2022). It holds for rows from the same source as
    `batches`, provided that no step of fitting saw those.
    """
    scores, sizes = map(np.concatenate, zip(*((marginals[target], target.sum(1)) for marginals, target in batches)))
    row_weights = np.ones(len(sizes)) if row_weights is None else row_weights

    order = np.argsort(scores)
    shares = np.repeat(row_weights / sizes.clip(min=1), sizes)
    missed = np.searchsorted(shares[order].cumsum(), allowed_loss(miss_rate, row_weights), side="right")
    threshold = float(scores[order[missed]]) if missed < len(order) else 1.0
    if threshold == 0:
        raise OutOfReach(
            f"no miss cost guarantees a miss rate of {miss_rate:g}: too many true labels have probability 0"
        )
    return miss_cost_below(threshold)


def best_f1_miss_cost(curve: PrecisionCurve) -> float:
    """The miss cost whose threshold gives the best micro-F1."""
    if not len(curve.thresholds):
        return 1.0

    # For calibrated marginals the best threshold is half the best F1, so never above one half. Cleanly
    # separated rows would otherwise put it just below 1.
    return max(1.0, miss_cost_below(float(curve.thresholds[(curve.f1() * (curve.thresholds > 0)).argmax()])))


def miss_cost_below(threshold: float) -> float:
    """A miss cost at which a marginal equal to `threshold` is just predicted."""
    return 1 / max(threshold * (1 - 1e-5), 1e-300) - 1


def check_miss_rate(miss_rate: float, rows: int, which: str) -> None:
    if not 0 < miss_rate < 1:
        raise InputError(f"miss_rate must lie between 0 and 1, such as 0.1 for 10%; found {miss_rate:g}")
    if rows < (needed := math.ceil(1 / miss_rate - 1 - 1e-9)):
        raise InputError(
            f"{rows:,} rows{which} cannot guarantee a miss rate of {miss_rate:g}: that takes at least {needed:,}"
        )


def allowed_loss(miss_rate: float, row_weights: np.ndarray) -> float:
    """The weight of rows that may be lost. The next row may weigh as much as any, and lose all its labels."""
    allowed = miss_rate * (row_weights.sum() + row_weights.max()) - row_weights.max() + 1e-9 * row_weights.max()
    if allowed < 0:
        raise InputError(
            f"these rows cannot guarantee a miss rate of {miss_rate:g}: one has "
            f"{row_weights.max() / row_weights.sum():.1%} of all the weight. Give more rows, or more even weights"
        )
    return float(allowed)

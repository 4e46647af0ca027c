"""Paired intervals for the differences between two models, or between two sets of seeds."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from ..errors import InputError
from .row_scores import RowScores

DRAWS = 500
DRAWN_ENTRIES = 1 << 22  # at a time
CONFIDENCE = 0.95


def paired_intervals(
    olds: Sequence[RowScores], news: Sequence[RowScores], weights: np.ndarray, groups: np.ndarray
) -> pd.DataFrame:
    """The bootstrap of whole groups gives the variance that the rows bring, and each side's seeds add their own.

    Resampling three seeds would give far too narrow an interval, so Welch's t allows for how few they are.
    """
    from scipy.special import stdtrit

    distinct, group_of = np.unique(groups, return_inverse=True)
    if len(distinct) < 2:
        raise InputError("a comparison takes at least two rows, from different groups")

    old, new = (pd.concat(pd.DataFrame(own.at(weights[None])) for own in side) for side in (olds, news))
    names = old.columns.intersection(new.columns)
    differences = pd.concat(
        _mean_at(news, drawn) - _mean_at(olds, drawn) for drawn in _draws(weights, group_of, len(distinct))
    )

    variances = [(differences[names].var() * len(distinct) / (len(distinct) - 1), len(distinct) - 1)]
    variances += [(side[names].var() / len(side), len(side) - 1) for side in (old, new) if len(side) > 1]
    total = np.sum([variance for variance, _ in variances], axis=0)
    freedom = total**2 / np.sum([variance**2 / own for variance, own in variances], axis=0).clip(min=1e-300)
    margin = stdtrit(freedom.clip(min=1), (1 + CONFIDENCE) / 2) * np.sqrt(total)

    table = pd.DataFrame({"old": old[names].mean(), "new": new[names].mean()})
    difference = table["new"] - table["old"]
    return table.assign(difference=difference, low=difference - margin, high=difference + margin)


def _draws(weights: np.ndarray, group_of: np.ndarray, groups: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    size = max(1, DRAWN_ENTRIES // len(weights))
    for done in range(0, DRAWS, size):
        times = rng.multinomial(groups, np.full(groups, 1 / groups), min(size, DRAWS - done))
        yield times[:, group_of] * weights


def _mean_at(side: Sequence[RowScores], row_weights: np.ndarray) -> pd.DataFrame:
    return reduce(operator.add, (pd.DataFrame(own.at(row_weights)) for own in side)) / len(side)

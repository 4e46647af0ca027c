"""The one way in which rows are held out. A held-out row says nothing if its twin was learned, so groups go whole."""

import numpy as np
import pandas as pd

from .._util.jit import kernel
from .copies import COMMON_SHARE, FEWEST_COMMON, is_common, near_pairs


def find_groups(named: np.ndarray | None, signatures: np.ndarray) -> np.ndarray:
    """For each row, the first row of its group.

    Rows that share a name are one group. Pairs of near copies then join groups, the most alike first, unless that
    would make a very large one: a chain of small steps can lead anywhere.
    """
    groups = np.arange(len(signatures))
    if named is not None:
        codes, _ = pd.factorize(pd.Series(named, dtype=object).replace("", None))
        has_name = codes >= 0
        groups[has_name] = np.flatnonzero(has_name)[np.unique(codes[has_name], return_index=True)[1]][codes[has_name]]

    pairs, likeness = near_pairs(signatures)
    pairs = pairs[np.argsort(-likeness, kind="stable")]
    are_copies = ~is_common(signatures)[pairs].any(1)

    largest = max(FEWEST_COMMON - 1, int(COMMON_SHARE * len(groups)))
    return _joined(groups, pairs[are_copies], largest)


def hold_out(groups: np.ndarray, seed: int, is_needed: np.ndarray | None = None) -> np.ndarray:
    """For each row a position between 0 and 1, which its group shares. Any range of them is a held-out set.

    Args:
        groups: From `find_groups`.
        is_needed: Rows whose groups come last, so that a small held-out set spares them.
    """
    firsts, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    keys = np.random.default_rng(seed).random(len(groups))[firsts]
    if is_needed is not None:
        keys += np.bincount(group, is_needed, len(firsts)) > 0

    order = np.argsort(keys)
    middles = np.empty(len(firsts))
    middles[order] = (sizes[order].cumsum() - sizes[order] / 2) / len(groups)
    return middles[group]


@kernel
def _joined(groups: np.ndarray, pairs: np.ndarray, largest: int) -> np.ndarray:
    sizes = np.bincount(groups, minlength=len(groups))
    for pair in pairs:
        one, other = _first_row(groups, pair[0]), _first_row(groups, pair[1])
        if one != other and sizes[one] + sizes[other] <= largest:
            groups[max(one, other)] = min(one, other)
            sizes[min(one, other)] = sizes[one] + sizes[other]

    for row in range(len(groups)):
        groups[row] = groups[groups[row]]
    return groups


@kernel
def _first_row(groups: np.ndarray, row: int) -> int:
    while groups[row] != row:
        groups[row] = groups[groups[row]]
        row = groups[row]
    return row

"""The one way in which rows are held out. Near copies form groups, so that a fit knows which rows have a twin."""

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.jit import kernel
from .copies import COMMON_SHARE, FEWEST_COMMON, is_common, near_pairs

BURST_COSINE = 0.5
COMPARED_AT_ONCE = 2_000


def find_groups(named: np.ndarray | None, signatures: np.ndarray) -> np.ndarray:
    """For each row, the first row of its group.

    Rows that share a name are one group. Pairs of near copies then join groups, the most alike first, unless that
    would make a very large one: a chain of small steps can lead anywhere.
    """
    groups = named_groups(named, len(signatures))
    pairs, likeness = near_pairs(signatures)
    pairs = pairs[np.argsort(-likeness, kind="stable")]
    are_copies = ~is_common(signatures)[pairs].any(1)
    return _joined(groups, pairs[are_copies], _largest_group(len(groups)))


def named_groups(named: np.ndarray | None, rows: int) -> np.ndarray:
    """For each row, the first row that shares its name. A row without one stands alone."""
    groups = np.arange(rows)
    if named is not None:
        codes, _ = pd.factorize(pd.Series(named, dtype=object).replace("", None))
        has_name = codes >= 0
        groups[has_name] = np.flatnonzero(has_name)[np.unique(codes[has_name], return_index=True)[1]][codes[has_name]]
    return groups


def half_dissolved(groups: np.ndarray, named: np.ndarray | None, weights: np.ndarray, seed: int) -> np.ndarray:
    """Nothing tells whether new rows will have near copies in training, so held-out rows must be of both kinds.

    Half of the groups fall apart, though never rows that share a name. Nor do rows of unequal weights: each may
    count the times that their input had its label, and then the others say the opposite of what it does.
    """
    is_dissolved = np.random.default_rng([seed, 1]).random(len(groups)) < 0.5
    is_dissolved[groups[weights != weights[groups]]] = False
    return np.where(is_dissolved[groups], named_groups(named, len(groups)), groups)


def join_bursts(groups: np.ndarray, embeddings: np.ndarray, endings: scipy.sparse.csr_array) -> np.ndarray:
    """Photos of one scene share no pixels, but their embeddings are close, and they have the same label.

    No burst takes more than half of its label's rows, or a label whose photos are all alike could not be learned.
    """
    by_label = endings.tocsc()
    for rows in np.split(by_label.indices, by_label.indptr[1:-1]):
        found = [np.zeros((0, 3))]
        for start in range(0, len(rows), COMPARED_AT_ONCE):
            own = rows[start : start + COMPARED_AT_ONCE]
            cosines = np.triu(embeddings[own] @ embeddings[own].T, 1)
            one, other = np.nonzero(cosines > BURST_COSINE)
            found.append(np.stack([own[one], own[other], cosines[one, other]], axis=1))

        pairs = np.concatenate(found)
        if len(pairs):
            largest = min(len(rows) // 2, _largest_group(len(groups)))
            groups = _joined(groups.copy(), pairs[np.argsort(-pairs[:, 2]), :2].astype(np.int64), largest)

    return groups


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


def _largest_group(rows: int) -> int:
    return max(FEWEST_COMMON - 1, int(COMMON_SHARE * rows))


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

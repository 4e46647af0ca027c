"""Finding equal and nearly equal rows by their signatures, in time that grows about linearly.

A signature is `LENGTH` bytes, each of which two rows share with a probability that rises with their likeness
(locality-sensitive hashing). Much of a row can be read back from it, so signatures never outlive the fit.
Near copies form groups, by which rows are held out, so that a fit knows which of them have a twin.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.jit import kernel, vectorised

LENGTH = 64
BAND = 3  # rows are compared only if they share so many bytes in a row
COMPARED = 4  # of the rows that share a band, so that a common one takes no quadratic time
LIKENESS = 0.62  # the share of equal bytes from which two rows are near copies
FEWEST_COMMON = 10
COMMON_SHARE = 0.04  # an input that more of the rows have is a common value, and no copy

NO_SIGNATURES = np.zeros((0, LENGTH), np.uint8)
BURST_COSINE = 0.5
SAMPLED_PHOTOS = 300
COMPARED_AT_ONCE = 2_000


def of_sets(items: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """MinHash (Broder, 1997): the share of equal bytes estimates the share of items that two rows have in common."""
    multipliers = np.random.default_rng(0).integers(0, 2**32, (2, LENGTH), np.uint32) | 1
    return _min_hashes(items, starts, *multipliers)


def of_points(points: np.ndarray, radius: float) -> np.ndarray:
    """Points within `radius` of each other come out as near copies (Datar et al., 2004)."""
    rng = np.random.default_rng(0)
    cells = points.astype(float) @ rng.normal(size=(points.shape[1], LENGTH)) / (2 * radius) + rng.random(LENGTH)
    return (np.floor(cells) % 256).astype(np.uint8)


def of_exact(rows: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(row, digest_size=LENGTH).digest() for row in rows)
    return np.frombuffer(digests, np.uint8).reshape(-1, LENGTH)


def is_common(signatures: np.ndarray) -> np.ndarray:
    _, first, counts = np.unique(_whole(signatures), return_inverse=True, return_counts=True)
    return (counts >= max(FEWEST_COMMON, COMMON_SHARE * len(signatures)))[first]


def near_pairs(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Enough pairs of near copies to join them all, of shape (pairs, 2) with the earlier row first; and how like."""
    found = [np.zeros(0, np.int64)]
    for start in range(0, LENGTH - BAND + 1, BAND):
        keys = signatures[:, start : start + BAND] @ 256 ** np.arange(BAND)
        found.append(_like_in_band(signatures, keys, np.argsort(keys, kind="stable")))

    pairs = np.stack(np.divmod(np.unique(np.concatenate(found)), max(1, len(signatures))), axis=1)
    return pairs, (signatures[pairs[:, 0]] == signatures[pairs[:, 1]]).mean(1)


def has_copy_in(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    others = others[~is_common(others)]
    pairs, _ = near_pairs(np.concatenate([others, signatures]))
    is_across = (pairs[:, 0] < len(others)) & (pairs[:, 1] >= len(others))

    found = np.isin(_whole(signatures), _whole(others))
    found[pairs[is_across, 1] - len(others)] = True
    return found


def _whole(signatures: np.ndarray) -> np.ndarray:
    """One number for each."""
    words = np.ascontiguousarray(signatures).view(np.uint64)
    return words @ (np.random.default_rng(0).integers(0, 2**64, LENGTH // 8, np.uint64) | 1)


@vectorised
def _min_hashes(items: np.ndarray, starts: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    signatures = np.empty((len(starts) - 1, LENGTH), np.uint8)
    least = np.empty(LENGTH, np.uint32)
    for row in range(len(signatures)):
        for index in range(LENGTH):
            least[index] = 0xFFFFFFFF
        for item in items[starts[row] : starts[row + 1]]:
            for index in range(LENGTH):
                mixed = np.uint32((np.uint32(item) + second[index]) * first[index])
                least[index] = min(least[index], np.uint32((mixed ^ (mixed >> np.uint32(15))) * second[index]))

        for index in range(LENGTH):
            signatures[row, index] = (least[index] >> 4) & 0xFF

    return signatures


@kernel
def _like_in_band(signatures: np.ndarray, keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each row is compared with the first few that share its key, and with the one before it."""
    pairs = [0][:0]
    first = 0
    for index, row in enumerate(order):
        first = first if keys[row] == keys[order[first]] else index
        for rank in range(min(COMPARED, index - first)):
            other = order[index - 1 if rank == COMPARED - 1 else first + rank]
            equal = 0
            for byte in range(LENGTH):
                equal += signatures[row, byte] == signatures[other, byte]
            if equal >= LIKENESS * LENGTH:
                pairs.append(other * len(order) + row)

    return np.array(pairs, np.int64)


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


def join_bursts(groups: np.ndarray, embeddings: np.ndarray, terminals: scipy.sparse.csr_array) -> np.ndarray:
    """Photos of one scene share no pixels, but they have the same labels, and embeddings that are unusually close.

    No burst takes more than half of the rows with its labels, or those whose photos are all alike could not be learned.
    """
    if not len(groups):
        return groups

    sets = terminals.sorted_indices()
    label_set, _ = pd.factorize(np.array([own.tobytes() for own in np.split(sets.indices, sets.indptr[1:-1])], object))
    least = _burst_cosine(embeddings, label_set)

    for rows in np.split(np.argsort(label_set, kind="stable"), np.bincount(label_set).cumsum()):
        found = [np.zeros((0, 3))]
        for start in range(0, len(rows), COMPARED_AT_ONCE):
            own = rows[start : start + COMPARED_AT_ONCE]
            cosines = np.triu(embeddings[own] @ embeddings[own].T, 1)
            one, other = np.nonzero(cosines > least)
            found.append(np.stack([own[one], own[other], cosines[one, other]], axis=1))

        pairs = np.concatenate(found)
        if len(pairs):
            largest = min(len(rows) // 2, _largest_group(len(groups)))
            groups = _joined(groups.copy(), pairs[np.argsort(-pairs[:, 2]), :2].astype(np.int64), largest)

    return groups


def _burst_cosine(embeddings: np.ndarray, label_set: np.ndarray) -> float:
    """Photos with other labels are surely distinct, so the nearest of those show how close distinct ones come.
    There are bursts only if photos with the same labels come that close far more often."""
    sample = np.random.default_rng(0).permutation(len(embeddings))[:SAMPLED_PHOTOS]
    cosines = embeddings[sample] @ embeddings.T
    cosines[np.arange(len(sample)), sample] = 0
    is_same = label_set[sample, None] == label_set
    same, other = ((cosines * own).max(1) for own in (is_same, ~is_same))

    usual, rare = np.quantile(other, [0.75, 0.9]).clip(min=BURST_COSINE)
    return float(usual) if (same > rare).mean() > 0.25 else np.inf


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

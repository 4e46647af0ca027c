"""Finding equal and nearly equal rows by their signatures, in time that grows about linearly.

A signature is `LENGTH` bytes, each of which two rows share with a probability that rises with their likeness
(locality-sensitive hashing). Much of a row can be read back from it, so signatures never outlive the fit.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from .._util.jit import kernel, vectorised

LENGTH = 64
BAND = 3  # rows are compared only if they share so many bytes in a row
COMPARED = 4  # of the rows that share a band, so that a common one takes no quadratic time
LIKENESS = 0.62  # the share of equal bytes from which two rows are near copies
FEWEST_COMMON = 10
COMMON_SHARE = 0.04  # an input that more of the rows have is a common value, and no copy

NO_SIGNATURES = np.zeros((0, LENGTH), np.uint8)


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
        least[:] = 0xFFFFFFFF
        for item in items[starts[row] : starts[row + 1]]:
            for place in range(LENGTH):
                mixed = np.uint32((np.uint32(item) + second[place]) * first[place])
                least[place] = min(least[place], np.uint32((mixed ^ (mixed >> np.uint32(15))) * second[place]))

        signatures[row] = (least >> 4) & 0xFF

    return signatures


@kernel
def _like_in_band(signatures: np.ndarray, keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each row is compared with the first few that share its key, and with the one before it."""
    pairs = [0][:0]
    first = 0
    for place, row in enumerate(order):
        first = first if keys[row] == keys[order[first]] else place
        for rank in range(min(COMPARED, place - first)):
            other = order[place - 1 if rank == COMPARED - 1 else first + rank]
            equal = 0
            for byte in range(LENGTH):
                equal += signatures[row, byte] == signatures[other, byte]
            if equal >= LIKENESS * LENGTH:
                pairs.append(other * len(order) + row)

    return np.array(pairs, np.int64)

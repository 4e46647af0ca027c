"""From hashed n-grams to rows of TF-IDF, in compiled code."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._util.jit import kernel, vectorised

BUCKETS_AT_ONCE = 1 << 16


class Packed(NamedTuple):
    """The arrays of a CSR matrix, as kernels take them. For one row, making the matrix would outlast the work."""

    values: np.ndarray
    features: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, matrix: scipy.sparse.csr_array) -> "Packed":
        return cls(matrix.data, matrix.indices, matrix.indptr)

    def take(self, rows: slice) -> "Packed":
        return Packed(self.values, self.features, self.starts[rows.start : rows.stop + 1])


def concatenate(parts: list[Packed]) -> Packed:
    if len(parts) == 1:
        return parts[0]

    values, features, starts = zip(*parts)
    sizes = np.concatenate([np.zeros(1, np.int32), *(own[1:] - own[:-1] for own in starts)])
    return Packed(np.concatenate(values), np.concatenate(features), sizes.cumsum(dtype=np.int32))


@kernel
def count_documents(buckets: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
    for text in range(len(starts) - 1):
        own = buckets[starts[text] : starts[text + 1]]
        for bucket in own:  # a negative count marks a bucket that this text has already been counted in
            counts[bucket] = -counts[bucket] - 1 if counts[bucket] >= 0 else counts[bucket]
        for bucket in own:
            counts[bucket] = abs(counts[bucket])


def tf_idf(
    buckets: np.ndarray, starts: np.ndarray, feature_of_bucket: np.ndarray, idf: np.ndarray, word_features: int
) -> Packed:
    """Words and characters get the same length, or the far more numerous characters would outweigh them."""
    for start in range(0, len(buckets), BUCKETS_AT_ONCE):  # in place, since a long text has very many
        part = buckets[start : start + BUCKETS_AT_ONCE]
        np.subtract(feature_of_bucket.take(part), 1, out=part)
    counts = _sums(Packed(np.zeros(0, np.float32), buckets, starts.astype(np.int32)), 1, len(idf))

    _weigh(*counts, idf, word_features)
    return counts


def unit_sum(blocks: list[Packed], weights: list[float], block_width: int = 0) -> Packed:
    """Blocks of equal height, weighted and added up to rows of length 1. With `block_width` they stand side by side."""
    moved = [
        Packed(np.float32(weight) * block.values, block.features + np.int32(number * block_width), block.starts)
        for number, (block, weight) in enumerate(zip(blocks, weights))
    ]
    sums = _sums(concatenate(moved), len(blocks), sum(len(block.values) for block in blocks))
    normalize(sums.values, sums.starts)
    return sums


def _sums(entries: Packed, blocks: int, most: int) -> Packed:
    """Of the entries with the same feature, in the same row of each block. A row has at `most` so many features.

    The feature -1 is passed over. Without values, each entry counts 1.
    """
    starts = np.zeros((len(entries.starts) - 1) // blocks + 1, np.int32)
    sums = np.zeros(min(len(entries.features), most * len(starts)), np.float32)
    features = np.empty(len(sums), np.int32)

    longest = int((entries.starts[1:] - entries.starts[:-1]).max(initial=0))
    table = np.zeros(8 * min(blocks * longest, most) + 16, np.int32)
    _add_up(entries, blocks, table, Packed(sums, features, starts))
    return Packed(sums[: starts[-1]], features[: starts[-1]], starts)


@kernel
def _add_up(entries: Packed, blocks: int, table: np.ndarray, out: Packed) -> None:
    """`table` is a hash table of places among the sums, counted from 1. Those of earlier rows are free slots.

    A row uses only as much of it as it needs, which keeps that in the processor's cache.
    """
    (values, features, starts), (sums, sum_features, sum_starts) = entries, out
    rows = len(sum_starts) - 1
    size = 0
    for row in range(rows):
        first = size
        count = 0
        for own in range(row, blocks * rows, rows):
            count += starts[own + 1] - starts[own]

        mask = 15
        while mask < 4 * count and 2 * mask + 1 < len(table):
            mask = 2 * mask + 1

        for own in range(row, blocks * rows, rows):
            for entry in range(np.uint32(starts[own]), np.uint32(starts[own + 1])):
                feature = features[entry]
                if feature < 0:
                    continue

                slot = np.uint32(((feature * 2654435761) >> 15) & mask)
                while table[slot] > first and sum_features[np.uint32(table[slot] - 1)] != feature:
                    slot = np.uint32((slot + 1) & mask)
                if table[slot] <= first:
                    sum_features[np.uint32(size)] = feature
                    size += 1
                    table[slot] = size
                sums[np.uint32(table[slot] - 1)] += values[entry] if len(values) else np.float32(1)

        sum_starts[row + 1] = size


@kernel
def _weigh(values: np.ndarray, features: np.ndarray, starts: np.ndarray, idf: np.ndarray, word_features: int) -> None:
    for row in range(len(starts) - 1):
        words = characters = 0.0
        for index in range(starts[row], starts[row + 1]):
            times = values[index]
            value = idf[features[index]] * (1 + math.log(times) if times > 1 else 1.0)
            values[index] = value
            words += value * value * (features[index] < word_features)
            characters += value * value * (features[index] >= word_features)

        word_scale = 1 / math.sqrt(2 * words)
        character_scale = 1 / math.sqrt(2 * characters)
        for index in range(starts[row], starts[row + 1]):
            values[index] *= word_scale if features[index] < word_features else character_scale


@vectorised
def normalize(values: np.ndarray, starts: np.ndarray) -> None:
    for row in range(len(starts) - 1):
        squares = 1e-24
        for index in range(np.uint32(starts[row]), np.uint32(starts[row + 1])):
            squares += values[index] * values[index]

        scale = 1 / math.sqrt(squares)
        for index in range(np.uint32(starts[row]), np.uint32(starts[row + 1])):
            values[index] *= scale

"""Sparse rows as bags of features, which reach the backbone as indices and values and are never made dense."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from .base import Example, Preprocessor
from .weighting import Packed

MOST_FEATURES = 1 << 17

Bags = tuple[Tensor, Tensor, Tensor]
"""Feature numbers, where each row's run of them starts, and their values."""


@dataclass(eq=False, repr=False)
class BagPreprocessor(Preprocessor):
    """One whose `prepare` gives a CSR array."""

    is_sparse: ClassVar[bool] = True

    def batch(self, prepared: Any, training: bool = False) -> Bags:
        return as_bags(prepared)

    def example(self) -> Example:
        return {
            "indices": (torch.zeros(7, dtype=torch.int64), ["features"]),
            "starts": (torch.tensor([0, 2, 5]), ["rows"]),
            "values": (torch.ones(7), ["features"]),
        }


def as_bags(matrix: scipy.sparse.csr_array) -> Bags:
    return bags_of(matrix.data, matrix.indices, matrix.indptr)


def bags_of(values: np.ndarray, features: np.ndarray, starts: np.ndarray) -> Bags:
    indices = torch.from_numpy(features.astype(np.int64))
    return indices, torch.from_numpy(starts[:-1].astype(np.int64)), torch.from_numpy(values)


def commonest(counts: np.ndarray, most: int = MOST_FEATURES) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[:most])


def select_columns(matrix: Any, columns: np.ndarray) -> scipy.sparse.csr_array:
    """`matrix[:, columns]` for sorted columns, which may lie beyond the matrix's width."""
    places = np.searchsorted(columns, matrix.indices).clip(max=len(columns) - 1).astype(np.int32)
    known = columns[places] == matrix.indices

    start = np.concatenate([[0], np.cumsum(known)]).astype(np.int32)[matrix.indptr]
    data = matrix.data[known].astype(np.float32, copy=False)
    return scipy.sparse.csr_array((data, places[known], start), (matrix.shape[0], len(columns)))


def stack_rows(blocks: Iterable[Packed], width: int) -> scipy.sparse.csr_array:
    """Like `vstack`, but without holding the blocks beside their copy."""
    data = bytearray()
    indices = bytearray()
    sizes = [np.zeros(1, np.int32)]
    for block in blocks:
        data += block.values.data
        indices += block.features.data
        sizes.append(np.diff(block.starts))

    start = np.concatenate(sizes).cumsum(dtype=np.int32)
    arrays = np.frombuffer(data, np.float32), np.frombuffer(indices, np.int32), start
    return scipy.sparse.csr_array(arrays, (len(start) - 1, width))


@kernel
def heaviest(
    values: np.ndarray, features: np.ndarray, starts: np.ndarray, is_wanted: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each row's wanted features, at most so many, as CSR arrays."""
    kept = np.empty(min(len(values), most * (len(starts) - 1)), np.int64)
    kept_starts = np.zeros(len(starts), np.int64)
    for row in range(len(starts) - 1):
        own = starts[row] + np.flatnonzero(is_wanted[features[starts[row] : starts[row + 1]]])
        if len(own) > most:
            own = own[np.argsort(-np.abs(values[own]))[:most]]

        kept_starts[row + 1] = kept_starts[row] + len(own)
        kept[kept_starts[row] : kept_starts[row + 1]] = own

    kept = kept[: kept_starts[-1]]
    return values[kept], features[kept], kept_starts

"""Sparse features, which reach the backbone as indices and values and are never made dense."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ...errors import InputError
from .base import Preprocessor

MOST_FEATURES = 1 << 17


@dataclass(eq=False, repr=False)
class SparsePreprocessor(Preprocessor):
    """Keeps the commonest `columns` of the training rows, and scales rows to a typical length of 1."""

    columns: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, matrix: scipy.sparse.csr_array) -> "SparsePreprocessor":
        used, counts = np.unique(matrix.indices, return_counts=True)
        if not len(used):
            raise InputError("no training row has a feature")
        columns = used[commonest(counts)]
        kept = select_columns(matrix, columns)
        # Only a column on another scale than the rest is shrunk: term weights must keep their proportions.
        largest = abs(kept).max(axis=0).toarray().ravel()
        scales = 1 / np.maximum(largest, 10 * np.median(largest) + 1e-12)
        length = np.sqrt(((kept.data * scales[kept.indices]) ** 2).sum() / matrix.shape[0])
        return cls(columns, (scales / max(length, 1e-12)).astype(np.float32))

    @property
    def width(self) -> int:
        return len(self.columns)

    def accept(self, raw: Any) -> scipy.sparse.csr_array:
        try:
            matrix = scipy.sparse.csr_array(raw if scipy.sparse.issparse(raw) else np.atleast_2d(raw), dtype=np.float32)
        except (TypeError, ValueError):
            raise InputError(f"the model takes a sparse matrix; found {type(raw).__name__}") from None
        if not np.isfinite(matrix.data).all():
            raise InputError("the sparse matrix holds NaN or infinity")
        return matrix

    def prepare(self, inputs: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        kept = select_columns(inputs, self.columns)
        kept.data *= self.scales[kept.indices]
        return kept

    def batch(self, prepared: scipy.sparse.csr_array, training: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        return as_bags(prepared)


def commonest(counts: np.ndarray, most: int = MOST_FEATURES) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[:most])


def select_columns(matrix: Any, columns: np.ndarray) -> scipy.sparse.csr_array:
    """`matrix[:, columns]` for sorted columns, which may lie beyond the matrix's width."""
    places = np.searchsorted(columns, matrix.indices).clip(max=len(columns) - 1).astype(np.int32)
    known = columns[places] == matrix.indices
    start = np.concatenate([[0], np.cumsum(known)]).astype(np.int32)[matrix.indptr]
    data = matrix.data[known].astype(np.float32, copy=False)
    return scipy.sparse.csr_array((data, places[known], start), (matrix.shape[0], len(columns)))


def stack_rows(blocks: Iterable[scipy.sparse.csr_array], width: int) -> scipy.sparse.csr_array:
    """Like `vstack` in float32, but without holding the blocks beside their copy."""
    data, indices, sizes = bytearray(), bytearray(), [np.zeros(1, np.int32)]
    for block in blocks:
        data += block.data.astype(np.float32).tobytes()
        indices += block.indices.astype(np.int32).tobytes()
        sizes.append(np.diff(block.indptr))
    start = np.concatenate(sizes).cumsum(dtype=np.int32)
    arrays = np.frombuffer(data, np.float32), np.frombuffer(indices, np.int32), start
    return scipy.sparse.csr_array(arrays, (len(start) - 1, width))


def as_bags(matrix: scipy.sparse.csr_array) -> tuple[Tensor, Tensor, Tensor]:
    """Feature numbers, where each row's run of them starts, and their values."""
    indices, starts = (torch.from_numpy(array).long() for array in (matrix.indices, matrix.indptr[:-1]))
    return indices, starts, torch.from_numpy(matrix.data)

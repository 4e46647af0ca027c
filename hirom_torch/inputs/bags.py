"""Sparse rows as bags of features, which are never made dense; and the sparse features that users bring."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from ..data import copies
from ..data.options import ReadOptions
from ..data.rows import Schema
from ..errors import InputError
from .base import BackboneChoice, Example, Fitted, InputKind, Preprocessor, require_plain_backbone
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


def as_bags(rows: scipy.sparse.csr_array | Packed) -> Bags:
    values, features, starts = rows if isinstance(rows, Packed) else Packed.of(rows)
    indices = torch.from_numpy(features.astype(np.int64))
    return indices, torch.from_numpy(starts[:-1].astype(np.int64)), torch.from_numpy(values)


def commonest(counts: np.ndarray, most: int = MOST_FEATURES) -> np.ndarray:
    return np.sort(np.argsort(-counts, kind="stable")[:most])


def select_columns(matrix: Any, columns: np.ndarray) -> scipy.sparse.csr_array:
    """`matrix[:, columns]` for sorted columns, which may lie beyond the matrix's width."""
    indices = np.searchsorted(columns, matrix.indices).clip(max=len(columns) - 1).astype(np.int32)
    known = columns[indices] == matrix.indices

    start = np.concatenate([[0], np.cumsum(known)]).astype(np.int32)[matrix.indptr]
    data = matrix.data[known].astype(np.float32, copy=False)
    return scipy.sparse.csr_array((data, indices[known], start), (matrix.shape[0], len(columns)))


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


def heaviest(matrix: scipy.sparse.csr_array, most: int, longest_column: float = np.inf) -> scipy.sparse.csr_array:
    """At most so many features of each row, among those that no more than `longest_column` rows have."""
    is_rare = np.bincount(matrix.indices, minlength=matrix.shape[1]) <= longest_column
    wanted = np.flatnonzero(is_rare[matrix.indices])
    rows = np.split(wanted, wanted.searchsorted(matrix.indptr[1:-1]))
    rows = [own if len(own) <= most else own[np.argpartition(-np.abs(matrix.data[own]), most)[:most]] for own in rows]

    kept = np.concatenate(rows)
    starts = np.cumsum([0, *map(len, rows)], dtype=matrix.indices.dtype)
    return scipy.sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), matrix.shape)


@dataclass(eq=False, repr=False)
class SparsePreprocessor(BagPreprocessor):
    """Keeps the commonest `columns` of the training rows, and scales rows to a typical length of 1."""

    columns: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, matrix: scipy.sparse.csr_array, most: int = MOST_FEATURES) -> "SparsePreprocessor":
        used, counts = np.unique(matrix.indices, return_counts=True)
        if not len(used):
            raise InputError("no training row has a feature")

        columns = used[commonest(counts, most)]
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

    def signatures(self, inputs: scipy.sparse.csr_array) -> np.ndarray:
        """From each feature with its value, roughly, since rows may all have the same features."""
        sizes = np.rint(4 * np.log2(np.abs(inputs.data) + 1e-30)).astype(np.int64)
        return copies.of_sets(
            1_000_003 * inputs.indices.astype(np.int64) + 2 * sizes + (inputs.data < 0), inputs.indptr
        )


class SparseKind(InputKind):
    has_bags = True
    preprocessors = {"sparse": SparsePreprocessor}

    def fit(self, inputs: scipy.sparse.csr_array, schema: Schema, choice: BackboneChoice) -> Fitted:
        require_plain_backbone(schema, choice, "svm", "tree")
        most = MOST_FEATURES if choice.vocabulary == "small" else inputs.shape[1]
        return Fitted(SparsePreprocessor.fit(inputs, most))

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        return Schema("sparse", {}, options) if scipy.sparse.issparse(values) else None

    def from_values(self, values: Any) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(values, dtype=np.float32)

    def select(self, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
        return frame


@kernel
def compacted(matrix: Packed, rows: np.ndarray, number: np.ndarray) -> tuple[Packed, np.ndarray]:
    """Some rows, with only the features that they use, and those. `number` is -1 throughout."""
    values, features, starts = matrix
    own_starts = np.zeros(len(rows) + 1, np.int64)
    own_starts[1:] = np.cumsum(starts[rows + 1] - starts[rows])
    own_features = np.empty(own_starts[-1], np.uint32)
    own_values = np.empty(own_starts[-1], np.float32)
    used = np.empty(min(own_starts[-1], len(number)), np.int32)

    count = size = 0
    for row in rows:
        for entry in range(starts[row], starts[row + 1]):
            feature = np.uint32(features[entry])
            if number[feature] < 0:
                number[feature] = count
                used[count] = feature
                count += 1
            own_features[size] = number[feature]
            own_values[size] = values[entry]
            size += 1

    number[used[:count]] = -1
    return Packed(own_values, own_features, own_starts), used[:count]

"""Sparse features that users bring, as in LIBSVM files."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ..data import copies
from ..data.options import ReadOptions
from ..data.rows import Schema
from ..errors import InputError
from .bags import MOST_FEATURES, BagPreprocessor, commonest, select_columns
from .base import BackboneChoice, Fitted, InputKind, require_plain_backbone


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

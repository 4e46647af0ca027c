"""Linear scores for every label, as models of format 2 hold them. No new fit makes these."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .sparse_weights import SparseWeights


class LabelScores(SparseWeights):
    """A linear map with a column for each distinct score, and for each source the column of each label.

    Args:
        sources: What each set of scores is, such as `names`.
        labels: The number of labels.
        dense_range: The part of the dense features that it reads.
    """

    def __init__(self, sources: Sequence[str], labels: int, dense_range: Sequence[int], **sizes: Any) -> None:
        super().__init__()
        self.config = {"sources": list(sources), "labels": labels, "dense_range": list(dense_range), **sizes}
        self.dense_part = slice(*dense_range)
        self.out_features = len(sources) * labels

    def forward(self, bags: Sequence[Tensor] | None, dense: Tensor) -> Tensor:
        """Each source's scores, one after another."""
        scores = dense[:, self.dense_part].float() @ self.dense_weights.float()
        scores = scores + (self.product(bags) if bags is not None and len(self.entry_weights) else self.bias)
        return scores.index_select(1, self.column_of_label.flatten())

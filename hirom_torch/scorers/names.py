"""How like a row is to each label's names and to its description. This needs no training rows."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse
from torch import Tensor

from ..backbones import SparseWeights
from .base import Prior, Scorer
from .nodes import Nodes
from .problem import Features, Fold, Problem

MOST_LABELS = 10_000  # where the label tree is needed, comparing each row with more would take most of the time


def can_compare_all_labels(problem: Problem) -> bool:
    return not problem.is_large or not len(problem) or len(problem.nodes.hierarchy) <= MOST_LABELS


class _FromNamesAlone(Scorer):
    needs_rows = False

    @classmethod
    def cross_fit(cls, problem: Problem, folds: Sequence[Fold]) -> list[Self]:
        return [cls.fitted(problem)] * len(folds)


class Names(_FromNamesAlone):
    """The cosine of their n-grams."""

    priors = [Prior(1, 3, 0.5), Prior(4, 0.3)]

    def __init__(self, nodes: Nodes, **config: object) -> None:
        super().__init__(nodes, **config)
        self.weights = SparseWeights()

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.label_text.has_ngrams and can_compare_all_labels(problem)

    def fit(self, problem: Problem) -> None:
        self.weights = SparseWeights(scipy.sparse.vstack(problem.label_text.ngrams).T)

    def forward(self, features: Features) -> Tensor:
        assert features.bags is not None
        return _for_nodes(self.weights.product(features.bags), self.nodes)


class EmbeddedNames(_FromNamesAlone):
    """The cosine of their embeddings."""

    priors = [Prior(14, 0, 0.6), Prior(4)]

    @classmethod
    def suits(cls, problem: Problem) -> bool:
        return problem.label_text.has_embeddings

    def fit(self, problem: Problem) -> None:
        self.keep(weights=np.concatenate(problem.label_text.embeddings).T)

    def forward(self, features: Features) -> Tensor:
        assert features.embedding is not None
        return _for_nodes(features.embedding.float() @ self.weights.float(), self.nodes)


def _for_nodes(cosines: Tensor, nodes: Nodes) -> Tensor:
    """A stop has its label's texts."""
    return cosines.unflatten(1, (2, -1)).index_select(2, nodes.label[:-1])

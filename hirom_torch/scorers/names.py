"""How like a row is to each label's names and description, which needs no training rows, and to its mean row."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..inputs.bags import heaviest
from ..inputs.ngrams import unit_rows
from .base import Changes, Entries, Features, Fold, Prior, Scorer, TrainingSet
from .nodes import Nodes
from .sparse_weights import SparseWeights

MOST_LABELS = 10_000  # where the label tree is needed, comparing each row with more would take most of the time
MOST_LABELS_IF_RARE = 200_000
LABELS_A_ROW = 5
CANDIDATES = 20  # terminals a row
KEPT_FEATURES = 200  # of a terminal
LONGEST_LIST = 300  # a feature that more terminals have says little, and would take most of the time
FEWEST_ROWS = 2  # the mean of one row would be a record of it


def are_worth_comparing(rows: int, labels: int) -> bool:
    """Beside the label tree. Names matter most where rows are far fewer than labels."""
    return labels <= MOST_LABELS or (labels <= MOST_LABELS_IF_RARE and LABELS_A_ROW * rows <= labels)


def can_compare_all_labels(training: TrainingSet) -> bool:
    labels = len(training.nodes.hierarchy)
    return not training.is_large or not len(training) or are_worth_comparing(training.all_rows, labels)


class _FromNamesAlone(Scorer):
    """Its columns are the labels' names, and then their descriptions. A stop has its label's texts."""

    needs_rows = False

    def __init__(self, nodes: Nodes, **config: object) -> None:
        super().__init__(nodes, **config)
        self._columns = torch.cat([nodes.label[:-1], nodes.label[:-1] + len(nodes.hierarchy)])

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Self]:
        return [cls.fitted(training)] * len(folds)


class Names(_FromNamesAlone):
    """The cosine of their n-grams."""

    priors = [Prior(1, 3, 0.5), Prior(4, 0.3)]
    reads_embedding = False
    sparse_parts = ["weights"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.label_text.has_ngrams and can_compare_all_labels(training)

    def fit(self, training: TrainingSet) -> None:
        self.weights = SparseWeights(scipy.sparse.vstack(training.label_text.ngrams).T)

    def forward(self, features: Features) -> Tensor:
        assert features.bags is not None
        return self.weights.product(features.bags, self._columns).unflatten(1, (2, -1))


class EmbeddedNames(_FromNamesAlone):
    """The cosine of their embeddings."""

    priors = [Prior(14, 0, 0.6), Prior(4)]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.label_text.has_embeddings

    def fit(self, training: TrainingSet) -> None:
        self.keep(weights=np.concatenate(training.label_text.embeddings).T)

    def forward(self, features: Features) -> Tensor:
        assert features.embedding is not None
        return (features.embedding @ self.weights).index_select(1, self._columns).unflatten(1, (2, -1))


class Centroids(Scorer):
    """The cosine to the sum of the two, less that of the first terminal that is not listed.

    It finds labels that have too few rows for the label tree.
    """

    priors = [Prior(1, 0.5)]
    gives_entries = True
    reads_embedding = False
    sparse_parts = ["weights"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        is_usual = training.is_large and not training.keeps_whole_rows
        return training.bags is not None and (is_usual or "centroids" in (training.recipe.scorers or ()))

    def fit(self, training: TrainingSet) -> None:
        self._keep(_profiles(training), training.row_counts)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        earlier = (changes.feature_map() @ self.weights.matrix() @ changes.node_map()).T
        earlier_counts = self.row_counts.numpy() @ changes.node_map()

        scorer = type(self)(training.nodes)
        mixed = earlier.multiply(earlier_counts[:, None]) + _profiles(training).multiply(
            training.row_counts[:, None] + 0.1
        )
        scorer._keep(unit_rows(mixed), earlier_counts + training.row_counts)
        return scorer

    def forward(self, features: Features) -> Tensor:
        cosines, nodes = self._nearest(features)
        return cosines.new_zeros(cosines.shape[0], len(self.nodes)).scatter_add(1, nodes, cosines)[:, None]

    def entries(self, features: Features) -> Entries:
        cosines, nodes = self._nearest(features)
        rows, indices = cosines.nonzero().T
        return Entries(rows, nodes[rows, indices], cosines[rows, indices, None])

    def _nearest(self, features: Features) -> tuple[Tensor, Tensor]:
        assert features.bags is not None
        cosines, nodes = self.weights.largest(features.bags, min(CANDIDATES + 1, len(self.nodes)))
        return (cosines - cosines[:, -1:]).clamp(min=0), nodes

    def _keep(self, profiles: scipy.sparse.csr_array, row_counts: np.ndarray) -> None:
        self.weights = SparseWeights(heaviest(profiles, KEPT_FEATURES, max(LONGEST_LIST, profiles.shape[0] // 100)).T)
        self.keep(row_counts=row_counts.astype(np.float32))


def _profiles(training: TrainingSet) -> scipy.sparse.csr_array:
    """Of shape (nodes, features), each of length 1 or 0."""
    shares = training.terminals.multiply(training.row_counts >= FEWEST_ROWS).multiply(training.weights[:, None])
    means = unit_rows(shares.T.tocsr().astype(np.float32) @ training.bags)
    if not training.label_text.has_ngrams:
        return means

    nodes = training.nodes
    can_end = nodes.is_terminal[:-1].numpy() & (
        (np.arange(len(nodes)) < len(nodes.hierarchy)) | (training.row_counts > 0)
    )
    return unit_rows(means + training.label_text.ngrams[0][nodes.label[:-1].numpy()].multiply(can_end[:, None]))

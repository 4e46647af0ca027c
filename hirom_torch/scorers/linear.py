"""One linear SVM for each node, on the bags and the table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from ..inputs.bags import as_bags
from .base import Changes, Features, Fold, Prior, Scorer, TrainingSet
from .sparse_weights import SparseWeights
from .svm_solver import BIAS_FEATURE, BLOCK, Block, Settings, Svms, duals_by_gram, fit_svms

NAME_WEIGHT = 2.0  # a row that is just a label's name starts on the margin of that label's rows
PASSES = 5  # the labels' order has settled by then
PASSES_OF_UPDATE = 1
SMALLEST_WEIGHT = 0.01  # five weights in six are smaller, and decide nothing
SHARE_OF_LARGEST = 0.15
USUAL_FEATURES = 2_000
USUAL_COPIES = 100


class Linear(Scorer):
    """Each SVM starts from its label's names. Nodes with the same rows share one, and those without rows score 0.

    Its setting is the SVMs' C.

    Attributes:
        usual_row: The commonest part of the training rows' mean. In an update, it shows a new label's SVM what the
            earlier rows were like, none of which has that label.
    """

    priors = [Prior(3, 2.2, 1.5)]
    familiar_source = 0
    reads_embedding = False
    settings = [1.0, [4.0, 16.0], [1 / 4, 1 / 16, 1 / 64]]
    sparse_parts = ["weights", "usual_row"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.bags is not None and not training.is_large

    @classmethod
    def cross_fit(cls, training: TrainingSet, folds: Sequence[Fold]) -> list[Any]:
        if not training.has_few_long_rows:
            return super().cross_fit(training, folds)

        bags: Any = training.bags
        return _ByGram.cross_fit(replace(training, gram=SparseWeights(bags.T).product(as_bags(bags))), folds)

    def fit(self, training: TrainingSet) -> None:
        asked, column_of_node = _distinct_columns(training.target.tocsc())
        svms = self._solve(training, asked, _from_names(training, asked), PASSES)
        self._store(training, [svms], column_of_node)
        self.usual_row = SparseWeights(_usual_row(_matrix(training)).T)

    def forward(self, features: Features) -> Tensor:
        assert features.bags is not None
        scores = self.weights.product(features.bags, self.column_of_node)
        if width := self.table_weights.shape[0]:
            scores = scores + (features.dense[:, -width:] @ self.table_weights).index_select(1, self.column_of_node)
        return scores.unsqueeze(1) / 2

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        """The earlier SVMs take one pass over the rows, which moves them only as far as those need."""
        no_column = len(self.weights.bias) - 1
        earlier = np.where(changes.nodes >= 0, self.column_of_node.numpy()[changes.nodes], no_column)
        is_stop = np.arange(len(earlier)) >= len(training.nodes.hierarchy)

        # A coarse row ends nowhere, and a head that has seen no SVM for its stop would take that for the answer.
        target = training.target.multiply(~(is_stop & (earlier == no_column) & training.unknown_below)).tocsc()
        target.eliminate_zeros()
        asked, column_of_node = _distinct_columns(target, np.where(earlier < no_column, earlier, -1))

        table = scipy.sparse.csr_array(self.table_weights.numpy())
        weights = scipy.sparse.vstack([changes.feature_map() @ self.weights.matrix(), table], format="csc")

        # A coarse row can only say no to a leaf, so many of them would push all leaves down. They teach the others.
        labels = training.target[:, : len(training.nodes.hierarchy)]
        is_fine = training.nodes.are_fine(labels).numpy() | (not training.unknown_below)
        is_spared = (training.nodes.is_terminal.numpy()[:-1] & ~is_stop)[asked] & ~is_fine.all()
        group = np.where(earlier[asked] < no_column, is_spared, 2)
        kept, spared, fresh = (asked[group == number] for number in range(3))

        def moved(nodes: np.ndarray, rows: TrainingSet) -> Svms:
            start = Svms(weights[:, earlier[nodes]], self.weights.bias.numpy()[earlier[nodes]])
            return scorer._solve(rows, nodes, start, PASSES_OF_UPDATE) if len(rows) and len(nodes) else start

        usual_row = self.usual_row.matrix()
        sparse_width = changes.earlier_features
        usual_row = scipy.sparse.vstack([changes.feature_map() @ usual_row[:sparse_width], usual_row[sparse_width:]])

        scorer = type(self)(training.nodes, **self.config)
        scorer.usual_row = SparseWeights(usual_row)
        blocks = [
            moved(kept, training),
            moved(spared, training.take(is_fine)),
            scorer._solve(training, fresh, _from_names(training, fresh), PASSES, with_usual=True),
        ]

        index = np.append(np.argsort(np.argsort(group, kind="stable")), len(asked))
        scorer._store(training, blocks, index[column_of_node])
        return scorer

    def _solve(
        self, training: TrainingSet, nodes: np.ndarray, start: Svms, passes: int, with_usual: bool = False
    ) -> Svms:
        x = _matrix(training)
        costs = self.config["setting"] * np.append(training.row_weights, [1.0] * USUAL_COPIES * with_usual)
        if with_usual:
            x = scipy.sparse.vstack([x, *[self.usual_row.matrix().T] * USUAL_COPIES], format="csr")

        nothing = scipy.sparse.csr_array(training.target.shape, dtype=bool)
        both = (training.target, nothing if training.unknown is None else training.unknown)
        target, unknown = (sets.tocsc()[:, nodes] for sets in both)
        unknown.resize((x.shape[0], len(nodes)))

        size = min(BLOCK, len(nodes) // torch.get_num_threads() + 1)
        blocks = [Block(None, first, min(first + size, len(nodes))) for first in range(0, len(nodes), size)]
        return fit_svms(x, target, unknown, costs, blocks, Settings(passes, SMALLEST_WEIGHT, SHARE_OF_LARGEST), start)

    def _store(self, training: TrainingSet, blocks: list[Svms], column_of_node: np.ndarray) -> None:
        """A last column of zeros serves the nodes that have no SVM."""
        weights = scipy.sparse.hstack([block.weights for block in blocks], format="csr")
        weights.resize((weights.shape[0], weights.shape[1] + 1))
        bias = np.concatenate([*(block.bias for block in blocks), [0]])

        sparse_width = weights.shape[0] - _table(training).shape[1]
        self.weights = SparseWeights(weights[:sparse_width], bias)
        self.keep(table_weights=weights[sparse_width:].toarray(), column_of_node=column_of_node)


class _ByGram(Scorer):
    """For the folds of few, long rows, whose fit it halves. It holds those rows, so it never stands in a model."""

    priors, settings, reads_embedding = Linear.priors, Linear.settings, False

    def fit(self, training: TrainingSet) -> None:
        bags: Any = training.bags
        asked, column_of_node = _distinct_columns(training.target.tocsc())
        self.rows = SparseWeights(bags.T)
        self.weights = SparseWeights(_from_names(training, asked).weights)

        signs = 2 * training.target[:, asked].toarray().astype(np.float32) - 1
        if training.unknown is not None:
            signs[training.unknown[:, asked].toarray()] = 0

        assert training.gram is not None
        costs = self.config["setting"] * training.row_weights
        duals = duals_by_gram(training.gram, torch.from_numpy(signs), self.weights.product(as_bags(bags)), costs)
        self.keep(duals=duals, column_of_node=column_of_node)

    def forward(self, features: Features) -> Tensor:
        assert features.bags is not None
        scores = self.weights.product(features.bags) + (self.rows.product(features.bags) + BIAS_FEATURE) @ self.duals
        return F.pad(scores, (0, 1)).index_select(1, self.column_of_node)[:, None] / 2

    def refit(self, training: TrainingSet) -> Any:
        return Linear.fitted(training, setting=self.config["setting"])


def _table(training: TrainingSet) -> Tensor:
    features = training.dense
    return features.dense[:, 0 if features.embedding is None else features.embedding.shape[1] :]


def _matrix(training: TrainingSet) -> scipy.sparse.csr_array:
    table = _table(training).numpy()
    return (
        scipy.sparse.hstack([training.bags, scipy.sparse.csr_array(table)], format="csr")
        if table.size
        else training.bags
    )


def _usual_row(x: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    mean = np.ones(x.shape[0], np.float32) @ x / x.shape[0]
    is_kept = np.isin(np.arange(len(mean)), np.argsort(-np.abs(mean))[:USUAL_FEATURES])
    return scipy.sparse.csr_array((mean * is_kept)[None])


def _from_names(training: TrainingSet, nodes: np.ndarray) -> Svms:
    assert training.bags is not None
    shape = (training.bags.shape[1] + _table(training).shape[1], len(nodes))
    weights = scipy.sparse.csc_array(shape, dtype=np.float32)
    if training.label_text.has_ngrams:
        weights = NAME_WEIGHT * training.label_text.ngrams[0][training.nodes.label.numpy()[nodes]].T
        weights.resize(shape)
    return Svms(weights, np.zeros(len(nodes), np.float32))


def _distinct_columns(
    target: scipy.sparse.csc_array, earlier: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The last of each set of nodes with the same rows and the same `earlier` SVM, and each node's index among
    those. A node that has neither gets the index after the last."""
    target = target.sorted_indices()
    earlier = np.full(target.shape[1], -1) if earlier is None else earlier
    used = np.flatnonzero((np.diff(target.indptr) > 0) | (earlier >= 0))
    keys = [(earlier[node], target.indices[target.indptr[node] : target.indptr[node + 1]].tobytes()) for node in used]

    last_with = dict(zip(keys, used))
    index_of = {key: index for index, key in enumerate(last_with)}
    indices = np.full(target.shape[1], len(last_with))
    indices[used] = [index_of[key] for key in keys]
    return np.array(list(last_with.values()), int), indices

"""Extremely randomised trees on a table (Geurts et al., 2006), grown by scikit-learn and kept as tensors."""

from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from .base import LOG_ODDS_RANGE, Changes, Features, Prior, Scorer, TrainingSet, as_score
from .nodes import Nodes
from .sparse_weights import SparseWeights, check_numbers

TREES = 120
FEWEST_TREES = 30
MOST_ENTRIES = 6_000_000  # of all leaves together
MOST_ROWS = 200_000
DEPTH = 40
DIRECTIONS = 24  # of the targets, along which splits are judged; each takes time
PRIOR_SHARE = 0.02  # of the votes, which goes to each node by its rate

LEAF_ROWS_IF_UNKNOWN = 8  # so that a leaf is likely to hold a row that is known


class Forest(Scorer):
    """Each tree votes for the nodes of the training rows in the row's leaf. Its setting is the fewest rows in a leaf.

    The trees' splits stand in one table. A leaf leads to itself on both sides.
    """

    priors = [Prior(LOG_ODDS_RANGE), Prior()]
    settings = [1, [3, 8]]
    reads_embedding = False

    def __init__(self, nodes: Nodes, **config: object) -> None:
        super().__init__(nodes, **config)
        self.votes = SparseWeights()

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.dense.table is not None and len(training) <= MOST_ROWS and not training.is_large

    def fit(self, training: TrainingSet) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        assert training.dense.table is not None
        trees = int(np.clip(MOST_ENTRIES * self.config["setting"] / max(training.target.nnz, 1), FEWEST_TREES, TREES))
        leaf_rows = max(self.config["setting"], trees * training.target.nnz // MOST_ENTRIES)
        leaf_rows = leaf_rows if training.marked_unknown is None else max(leaf_rows, LEAF_ROWS_IF_UNKNOWN)

        options = {"max_features": "sqrt", "max_depth": DEPTH, "random_state": training.seed % 2**32}
        forest = ExtraTreesRegressor(trees, min_samples_leaf=leaf_rows, n_jobs=torch.get_num_threads(), **options)
        forest.fit(training.dense.table.numpy(), _directions(training.target, training.seed), training.weights)

        self._keep_splits([tree.tree_ for tree in forest.estimators_])
        self._keep_votes(*self._counts(training), training.weights @ training.target / training.weights.sum())

    def forward(self, features: Features) -> Tensor:
        assert features.table is not None
        leaves = self._leaves(features.table)
        starts = torch.arange(leaves.shape[0], device=leaves.device) * leaves.shape[1]

        votes = self.votes.product((leaves.flatten(), starts, torch.ones_like(leaves, dtype=torch.float32).flatten()))
        return torch.stack([as_score(votes), votes], dim=1)

    def updated(self, training: TrainingSet, changes: Changes) -> Self:
        """The trees stay, and the rows join the leaves that they reach."""
        scorer = type(self)(training.nodes, **self.config)
        scorer.keep(**self.kept())

        sizes = self.leaf_rows.numpy()
        node_map = changes.node_map()
        earlier = self.votes.matrix().multiply(sizes[:, None] * len(self.roots) / (1 - PRIOR_SHARE)) @ node_map
        counts, new_sizes = scorer._counts(training)

        rates = np.maximum(
            self.votes.bias.numpy() @ node_map / PRIOR_SHARE, training.row_counts / sizes.sum() * len(self.roots)
        )
        scorer._keep_votes(earlier + counts, sizes + new_sizes, rates)
        return scorer

    def check(self) -> None:
        splits = len(self.threshold)
        check_numbers(self.roots, splits, length=len(self.roots))
        check_numbers(self.branches, splits, length=2 * splits)
        check_numbers(self.column, 1 << 31, length=splits)

    def _leaves(self, table: Tensor) -> Tensor:
        """Of shape (rows, trees)."""
        if self.votes.can_use_kernel():
            splits = (part.numpy() for part in (self.roots, self.branches, self.column, self.threshold))
            return torch.from_numpy(_descend(table.float().numpy(), *splits, self.config["depth"]))

        index = self.roots.expand(table.shape[0], -1)
        for _ in range(self.config["depth"]):
            goes_right = table.float().gather(1, self.column[index].long()) > self.threshold[index]
            index = self.branches[2 * index + goes_right].long()
        return index

    def _keep_splits(self, trees: list[Any]) -> None:
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        branches = []
        for root, tree in zip(roots, trees):
            children = np.stack([tree.children_left, tree.children_right], axis=1)
            branches.append(root + np.where(children < 0, np.arange(len(children))[:, None], children))

        self.config["depth"] = max(int(tree.max_depth) for tree in trees)
        self.keep(
            roots=roots,
            branches=np.concatenate(branches).ravel().astype(np.int32),
            column=np.concatenate([tree.feature.clip(min=0) for tree in trees]).astype(np.int32),
            threshold=np.concatenate([tree.threshold for tree in trees]).astype(np.float32),
        )

    def _counts(self, training: TrainingSet) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """For each leaf, the weight of its rows that have each node, and of all. Known rows stand in for others."""
        assert training.dense.table is not None
        leaves = self._leaves(training.dense.table).numpy()
        starts = np.arange(len(leaves) + 1) * leaves.shape[1]

        reached = scipy.sparse.csr_array(
            (training.weights.astype(np.float32).repeat(leaves.shape[1]), leaves.ravel(), starts),
            (len(leaves), len(self.threshold)),
        )
        by_leaf = reached.T.tocsr()
        counts = by_leaf @ training.target.astype(np.float32)
        sizes = reached.sum(0)

        if training.marked_unknown is not None and training.unknown is not None and counts.nnz:
            entries = counts.tocoo()
            unknown = (by_leaf @ training.unknown.astype(np.float32))[entries.row, entries.col]
            counts.data *= sizes[entries.row] / (sizes[entries.row] - unknown).clip(min=counts.data)
        return counts, sizes

    def _keep_votes(self, counts: Any, sizes: np.ndarray, rates: np.ndarray) -> None:
        shares = (1 - PRIOR_SHARE) / len(self.roots) / sizes.clip(min=1e-12)
        self.votes = SparseWeights(counts.multiply(shares[:, None]), PRIOR_SHARE * rates)
        self.keep(leaf_rows=sizes.astype(np.float32))


@kernel
def _descend(
    table: np.ndarray, roots: np.ndarray, branches: np.ndarray, column: np.ndarray, threshold: np.ndarray, depth: int
) -> np.ndarray:
    leaves = np.empty((len(table), len(roots)), np.int64)
    for tree, root in enumerate(roots):
        for row in range(len(table)):
            index = root
            for _ in range(depth):
                if branches[2 * index] == index:
                    break
                if column[index] >= table.shape[1]:
                    raise IndexError("the table lacks a column that the forest reads")
                index = branches[2 * index + (table[row, column[index]] > threshold[index])]
            leaves[row, tree] = index

    return leaves


def _directions(target: scipy.sparse.csr_array, seed: int) -> np.ndarray:
    """The targets along their main directions, which keeps the distances between the rows' label sets."""
    from sklearn.utils.extmath import randomized_svd

    left, lengths, _ = randomized_svd(
        target.astype(np.float32), min(DIRECTIONS, *target.shape), random_state=seed % 2**32
    )
    directions = (left * lengths)[:, lengths >= 1e-4 * lengths[0]].round(4)  # equal targets must stay equal
    return directions[:, 0] if directions.shape[1] == 1 else directions

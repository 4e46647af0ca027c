"""Extremely randomised trees on a table (Geurts et al., 2006), grown by scikit-learn and kept as tensors.

The boxes of all leaves that hold one row would close in on it. So splits lie on a coarse grid, and no leaf stands
for fewer than three distinct rows. In a narrow table, all cells of the grid could be tried against the leaves' sizes,
so there the forest sees only means of three or more rows. In a wide one of few values, rarer labels get no votes.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.centres import FEWEST_ROWS
from .._util.jit import kernel
from ..data.provenance import GUESSABLE_BITS
from .base import LOG_ODDS_RANGE, Changes, Features, Prior, Scorer, TrainingSet, as_score
from .sparse_weights import SparseWeights, check_numbers

TREES = 160
FEWEST_TREES = 30
TREES_TRIED = 40  # to see if it is worth its time,
MOST_CELLS_TRIED = 2_000_000  # on a table of more cells, such as many embeddings
MOST_ENTRIES = 6_000_000  # of all leaves together
MOST_ROWS = 200_000
SAMPLED_ROWS = 5_000
LABEL_WEIGHT = 10.0
DEPTH = 40
QUANTILES = 16  # of each column, between which splits lie
DIRECTIONS = 24  # of the targets, along which splits are judged; each takes time
PRIOR_SHARE = 0.02  # of the votes, which goes to each node by its rate

LEAF_ROWS_IF_UNKNOWN = 8  # so that a leaf is likely to hold a row that is known


class Forest(Scorer):
    """Each tree votes for the nodes of the training rows in the row's leaf. Its setting is the fewest rows in a leaf.

    The trees' splits stand in one table. A leaf leads to itself on both sides.
    """

    priors = [Prior(LOG_ODDS_RANGE), Prior()]
    settings = [FEWEST_ROWS, [8]]
    reads_embedding = False
    sparse_parts = ["votes"]

    @classmethod
    def suits(cls, training: TrainingSet) -> bool:
        return training.dense.table is not None and len(training) <= MOST_ROWS and not training.is_large

    def fit(self, training: TrainingSet) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        assert training.dense.table is not None
        self.config |= _precautions(training.dense.table.numpy())
        table = self._table(training)

        affordable = MOST_ENTRIES * self.config["setting"] / FEWEST_ROWS / max(training.target.nnz, 1)
        trees = int(np.clip(affordable, FEWEST_TREES, TREES))
        leaf_rows = max(self.config["setting"], trees * training.target.nnz // MOST_ENTRIES)
        leaf_rows = leaf_rows if training.marked_unknown is None else max(leaf_rows, LEAF_ROWS_IF_UNKNOWN)
        leaf_rows = max(1, leaf_rows // FEWEST_ROWS) if self.config["sees_means"] else leaf_rows
        self.is_trial = training.is_trial and training.all_rows * table.shape[1] > MOST_CELLS_TRIED
        trees = min(trees, TREES_TRIED) if self.is_trial else trees

        # Twice the usual columns are tried on a wide table, since a split that leaves too few rows is lost.
        tried = max(int(table.shape[1] ** 0.5), min(table.shape[1] // 8, int(2 * table.shape[1] ** 0.5)))
        options = {"max_features": tried, "max_depth": DEPTH, "random_state": training.seed % 2**32}
        forest = ExtraTreesRegressor(trees, min_samples_leaf=leaf_rows, n_jobs=torch.get_num_threads(), **options)
        firsts, members = _distinct_rows(table, training)
        weights = members.sum(1)
        directions = (members @ _directions(training.target, training.seed) / weights[:, None]).round(
            4
        )  # equals stay so

        grid = [_Steps.of(column) for column in table[firsts].T]
        coarse = np.stack([steps.rounded(column) for steps, column in zip(grid, table[firsts].T)], axis=1)
        forest.fit(coarse, directions[:, 0] if directions.shape[1] == 1 else directions, weights)
        self._keep_splits([tree.tree_ for tree in forest.estimators_], grid)

        counts, sizes = self._counts(table, training)
        rates = training.weights @ training.target / training.weights.sum()
        self._keep_votes(counts.multiply(self._has_voters(table, training)), sizes, rates)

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
        table = scorer._table(training)
        counts, new_sizes = scorer._counts(table, training)

        rates = np.maximum(
            self.votes.bias.numpy() @ node_map / PRIOR_SHARE, training.row_counts / sizes.sum() * len(self.roots)
        )
        has_votes = (earlier.sum(0) > 0) | self._has_voters(table, training)
        scorer._keep_votes(earlier + counts.multiply(has_votes), sizes + new_sizes, rates)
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

    def _keep_splits(self, trees: list[Any], grid: list["_Steps"]) -> None:
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        branches = []
        for root, tree in zip(roots, trees):
            children = np.stack([tree.children_left, tree.children_right], axis=1)
            branches.append(root + np.where(children < 0, np.arange(len(children))[:, None], children))

        column = np.concatenate([tree.feature.clip(min=0) for tree in trees])
        threshold = np.concatenate([tree.threshold for tree in trees])
        by_column = np.split(np.argsort(column), np.cumsum(np.bincount(column, minlength=len(grid))))
        for steps, splits in zip(grid, by_column):
            threshold[splits] = steps.cut_at(threshold[splits])

        self.config["depth"] = max(int(tree.max_depth) for tree in trees)
        self.keep(
            roots=roots,
            branches=np.concatenate(branches).ravel().astype(np.int32),
            column=column.astype(np.int32),
            threshold=threshold.astype(np.float32),
        )

    def _table(self, training: TrainingSet) -> np.ndarray:
        assert training.dense.table is not None
        table = training.dense.table.numpy()
        return _as_means(table, training) if self.config.get("sees_means") else table

    def _counts(self, table: np.ndarray, training: TrainingSet) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """For each leaf, the weight of its rows that have each node, and of all. Known rows stand in for others."""
        leaves = self._leaves(torch.from_numpy(table)).numpy()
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

    def _has_voters(self, table: np.ndarray, training: TrainingSet) -> np.ndarray:
        return (_distinct_rows(table, training)[1] @ training.target > 0).sum(0) >= self.config.get("fewest_voters", 1)

    def _keep_votes(self, counts: Any, sizes: np.ndarray, rates: np.ndarray) -> None:
        shares = (1 - PRIOR_SHARE) / len(self.roots) / sizes.clip(min=1e-12)
        votes = scipy.sparse.csr_array(counts.multiply(shares[:, None]))
        votes.eliminate_zeros()  # they would show the leaves of the rows that have no vote
        self.votes = SparseWeights(votes, PRIOR_SHARE * rates)
        self.keep(leaf_rows=sizes.astype(np.float32))


class _Steps(NamedTuple):
    """A column in at most `QUANTILES` steps: the mean of each, and the cuts between them."""

    means: np.ndarray
    cuts: np.ndarray

    @classmethod
    def of(cls, column: np.ndarray) -> "_Steps":
        values, counts = np.unique(column, return_counts=True)
        quantile = ((counts.cumsum() - counts / 2) * QUANTILES / len(column)).astype(int)
        step = np.unique(quantile, return_inverse=True)[1]

        lasts = np.flatnonzero(np.diff(step))
        cuts = np.minimum((values[lasts] + values[lasts + 1]) / 2, np.nextafter(values[lasts + 1], -np.inf))
        return cls((np.bincount(step, values * counts) / np.bincount(step, counts)).astype(np.float32), cuts)

    def rounded(self, column: np.ndarray) -> np.ndarray:
        return self.means[self.cuts.searchsorted(column)]

    def cut_at(self, thresholds: np.ndarray) -> np.ndarray:
        """The cuts that divide the values as these thresholds divide their means."""
        return np.append(self.cuts, np.float32(0))[self.means.searchsorted(thresholds, side="right") - 1]


def _precautions(table: np.ndarray) -> dict[str, Any]:
    counts = [np.unique(column, return_counts=True)[1] for column in table[:: len(table) // SAMPLED_ROWS + 1].T]
    bits = [own @ np.log2(own.sum() / own) / own.sum() for own in counts]
    is_narrow = np.minimum(bits, np.log2(QUANTILES)).sum() <= GUESSABLE_BITS
    has_few_values = np.median([len(own) for own in counts]) <= 2 * QUANTILES
    return {"sees_means": bool(is_narrow), "fewest_voters": FEWEST_ROWS if has_few_values and not is_narrow else 1}


def _as_means(table: np.ndarray, training: TrainingSet) -> np.ndarray:
    """In place of each row, the mean of three or more distinct ones: first of like labels, and then of like values.

    Fewer than three become the usual row, which is all zeros.
    """
    from sklearn.tree import DecisionTreeRegressor

    firsts, members = _distinct_rows(table, training)
    if len(firsts) < FEWEST_ROWS:
        return np.zeros_like(table)

    labels = members @ _directions(training.target, training.seed) / members.sum(1)[:, None]
    values = table[firsts] if table.shape[1] <= DIRECTIONS else _directions(table[firsts], training.seed)
    points = np.hstack([labels * LABEL_WEIGHT, values / max(values.std(), 1e-9)])
    tree = DecisionTreeRegressor(min_samples_leaf=FEWEST_ROWS, max_depth=DEPTH, random_state=0).fit(points, points)

    means = pd.DataFrame(table[firsts]).groupby(tree.apply(points)).transform("mean").to_numpy(np.float32)
    return (members > 0).T @ means


def _distinct_rows(table: np.ndarray, training: TrainingSet) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """The first row of each set of equal ones that has any weight, and the weights of its members."""
    rows = np.flatnonzero(training.weights > 0)
    numbers, _ = pd.factorize(np.array([row.tobytes() for row in table[rows]], object))
    firsts = rows[np.unique(numbers, return_index=True)[1]]
    return firsts, scipy.sparse.csr_array((training.weights[rows], (numbers, rows)), (len(firsts), len(training)))


@kernel
def _descend(
    table: np.ndarray, roots: np.ndarray, branches: np.ndarray, column: np.ndarray, threshold: np.ndarray, depth: int
) -> np.ndarray:
    """A tree's rows go down side by side, so that they wait for memory together."""
    leaves = np.empty((len(roots), len(table)), np.int64)
    for tree, root in enumerate(roots):
        own = leaves[tree]
        own.fill(root)
        for _ in range(depth):
            moved = False
            for row, index in enumerate(own):
                if column[index] >= table.shape[1]:
                    raise IndexError("the table lacks a column that the forest reads")
                own[row] = branches[2 * index + (table[row, column[index]] > threshold[index])]
                moved |= own[row] != index
            if not moved:
                break

    return leaves.T


def _directions(target: scipy.sparse.csr_array | np.ndarray, seed: int) -> np.ndarray:
    """The targets along their main directions, which keeps the distances between the rows' label sets."""
    from sklearn.utils.extmath import randomized_svd

    left, lengths, _ = randomized_svd(
        target.astype(np.float32), min(DIRECTIONS, *target.shape), random_state=seed % 2**32
    )
    return (left * lengths)[:, lengths >= 1e-4 * lengths[0]]

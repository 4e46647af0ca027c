"""Scores of how a row's most specific labels are ranked."""

from typing import Any

import numpy as np
import scipy.sparse
from torch import Tensor

from .._util.jit import kernel
from ..decoding.predictions import UNRANKED, Predictions
from ..hierarchy.passes import graph_of
from .truth import Ratio, TrueLabels

DEEPEST_RANK = 20
DISTANCE_RANKS = (1, 5, 20)
DISTANCES = ("mistake_severity", *(f"distance_at_{k}" for k in DISTANCE_RANKS))


class RankAccumulator:
    """Each row's first label and the rank of each of its most specific true labels. The scores follow from those.

    Ties go to the earlier label, and a row without labels counts as wrong.

    Attributes:
        leaves: If no row has two paths, each row's first ranked leaves, and then -1.
    """

    def __init__(self, truth: TrueLabels) -> None:
        self.truth = truth
        self.hierarchy = truth.hierarchy
        self.first = np.zeros(len(truth.sizes), np.int64)
        self.first_score = np.zeros(len(truth.sizes))
        self.ranks = np.full(truth.terminals.nnz, np.inf)
        self.leaves = np.full((len(truth.sizes), DEEPEST_RANK), -1) if (truth.sizes <= 1).all() else None

    def add(self, predictions: Predictions, rows: slice) -> None:
        """A label that is marked as not known is passed over."""
        scores, terminals = predictions.specific, self.truth.terminals
        if self.truth.unknown is not None:
            scores = scores.masked_fill(predictions.sets_at_candidates(self.truth.unknown[rows]), UNRANKED)

        row, label = terminals[rows].nonzero()
        labels = predictions.labels
        slots = label if predictions.columns is None else (labels.numpy()[row] == label[:, None]).argmax(1)
        self.ranks[terminals.indptr[rows.start] : terminals.indptr[rows.stop]] = _ranks_at(scores.numpy(), row, slots)
        self.first_score[rows] = scores.amax(1).clamp(min=0).numpy()
        self.first[rows] = labels.gather(1, scores.argmax(1, keepdim=True))[:, 0].numpy()

        if self.leaves is not None:
            of_leaves = scores.where(predictions.at_candidates(self.hierarchy.leaves), UNRANKED)
            values, indices = of_leaves.topk(min(DEEPEST_RANK, scores.shape[1]))
            self.leaves[rows, : indices.shape[1]] = labels.gather(1, indices).where(values >= 0, -1).numpy()

    def add_same_for_all(self, scores: Tensor) -> None:
        if self.truth.unknown is not None:  # each row then passes over other labels
            for rows in self.truth.chunks():
                self.add(Predictions(self.hierarchy, specific=scores.expand(len(self.first[rows]), -1)), rows)
            return

        order = scores.argsort(descending=True, stable=True).numpy()
        self.first[:] = order[0]
        self.ranks = 1.0 + np.argsort(order)[self.truth.terminals.indices]
        if self.leaves is not None:
            leaves = order[self.hierarchy.leaves.numpy()[order]][:DEEPEST_RANK]
            self.leaves[:, : len(leaves)] = leaves

    def by_row(self) -> dict[str, Ratio]:
        truth = self.truth
        row, ranks = self._true_ranks()
        best = np.full(len(truth.sizes), np.inf)
        np.minimum.at(best, row, ranks)

        def discounted(k: int) -> np.ndarray:
            ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[(truth.sizes + truth.lacking)[row].clip(max=k) - 1]
            return np.bincount(row, (ranks <= k) / np.log2(ranks + 1) / ideal, len(best))

        found = {"accuracy": best == 1} | {f"precision_at_{k}": self.found_among(k) / k for k in (1, 3, 5)}
        found |= {f"ndcg_at_{k}": discounted(k) for k in (5, DEEPEST_RANK)} | {"mrr": 1 / best}
        means = {name: truth.of_fine_rows(values) for name, values in found.items()}
        return means if self.leaves is None else means | self._distances(self.leaves, is_wrong=best != 1)

    def found_among(self, first: int) -> np.ndarray:
        row, ranks = self._true_ranks()
        return np.bincount(row, ranks <= first, len(self.first))

    def scores(self) -> dict[str, Any]:
        means = {name: self.truth.mean(ratio) for name, ratio in self.by_row().items()}
        return dict.fromkeys(DISTANCES) | means | {"by_level": self._by_level()}

    def _true_ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the rank of each most specific true label."""
        row = np.repeat(np.arange(len(self.first)), self.truth.sizes)
        return row, np.where(self.truth.is_stand_in[row], np.inf, self.ranks)

    def _distances(self, leaves: np.ndarray, is_wrong: np.ndarray) -> dict[str, Ratio]:
        """The height of the lowest ancestor that a label shares with the truth (Bertinetto et al., 2020)."""
        depths = self.hierarchy.depths
        heights = (graph_of(self.hierarchy, depths.device).max_below(depths) - depths).numpy()
        root_height = self.hierarchy.depth
        closeness = self.truth.target.multiply(root_height - heights).tocsr()

        distinct, numbers = np.unique(np.column_stack([self.first, leaves]).clip(min=0), return_inverse=True)
        lineages = self.hierarchy.close(distinct[:, None].tolist())
        first, *ranked = (root_height - closeness.multiply(lineages[own]).max(1).toarray().ravel() for own in numbers.T)

        is_ranked = leaves >= 0
        distances = np.column_stack(ranked) * is_ranked
        at_ranks = [(distances[:, :k].sum(1), is_ranked[:, :k].sum(1)) for k in DISTANCE_RANKS]
        shares = [(first * is_wrong, is_wrong), *at_ranks]
        return {name: self.truth.of_fine_rows(*pair) for name, pair in zip(DISTANCES, shares)}

    def _by_level(self) -> list[dict[str, Any]]:
        target, weights = self.truth.target, self.truth.weights
        level_of = scipy.sparse.eye_array(self.hierarchy.depth, dtype=bool).tocsr()[self.hierarchy.depths.numpy() - 1]
        hits = self.hierarchy.close(self.first[:, None].tolist()).multiply(target)
        reaching, right = (sets @ level_of for sets in (target, hits))
        accuracies = (weights @ right) / (weights @ reaching).clip(min=1e-12)

        levels = enumerate(zip(reaching.sum(0).tolist(), accuracies.tolist()), start=1)
        return [{"level": level, "rows": rows, "accuracy": accuracy} for level, (rows, accuracy) in levels if rows]


@kernel
def _ranks_at(scores: np.ndarray, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    ranks = np.full(len(rows), np.inf)
    for number in range(len(rows)):
        own = scores[rows[number]]
        index = indices[number]
        if own[index] >= 0:
            ranks[number] = 1 + (own[:index] >= own[index]).sum() + (own[index:] > own[index]).sum()

    return ranks

"""Scores of a row's most specific labels: how they are ranked, and how they are answered."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.jit import kernel
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific, parents_of
from ..hierarchy.passes import graph_of

DEEPEST_RANK = 20
ENOUGH_KNOWN = 0.2  # of the rows, which can then stand for all
DISTANCE_RANKS = (1, 5, 20)
DISTANCES = ("mistake_severity", *(f"distance_at_{k}" for k in DISTANCE_RANKS))


class Ratio(NamedTuple):
    """A score that is one sum over rows divided by another. Each row's share of both."""

    part: np.ndarray
    whole: np.ndarray

    def at(self, row_weights: np.ndarray) -> np.ndarray:
        """For weights of shape (..., rows). An empty denominator gives 0."""
        return (row_weights @ self.part) / np.maximum(row_weights @ self.whole, 1e-12)


class RankAccumulator:
    """Each row's first label and the rank of each of its most specific true labels. The scores follow from those.

    Ties go to the earlier label. A row without labels counts as wrong, and a label that the model does not know
    as missed.

    Args:
        target: The closed targets of all rows.
        unknown: How many labels each row lost because the model does not know them.
        weights: Of the rows, with a mean of 1.
        unknown_below: Whether a row that stops at an inner label says nothing about those below it.
        unknown_entries: The cells that are marked as not known, if any are.

    Attributes:
        leaves: If no row has two paths, each row's first ranked leaves, and then -1.
        is_coarse: For such a row. Nothing tells whether its first label is right, so it counts only in the levels that
            it has.
        is_fine: For the rows that count in every score: not coarse, nor spoilt by their unknown cells.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        target: scipy.sparse.csr_array,
        unknown: np.ndarray,
        weights: np.ndarray,
        unknown_below: bool,
        unknown_entries: scipy.sparse.csr_array | None,
    ) -> None:
        self.weights = weights
        self.is_coarse = coarse_rows(target, hierarchy, unknown) & unknown_below
        self.is_fine = ~self.is_coarse & ~_hide_their_answer(unknown_entries, target, hierarchy)
        self.hierarchy = hierarchy
        self.target = target
        self.terminals = most_specific(target, hierarchy).sorted_indices()
        self.unknown = unknown
        self.rows = 0
        self.first = np.zeros(len(unknown), np.int64)
        self.first_score = np.zeros(len(unknown))
        self.ranks = np.full(self.terminals.nnz, np.inf)

        # What is left of a row's one unknown label is an ancestor, which is not the answer.
        self.sizes = np.diff(self.terminals.indptr)
        self.is_stand_in = (unknown > 0) & (self.sizes == 1)
        self.leaves = np.full((len(unknown), DEEPEST_RANK), -1) if (self.sizes <= 1).all() else None

    def add(self, scores: Tensor, columns: Tensor | None) -> None:
        """The next rows' scores, for all labels or for `columns`. A negative score ranks nowhere."""
        rows = slice(self.rows, self.rows + len(scores))
        row, label = self.terminals[rows].nonzero()
        indices = label if columns is None else (columns.numpy()[row] == label[:, None]).argmax(1)
        ranks = _ranks_at(scores.numpy(), row, indices)

        self.first_score[rows] = scores.amax(1).clamp(min=0).numpy()
        first = scores.argmax(1, keepdim=True)
        self.first[rows] = (first if columns is None else columns.gather(1, first))[:, 0].numpy()
        self.ranks[self.terminals.indptr[rows.start] : self.terminals.indptr[rows.stop]] = ranks
        self.rows += len(scores)

        if self.leaves is not None:
            labels = torch.arange(len(self.hierarchy)).expand_as(scores) if columns is None else columns
            values, indices = scores.where(self.hierarchy.leaves[labels], -1).topk(min(DEEPEST_RANK, scores.shape[1]))
            self.leaves[rows, : indices.shape[1]] = labels.gather(1, indices).where(values >= 0, -1).numpy()

    def add_same_for_all(self, scores: Tensor) -> None:
        order = scores.argsort(descending=True, stable=True).numpy()
        self.first[:] = order[0]
        self.ranks = 1.0 + np.argsort(order)[self.terminals.indices]
        if self.leaves is not None:
            leaves = order[self.hierarchy.leaves.numpy()[order]][:DEEPEST_RANK]
            self.leaves[:, : len(leaves)] = leaves

    def by_row(self) -> dict[str, Ratio]:
        row, ranks = self._true_ranks()
        best = np.full(len(self.sizes), np.inf)
        np.minimum.at(best, row, ranks)

        def discounted(k: int) -> np.ndarray:
            ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[(self.sizes + self.unknown)[row].clip(max=k) - 1]
            return (ranks <= k) / np.log2(ranks + 1) / ideal

        of_labels = {f"precision_at_{k}": (ranks <= k) / k for k in (1, 3, 5)}
        of_labels |= {f"ndcg_at_{k}": discounted(k) for k in (5, DEEPEST_RANK)}
        found = {name: np.bincount(row, values, len(best)) for name, values in of_labels.items()}
        found = {"accuracy": best == 1, **found, "mrr": 1 / best}

        means = {name: Ratio(values, np.ones(len(best))) for name, values in found.items()}
        means |= {} if self.leaves is None else self._distances(self.leaves, is_wrong=best != 1)
        return {name: self.of_fine_rows(ratio) for name, ratio in means.items()}

    def found_among(self, first: int) -> Ratio:
        row, ranks = self._true_ranks()
        return self.of_fine_rows(Ratio(np.bincount(row, ranks <= first, len(self.sizes)), np.ones(len(self.sizes))))

    def of_fine_rows(self, ratio: Ratio) -> Ratio:
        return Ratio(ratio.part * self.is_fine, ratio.whole * self.is_fine)

    def mean(self, ratio: Ratio) -> float | None:
        """None if no row is fine."""
        return float(ratio.at(self.weights)) if self.weights @ self.is_fine else None

    def confidence(self) -> float | None:
        return self.mean(self.of_fine_rows(Ratio(self.first_score, np.ones(len(self.first)))))

    def scores(self) -> dict[str, Any]:
        means = {name: self.mean(ratio) for name, ratio in self.by_row().items()}
        return dict.fromkeys(DISTANCES) | means | {"by_level": self._by_level()}

    def _true_ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the rank of each most specific true label."""
        row = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return row, np.where(self.is_stand_in[row], np.inf, self.ranks)

    def _distances(self, leaves: np.ndarray, is_wrong: np.ndarray) -> dict[str, Ratio]:
        """The height of the lowest ancestor that a label shares with the truth (Bertinetto et al., 2020)."""
        depths = self.hierarchy.depths
        heights = (graph_of(self.hierarchy, depths.device).max_below(depths) - depths).numpy()
        root_height = self.hierarchy.depth
        closeness = self.target.multiply(root_height - heights).tocsr()

        distinct, numbers = np.unique(np.column_stack([self.first, leaves]).clip(min=0), return_inverse=True)
        lineages = self.hierarchy.close(distinct[:, None].tolist())
        first, *ranked = (root_height - closeness.multiply(lineages[own]).max(1).toarray().ravel() for own in numbers.T)

        is_ranked = leaves >= 0
        distances = np.column_stack(ranked) * is_ranked
        at_ranks = (Ratio(distances[:, :k].sum(1), is_ranked[:, :k].sum(1)) for k in DISTANCE_RANKS)
        return dict(zip(DISTANCES, [Ratio(first * is_wrong, is_wrong), *at_ranks]))

    def _by_level(self) -> list[dict[str, Any]]:
        labels = len(self.hierarchy)
        level_of = scipy.sparse.csr_array(
            (np.ones(labels, bool), self.hierarchy.depths.numpy() - 1, np.arange(labels + 1))
        )
        hits = self.hierarchy.close(self.first[:, None].tolist()).multiply(self.target)
        reaching, right = (sets @ level_of for sets in (self.target, hits))
        accuracies = (self.weights @ right) / (self.weights @ reaching).clip(min=1e-12)

        levels = enumerate(zip(reaching.sum(0).tolist(), accuracies.tolist()), start=1)
        return [{"level": level, "rows": rows, "accuracy": accuracy} for level, (rows, accuracy) in levels if rows]


def written_counts(answers: scipy.sparse.csr_array, ranks: RankAccumulator) -> tuple[np.ndarray, ...]:
    """Each row's right, answered and true labels, of the most specific alone, as users write and read them.

    `answers` are closed sets: one for each row, or one for all.
    """
    answered = most_specific(answers, ranks.hierarchy)
    is_constant = answered.shape[0] == 1
    hits = (
        ranks.terminals @ answered.toarray()[0].astype(int)
        if is_constant
        else answered.multiply(ranks.terminals).sum(1)
    )
    return hits * ~ranks.is_stand_in, answered.sum(1), ranks.sizes + ranks.unknown - ranks.is_stand_in


def written_f1(answers: scipy.sparse.csr_array, ranks: RankAccumulator) -> Ratio:
    hits, answered, true = written_counts(answers, ranks)
    return ranks.of_fine_rows(Ratio(2 * hits, answered + true))


def coarse_rows(target: scipy.sparse.csr_array, hierarchy: Hierarchy, unknown: np.ndarray) -> np.ndarray:
    """Those that stop at an inner label, unless only because the model lacks the label below it."""
    return (most_specific(target, hierarchy) @ ~hierarchy.leaves.numpy()) & (unknown == 0)


def _hide_their_answer(
    entries: scipy.sparse.csr_array | None, target: scipy.sparse.csr_array, hierarchy: Hierarchy
) -> np.ndarray:
    """Any row with an unknown cell may. Where few others are left, only those are taken to that end right above one."""
    if entries is None:
        return np.zeros(target.shape[0], bool)

    has_unknown = entries.sum(1) > 0
    if (~has_unknown).mean() >= ENOUGH_KNOWN:
        return has_unknown
    ends_above = most_specific(target, hierarchy).multiply(parents_of(entries, hierarchy)).sum(1) > 0
    return ends_above | (has_unknown & (target.sum(1) == 0))


@kernel
def _ranks_at(scores: np.ndarray, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    ranks = np.full(len(rows), np.inf)
    for number in range(len(rows)):
        own = scores[rows[number]]
        index = indices[number]
        if own[index] >= 0:
            ranks[number] = 1 + (own[:index] >= own[index]).sum() + (own[index:] > own[index]).sum()

    return ranks

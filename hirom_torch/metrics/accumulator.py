"""Scores of label sets and of rankings, added up over batches, for training, `evaluate` and `diagnose`."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._util.devices import widest_float
from .._util.jit import kernel
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific
from . import functions as metrics

DEEPEST_RANK = 20


class ScoreAccumulator:
    """Sums per label, from which every score but average precision and calibration error follows.

    Attributes:
        rows: Their total weight.
        outcomes: Hits, false alarms and misses, of shape (3, labels).
        expected: The marginals of the labels left out and of those predicted, of shape (2, labels).
    """

    def __init__(self, labels: int, device: str | torch.device = "cpu") -> None:
        self.rows = torch.zeros((), dtype=widest_float(torch.device(device)), device=device)
        self.exact_rows = torch.zeros_like(self.rows)
        self.outcomes = self.rows.new_zeros(3, labels)
        self.expected = self.rows.new_zeros(2, labels)

    def add(
        self, marginals: Tensor, pred: Tensor, target: Tensor, columns: Tensor | None, weights: Tensor | None
    ) -> None:
        """For all labels, or for each row's `columns`."""
        labels = self.outcomes.shape[1]
        self.rows += len(pred) if weights is None else weights.sum()
        self.exact_rows += metrics.weighted((pred == target).all(1, keepdim=True), weights).sum()
        self.outcomes += metrics.count_outcomes(pred, target, columns, labels, weights)

        marginals = metrics.weighted(marginals, weights)
        self.expected += torch.stack([metrics.label_sums(marginals * on, columns, labels) for on in (~pred, pred)])

    def scores(self, miss: Tensor, false_alarm: Tensor) -> dict[str, float]:
        """At these prices of each label's two mistakes."""
        rows = float(self.rows) or 1.0
        outcomes = self.outcomes.cpu()
        left_out, predicted = self.expected.cpu().double()
        wrongly_predicted = outcomes[:2].sum(0) - predicted

        return outcome_scores(outcomes, rows, miss, false_alarm) | {
            "risk": float(left_out @ miss + wrongly_predicted @ false_alarm) / rows,
            "macro_f1": float(metrics.f1_of(outcomes).mean()),
            "exact_match": float(self.exact_rows) / rows,
        }


def outcome_scores(outcomes: Tensor, rows: float, miss: Tensor, false_alarm: Tensor) -> dict[str, float]:
    """The scores that need only each label's hits, false alarms and misses."""
    hits, false_alarms, misses = outcomes.double() / rows
    false_negative_cost = float(misses @ miss)
    false_positive_cost = float(false_alarms @ false_alarm)

    return {
        "hmc_loss": false_negative_cost + false_positive_cost,
        "false_negative_cost": false_negative_cost,
        "false_positive_cost": false_positive_cost,
        "precision": float(metrics.precision_of(outcomes)),
        "recall": float(metrics.recall_of(outcomes)),
        "micro_f1": float(metrics.f1_of(outcomes.sum(1))),
        "labels_per_row": float((hits + false_alarms).sum()),
    }


def where_known(values: Tensor, known: Tensor | None) -> Tensor:
    """Zero where the truth is unknown. With that in marginals, answers and target, those labels count in no score."""
    return values if known is None else values * known


class RankAccumulator:
    """Each row's first label and the rank of each of its most specific true labels. The scores follow from those.

    Ties go to the earlier label. A row without labels counts as wrong, and a label that the model does not know
    as missed.

    Args:
        target: The closed targets of all rows.
        unknown: How many labels each row lost because the model does not know them.
        weights: Of the rows, with a mean of 1.
    """

    def __init__(
        self,
        hierarchy: Hierarchy,
        target: scipy.sparse.csr_array,
        unknown: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> None:
        self.weights = np.ones(len(unknown)) if weights is None else weights
        self.hierarchy = hierarchy
        self.target = target
        self.endings = most_specific(target, hierarchy).sorted_indices()
        self.unknown = unknown
        self.rows = 0
        self.first = np.zeros(len(unknown), np.int64)
        self.ranks = np.full(self.endings.nnz, np.inf)

    def add(self, scores: Tensor, columns: Tensor | None, known: Tensor | None) -> None:
        """The next rows' scores, for all labels or for `columns`. A negative score ranks nowhere.

        `known` is False below the last known labels, under `unknown_below`.
        """
        rows = slice(self.rows, self.rows + len(scores))
        row, label = self.endings[rows].nonzero()
        places = label if columns is None else (columns.numpy()[row] == label[:, None]).argmax(1)
        ranks = _ranks_at(scores.numpy(), row, places)

        if known is not None:  # any label below the last known ones may be the true one
            order = np.lexsort((ranks, row))
            labelled, best = np.unique(row[order], return_index=True)
            ranks[order[best]] = np.minimum(ranks[order[best]], best_ranks(scores, ~known).numpy()[labelled])

        first = scores.argmax(1, keepdim=True)
        self.first[rows] = (first if columns is None else columns.gather(1, first))[:, 0].numpy()
        self.ranks[self.endings.indptr[rows.start] : self.endings.indptr[rows.stop]] = ranks
        self.rows += len(scores)

    def add_same_for_all(self, scores: Tensor) -> None:
        order = scores.argsort(descending=True, stable=True).numpy()
        self.first[:] = order[0]
        self.ranks = 1.0 + np.argsort(order)[self.endings.indices]

    def scores(self) -> dict[str, Any]:
        sizes = np.diff(self.endings.indptr)
        row = np.repeat(np.arange(len(sizes)), sizes)

        # What is left of a row's one unknown label is an ancestor, which is not the answer.
        ranks = np.where(((self.unknown > 0) & (sizes == 1))[row], np.inf, self.ranks)
        best = np.full(len(sizes), np.inf)
        np.minimum.at(best, row, ranks)

        def ndcg(k: int) -> float:
            ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[(sizes + self.unknown)[row].clip(max=k) - 1]
            return float(((ranks <= k) / np.log2(ranks + 1) / ideal) @ self.weights[row] / len(sizes))

        return {
            "accuracy": float(np.average(best == 1, weights=self.weights)),
            **{f"precision_at_{k}": float((ranks <= k) @ self.weights[row] / k / len(sizes)) for k in (1, 3, 5)},
            **{f"ndcg_at_{k}": ndcg(k) for k in (5, DEEPEST_RANK)},
            "mrr": float(np.average(1 / best, weights=self.weights)),
            "by_level": self._by_level(),
        }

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


def best_ranks(scores: Tensor, truth: Tensor) -> Tensor:
    """The place of each row's best true label, from 1; infinite if it has none."""
    values = scores.detach().numpy()
    best = np.where(truth.numpy(), values, -np.inf).argmax(1)
    ranks = _ranks_at(values, np.arange(len(values)), best, -np.inf)
    return torch.from_numpy(ranks).masked_fill(~truth.gather(1, torch.from_numpy(best)[:, None])[:, 0], torch.inf)


@kernel
def _ranks_at(scores: np.ndarray, rows: np.ndarray, places: np.ndarray, least: float = 0.0) -> np.ndarray:
    ranks = np.full(len(rows), np.inf)
    for number in range(len(rows)):
        own = scores[rows[number]]
        place = places[number]
        if own[place] >= least:
            ranks[number] = 1 + (own[:place] >= own[place]).sum() + (own[place:] > own[place]).sum()

    return ranks

"""Each row's share of a model's scores, from which they follow for any resampling of the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ..costs import PerLabel, confusions_of, prices
from ..decoding.predictions import UNRANKED, Predictions
from ..hierarchy import Hierarchy
from ..metrics.cafa import go_roots
from ..metrics.curves import PrecisionCurve
from ..metrics.functions import kept_labels
from .ranking import RankAccumulator, Ratio, written_f1
from .scores import CPU
from .scoring import PredictedBatch, PredictedRows, wholly_right

RANKING = ("accuracy", "ndcg_at_5", "mrr", "mistake_severity")
STEPS = 256  # of the precision curve under resampling. Its value on the rows themselves is exact.


class RowScores:
    """On the `common` labels, at their costs and at the `miss_cost`.

    Args:
        misses_unknown: Whether a label that the model lacks counts as missed. If another model may have it, it is
            just not among the common ones.

    Attributes:
        answers: With `target`, closed sets of those labels.
    """

    def __init__(
        self,
        scored: PredictedRows,
        decoding: dict[str, Any],
        common: Hierarchy,
        miss_cost: PerLabel,
        misses_unknown: bool,
    ) -> None:
        own = scored.model.hierarchy
        columns = np.array([own.index(name) for name in common.names])
        self.ids = scored.ids
        self.weights = scored.row_weights
        self.target = scored.target[:, columns].sorted_indices()

        is_same = common.has_same_labels(own)
        unknown = scored.labelled.unknown_per_row * misses_unknown
        entries = None if scored.labelled.unknown_entries is None else scored.labelled.unknown_entries[:, columns]
        ranks = RankAccumulator(common, self.target, unknown, self.weights, scored.unknown_below, entries)
        kept = kept_labels(common, go_roots(common))

        answers = []
        true_entries = []
        for rows, _, batch in scored.with_weights():
            answers.append(batch.predictions.as_sets(batch.decode(**decoding))[:, columns])
            predictions, marginals, target, _ = batch if is_same else _on_common(batch, columns, common)
            ranks.add(scored.rankable(predictions.specific, batch.predictions, rows), predictions.columns)

            is_true = target & predictions.at_candidates(kept)
            true_entries.append((rows.start + is_true.nonzero()[:, 0].numpy(), marginals[is_true].numpy()))

        self.answers = scipy.sparse.vstack(answers, "csr")
        self.hits = self.answers.multiply(self.target).tocsr()
        self.lacks_labels = unknown > 0
        self.is_right = wholly_right(self.answers, self.target, unknown)
        self.ratios = self._of_answers(common, miss_cost)
        if self.weights @ ranks.is_fine:
            self.ratios["written_f1"] = written_f1(self.answers, ranks)
            self.ratios |= {name: ratio for name, ratio in ranks.by_row().items() if name in RANKING}

        batches = (batch if is_same else _on_common(batch, columns, common) for batch in scored)
        entries = (batch.marginals * batch.predictions.at_candidates(kept) for batch in batches)
        true_rows, true_scores = map(np.concatenate, zip(*true_entries))
        self._count_entries(true_rows, true_scores, entries, int(kept.sum()))

    def at(self, row_weights: np.ndarray) -> dict[str, np.ndarray]:
        """Every score, for weights of shape (draws, rows)."""
        used = np.unique(self.hits.indices)  # the others score 0
        hits, sizes = (row_weights @ own[:, used] for own in (self.hits, 1.0 * self.answers + self.target))
        macro_f1 = (2 * hits / sizes.clip(min=1e-12)).sum(1) / self.hits.shape[1]

        micro_ap = self._rough_ap(row_weights) + self.exact_ap - self._rough_ap(self.weights[None])
        found = {name: ratio.at(row_weights) for name, ratio in self.ratios.items()}
        return found | {"macro_f1": macro_f1, "micro_ap": micro_ap}

    def _of_answers(self, common: Hierarchy, miss_cost: PerLabel) -> dict[str, Ratio]:
        miss, false_alarm = (price.numpy() for price in prices(common, CPU, miss_cost))
        losses = (self.target > self.hits) @ miss + (self.answers > self.hits) @ false_alarm
        if confusions := confusions_of(common, CPU):
            true, answered, costs = (part.numpy() for part in confusions)
            losses += self.target[:, true].multiply(self.answers[:, answered]) @ costs

        hits, predicted, true = (sets.sum(1) for sets in (self.hits, self.answers, self.target))
        each_row = np.ones(len(losses))
        return {
            "hmc_loss": Ratio(losses, each_row),
            "exact_match": Ratio(self.is_right, each_row),
            "micro_f1": Ratio(2 * hits, predicted + true),
            "precision": Ratio(hits, predicted),
            "recall": Ratio(hits, true),
        }

    def _count_entries(self, rows: np.ndarray, scores: np.ndarray, batches: Iterator[Any], labels: int) -> None:
        """For each row, its true cells and all its cells between each two steps, from the highest score down."""
        curve = PrecisionCurve(scores, self.weights[rows])
        steps = np.unique(np.append(np.sort(scores)[:: len(scores) // STEPS + 1], 0))[::-1]

        def by_step(rows: np.ndarray, scores: np.ndarray, count: int) -> scipy.sparse.csr_array:
            entries = (np.ones(len(rows)), (rows, np.searchsorted(-steps, -scores)))
            return scipy.sparse.csr_array(entries, (count, len(steps)))

        parts = []
        start = 0
        for marginals in batches:
            curve.count(marginals.numpy(), torch.from_numpy(self.weights[start : start + len(marginals)]))
            is_counted = marginals >= steps[max(0, len(steps) - 2)]
            parts.append(by_step(is_counted.nonzero()[:, 0].numpy(), marginals[is_counted].numpy(), len(marginals)))
            start += len(marginals)

        curve.reached[curve.thresholds == 0] = len(self.weights) * labels
        self.exact_ap = curve.average_precision()
        self.true_entries = by_step(rows, scores, len(self.weights))[:, :-1]
        self.all_entries = scipy.sparse.vstack(parts, "csr")[:, :-1]
        self.true_counts = np.bincount(rows, minlength=len(self.weights))

    def _rough_ap(self, row_weights: np.ndarray) -> np.ndarray:
        true = row_weights @ self.true_entries
        precisions = true.cumsum(1) / (row_weights @ self.all_entries).cumsum(1).clip(min=1e-12)
        return (true * precisions).sum(1) / (row_weights @ self.true_counts).clip(min=1e-12)


def _on_common(batch: PredictedBatch, columns: np.ndarray, common: Hierarchy) -> PredictedBatch:
    """In the same slots. A row that ends at any other label ends at its nearest ancestor among the common ones."""
    own = batch.predictions
    number = torch.full((len(own.hierarchy) + 1,), -1)
    number[columns] = torch.arange(len(columns))

    parents = torch.from_numpy(np.append(own.hierarchy.structure.main_parent, -1)).long()
    nearest = own.at_candidates(torch.arange(len(own.hierarchy))).expand_as(own.marginals)
    indices = nearest if own.columns is None else own.columns
    labels = number[indices]
    while (is_other := (number[nearest] < 0) & (nearest >= 0)).any():
        nearest = torch.where(is_other, parents[nearest], nearest)

    in_order, order = indices.sort(1)
    ends_at = order.gather(
        1, torch.searchsorted(in_order.contiguous(), nearest.contiguous()).clamp(max=order.shape[1] - 1)
    )
    specific = torch.zeros_like(own.marginals).scatter_add(1, ends_at, own.specific.clamp(min=0) * (nearest >= 0))

    is_common = labels >= 0
    specific = torch.minimum(specific, own.marginals).where(is_common & (own.specific >= 0), UNRANKED)
    predictions = Predictions(common, marginals=own.marginals, specific=specific, columns=labels)
    return PredictedBatch(predictions, batch.marginals * is_common, batch.target & is_common, batch.known)

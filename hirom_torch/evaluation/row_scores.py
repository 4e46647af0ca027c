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
from .ranking import RankAccumulator
from .scoring import PredictedBatch, PredictedRows
from .truth import CPU, Ratio, Sets

RANKING = ("accuracy", "ndcg_at_5", "mrr", "mistake_severity")
STEPS = 256  # of the precision curve under resampling. Its value on the rows themselves is exact.


class RowScores:
    """On the `common` labels, at their costs and at the `miss_cost`."""

    def __init__(self, scored: PredictedRows, decoding: dict[str, Any], common: Hierarchy, miss_cost: PerLabel) -> None:
        own = scored.model.hierarchy
        columns = np.array([own.index(name) for name in common.names])
        is_same = common.has_same_labels(own)
        self.truth = truth = scored.truth.on(common, columns)
        self.kept = kept_labels(common, go_roots(common))

        def on_common(batch: PredictedBatch) -> PredictedBatch:
            return batch if is_same else _on_common(batch, columns, common)

        ranks = RankAccumulator(truth)
        answers, true_entries = [], []
        for batch in scored:
            answers.append(batch.predictions.as_sets(batch.decode(**decoding))[:, columns])
            predictions, marginals, target, _, rows, _ = on_common(batch)
            ranks.add(predictions, rows)

            is_true = target & predictions.at_candidates(self.kept)
            true_entries.append((rows.start + is_true.nonzero()[:, 0].numpy(), marginals[is_true].numpy()))

        self.answers = scipy.sparse.vstack(answers, "csr")
        self.hits = self.answers.multiply(truth.target).tocsr()
        self.ratios = self._of_answers(common, miss_cost)
        if truth.weights @ truth.is_fine:
            self.ratios["written_f1"] = truth.written_f1(self.answers)
            self.ratios |= {name: ratio for name, ratio in ranks.by_row().items() if name in RANKING}

        true_rows, true_scores = map(np.concatenate, zip(*true_entries))
        self._count_entries(true_rows, true_scores, map(on_common, scored))

    def at(self, row_weights: np.ndarray) -> dict[str, np.ndarray]:
        """Every score, for weights of shape (draws, rows)."""
        used = np.unique(self.hits.indices)  # the others score 0
        hits, sizes = (row_weights @ own[:, used] for own in (self.hits, 1.0 * self.answers + self.truth.target))
        macro_f1 = (2 * hits / sizes.clip(min=1e-12)).sum(1) / self.hits.shape[1]

        micro_ap = self._rough_ap(row_weights) + self.exact_ap - self._rough_ap(self.truth.weights[None])
        found = {name: ratio.at(row_weights) for name, ratio in self.ratios.items()}
        return found | {"macro_f1": macro_f1, "micro_ap": micro_ap}

    def _of_answers(self, common: Hierarchy, miss_cost: PerLabel) -> dict[str, Ratio]:
        target = self.truth.target
        miss, false_alarm = (price.numpy() for price in prices(common, CPU, miss_cost))
        losses = (target > self.hits) @ miss + (self.answers > self.hits) @ false_alarm
        if confusions := confusions_of(common, CPU):
            true, answered, costs = (part.numpy() for part in confusions)
            losses += target[:, true].multiply(self.answers[:, answered]) @ costs

        hits, predicted, true = (sets.sum(1) for sets in (self.hits, self.answers, target))
        each_row = np.ones(len(losses))
        return {
            "hmc_loss": Ratio(losses, each_row),
            "exact_match": Ratio(self.truth.wholly_right(self.answers), each_row),
            "micro_f1": Ratio(2 * hits, predicted + true),
            "precision": Ratio(hits, predicted),
            "recall": Ratio(hits, true),
        }

    def _count_entries(self, rows: np.ndarray, scores: np.ndarray, batches: Iterator[PredictedBatch]) -> None:
        """For each row, its true cells and all its cells between each two steps, from the highest score down."""
        count = len(self.truth.weights)
        curve = PrecisionCurve(scores, self.truth.weights[rows])
        steps = np.unique(np.append(np.sort(scores)[:: len(scores) // STEPS + 1], 0))[::-1]

        def by_step(rows: np.ndarray, scores: np.ndarray, count: int) -> Sets:
            entries = (np.ones(len(rows)), (rows, np.searchsorted(-steps, -scores)))
            return scipy.sparse.csr_array(entries, (count, len(steps)))[:, :-1]

        parts = []
        for batch in batches:
            marginals = (batch.marginals * batch.predictions.at_candidates(self.kept)).numpy()
            curve.count(marginals, batch.weights)
            is_counted = marginals >= steps[max(0, len(steps) - 2)]
            parts.append(by_step(is_counted.nonzero()[0], marginals[is_counted], len(marginals)))

        curve.reached[curve.thresholds == 0] = count * int(self.kept.sum())
        self.exact_ap = curve.average_precision()
        self.true_entries = by_step(rows, scores, count)
        self.all_entries = scipy.sparse.vstack(parts, "csr")
        self.true_counts = np.bincount(rows, minlength=count)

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
    labels = number[own.labels]
    while (is_other := (number[nearest] < 0) & (nearest >= 0)).any():
        nearest = torch.where(is_other, parents[nearest], nearest)

    in_order, order = own.labels.sort(1)
    places = torch.searchsorted(in_order.contiguous(), nearest.contiguous())
    ends_at = order.gather(1, places.clamp(max=order.shape[1] - 1))
    specific = torch.zeros_like(own.marginals).scatter_add(1, ends_at, own.specific.clamp(min=0) * (nearest >= 0))

    is_common = labels >= 0
    specific = torch.minimum(specific, own.marginals).where(is_common & (own.specific >= 0), UNRANKED)
    predictions = Predictions(common, marginals=own.marginals, specific=specific, columns=labels)
    return PredictedBatch(predictions, batch.marginals * is_common, batch.target & is_common, *batch[3:])

"""A model's scores on labelled rows, beside those of a baseline that ignores the features."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..costs import ConfusionCosts, PerLabel, confusions_of, prices
from ..decoding.predictions import Predictions
from ..functional import balance
from ..metrics import functions as metrics
from ..metrics.accumulator import ScoreAccumulator
from ..metrics.cafa import CafaAccumulator, go_roots
from ..metrics.curves import LevelCurves
from ..model import HierarchicalClassifier, require_model
from .baseline import blind_prediction, blind_ranking_of, known_weights, right_for_all
from .ranking import written_f1
from .scoring import Labelled, PredictedBatch, PredictedRows, wholly_right, without_seen

CPU = torch.device("cpu")


def evaluate(
    model: HierarchicalClassifier,
    rows: Labelled,
    miss_cost: PerLabel | str | None = None,
    max_labels: int | None = None,
    rule: str | None = None,
    *,
    costs: PerLabel | None = None,
    confusion_costs: ConfusionCosts | None = None,
    ignore: Iterable[str] | None = None,
    batch_size: int | None = None,
    include_seen: bool = False,
) -> dict[str, Any]:
    """A model's scores, with those of its training rows' label frequencies under `baseline`.

    Args:
        model: What to score. If it takes an inner label for "unknown below", those labels count in no score.
        rows: What `read_data` or `make_rows` returns, or any iterable of `(inputs, target)` batches.
            Rows count by their weights, and cells that are not known count in no score.
        miss_cost: As in `model.decode`.
        max_labels: As in `model.decode`.
        rule: As in `model.decode`.
        costs: As in `model.decode`.
        confusion_costs: As in `model.decode`. They are a part of `hmc_loss`, and `confusion_cost` is that part.
        ignore: The labels to leave out of average precision. Default: the three top Gene Ontology terms.
        batch_size: Rows to predict at a time, unless they come in batches.
        include_seen: Whether to score the model's own training rows too, which flatters it. Otherwise they are left
            out where there are far more of them than chance explains, and `seen_rows` counts them.

    Returns:
        Scores by name. `risk` is the HMC-loss that the model expected. It allows for `model.excess`, which
        `hr.risk` and `risk_of_marginals` do not. `accuracy`, `by_level`, `precision_at_K`, `ndcg_at_K` and `mrr` judge
        `model.rank`, whatever the rule: `accuracy` is how often its first label is right, and `confidence` is that
        label's mean probability. `exact_match` is how often the whole answer is right, which it never is for a row with
        a label that the model lacks. `written_f1` is the F1 of the most specific labels alone. `balanced_hmc_loss` is
        for the rule `hirom` at the balanced miss cost, without the model's own costs, and so can be compared between
        models. `mistake_severity` and
        `distance_at_K` are None unless each row has one path. Under `unknown_below`, the `coarse_rows` that stop at an
        inner label count in `by_level`, but not in `written_f1` or the other scores of the ranking, which are None
        if no `ranked_rows` are left. Rows with unknown cells are left out of those too, unless few others remain.

    >>> scores = hr.evaluate(model, hr.make_rows(new_texts, new_paths))
    >>> scores["accuracy"], round(scores["baseline"]["accuracy"], 1)
    (1.0, 0.3)
    """
    require_model(model)
    decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(miss_cost, rule), "rule": rule or model.rule}
    decoding |= {"max_labels": max_labels, "costs": costs, "confusion_costs": confusion_costs}
    ignored = go_roots(model.hierarchy) if ignore is None else list(ignore)

    # A bad option fails before the long work.
    model.decode(torch.zeros(0, len(model.hierarchy)), **decoding)
    metrics.kept_labels(model.hierarchy, ignored)

    rows, seen = (rows, 0) if include_seen else without_seen(model, rows)
    widest = dict(decoding)
    if isinstance(decoding["miss_cost"], float):
        widest["miss_cost"] = max(decoding["miss_cost"], model.miss_costs.get("balanced", 0.0))
    scored = PredictedRows(model, rows, batch_size=batch_size, **widest)

    scores = scores_of(scored, decoding, ignored, also_at=_balanced(scored))
    return scores | {"seen_rows": seen}


def scores_of(
    scored: PredictedRows, decoding: dict[str, Any], ignored: list[str], also_at: float | None = None
) -> dict[str, Any]:
    """`also_at` is the miss cost for `balanced_hmc_loss`."""
    model = scored.model
    hierarchy = model.hierarchy
    levels = hierarchy.depths * metrics.kept_labels(hierarchy, ignored)
    card, blind = (Scorecard(scored, decoding, also_at) for _ in range(2))

    true_entries = []
    for rows, weights, batch in scored.with_weights():
        card.add(batch, rows, weights)
        true_entries.append(_true_entries(batch, levels, card.weights[rows]))

    curves = LevelCurves(levels, *map(np.concatenate, zip(*true_entries)))
    blind_ranking = blind_ranking_of(model)
    for rows, weights, (predictions, marginals, *_) in scored.with_weights():
        curves.count(marginals, predictions.at_candidates(levels), weights)
        card.ranks.add(scored.rankable(predictions.specific, predictions, rows), predictions.columns)
        if scored.labelled.unknown_entries is not None:
            everywhere = Predictions(hierarchy, specific=blind_ranking.expand(len(marginals), -1))
            blind.ranks.add(scored.rankable(everywhere.specific, everywhere, rows), None)

    curves.count_unlisted(len(scored))
    if not blind.ranks.rows:
        blind.ranks.add_same_for_all(blind_ranking)

    card.bins[1, 0] += scored.unlisted.sum() * len(scored)
    scores = card.scores(curves)
    return {
        "rows": len(scored),
        "miss_cost": decoding["miss_cost"] if isinstance(decoding["miss_cost"], float) else None,
        "rule": decoding["rule"],
        **scores,
        "risk": max(0.0, scores["risk"] + card.risk_of_excess()),
        "risk_of_marginals": scores["risk"],
        "confidence": card.ranks.confidence(),
        "ranked_rows": int(card.ranks.is_fine.sum()),
        "coarse_rows": int(card.ranks.is_coarse.sum()),
        "balanced_miss_cost": also_at,
        "baseline": blind.scores(blind.add_label_frequencies(levels)) if model.training_rows else None,
        "ignored_in_micro_ap": ignored,
        "unknown_labels": len(scored.labelled.unknown),
        "unknown_label_uses": scored.labelled.unknown.total(),
    }


class Scorecard:
    """The sums behind every score of one way to answer the rows, at its own miss cost and perhaps at the balanced."""

    def __init__(self, scored: PredictedRows, decoding: dict[str, Any], balanced: float | None) -> None:
        hierarchy = scored.model.hierarchy
        self.scored = scored
        self.weights = scored.row_weights

        self.decodings = [decoding]
        self.prices = [prices(hierarchy, CPU, decoding["miss_cost"], decoding.get("costs"))]
        if balanced:  # without the model's own costs, so that it can be compared between models
            waived = dict.fromkeys(hierarchy.confusion_costs, 0.0) | dict(decoding.get("confusion_costs") or {})
            self.decodings.append(
                decoding | {"miss_cost": balanced, "rule": "hirom", "confusion_costs": waived or None}
            )
            plain = hierarchy.replace(costs=None) if hierarchy.own_costs else hierarchy
            self.prices.append(prices(plain, CPU, balanced, decoding.get("costs")))

        confusions = (confusions_of(hierarchy, CPU, own.get("confusion_costs")) for own in self.decodings)
        self.sums = [ScoreAccumulator(len(hierarchy), CPU, own) for own in confusions]

        self.is_right: list[np.ndarray] = []
        self.answers: list[scipy.sparse.csr_array] = []
        self.bins = torch.zeros(3, metrics.CALIBRATION_BINS, dtype=torch.float64)
        self.cafa = CafaAccumulator(hierarchy)
        self.ranks = scored.rank_accumulator()

    def add(self, batch: PredictedBatch, rows: slice, weights: Tensor | None) -> None:
        predictions, marginals, target, _ = batch
        preds = [batch.decode(**decoding) for decoding in self.decodings]
        for sums, pred in zip(self.sums, preds):
            sums.add(marginals, pred, target, predictions.columns, weights)

        self.answers.append(predictions.as_sets(preds[0]))
        unknown = self.scored.labelled.unknown_per_row[rows]
        self.is_right.append(wholly_right(self.answers[-1], self.scored.target[rows], unknown))
        self.cafa.add(marginals, target, predictions.columns, weights)
        self.bins += metrics.reliability_bins(marginals, target, weights)

    def add_label_frequencies(self, levels: Tensor) -> LevelCurves:
        """The feature-blind baseline. Every row gets the same answer, so the label counts are enough."""
        scored = self.scored
        positives = torch.from_numpy(self.weights @ scored.target)
        known = known_weights(scored, self.weights)
        preds = []
        for sums, decoding in zip(self.sums, self.decodings):
            frequencies, pred = blind_prediction(scored.model, **decoding)
            sums.add_same_for_all(frequencies, pred, positives, known, len(scored), 0)
            preds.append(pred)

        self.is_right.append(right_for_all(preds[0], scored))
        self.answers.append(scipy.sparse.csr_array(preds[0][None].numpy()))
        self.cafa.add_same_for_all(frequencies, scored.target, self.weights)
        self.bins.index_add_(1, metrics.bin_of(frequencies), torch.stack([known, known * frequencies, positives]))

        is_true = positives > 0
        curves = LevelCurves(levels, *(own[is_true].numpy() for own in (levels, frequencies, positives)))
        curves.count_same_for_all(frequencies, known)
        return curves

    def scores(self, curves: LevelCurves) -> dict[str, Any]:
        own, *balanced = (sums.scores(*price) for sums, price in zip(self.sums, self.prices))
        ranking = self.ranks.scores()

        f1 = metrics.f1_of(self.sums[0].outcomes)
        depths = self.scored.model.hierarchy.depths
        for level in ranking["by_level"]:
            level["macro_f1"] = float(f1[depths == level["level"]].mean())
            level["micro_ap"] = curves.average_precision(level["level"])

        return (
            own
            | ranking
            | {
                "balanced_hmc_loss": balanced[0]["hmc_loss"] if balanced else None,
                "exact_match": float(np.average(np.concatenate(self.is_right), weights=self.weights)),
                "written_f1": self.ranks.mean(written_f1(scipy.sparse.vstack(self.answers, "csr"), self.ranks)),
                "micro_ap": curves.average_precision(),
                "calibration_error": float(metrics.calibration_error_of(self.bins)),
                "fmax": self.cafa.fmax(),
            }
        )

    def risk_of_excess(self) -> float:
        miss, false_alarm = self.prices[0]
        predicted = self.sums[0].outcomes[:2].sum(0) / self.sums[0].rows
        excess = self.scored.model.excess.cpu().double() @ ((1 - predicted) * miss - predicted * false_alarm)
        return float(excess + (self.scored.unlisted * miss).sum())


def _balanced(scored: PredictedRows) -> float:
    """A model that was never told its training rows takes that of these rows."""
    of_these = balance(scored.target.nnz, len(scored) * len(scored.model.hierarchy))
    return scored.model.miss_costs.get("balanced", of_these)


def _true_entries(batch: PredictedBatch, levels: Tensor, row_weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The level, the marginal and the weight of each."""
    levels = batch.predictions.at_candidates(levels).expand_as(batch.target)
    weights = row_weights.repeat(batch.target.sum(1).numpy())
    return levels[batch.target].numpy(), batch.marginals[batch.target].numpy(), weights

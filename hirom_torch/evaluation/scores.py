"""A model's scores on labelled rows, beside those of a baseline that ignores the features."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..costs import ConfusionCosts, PerLabel, confusions_of, prices
from ..functional import balance
from ..metrics import functions as metrics
from ..metrics.accumulator import ScoreAccumulator
from ..metrics.cafa import CafaAccumulator, go_roots
from ..metrics.curves import LevelCurves, true_cells
from ..model import HierarchicalClassifier, require_model
from ..targets import sparse_rows
from .baseline import blind_prediction, blind_ranking_of
from .ranking import RankAccumulator
from .scoring import Labelled, PredictedRows, without_seen
from .truth import CPU, Sets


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

    # A model that was never told its training rows takes that of these rows.
    balanced = model.miss_costs.get("balanced", balance(scored.target.nnz, len(scored) * len(model.hierarchy)))
    return scores_of(scored, decoding, ignored, balanced) | {"seen_rows": seen}


def scores_of(
    scored: PredictedRows, decoding: dict[str, Any], ignored: list[str], also_at: float | None = None
) -> dict[str, Any]:
    """`also_at` is the miss cost for `balanced_hmc_loss`."""
    model, truth = scored.model, scored.truth
    levels = model.hierarchy.depths * metrics.kept_labels(model.hierarchy, ignored)
    card = Scorecard(scored, decoding, also_at)
    scores = card.of_model(levels)

    # What the marginals leave out: the product's shortfall on a DAG, and the labels that were not listed.
    miss, false_alarm = card.prices[0]
    predicted = card.sums[0].outcomes[:2].sum(0) / card.sums[0].rows
    excess = model.excess.cpu().double() @ ((1 - predicted) * miss - predicted * false_alarm)
    return {
        "rows": len(scored),
        "miss_cost": decoding["miss_cost"] if isinstance(decoding["miss_cost"], float) else None,
        "rule": decoding["rule"],
        **scores,
        "risk": max(0.0, scores["risk"] + float(excess + (scored.unlisted * miss).sum())),
        "risk_of_marginals": scores["risk"],
        "confidence": truth.mean(truth.of_fine_rows(card.ranks.first_score)),
        "ranked_rows": int(truth.is_fine.sum()),
        "coarse_rows": int(truth.is_coarse.sum()),
        "balanced_miss_cost": also_at,
        "baseline": Scorecard(scored, decoding, also_at).of_baseline(levels) if model.training_rows else None,
        "ignored_in_micro_ap": ignored,
        "unknown_labels": len(scored.labelled.unknown),
        "unknown_label_uses": scored.labelled.unknown.total(),
    }


class Scorecard:
    """The sums behind every score of one way to answer the rows, at its own miss cost and perhaps at the balanced."""

    def __init__(self, scored: PredictedRows, decoding: dict[str, Any], balanced: float | None) -> None:
        hierarchy = scored.model.hierarchy
        self.scored = scored
        self.truth = scored.truth

        self.decodings = [decoding]
        self.prices = [prices(hierarchy, CPU, decoding["miss_cost"], decoding.get("costs"))]
        if balanced:  # without the model's own costs, so that it can be compared between models
            waived = dict.fromkeys(hierarchy.confusion_costs, 0.0) | dict(decoding.get("confusion_costs") or {})
            self.decodings += [decoding | {"miss_cost": balanced, "rule": "hirom", "confusion_costs": waived or None}]
            plain = hierarchy.replace(costs=None) if hierarchy.own_costs else hierarchy
            self.prices.append(prices(plain, CPU, balanced, decoding.get("costs")))

        confusions = (confusions_of(hierarchy, CPU, own.get("confusion_costs")) for own in self.decodings)
        self.sums = [ScoreAccumulator(len(hierarchy), CPU, own) for own in confusions]
        self.cafa = CafaAccumulator(hierarchy)
        self.ranks = RankAccumulator(self.truth)

    def of_model(self, levels: Tensor) -> dict[str, Any]:
        """In two passes, as exact average precision needs. `levels` is 0 for the labels that it leaves out."""
        scored = self.scored
        bins = torch.zeros(2, metrics.CALIBRATION_BINS, dtype=torch.float64)
        answers, true = [], []
        for batch in scored:
            predictions, marginals, target, _, rows, weights = batch
            preds = [batch.decode(**decoding) for decoding in self.decodings]
            for sums, pred in zip(self.sums, preds):
                sums.add(marginals, pred, target, predictions.columns, weights)

            self.ranks.add(predictions, rows)
            self.cafa.add(marginals, target, predictions.columns, weights)
            bins += metrics.reliability_bins(marginals, target, weights)
            answers.append(predictions.as_sets(preds[0]))
            true.append((levels[predictions.labels[target]], *true_cells(marginals, target, scored.weights[rows])))

        curves = LevelCurves(levels, *map(np.concatenate, zip(*true)))
        for batch in scored:
            curves.count(batch.marginals, batch.predictions.at_candidates(levels), batch.weights)
        curves.count_unlisted(len(scored))
        bins[0, 0] += scored.unlisted.sum() * len(scored)

        given = scipy.sparse.vstack(answers, "csr")
        return self._scores(given, self.truth.wholly_right(given), curves, bins)

    def of_baseline(self, levels: Tensor) -> dict[str, Any]:
        """Every row gets the same answer, so the label counts are enough."""
        model, truth = self.scored.model, self.truth
        positives, known = truth.label_weights
        answers = [blind_prediction(model, **decoding) for decoding in self.decodings]
        for sums, (frequencies, pred) in zip(self.sums, answers):
            sums.add_same_for_all(frequencies, pred, positives, known, len(self.scored))

        frequencies, pred = answers[0]
        self.ranks.add_same_for_all(blind_ranking_of(model))
        self.cafa.add_same_for_all(frequencies, truth.target, truth.weights)
        bins = metrics.reliability_bins(frequencies[:, None], (positives / known.clamp(min=1e-12))[:, None], known)

        curves = LevelCurves(levels, *(own[positives > 0].numpy() for own in (levels, frequencies, positives)))
        curves.count_same_for_all(frequencies, known)
        return self._scores(sparse_rows(pred), truth.right_for_all(pred.numpy()), curves, bins)

    def _scores(self, answers: Sets, is_right: np.ndarray, curves: LevelCurves, bins: Tensor) -> dict[str, Any]:
        own, *balanced = (sums.scores(*price) for sums, price in zip(self.sums, self.prices))
        ranking = self.ranks.scores()
        precisions = {level: curve.average_precision() for level, curve in curves.items()}

        f1 = metrics.f1_of(self.sums[0].outcomes)
        for level in ranking["by_level"]:
            level["macro_f1"] = float(f1[self.truth.hierarchy.depths == level["level"]].mean())
            level["micro_ap"] = precisions.get(level["level"])

        return {
            **own,
            **ranking,
            "balanced_hmc_loss": balanced[0]["hmc_loss"] if balanced else None,
            "exact_match": float(np.average(is_right, weights=self.truth.weights)),
            "written_f1": self.truth.mean(self.truth.written_f1(answers)),
            "micro_ap": precisions[0],
            "calibration_error": float(metrics.calibration_error_of(bins)),
            "fmax": self.cafa.fmax(),
        }

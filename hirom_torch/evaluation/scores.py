"""A model's scores on labelled rows, beside those of a baseline that ignores the features."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..costs import PerLabel, prices
from ..decoding import decode_marginals
from ..decoding.predictions import UNRANKED
from ..decoding.single_path import never_empty
from ..functional import marginals as marginals_of
from ..hierarchy.passes import graph_of
from ..inference.predictor import BATCH_CELLS
from ..metrics import functions as metrics
from ..metrics.accumulator import RankAccumulator, ScoreAccumulator
from ..metrics.cafa import CafaAccumulator, go_roots
from ..model import HierarchicalClassifier, require_model
from .scoring import Labelled, Scored, ScoredBatch, without_seen

Prices = tuple[Tensor, Tensor]


def evaluate(
    model: HierarchicalClassifier,
    rows: Labelled,
    miss_cost: PerLabel | str | None = None,
    max_labels: int | None = None,
    rule: str | None = None,
    *,
    costs: PerLabel | None = None,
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
        ignore: The labels to leave out of average precision. Default: the three top Gene Ontology terms.
        batch_size: Rows to predict at a time, unless they come in batches.
        include_seen: Whether to score the model's own training rows too, which flatters it. Otherwise they are left
            out where there are far more of them than chance explains, and `seen_rows` counts them.

    Returns:
        Scores by name. `risk` is the HMC-loss that the model expected. It allows for `model.excess`, which
        `hr.risk` and `risk_of_marginals` do not. `accuracy`, `by_level`, `precision_at_K`, `ndcg_at_K` and `mrr` judge
        `model.rank`, whatever the rule: `accuracy` is how often its first label is right, and `confidence` is that
        label's mean probability. `exact_match` is how often the whole answer is right.

    >>> scores = hr.evaluate(model, hr.make_rows(new_texts, new_paths))
    >>> scores["accuracy"], round(scores["baseline"]["accuracy"], 1)
    (1.0, 0.3)
    """
    require_model(model)
    decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(miss_cost), "rule": rule or model.rule}
    decoding |= {"max_labels": max_labels, "costs": costs}
    ignored = go_roots(model.hierarchy) if ignore is None else list(ignore)

    # A bad option fails before the long work.
    model.decode(torch.zeros(0, len(model.hierarchy)), **decoding)
    metrics.kept_labels(model.hierarchy, ignored)

    rows, seen = (rows, 0) if include_seen else without_seen(model, rows)
    return scores_of(Scored(model, rows, batch_size=batch_size, **decoding), decoding, ignored) | {"seen_rows": seen}


def scores_of(scored: Scored, decoding: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    model = scored.model
    hierarchy = model.hierarchy
    miss_cost = decoding["miss_cost"]
    price = prices(hierarchy, torch.device("cpu"), miss_cost, decoding.get("costs"))
    kept = metrics.kept_labels(hierarchy, ignored)

    all_weights = np.ones(len(scored)) if scored.weights is None else scored.weights

    sums = ScoreAccumulator(len(hierarchy))
    bins = torch.zeros(3, metrics.CALIBRATION_BINS, dtype=torch.float64)
    cafa = CafaAccumulator(hierarchy)
    true_scores = []
    true_weights = []
    for rows, weights, batch in _with_weights(scored):
        predictions, marginals, target, _ = batch
        sums.add(marginals, batch.decode(**decoding), target, predictions.columns, weights)
        cafa.add(marginals, target, predictions.columns, weights)
        bins += metrics.reliability_bins(marginals, target, weights)

        is_counted = (target & predictions.in_places(kept)).numpy()
        true_scores.append(marginals.numpy()[is_counted])
        true_weights.append(all_weights[rows].repeat(is_counted.sum(1)))

    curve = metrics.PrecisionCurve(np.concatenate(true_scores), np.concatenate(true_weights))
    ranks, blind_ranks = (
        RankAccumulator(hierarchy, scored.target, scored.feed.unknown_per_row, all_weights) for _ in range(2)
    )
    blind_ranking = _blind_ranking(model)
    confidence = 0.0
    for rows, weights, (predictions, marginals, _, known) in _with_weights(scored):
        curve.count((marginals * predictions.in_places(kept)).numpy(), weights)
        confidence += float(predictions.specific.amax(1).numpy() @ all_weights[rows])

        above_stops = scored.known_above_stops(predictions, scored.target[rows])
        ranks.add(_rankable(predictions.specific, known, above_stops), predictions.columns, above_stops)
        if known is not None:
            blind = predictions.in_places(blind_ranking).expand_as(marginals)
            blind_ranks.add(_rankable(blind, known, above_stops), predictions.columns, above_stops)

    curve.reached[curve.thresholds == 0] = len(scored) * int(kept.sum())  # also the labels that were not listed
    if not blind_ranks.rows:
        blind_ranks.add_same_for_all(blind_ranking)

    scores = _all_scores(sums, curve, bins, price)
    return {
        "rows": len(scored),
        "miss_cost": miss_cost if isinstance(miss_cost, float) else None,
        "rule": decoding["rule"],
        **scores,
        "risk": max(0.0, scores["risk"] + _risk_of_excess(model, sums, price)),
        "risk_of_marginals": scores["risk"],
        "fmax": cafa.fmax(),
        **ranks.scores(),
        "confidence": confidence / len(scored),
        "baseline": _baseline(scored, all_weights, kept, price, decoding) | blind_ranks.scores()
        if model.training_rows
        else None,
        "ignored_in_micro_ap": ignored,
        "unknown_labels": len(scored.feed.unknown),
        "unknown_label_uses": scored.feed.unknown.total(),
    }


def _with_weights(scored: Scored) -> Iterator[tuple[slice, Tensor | None, ScoredBatch]]:
    """Each batch after its rows and their weights."""
    start = 0
    for batch in scored:
        rows = slice(start, start + len(batch.target))
        yield rows, None if scored.weights is None else torch.from_numpy(scored.weights[rows]), batch
        start = rows.stop


def _rankable(scores: Tensor, known: Tensor | None, above_stops: Tensor | None) -> Tensor:
    """A label that is marked as not known is passed over."""
    if known is None:
        return scores
    return scores.masked_fill(~known if above_stops is None else ~known & above_stops, UNRANKED)


def blind_prediction(model: HierarchicalClassifier, rule: str = "hirom", **options: Any) -> tuple[Tensor, Tensor]:
    """The label frequencies of the training rows, and the one label set that they decode to."""
    positives, eligible = model.label_counts.cpu().double()
    rates = positives / eligible.clamp(min=1)

    # A share of all rows would count the rows in which a label is unknown against it.
    frequencies = marginals_of(rates, model.hierarchy) if model.unknown_below else positives / model.training_rows

    if rule in ("hirom", "non_empty"):
        pred = decode_marginals(frequencies, model.hierarchy, **options)
        top_labels = int(model.hierarchy.structure.level_start[1])
        is_filled = rule == "non_empty" and options.get("max_labels") != 0
        return frequencies, never_empty(pred, frequencies, top_labels) if is_filled else pred
    return frequencies, model.decode(rates, rule=rule, **options)


def _blind_ranking(model: HierarchicalClassifier) -> Tensor:
    """By the training rows that surely ended at each label: those that its children cannot account for."""
    positives = model.label_counts[0].cpu().double()
    graph = graph_of(model.hierarchy, torch.device("cpu"))
    return positives.index_add(0, graph.edge_parent, -positives[graph.edge_child]).clamp(min=0)


def _all_scores(sums: ScoreAccumulator, curve: metrics.PrecisionCurve, bins: Tensor, price: Prices) -> dict[str, float]:
    return sums.scores(*price) | {
        "micro_ap": curve.average_precision(),
        "calibration_error": float(metrics.calibration_error_of(bins)),
    }


def _risk_of_excess(model: HierarchicalClassifier, sums: ScoreAccumulator, price: Prices) -> float:
    miss, false_alarm = price
    predicted = sums.outcomes[:2].sum(0) / sums.rows
    return float(model.excess.cpu().double() @ ((1 - predicted) * miss - predicted * false_alarm))


def _baseline(
    scored: Scored, weights: np.ndarray, kept: Tensor, price: Prices, decoding: dict[str, Any]
) -> dict[str, float]:
    """Every row gets the same answer, so the label counts are enough."""
    model = scored.model
    frequencies, pred = blind_prediction(model, **decoding)
    positives = torch.from_numpy(weights @ scored.target)
    known, exact_rows = _known_and_exact(pred, scored, weights)

    sums = ScoreAccumulator(len(pred))
    sums.rows += len(scored)
    sums.exact_rows += exact_rows
    sums.outcomes += metrics.constant_outcomes(pred, positives, known)
    sums.expected += known * torch.stack([frequencies * ~pred, frequencies * pred])

    bins = torch.zeros(3, metrics.CALIBRATION_BINS, dtype=torch.float64)
    bins.index_add_(1, metrics.bin_of(frequencies), torch.stack([known, known * frequencies, positives]))

    is_true = kept & (positives > 0)
    curve = metrics.PrecisionCurve(frequencies[is_true].numpy(), positives[is_true].numpy())
    curve.count_repeated(frequencies[kept].numpy(), known[kept].numpy())

    cafa = CafaAccumulator(model.hierarchy)
    cafa.add_same_for_all(frequencies, scored.target, weights)
    return _all_scores(sums, curve, bins, price) | {"fmax": cafa.fmax()}


def _known_and_exact(pred: Tensor, scored: Scored, weights: np.ndarray) -> tuple[Tensor, float]:
    """The weight of the rows in which each label is known, and of those for which `pred` is wholly right."""
    unknown = scored.feed.unknown_cells
    if not scored.model.unknown_below and unknown is None:
        agreement = scored.target @ np.where(pred.numpy(), 1, -1)
        return torch.full(pred.shape, weights.sum(), dtype=torch.float64), weights @ (agreement == int(pred.sum()))

    graph = graph_of(scored.model.hierarchy, torch.device("cpu"))
    size = max(1, BATCH_CELLS // len(pred))
    known_weight = np.zeros(len(pred))
    exact_weight = 0.0
    for start in range(0, len(scored), size):
        rows = slice(start, start + size)
        target = torch.from_numpy(scored.target[rows].toarray())
        known = graph.known(target) if scored.model.unknown_below else torch.ones_like(target)
        known &= True if unknown is None else torch.from_numpy(~unknown[rows].toarray())

        known_weight += weights[rows] @ known.numpy()
        exact_weight += weights[rows] @ ((pred & known) == target).all(1).numpy()

    return torch.from_numpy(known_weight), exact_weight

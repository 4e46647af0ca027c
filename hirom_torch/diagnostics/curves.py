"""Tables of how each rule, label and level fares, from probabilities that are already computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.progress import progress
from ..costs import BLIND_RULES, confusions_of, prices
from ..evaluation.baseline import blind_prediction, known_weights
from ..evaluation.ranking import written_f1
from ..evaluation.scores import CPU
from ..evaluation.scoring import PredictedBatch, PredictedRows
from ..hierarchy.label_text import short_titles
from ..hierarchy.passes import graph_of
from ..metrics import functions as metrics
from ..metrics.accumulator import outcome_scores
from ..pages.figures import purity
from .goals import decoding_at

SAMPLED_ENTRIES = 1 << 25  # goals use every row; the tables use a random sample of this many cells
LISTED_ROWS = 20_000
MIN_MARGINAL = 1e-3  # down to which a model with many labels is taken to have listed them
RELIABILITY_EDGES = [0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.01]


@dataclass
class Outcome:
    """Of one rule at one miss cost. Rows count by their weights.

    Attributes:
        counts: Hits, false alarms and misses per label.
        confused: What the confusion costs came to.
        answers: Each batch's, for the model's own rule.
    """

    counts: Tensor
    confused: float = 0.0
    answers: list[scipy.sparse.csr_array] = field(default_factory=list)


class Sample:
    """The rows behind the tables: all, or a random part of them.

    Attributes:
        weights: Of all rows: 0 outside the sample, and with a mean of 1 inside.
        known: Per label, the weight of the rows in which it is known.
    """

    def __init__(self, scored: PredictedRows) -> None:
        self.scored = scored
        self.hierarchy = scored.model.hierarchy
        most = LISTED_ROWS if scored.predictor.has_candidates else max(1, SAMPLED_ENTRIES // len(self.hierarchy))
        self.rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(scored.row_weights))[:most])
        self.batches = scored.take(self.rows)

        self.weights = np.zeros(len(scored))
        self.weights[self.rows] = scored.row_weights[self.rows] / scored.row_weights[self.rows].mean()
        self.known = known_weights(scored, self.weights)

    def __iter__(self) -> Iterator[tuple[PredictedBatch, Tensor | None]]:
        weights = torch.from_numpy(self.weights[self.rows]).split([len(batch.target) for batch in self.batches])
        return zip(self.batches, [None] * len(weights) if self.scored.weights is None else weights)


def count_by_rule(sample: Sample, miss_costs: Sequence[float], own_rule: str) -> dict[tuple[str, float], Outcome]:
    """Beside the model's own rule, those that Bi and Kwok compare, `leaf` if every row has one path, and `blind`."""
    model, hierarchy = sample.scored.model, sample.hierarchy
    confusions = confusions_of(hierarchy, CPU)
    rules = ["hirom", own_rule]
    if sample.batches[0].predictions.columns is None and not confusions:
        graph = graph_of(hierarchy, CPU)
        has_one_path = all((graph.most_specific(batch.target).sum(1) == 1).all() for batch in sample.batches)
        rules += ["top_down", "cssa_baseline", *["h_loss"] * hierarchy.is_tree, *["leaf"] * has_one_path]

    outcomes: dict[tuple[str, float], Outcome] = {}
    for batch, weights in progress("Comparing rules", list(sample)):
        for rule, costs in _with_the_same_answers(rules, miss_costs):
            decoding = {"miss_cost": 1.0, "rule": rule} if rule in BLIND_RULES else decoding_at(model, costs[0], rule)
            pred = batch.decode(**decoding)
            counts = metrics.count_outcomes(pred, batch.target, batch.predictions.columns, len(hierarchy), weights)
            for cost in costs:
                outcome = outcomes.setdefault((rule, cost), Outcome(torch.zeros_like(counts)))
                outcome.counts += counts
                outcome.answers += [batch.predictions.as_sets(pred)] if rule == own_rule else []
                if confusions:
                    outcome.confused += float(confusions.charged(pred, metrics.weighted(batch.target, weights)).sum())

    positives = torch.from_numpy(sample.weights @ sample.scored.target)
    for cost in miss_costs if model.training_rows else []:
        _, pred = blind_prediction(model, **decoding_at(model, cost, own_rule))
        confused = float(confusions.charged(pred, positives)) if confusions else 0.0
        outcomes["blind", cost] = Outcome(metrics.constant_outcomes(pred, positives, sample.known), confused)
    return outcomes


def _with_the_same_answers(rules: list[str], miss_costs: Sequence[float]) -> Iterator[tuple[str, Sequence[float]]]:
    """A rule that looks at no costs is decoded once for them all."""
    for rule in dict.fromkeys(rules):
        if rule in BLIND_RULES:
            yield rule, miss_costs
        else:
            yield from ((rule, [cost]) for cost in miss_costs)


def by_rule(outcomes: dict[tuple[str, float], Outcome], sample: Sample) -> pd.DataFrame:
    """The scores that `evaluate` would give the model with each rule and miss cost."""
    rows = sample.rows
    ranks = sample.scored.rank_accumulator(rows)

    table = []
    for (rule, cost), outcome in outcomes.items():
        scores: dict[str, Any] = outcome_scores(outcome.counts, len(rows), *_prices(sample, cost))
        scores["hmc_loss"] += outcome.confused / len(rows)
        if outcome.answers:
            scores["written_f1"] = ranks.mean(written_f1(scipy.sparse.vstack(outcome.answers, "csr"), ranks))
        table.append({"rule": rule, "miss_cost": cost, **scores})
    return pd.DataFrame(table).astype({"written_f1": float})


def _prices(sample: Sample, miss_cost: float) -> tuple[Tensor, Tensor]:
    return prices(sample.hierarchy, CPU, decoding_at(sample.scored.model, miss_cost, "hirom")["miss_cost"])


def label_leaves(counts: Tensor, miss_cost: float, sample: Sample) -> tuple[dict[str, float], pd.DataFrame]:
    """Each label as a tree of one split, whose absence leaf holds the rows predicted not to have it.

    Returns the purity measures over those leaves, and the leaves. A leaf's height is the label's cost as a
    share of the cost of the best constant answer.
    """
    hits, false_alarms, misses = counts.numpy().round(6)
    cleared = (sample.known.numpy() - hits - false_alarms - misses).round(4)
    ratio = np.asarray(decoding_at(sample.scored.model, miss_cost, "hirom")["miss_cost"])
    constant = np.minimum((hits + misses) * ratio, cleared + false_alarms)
    heights = (misses * ratio + false_alarms) / np.where(constant > 0, constant, np.nan)
    columns = {"node": np.arange(len(hits)), "n0": cleared, "n1": misses, "predicted": 0, "height": heights}
    leaves = pd.DataFrame({"miss_cost": miss_cost, **columns, "delta_height": 1 - heights})
    return purity(cleared, misses, (cleared + false_alarms).sum()), leaves[cleared + misses > 0]


def reliability(sample: Sample) -> pd.DataFrame:
    """For bins of marginals, finer near zero where most lie: the mean marginal and the observed rate."""
    sums = np.zeros((3, len(RELIABILITY_EDGES) - 1))
    for (predictions, marginals, target, known), weights in sample:
        counted = metrics.weighted(torch.ones_like(marginals) if known is None else known.float(), weights)
        if predictions.columns is not None:  # below it, only the true labels are listed
            counted = counted * (marginals > MIN_MARGINAL)

        bins = np.searchsorted(RELIABILITY_EDGES, marginals.numpy().ravel(), side="right") - 1
        sums += [np.bincount(bins, (counted * own).numpy().ravel(), sums.shape[1]) for own in (1, marginals, target)]

    entries, expected, actual = sums[:, sums[0] > 0]
    cells = np.ceil(entries).astype(int)
    return pd.DataFrame({"cells": cells, "predicted": expected / entries, "observed": actual / entries})


def by_label(counts: Tensor, miss_cost: float, sample: Sample) -> pd.DataFrame:
    """Costliest first."""
    hierarchy = sample.hierarchy
    hits, false_alarms, misses = counts.numpy()
    miss, false_alarm = (price.numpy() / len(sample.rows) for price in _prices(sample, miss_cost))
    table = pd.DataFrame({"label": hierarchy.names, "name": short_titles(hierarchy), "level": hierarchy.depths.numpy()})
    table = table.assign(hits=hits, misses=misses, false_alarms=false_alarms)
    table = table.assign(false_negative_cost=miss * misses, false_positive_cost=false_alarm * false_alarms)
    table["hmc_loss"] = table["false_negative_cost"] + table["false_positive_cost"]
    return table.sort_values("hmc_loss", ascending=False, kind="stable", ignore_index=True)


def by_level(counts: Tensor, miss_cost: float, sample: Sample) -> pd.DataFrame:
    miss, false_alarm = _prices(sample, miss_cost)
    masks = {level: sample.hierarchy.depths == level for level in range(1, sample.hierarchy.depth + 1)}
    return pd.DataFrame(
        {
            "level": level,
            "labels": int(mask.sum()),
            **outcome_scores(counts[:, mask], len(sample.rows), miss[mask], false_alarm[mask]),
        }
        for level, mask in masks.items()
    )

"""Tables of how each rule, label and level fares, from probabilities that are already computed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from .._util.progress import progress
from ..costs import BLIND_RULES, confusions_of, prices
from ..evaluation.baseline import blind_prediction
from ..evaluation.scoring import PredictedRows
from ..evaluation.truth import CPU
from ..hierarchy.label_text import short_titles
from ..metrics import functions as metrics
from ..metrics.accumulator import outcome_scores, where_known
from ..pages.figures import purity
from .goals import decoding_at

SAMPLED_ENTRIES = 1 << 25  # goals use every row; the tables use a random sample of this many cells
LISTED_ROWS = 20_000
MIN_MARGINAL = 1e-3  # down to which a model with many labels is taken to have listed them
RELIABILITY_EDGES = [0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.01]


class Outcome(NamedTuple):
    """Of one rule at one miss cost: hits, false alarms and misses per label, and what the confusion costs came to."""

    counts: Tensor
    confused: float
    written_f1: float | None = None


class Sample:
    """The rows behind the tables, which are all or a random part of them, answered by each rule at each miss cost.

    Beside the model's own rule come those that Bi and Kwok compare, `leaf` if every row has one path, and `blind`.
    """

    def __init__(self, scored: PredictedRows, miss_costs: Sequence[float], own_rule: str) -> None:
        self.model, self.hierarchy, self.own_rule = scored.model, scored.model.hierarchy, own_rule
        most = LISTED_ROWS if scored.predictor.has_candidates else max(1, SAMPLED_ENTRIES // len(self.hierarchy))
        self.rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(scored.weights))[:most])
        self.batches, self.truth = scored.take(self.rows), scored.truth.take(self.rows)
        self.confusions = confusions_of(self.hierarchy, CPU)

        rules = ["hirom", own_rule]
        if self.batches[0].predictions.columns is None and not self.confusions:
            has_one_path = bool((self.truth.sizes == 1).all())
            rules += ["top_down", "cssa_baseline", *["h_loss"] * self.hierarchy.is_tree, *["leaf"] * has_one_path]

        self.outcomes: dict[tuple[str, float], Outcome] = {}
        for rule in progress("Comparing rules", dict.fromkeys(rules)):
            at_any_cost = self._outcome(miss_cost=1.0, rule=rule) if rule in BLIND_RULES else None
            for cost in miss_costs:
                self.outcomes[rule, cost] = at_any_cost or self._outcome(**decoding_at(self.model, cost, rule))
        self.outcomes |= {("blind", cost): self._blind_outcome(cost) for cost in miss_costs if self.model.training_rows}

    def by_rule(self) -> pd.DataFrame:
        """The scores that `evaluate` would give the model with each rule and miss cost."""
        table = []
        for (rule, cost), (counts, confused, written_f1) in self.outcomes.items():
            scores = outcome_scores(counts, len(self.rows), *self._prices(cost))
            scores["hmc_loss"] += confused / len(self.rows)
            table.append({"rule": rule, "miss_cost": cost, **scores, "written_f1": written_f1})
        return pd.DataFrame(table).astype({"written_f1": float})

    def label_leaves(self, miss_cost: float) -> tuple[dict[str, float], pd.DataFrame]:
        """Each label as a tree of one split, whose absence leaf holds the rows predicted not to have it.

        Returns the purity measures over those leaves, and the leaves. A leaf's height is the label's cost as a
        share of the cost of the best constant answer.
        """
        hits, false_alarms, misses = self.outcomes[self.own_rule, miss_cost].counts.numpy().round(6)
        cleared = (self.truth.label_weights[1].numpy() - hits - false_alarms - misses).round(4)
        ratio = np.asarray(decoding_at(self.model, miss_cost, "hirom")["miss_cost"])
        constant = np.minimum((hits + misses) * ratio, cleared + false_alarms)
        heights = (misses * ratio + false_alarms) / np.where(constant > 0, constant, np.nan)

        columns = {"node": np.arange(len(hits)), "n0": cleared, "n1": misses, "predicted": 0, "height": heights}
        leaves = pd.DataFrame({"miss_cost": miss_cost, **columns, "delta_height": 1 - heights})
        measures = purity(cleared, misses, (cleared + false_alarms).sum())
        return {"miss_cost": miss_cost, **measures}, leaves[cleared + misses > 0]

    def reliability(self) -> pd.DataFrame:
        """For bins of marginals, finer near zero where most lie: the mean marginal and the observed rate."""
        sums = np.zeros((3, len(RELIABILITY_EDGES) - 1))
        for predictions, marginals, target, known, _, weights in self.batches:
            counted = metrics.weighted(where_known(torch.ones_like(marginals), known), weights)
            if predictions.columns is not None:  # below it, only the true labels are listed
                counted = counted * (marginals > MIN_MARGINAL)

            bins = np.searchsorted(RELIABILITY_EDGES, marginals.numpy().ravel(), side="right") - 1
            sums += [np.bincount(bins, (counted * own).flatten(), sums.shape[1]) for own in (1, marginals, target)]

        entries, expected, actual = sums[:, sums[0] > 0]
        cells = np.ceil(entries).astype(int)
        return pd.DataFrame({"cells": cells, "predicted": expected / entries, "observed": actual / entries})

    def by_label(self, miss_cost: float) -> pd.DataFrame:
        """Costliest first."""
        hits, false_alarms, misses = self.outcomes[self.own_rule, miss_cost].counts.numpy()
        miss, false_alarm = (price.numpy() / len(self.rows) for price in self._prices(miss_cost))
        table = pd.DataFrame({"label": self.hierarchy.names, "name": short_titles(self.hierarchy)})
        table = table.assign(level=self.hierarchy.depths.numpy(), hits=hits, misses=misses, false_alarms=false_alarms)
        table = table.assign(false_negative_cost=miss * misses, false_positive_cost=false_alarm * false_alarms)
        table["hmc_loss"] = table["false_negative_cost"] + table["false_positive_cost"]
        return table.sort_values("hmc_loss", ascending=False, kind="stable", ignore_index=True)

    def by_level(self, miss_cost: float) -> pd.DataFrame:
        counts, (miss, false_alarm) = self.outcomes[self.own_rule, miss_cost].counts, self._prices(miss_cost)
        table = []
        for level in range(1, self.hierarchy.depth + 1):
            is_own = self.hierarchy.depths == level
            scores = outcome_scores(counts[:, is_own], len(self.rows), miss[is_own], false_alarm[is_own])
            table.append({"level": level, "labels": int(is_own.sum()), **scores})
        return pd.DataFrame(table)

    def _outcome(self, **decoding: Any) -> Outcome:
        counts: Any = 0
        confused, answers = 0.0, []
        for batch in self.batches:
            pred, columns = batch.decode(**decoding), batch.predictions.columns
            counts += metrics.count_outcomes(pred, batch.target, columns, len(self.hierarchy), batch.weights)
            answers += [batch.predictions.as_sets(pred)] if decoding["rule"] == self.own_rule else []
            if self.confusions:
                confused += float(self.confusions.charged(pred, metrics.weighted(batch.target, batch.weights)).sum())

        written_f1 = self.truth.mean(self.truth.written_f1(scipy.sparse.vstack(answers, "csr"))) if answers else None
        return Outcome(counts, confused, written_f1)

    def _blind_outcome(self, miss_cost: float) -> Outcome:
        _, pred = blind_prediction(self.model, **decoding_at(self.model, miss_cost, self.own_rule))
        positives, known = self.truth.label_weights
        confused = float(self.confusions.charged(pred, positives)) if self.confusions else 0.0
        return Outcome(metrics.constant_outcomes(pred, positives, known), confused)

    def _prices(self, miss_cost: float) -> tuple[Tensor, Tensor]:
        return prices(self.hierarchy, CPU, decoding_at(self.model, miss_cost, "hirom")["miss_cost"])

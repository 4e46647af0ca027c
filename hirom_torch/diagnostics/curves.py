"""Tables of how each rule, label and level fares, from probabilities that are already computed."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._util.progress import progress
from ..costs import BLIND_RULES
from ..evaluation.scoring import PredictedBatch
from ..hierarchy import Hierarchy
from ..hierarchy.label_text import distinct_titles
from ..hierarchy.passes import graph_of
from ..metrics import functions as metrics
from ..metrics.accumulator import outcome_scores
from ..pages.figures import purity

MIN_MARGINAL = 1e-3  # down to which a model with many labels is taken to have listed them
RELIABILITY_EDGES = [0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.01]

Outcomes = dict[tuple[str, float], Tensor]
"""Hits, false alarms and misses per label, for each rule and miss cost."""


def count_by_rule(
    batches: Sequence[PredictedBatch], hierarchy: Hierarchy, miss_costs: Sequence[float], own_rule: str
) -> Outcomes:
    """Beside the model's own rule, those that Bi and Kwok compare, and `leaf` if every row has one path."""
    rules = ["hirom", own_rule]
    has_all_labels = batches[0].predictions.columns is None
    if has_all_labels and not hierarchy.confusion_costs:
        graph = graph_of(hierarchy, torch.device("cpu"))
        has_one_path = all((graph.most_specific(batch.target).sum(1) == 1).all() for batch in batches)
        rules += ["top_down", "cssa_baseline", *["h_loss"] * hierarchy.is_tree, *["leaf"] * has_one_path]

    outcomes: Outcomes = {}
    for batch in progress("Comparing rules", batches):
        for rule, costs in _with_the_same_answers(rules, miss_costs):
            pred = batch.decode(rule=rule, miss_cost=costs[0])
            counts = metrics.count_outcomes(pred, batch.target, batch.predictions.columns, len(hierarchy))
            outcomes |= {(rule, cost): counts + outcomes.get((rule, cost), 0) for cost in costs}

    return outcomes


def _with_the_same_answers(rules: list[str], miss_costs: Sequence[float]) -> Iterator[tuple[str, Sequence[float]]]:
    """A rule that looks at no costs is decoded once for them all."""
    for rule in dict.fromkeys(rules):
        if rule in BLIND_RULES:
            yield rule, miss_costs
        else:
            yield from ((rule, [cost]) for cost in miss_costs)


def scores_of(counts: Tensor, costs: Tensor, miss_cost: float, rows: int) -> dict[str, float]:
    false_alarm = 2 * costs / (1 + miss_cost)
    return outcome_scores(counts, rows, miss_cost * false_alarm, false_alarm)


def label_leaves(counts: Tensor, miss_cost: float, rows: np.ndarray) -> tuple[dict[str, float], pd.DataFrame]:
    """Each label as a tree of one split, whose absence leaf holds the rows predicted not to have it.

    Returns the purity measures over those leaves, and the leaves. A leaf's height is the label's cost as a
    share of the cost of the best constant answer. `rows` counts those in which each label is known.
    """
    hits, false_alarms, misses = counts.numpy()
    cleared = rows - hits - false_alarms - misses
    constant = np.minimum((hits + misses) * miss_cost, cleared + false_alarms)
    heights = (misses * miss_cost + false_alarms) / np.where(constant > 0, constant, np.nan)
    columns = {"node": np.arange(len(hits)), "n0": cleared, "n1": misses, "predicted": 0, "height": heights}
    leaves = pd.DataFrame({"miss_cost": miss_cost, **columns, "delta_height": 1 - heights})
    return purity(cleared, misses, (cleared + false_alarms).sum()), leaves[cleared + misses > 0]


def reliability(batches: Iterable[PredictedBatch]) -> pd.DataFrame:
    """For bins of marginals, finer near zero where most lie: the mean marginal and the observed rate."""
    sums = np.zeros((3, len(RELIABILITY_EDGES) - 1))
    for predictions, marginals, target, known in batches:
        if predictions.columns is not None:  # below it, only the true labels are listed
            known = marginals > MIN_MARGINAL
        if known is not None:
            marginals = marginals[known]
            target = target[known]

        values = marginals.numpy().ravel()
        bins = np.searchsorted(RELIABILITY_EDGES, values, side="right") - 1
        sums += [np.bincount(bins, weights, sums.shape[1]) for weights in (None, values, target.numpy().ravel())]
    entries, expected, actual = sums[:, sums[0] > 0]
    return pd.DataFrame({"cells": entries.astype(int), "predicted": expected / entries, "observed": actual / entries})


def by_label(counts: Tensor, hierarchy: Hierarchy, miss_cost: float, rows: int) -> pd.DataFrame:
    """Costliest first."""
    hits, false_alarms, misses = counts.numpy()
    weight = 2 * hierarchy.costs.numpy() / (1 + miss_cost) / rows
    table = pd.DataFrame(
        {"label": hierarchy.names, "name": distinct_titles(hierarchy), "level": hierarchy.depths.numpy()}
    )
    table = table.assign(hits=hits, misses=misses, false_alarms=false_alarms)
    table = table.assign(false_negative_cost=weight * miss_cost * misses, false_positive_cost=weight * false_alarms)
    table["hmc_loss"] = table["false_negative_cost"] + table["false_positive_cost"]
    return table.sort_values("hmc_loss", ascending=False, kind="stable", ignore_index=True)


def by_level(counts: Tensor, hierarchy: Hierarchy, miss_cost: float, rows: int) -> pd.DataFrame:
    masks = {level: hierarchy.depths == level for level in range(1, hierarchy.depth + 1)}
    return pd.DataFrame(
        {
            "level": level,
            "labels": int(mask.sum()),
            **scores_of(counts[:, mask], hierarchy.costs[mask], miss_cost, rows),
        }
        for level, mask in masks.items()
    )

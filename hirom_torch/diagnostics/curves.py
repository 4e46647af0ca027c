"""Tables of how each rule, label and level fares, from probabilities that are already computed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .._util import limits
from .._util.progress import progress
from ..decoding import cssa_order, decode
from ..evaluation.scoring import ScoredBatch
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from ..metrics import functions as metrics
from ..metrics.accumulator import outcome_scores, where_known
from .reports.figures import purity

MIN_MARGINAL = 1e-3  # down to which a model with many labels is taken to have listed them
F1_ROWS = 20_000  # the rule takes about a millisecond a row
RELIABILITY_EDGES = [0, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.01]

Outcomes = dict[tuple[str, float], Tensor]
"""Hits, false alarms and misses per label, for each rule and miss cost."""


def paper_rules(
    probs: Tensor, hierarchy: Hierarchy, miss_costs: Sequence[float]
) -> Iterator[tuple[str, float, Tensor]]:
    """The predictions of the four rules that Bi and Kwok compare.

    Their CSSA baseline is blind to costs: it orders labels by `probs`, and takes as many as HIROM does.
    `rule="cssa"` would only repeat HIROM's answer.
    """
    ranks = torch.empty(probs.shape, dtype=torch.int64)
    ranks.scatter_(1, cssa_order(probs, hierarchy), torch.arange(len(hierarchy)).expand_as(ranks))
    top_down = decode(probs, hierarchy, rule="top_down")
    for miss_cost in miss_costs:
        pred = decode(probs, hierarchy, miss_cost)
        yield "hirom", miss_cost, pred
        yield "cssa_baseline", miss_cost, ranks < pred.sum(1, keepdim=True)
        yield "top_down", miss_cost, top_down
        if hierarchy.is_tree:
            yield "h_loss", miss_cost, decode(probs, hierarchy, miss_cost, rule="h_loss")


def count_by_rule(
    batches: Sequence[ScoredBatch], hierarchy: Hierarchy, miss_costs: Sequence[float], own_rule: str
) -> Outcomes:
    """The single-path rules join in if every row has one path, and `f1` if it is affordable."""
    if batches[0].predictions.columns is not None:
        return _count_listed(batches, hierarchy, miss_costs, own_rule)

    graph = graph_of(hierarchy, torch.device("cpu"))
    has_one_path = all((graph.most_specific(batch.target).sum(1) == 1).all() for batch in batches)
    affords_f1 = (
        sum(len(batch.target) for batch in batches) <= F1_ROWS
        and len(hierarchy) <= limits.F1_LABELS
        and all(batch.predictions.marginals.sum(1).max() <= limits.F1_EXPECTED_SIZE for batch in batches)
    )
    path_rules = (
        ["path"] * has_one_path + ["one_path"] * hierarchy.is_exclusive + ["non_empty"] * (own_rule == "non_empty")
    )
    blind_to_costs = ["leaf"] * has_one_path + ["f1"] * affords_f1

    outcomes: Outcomes = {}
    for predictions, _, target, known in progress("Comparing rules", batches):
        probs = predictions.probs
        paths = ((rule, cost, decode(probs, hierarchy, cost, rule=rule)) for rule in path_rules for cost in miss_costs)
        for rule, cost, pred in itertools.chain(paper_rules(probs, hierarchy, miss_costs), paths):
            counts = metrics.count_outcomes(where_known(pred, known), target)
            outcomes[rule, cost] = counts + outcomes.get((rule, cost), 0)

        for rule in blind_to_costs:
            counts = metrics.count_outcomes(where_known(decode(probs, hierarchy, rule=rule), known), target)
            outcomes |= {(rule, cost): counts + outcomes.get((rule, cost), 0) for cost in miss_costs}

    return outcomes


def _count_listed(
    batches: Sequence[ScoredBatch], hierarchy: Hierarchy, miss_costs: Sequence[float], own_rule: str
) -> Outcomes:
    """The other rules need every label's probability."""
    outcomes: Outcomes = {}
    for batch, rule, cost in itertools.product(batches, dict.fromkeys(["hirom", own_rule]), miss_costs):
        pred = batch.decode(rule=rule, miss_cost=cost)
        counts = metrics.count_outcomes(pred, batch.target, batch.predictions.columns, len(hierarchy))
        outcomes[rule, cost] = counts + outcomes.get((rule, cost), 0)

    return outcomes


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


def reliability(batches: Iterable[ScoredBatch]) -> pd.DataFrame:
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
    cells, expected, actual = sums[:, sums[0] > 0]
    return pd.DataFrame({"cells": cells.astype(int), "predicted": expected / cells, "observed": actual / cells})


def by_label(counts: Tensor, hierarchy: Hierarchy, miss_cost: float, rows: int) -> pd.DataFrame:
    """Costliest first."""
    hits, false_alarms, misses = counts.numpy()
    weight = 2 * hierarchy.costs.numpy() / (1 + miss_cost) / rows
    table = pd.DataFrame({"label": hierarchy.names, "name": hierarchy.titles, "level": hierarchy.depths.numpy()})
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

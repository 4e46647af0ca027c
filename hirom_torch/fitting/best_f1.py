"""The miss cost `best_f1` under the rule `complete`, whose answers are judged by their most specific labels alone."""

import torch
from torch import Tensor

from ..evaluation.scoring import PredictedBatch, PredictedRows
from ..evaluation.truth import CPU
from ..hierarchy.passes import graph_of
from ..metrics.miss_costs import best_f1_miss_cost
from ..model import HierarchicalClassifier


def adopt_miss_cost(model: HierarchicalClassifier, miss_cost: float | str, scored: PredictedRows | None) -> None:
    """A number, or `balanced`, holds for every rule. `best_f1` gives `complete` its own, if there are rows for it."""
    model.miss_cost = miss_cost
    if miss_cost == "best_f1" and scored:
        model.miss_costs["complete"] = best_written_miss_cost(scored)


def best_written_miss_cost(scored: PredictedRows) -> float:
    """The miss cost at which `complete` has the best F1 of the labels as written."""
    hierarchy = scored.model.hierarchy
    graph = graph_of(hierarchy, CPU)

    def terminals(batch: PredictedBatch) -> tuple[Tensor, Tensor]:
        """Each one's chance to be written, and whether it was."""
        predictions, chances = batch.predictions, batch.marginals
        if graph.has_inner_terminals:
            chances = chances.where(predictions.at_candidates(hierarchy.leaves), chances.minimum(predictions.specific))

        is_terminal = predictions.at_candidates(graph.is_terminal)
        chances = chances.clamp(min=0) * is_terminal
        is_best = torch.zeros_like(batch.target).scatter_(1, chances.argmax(1, keepdim=True), True)
        if graph.is_exclusive:
            chances = chances * is_best
        if not graph.can_be_empty:  # the likeliest is then answered at any miss cost
            chances = chances.masked_fill(is_best & (chances > 0), 1)
        return chances, predictions.sets_at_candidates(scored.truth.terminals[batch.rows]) & is_terminal

    return best_f1_miss_cost(scored.precision_curve(terminals))

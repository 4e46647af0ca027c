"""HIROM in closed form, and the default rules as tensor operations that never look at a value, for devices and export.

With one miss cost, a label's gain is positive exactly when its marginal exceeds 1 / (1 + miss_cost).
Marginals never rise downwards, so those labels are a closed set, and no set can gain more.
"""

import numpy as np
import torch
from torch import Tensor, nn

from .._util.checks import assert_probabilities
from .._util.devices import widest_float
from ..costs import confusions_of, prices
from ..functional import gains_at
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, graph_of
from ..hierarchy.paths import by_label
from . import kernels
from .batching import in_chunks
from .complete import best_complete
from .single_path import best_one_path, never_empty

RULES_ON_GRAPH = ("hirom", "non_empty", "one_path", "complete")


def above_threshold(probs: Tensor, hierarchy: Hierarchy, miss_cost: float) -> Tensor:
    """Checks the range of `probs` itself: a separate pass would take as long as the decoding."""
    if kernels.preferred_for(probs):
        rows = probs.reshape(-1, len(hierarchy))
        invalid = np.zeros(len(rows), np.int64)
        pred = kernels.run(kernels.threshold_rows, rows, hierarchy, 1 / (1 + miss_cost), per_row=invalid)
        if invalid.any():
            assert_probabilities(probs)
        return pred.reshape(probs.shape)

    graph = graph_of(hierarchy, probs.device)
    assert_probabilities(probs)
    return in_chunks(lambda chunk, _: threshold_on_graph(chunk, graph, miss_cost), probs)


def threshold_on_graph(probs: Tensor, graph: LabelGraph, miss_cost: float) -> Tensor:
    pred = graph.along_chains(probs.detach().to(widest_float(probs.device)), torch.mul) > 1 / (1 + miss_cost)
    return pred.contiguous() if graph.is_tree else graph.prune(pred)


class GraphDecoder(nn.Module):
    """It stays on the device that it was made for."""

    def __init__(self, hierarchy: Hierarchy, miss_cost: float | Tensor, rule: str, device: torch.device) -> None:
        super().__init__()
        self.rule = rule
        self.prices = prices(hierarchy, device, miss_cost)
        self.confusions = confusions_of(hierarchy, device)
        self.miss_cost = miss_cost if isinstance(miss_cost, float) and not self.confusions else None

    def forward(self, probs: Tensor, graph: LabelGraph) -> Tensor:
        if self.rule in ("hirom", "non_empty") and self.miss_cost is not None:
            pred = threshold_on_graph(probs, graph, self.miss_cost)
            return never_empty(pred, probs, graph.levels[0].stop) if self.rule == "non_empty" else pred

        dtype = widest_float(probs.device)
        miss, false_alarm = (price.to(dtype) for price in self.prices)
        confusions = self.confusions and self.confusions._replace(costs=self.confusions.costs.to(dtype))
        if self.rule == "complete":
            return best_complete(
                probs, graph, miss, false_alarm, confusions, lambda gains: _best_on_graph(gains, graph)
            )

        gains = gains_at(graph.marginals(probs.to(dtype)), miss, false_alarm, confusions)
        if self.rule == "one_path":
            return best_one_path(gains, probs, graph)

        pred = _best_on_graph(gains, graph)
        appeal = gains if confusions else probs
        return never_empty(pred, appeal, graph.levels[0].stop) if self.rule == "non_empty" else pred


def can_decode_on_graph(hierarchy: Hierarchy, miss_cost: float | Tensor, rule: str) -> bool:
    """On a DAG the labels of positive gain must be closed, as they are if no child has a higher miss cost."""
    if rule not in RULES_ON_GRAPH or hierarchy.is_tree or rule == "one_path":
        return rule in RULES_ON_GRAPH
    if rule == "complete":
        return hierarchy.is_exclusive or not hierarchy.confusion_costs
    if hierarchy.confusion_costs or isinstance(miss_cost, float):
        return not hierarchy.confusion_costs

    graph = graph_of(hierarchy, miss_cost.device)
    return bool((miss_cost[graph.edge_child] <= miss_cost[graph.edge_parent]).all())


def _best_on_graph(gains: Tensor, graph: LabelGraph) -> Tensor:
    return graph.prune((with_best_below(gains, graph) if graph.is_tree else gains) > 0)


def with_best_below(gains: Tensor, graph: LabelGraph) -> Tensor:
    """On a tree, the most that each label's branch can gain if that label is on."""
    totals = by_label(gains)
    for level in graph.levels[:0:-1]:
        totals = totals.index_add(0, graph.main_parent[level], totals[level].clamp(min=0))
    return totals.T.reshape(gains.shape)

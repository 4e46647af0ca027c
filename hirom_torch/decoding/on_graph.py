"""The default rules in tensor operations alone, which never look at a value: for devices and for export."""

import torch
from torch import Tensor, nn

from .._util.devices import widest_float
from ..costs import prices
from ..functional import gains_at
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph
from .single_path import best_one_path, never_empty
from .threshold import threshold_on_graph

RULES_ON_GRAPH = ("hirom", "non_empty", "one_path")


class GraphDecoder(nn.Module):
    miss: Tensor
    false_alarm: Tensor

    def __init__(self, hierarchy: Hierarchy, miss_cost: float, rule: str, device: torch.device) -> None:
        super().__init__()
        self.miss_cost = miss_cost
        self.rule = rule
        if rule == "one_path":
            miss, false_alarm = prices(hierarchy, device, miss_cost)
            self.register_buffer("miss", miss)
            self.register_buffer("false_alarm", false_alarm)

    def forward(self, probs: Tensor, graph: LabelGraph) -> Tensor:
        if self.rule == "hirom":
            return threshold_on_graph(probs, graph, self.miss_cost)
        if self.rule == "non_empty":
            return never_empty(threshold_on_graph(probs, graph, self.miss_cost), probs, graph.levels[0].stop)

        marginals = graph.marginals(probs.to(widest_float(probs.device)))
        return best_one_path(gains_at(marginals, self.miss, self.false_alarm), probs, graph)

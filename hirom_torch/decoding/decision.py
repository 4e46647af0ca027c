"""One rule at given prices, applied to a batch: the way from `decode` to each rule's own file."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._util.checks import is_capturing
from ..costs import Confusions
from ..functional import gains_at
from ..hierarchy import Hierarchy
from ..hierarchy.core import BY_IDENTITY
from ..hierarchy.passes import LabelGraph, graph_of
from . import kernels
from .batching import in_chunks, refuse_export
from .best_set import best_set_of
from .complete import best_complete
from .complete_by_risk import complete_by_risk
from .cssa import has_tensor_form, select_prefix
from .f1 import best_expected_f1
from .h_loss import least_h_loss
from .single_path import best_one_path, best_path, compiled_one_path, most_probable_leaf, never_empty


@dataclass
class Decision:
    """Its arguments are checked, and its tensors are on the device of the probabilities.

    Attributes:
        most: The most labels in a row, which is all of them if there is no budget.
    """

    hierarchy: Hierarchy
    graph: LabelGraph
    rule: str
    most: int
    miss: Tensor
    false_alarm: Tensor
    confusions: Confusions | None
    time_limit: float
    samples: int
    seed: int

    def __call__(self, probs: Tensor) -> Tensor:
        if is_capturing() and self._needs_the_host:
            refuse_export()
            prices = [self.miss, self.false_alarm, *(self.confusions or ())]
            search = self.time_limit, self.samples, self.seed
            return _on_host(probs.detach(), id(self.hierarchy), self.rule, self.most, prices, *search)
        if self.rule not in ("hirom", "non_empty"):
            return in_chunks(lambda chunk, _: self._answers(chunk), probs)

        pred = best_set_of(self._gains, probs, self.hierarchy, self.most, self.time_limit)
        if self.rule == "hirom" or self.most == 0:
            return pred

        # An empty answer is filled by probability; but by gain where a confusion can make the likeliest label dear.
        return never_empty(pred, self._gains(probs) if self.confusions else probs, self.graph.levels[0].stop)

    @property
    def _has_budget(self) -> bool:
        return self.most < len(self.hierarchy)

    @property
    def _needs_the_host(self) -> bool:
        """Whether a kernel must run, since no tensor operations do its work."""
        graph = self.graph
        needs_search = self._has_budget or not graph.is_tree
        if self.rule == "complete":
            return not graph.is_exclusive and needs_search and (self._has_budget or self.confusions is not None)
        if self.rule in ("cssa", "cssa_baseline") and not has_tensor_form(graph):
            return True
        return self.rule == "f1" or (self.rule in ("hirom", "non_empty", "cssa_baseline") and needs_search)

    def _gains(self, probs: Tensor) -> Tensor:
        return gains_at(self.graph.marginals(probs.to(self.miss.dtype)), self.miss, self.false_alarm, self.confusions)

    def _best_set(self, gains: Tensor) -> Tensor:
        return best_set_of(lambda chunk: chunk, gains, self.hierarchy, self.most, self.time_limit)

    def _answers(self, probs: Tensor) -> Tensor:
        """For (rows, labels), by the rules that choose within a budget; the others then have their answer cut."""
        hierarchy, graph, most = self.hierarchy, self.graph, self.most
        if self.rule == "cssa":
            return select_prefix(self._gains(probs), hierarchy, most, best_prefix=True)
        if self.rule == "cssa_baseline":
            return select_prefix(probs, hierarchy, self._best_set(self._gains(probs)).sum(1), best_prefix=False)
        if self.rule == "complete":
            budget = most if self._has_budget else None
            return best_complete(probs, graph, self.miss, self.false_alarm, self.confusions, self._best_set, budget)
        if self.rule == "f1":
            return best_expected_f1(probs, hierarchy, most, self.samples, self.seed)

        pred = self._without_budget(probs)
        if not self._has_budget:
            return pred

        order = graph.marginals(probs).masked_fill(~pred, -1).argsort(dim=1, descending=True, stable=True)
        pred = graph.prune(pred & torch.zeros_like(pred).scatter(1, order[:, :most], True))
        return graph.fill(pred & graph.is_terminal) if self.rule == "complete_by_risk" else pred

    def _without_budget(self, probs: Tensor) -> Tensor:
        graph = self.graph
        if self.rule == "top_down":
            return graph.prune(probs >= 0.5)
        if self.rule == "h_loss":
            return least_h_loss(probs, graph, self.miss, self.false_alarm)
        if self.rule == "leaf":
            return most_probable_leaf(probs, graph)
        if self.rule == "path":
            return best_path(self._gains(probs), graph)
        if self.rule == "complete_by_risk":
            return complete_by_risk(self._gains(probs), graph)

        if graph.is_tree and kernels.preferred_for(probs) and not self.confusions:
            return compiled_one_path(probs, self.hierarchy, self.miss, self.false_alarm)
        return best_one_path(self._gains(probs), probs, graph)


@torch.library.custom_op("hirom::decode_on_host", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _on_host(
    probs: Tensor,
    hierarchy_id: int,
    rule: str,
    most: int,
    prices: list[Tensor],
    time_limit: float,
    samples: int,
    seed: int,
) -> Tensor:
    """To the compiler this is one operation, which it calls and does not look into."""
    hierarchy = BY_IDENTITY[hierarchy_id]
    miss, false_alarm, *pairs = prices
    confusions = Confusions(*pairs) if pairs else None

    graph = graph_of(hierarchy, probs.device)
    decision = Decision(hierarchy, graph, rule, most, miss, false_alarm, confusions, time_limit, samples, seed)
    return decision(probs).contiguous()


_on_host.register_fake(lambda probs, *_: probs.new_empty(probs.shape, dtype=torch.bool))

"""The parts that only models of format 2 have. No new fit makes them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._util.devices import full_precision
from ..backbones import Composite
from ..heads import Head, LinearHead, SigmoidHead, SoftmaxHead
from ..hierarchy import Hierarchy
from .label_tree import TreeHead
from .nodes import saturated
from .sparse_weights import SparseWeights


class LabelScores(SparseWeights):
    """A linear map with a column for each distinct score, and for each source the column of each label."""

    def __init__(self, sources: Sequence[str], labels: int, dense_range: Sequence[int], **sizes: Any) -> None:
        super().__init__()
        self.config = {"sources": list(sources), "labels": labels, "dense_range": list(dense_range), **sizes}

    def forward(self, bags: Sequence[Tensor] | None, dense: Tensor) -> Tensor:
        scores = dense[:, slice(*self.config["dense_range"])].float() @ self.dense_weights.float()
        scores = scores + (self.product(bags) if bags is not None and len(self.entry_weights) else self.bias)
        return scores.index_select(1, self.column_of_label.flatten())


class CompositeWithScores(Composite):
    """Fixed scores for each label follow the output of its network, if it has one."""

    def __init__(self, scores: Sequence[nn.Module], **options: Any) -> None:
        super().__init__(**options)
        self.scores = nn.ModuleList(scores)

    def forward(self, x: Any) -> Tensor:
        views = self.views(x)
        learned = [super().forward(views)] if self.network else []
        dense = self.dense(views)
        with full_precision(dense.device):
            return torch.cat([*learned, *(scores(views.bags, dense) for scores in self.scores)], dim=1)


class _WeighingScores(LinearHead):
    """The features end with `sources` scores for each label, which a few shared weights add to the outputs."""

    ancestor_counts: Tensor
    is_inner: Tensor

    def __init__(self, hierarchy: Hierarchy, width: int, members: int, sources: int) -> None:
        super().__init__(hierarchy, width - sources * len(hierarchy), members)
        self.config = {"sources": sources}
        self.width = width
        self.evidence = nn.ParameterDict({"weight": torch.zeros(2, 2, sources), "bias": torch.zeros(2)})

        lineage_sizes = self.graph.accumulate(torch.ones(len(hierarchy), dtype=torch.int64), torch.add)
        self.keep(False, ancestor_counts=(lineage_sizes - 1).clamp(min=1), is_inner=~hierarchy.leaves)

    forward = Head.forward

    def member_outputs(self, features: Tensor) -> Tensor:
        learned = self.members * self.weight.shape[1]
        scores = features[..., learned:].unflatten(-1, (-1, self.out_features))
        terms = torch.cat([scores, saturated(scores)], dim=-2)
        own, inherited = (self.evidence["weight"].flatten(1).to(terms.dtype) @ terms).unbind(-2)

        from_ancestors = (self.graph.accumulate(inherited, torch.add) - inherited) / self.ancestor_counts
        outputs = own + from_ancestors + self.evidence["bias"][0] + self.evidence["bias"][1] * self.is_inner
        return outputs + super().member_outputs(features[..., :learned]) if learned else outputs[None]


class SigmoidsWithScores(_WeighingScores, SigmoidHead):
    pass


class SoftmaxWithScores(_WeighingScores, SoftmaxHead):
    pass


class ExclusiveTreeHead(TreeHead):
    """A softmax over each family of siblings and stopping, whose logit is 0."""

    is_exclusive = True

    def loss(self, outputs: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        terminals = self.graph.terminals(self.graph.marginals(self.probs(outputs)))
        chance = (terminals * self.graph.most_specific(target)).sum(-1) + (1 - terminals.sum(-1)) * ~target.any(-1)
        return -chance.clamp(min=1e-12).log()

    def node_probs(self, logits: Tensor) -> Tensor:
        family = self.parent % (self.width + 1)
        stop_node_logits = torch.where(self.can_stop, 0.0, -1e30).to(logits.dtype).expand(*logits.shape[:-1], -1)
        top = stop_node_logits.scatter_reduce(-1, family.expand_as(logits), logits.detach(), "amax")

        odds = (logits - top.index_select(-1, family)).exp()
        totals = (stop_node_logits - top).exp().scatter_add(-1, family.expand_as(logits), odds)
        return odds / totals.index_select(-1, family)

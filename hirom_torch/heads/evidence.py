"""How the linear heads of format 2 weigh scores that the backbone gives for each label. No new fit uses it."""

import torch
from torch import Tensor, nn

from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph
from .nodes import saturated


class EvidenceWeights(nn.Module):
    """A few weights that all labels share, so that they also serve a label that no row has.

    Attributes:
        weight: Of shape (2, 2, sources): for a label's own score and for its ancestors' mean, the weight
            of the score and that of its saturating transform.
        bias: For every label, and further for those that have children.
    """

    is_inner: Tensor
    ancestor_counts: Tensor

    def __init__(self, hierarchy: Hierarchy, graph: LabelGraph, sources: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 2, sources))
        self.bias = nn.Parameter(torch.zeros(2))

        lineage_sizes = graph.accumulate(torch.ones(len(hierarchy), dtype=torch.int64), torch.add)
        self.register_buffer("ancestor_counts", (lineage_sizes - 1).clamp(min=1), persistent=False)
        self.register_buffer("is_inner", ~hierarchy.leaves, persistent=False)

    def forward(self, evidence: Tensor, graph: LabelGraph) -> Tensor:
        """From (rows, sources, labels) to (rows, labels)."""
        terms = [*evidence.unbind(-2), *saturated(evidence).unbind(-2)]
        own, inherited = (_weighted_sum(terms, weights.flatten()) for weights in self.weight.to(evidence.dtype))

        from_ancestors = (graph.accumulate(inherited, torch.add) - inherited) / self.ancestor_counts
        return own + from_ancestors + self.bias[0] + self.bias[1] * self.is_inner


def _weighted_sum(terms: list[Tensor], weights: Tensor) -> Tensor:
    """A matrix product over so few terms is several times slower."""
    total = terms[0] * weights[0]
    for place, term in enumerate(terms[1:], start=1):
        total = torch.addcmul(total, term, weights[place])
    return total

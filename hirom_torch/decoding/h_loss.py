"""The set of least expected H-loss on a tree."""

import torch
from torch import Tensor

from ..hierarchy.passes import LabelGraph
from ..hierarchy.paths import by_label


def least_h_loss(probs: Tensor, graph: LabelGraph, miss: Tensor, false_alarm: Tensor) -> Tensor:
    """Bottom-up: leaving a label out risks one miss; predicting it risks a false alarm or what lies below."""
    q = by_label(probs).to(miss.dtype)
    below = torch.zeros_like(q)
    worth_it = torch.empty_like(q, dtype=torch.bool)
    for level in reversed(graph.levels):
        off = miss[level, None] * q[level]
        on = false_alarm[level, None] * (1 - q[level]) + q[level] * below[level]
        worth_it[level] = on < off * (1 - 4 * torch.finfo(q.dtype).eps)  # a tie goes to the smaller set
        if level.start > 0:
            below.index_add_(0, graph.main_parent[level], torch.minimum(on, off))
    return graph.prune(worth_it.T)

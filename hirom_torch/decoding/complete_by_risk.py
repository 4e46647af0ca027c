"""What the rule `complete` meant up to format 4. A model that was saved with it keeps its answers under this name."""

import torch
from torch import Tensor

from ..hierarchy.passes import LabelGraph
from ..hierarchy.paths import by_label


def complete_by_risk(gains: Tensor, graph: LabelGraph) -> Tensor:
    """On a tree, the closed set of least risk among those that end at terminals. So ancestors' gains count too."""
    can_end = graph.is_terminal
    if graph.is_exclusive:
        pred = torch.zeros_like(gains, dtype=torch.bool)
    else:
        pred = _best_subtree(gains, graph) if graph.is_tree else graph.fill((gains > 0) & can_end)

    best_gain, best_terminal = graph.accumulate(gains, torch.add).masked_fill(~can_end, -torch.inf).max(1, keepdim=True)
    takes_path = ~pred.any(1, keepdim=True) & ((best_gain > 0) | (not graph.can_be_empty))
    return pred | graph.fill(torch.zeros_like(pred).scatter_(1, best_terminal, takes_path))


def _best_subtree(gains: Tensor, graph: LabelGraph) -> Tensor:
    """From the leaves up. A label that cannot end must take its best child, even at a loss."""
    worth = by_label(gains).clone()
    is_taken = worth > 0

    for level in graph.levels[:0:-1]:
        parents, own = graph.main_parent[level], worth[level]
        families = parents[:, None].expand_as(own)
        numbers = torch.arange(len(own), device=own.device)[:, None].expand_as(own)

        best = worth[: level.start].scatter_reduce(0, families, own, "amax", include_self=False)[parents]
        first = numbers.new_full((level.start, own.shape[1]), len(own))
        first = first.scatter_reduce(0, families, numbers.where(own == best, len(own)), "amin")[parents]

        is_taken[level] = (own > 0) | ((numbers == first) & ~graph.is_terminal[parents, None])
        worth.index_add_(0, parents, own * is_taken[level])

    is_taken[graph.levels[0]] = worth[graph.levels[0]] > 0
    return graph.prune(is_taken.T)

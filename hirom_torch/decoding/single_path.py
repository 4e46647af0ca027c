"""Rules for data with one path a row: each returns one label and its ancestors."""

import torch
from torch import Tensor

from .._util.devices import widest_float
from ..hierarchy import Hierarchy
from ..hierarchy.passes import LabelGraph, graph_of
from . import kernels

ROUNDING = 1e-5  # top-level probabilities that add up to within this of 1 leave no chance of an empty row


def best_path(gains: Tensor, graph: LabelGraph) -> Tensor:
    """The leaf whose path has the least risk."""
    return _top_leaf(graph.accumulate(gains, torch.add), graph)


def most_probable_leaf(probs: Tensor, graph: LabelGraph) -> Tensor:
    # Logarithms, because the marginals of a deep tree underflow to a tie at zero.
    return _top_leaf(graph.log_marginals(probs.to(widest_float(probs.device)).log()), graph)


def best_one_path(gains: Tensor, probs: Tensor, graph: LabelGraph) -> Tensor:
    """The path of least risk, which may stop at any label. It is empty only where the truth can be."""
    path_gains = graph.accumulate(gains, torch.add)
    best_gain, best_label = path_gains.max(-1, keepdim=True)  # the first among equals, which is the shortest
    is_wanted = best_gain > 0
    if graph.is_exclusive:
        is_wanted |= chance_of_empty(probs, graph) == 0

    return graph.fill(only(best_label, graph) & is_wanted)


def compiled_one_path(probs: Tensor, hierarchy: Hierarchy, miss: Tensor, false_alarm: Tensor) -> Tensor:
    """`best_one_path` on a tree, in one pass over each row."""
    cannot_be_empty = chance_of_empty(probs, graph_of(hierarchy, probs.device))[:, 0] == 0
    needs_path = (cannot_be_empty & hierarchy.is_exclusive).long().numpy()
    return kernels.run(kernels.one_path_rows, probs, hierarchy, miss.numpy(), false_alarm.numpy(), per_row=needs_path)


def never_empty(pred: Tensor, probs: Tensor, top_labels: int) -> Tensor:
    """An empty answer gets the likeliest top label. At one miss cost no other set that is not empty risks less."""
    likeliest = probs[..., :top_labels].argmax(-1, keepdim=True)
    is_likeliest = torch.arange(top_labels, device=probs.device) == likeliest

    top = pred[..., :top_labels]
    top = top | (is_likeliest & ~top.any(-1, keepdim=True))
    return torch.cat([top, pred[..., top_labels:]], dim=-1)


def chance_of_empty(probs: Tensor, graph: LabelGraph) -> Tensor:
    """Under an exclusive hierarchy, of shape (..., 1)."""
    rest = 1 - probs[..., graph.levels[0]].sum(-1, keepdim=True)
    return rest * (rest > ROUNDING)


def only(columns: Tensor, graph: LabelGraph) -> Tensor:
    """From one column a row, of shape (..., 1), to the sets that hold just that label."""
    return torch.arange(len(graph.is_terminal), device=columns.device) == columns


def _top_leaf(scores: Tensor, graph: LabelGraph) -> Tensor:
    winners = scores.index_select(-1, graph.leaves).argmax(-1, keepdim=True)
    return graph.fill(only(graph.leaves[winners], graph))

"""What the shared head sees of a node. Nothing in it names the node, so the head also serves labels without rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nodes import Nodes, Scores, saturated

OF_EACH_SCORE = ("own", "saturated", "behind_best", "behind_siblings", "parent", "ancestors")
OF_THE_NODE = ("rows", "parent_rows", "has_rows", "constant", "is_stop_node", "siblings", "depth")
ANCESTORS = 4  # the nearest, whose mean is taken


def feature_count(sources: int) -> int:
    return len(OF_EACH_SCORE) * sources + len(OF_THE_NODE)


def source_of_features(sources: int) -> Tensor:
    """-1 for the features of the node."""
    return F.pad(torch.arange(sources).repeat(len(OF_EACH_SCORE)), (0, len(OF_THE_NODE)), value=-1)


def feature_index(name: str, sources: int) -> int:
    """Of a feature of the node, or of the first source's feature."""
    if name in OF_EACH_SCORE:
        return OF_EACH_SCORE.index(name) * sources
    return len(OF_EACH_SCORE) * sources + OF_THE_NODE.index(name)


def fixed_node_features(nodes: Nodes) -> Tensor:
    """The features that never change, and last one over the number of ancestors that count."""
    is_stop_node = torch.arange(len(nodes) + 1) >= len(nodes.hierarchy)
    siblings = torch.bincount(nodes.parent)[nodes.parent]
    depths = nodes.hierarchy.depths[nodes.label] + is_stop_node

    node_features = [torch.ones(len(depths)), is_stop_node, siblings.log() / 4, depths.log() / 2]
    return torch.stack([*node_features, 1 / (depths - 1).clamp(1, ANCESTORS)])


def features_of(scores: Scores, nodes: Nodes, node_features: Tensor) -> Tensor:
    """Of shape (rows, features, slots). A score of 0 says nothing, and a node that is no candidate has only those."""
    values = scores.values.float()
    if scores.is_candidate is not None:
        values = values * scores.is_candidate[:, None]

    own = values[:, :-1]
    rows = values[:, -1:]
    above = scores.above(nodes)[:, None]
    of_nodes = scores.at_nodes(node_features).float().expand(own.shape[0], -1, -1)

    best = (own * scores.at_nodes(nodes.is_terminal)[:, None]).amax(-1, keepdim=True)
    best_child = F.pad(torch.zeros_like(own), (0, 1)).scatter_reduce(-1, above.expand_as(own), own, "amax")

    flattened = saturated(own)
    parent = _of_parent(flattened, above)
    ancestors = parent
    for _ in range(min(ANCESTORS, nodes.hierarchy.depth) - 1):
        ancestors = parent + _of_parent(ancestors, above)

    of_scores = [own, flattened, own - best, own - _at(best_child, above), parent, ancestors * of_nodes[:, -1:]]
    of_node = [rows, _of_parent(rows, above), (rows > 0).float(), of_nodes[:, :-1]]
    return torch.cat(of_scores + of_node, dim=1)


def _of_parent(values: Tensor, above: Tensor) -> Tensor:
    return _at(F.pad(values, (0, 1)), above)


def _at(values: Tensor, indices: Tensor) -> Tensor:
    return values.gather(-1, indices.expand(values.shape[0], values.shape[1], -1))

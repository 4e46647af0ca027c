"""The nodes of a label tree: the labels, and hidden groups wherever a label has very many children."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ...hierarchy import Hierarchy
from .clustering import even_bounds, similar_order

MOST_CHILDREN = 128
HALVINGS_PER_LEVEL = 6


class TreeNodes(NamedTuple):
    """Numbered level by level, with siblings together."""

    parent: np.ndarray
    node_of_label: np.ndarray
    group_depth: int


def build_nodes(hierarchy: Hierarchy, profiles: Callable[[], scipy.sparse.csr_array]) -> TreeNodes:
    """`profiles` gives a vector for each label, and is called if any labels must be grouped."""
    labels = len(hierarchy)
    given = hierarchy.structure.chain_parent.astype(np.int64)
    crowded = np.flatnonzero(np.bincount(given + 1) > MOST_CHILDREN) - 1
    vectors = profiles() if len(crowded) else None

    parent = given.copy()
    group_depth = 0
    for owner in crowded:
        children = np.flatnonzero(given == owner)
        halvings = math.ceil(math.log2(len(children) / MOST_CHILDREN))
        levels = math.ceil(halvings / HALVINGS_PER_LEVEL)
        group_depth = max(group_depth, levels)

        above = np.array([owner])
        for level in range(1, levels + 1):
            groups = len(parent) + np.arange(2 ** (halvings * level // levels))
            parent = np.append(parent, np.repeat(above, len(groups) // len(above)))
            above = groups

        sizes = np.diff(even_bounds(len(children), len(above)))
        parent[similar_order(vectors, children, halvings)] = np.repeat(above, sizes)

    return _numbered(parent, labels, group_depth)[0]


def moved_nodes(old: TreeNodes, hierarchy: Hierarchy, old_label: np.ndarray) -> tuple[TreeNodes, np.ndarray]:
    """An earlier tree for today's labels, and each node's earlier number or -1.

    Labels that keep their parent keep their groups, and the others hang directly under their parent.
    """
    labels = len(hierarchy)
    groups = np.setdiff1d(np.arange(len(old.parent)), old.node_of_label)
    old_node = np.append(np.where(old_label >= 0, old.node_of_label[old_label], -1), groups)

    # Today's number of each earlier node. The root is -1, and a label that is gone -2.
    today = np.append(np.full(len(old.parent), -2), -1)
    today[old_node[old_node >= 0]] = np.flatnonzero(old_node >= 0)

    owner = old.parent.copy()
    is_group = np.append(np.isin(np.arange(len(old.parent)), groups), False)
    for _ in range(old.group_depth):
        owner = np.where(is_group[owner], old.parent[owner], owner)

    parent = np.append(hierarchy.structure.chain_parent, np.full(len(groups), -1)).astype(np.int64)
    stays = (old_node >= 0) & (today[owner[old_node]] == parent)
    stays[labels:] = today[owner[groups]] >= -1
    parent[stays] = today[old.parent[old_node[stays]]]

    # A group whose label is gone keeps no weights, and stays on only as an empty node.
    old_node[labels:][~stays[labels:]] = -1
    nodes, order = _numbered(parent, labels, old.group_depth)
    return nodes, old_node[order]


def _numbered(parent: np.ndarray, labels: int, group_depth: int) -> tuple[TreeNodes, np.ndarray]:
    """From the parents of the labels and then of the groups. Also returns the place there of each node."""
    order = _breadth_first(parent)
    number = np.append(np.argsort(order), -1)
    return TreeNodes(number[parent[order]], number[:labels], group_depth), order


def _breadth_first(parent: np.ndarray) -> np.ndarray:
    from scipy.sparse.csgraph import breadth_first_order

    root = len(parent)
    edges = (np.ones(root, bool), (parent % (root + 1), np.arange(root)))
    return breadth_first_order(scipy.sparse.csr_array(edges, (root + 1, root + 1)), root)[0][1:]

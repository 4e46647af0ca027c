"""The nodes of a label tree: the labels, and hidden groups wherever a label has very many children.

Groups of similar labels come from balanced spherical 2-means, applied again to each half (Prabhu et al., 2018).
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch

from ..._util.jit import in_threads
from ...hierarchy import Hierarchy
from ...inputs.bags import compacted, heaviest
from ...inputs.ngrams import unit_rows
from ...inputs.weighting import Packed

MOST_CHILDREN = 128
HALVINGS_PER_LEVEL = 6
ROUNDS = 8
PROFILE_FEATURES = 200  # a label's largest, which say nearly all about it
PROFILES_AT_ONCE = 500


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


def profiles(rows_of: scipy.sparse.csr_array, x: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """For each label, the direction of the sum of its rows."""

    def of_labels(first: int) -> scipy.sparse.csr_array:
        return unit_rows(heaviest(rows_of[first : first + PROFILES_AT_ONCE] @ x, PROFILE_FEATURES))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return scipy.sparse.vstack(list(pool.map(of_labels, range(0, rows_of.shape[0], PROFILES_AT_ONCE))), "csr")


def similar_order(profile: scipy.sparse.csr_array, labels: np.ndarray, halvings: int) -> np.ndarray:
    """The labels in an order in which each half is a cluster, and so on for each half of that."""
    order = labels.astype(np.int64)

    def halve(bounds: np.ndarray, parts: slice) -> None:
        number = np.full(profile.shape[1], -1, np.int32)
        for first, last in zip(bounds[parts], bounds[1:][parts]):
            own = order[first:last]
            arrays, used = compacted(Packed.of(profile), own, number)
            own[:] = own[np.argsort(_leanings(scipy.sparse.csr_array(arrays, (len(own), len(used))), first))]

    for done in range(halvings):
        in_threads(partial(halve, even_bounds(len(order), 2**done)), 2**done, torch.get_num_threads())
    return order


def even_bounds(count: int, parts: int) -> np.ndarray:
    return count * np.arange(parts + 1) // parts


def _leanings(vectors: scipy.sparse.csr_array, seed: int) -> np.ndarray:
    """How much nearer each is to the centre of one half than to that of the other."""
    lean, by_feature = np.random.default_rng(seed).random(vectors.shape[0]), vectors.T
    total = by_feature @ np.ones(len(lean), np.float32)
    for _ in range(ROUNDS):
        is_right = lean > np.median(lean)
        right = by_feature @ is_right.astype(np.float32)
        left = total - right
        to_left, to_right = (1 / max(float(np.square(centre).sum()) ** 0.5, 1e-6) for centre in (left, right))

        # A label that counted towards its own centre would never leave it.
        lean = vectors @ (right * to_right - left * to_left) - np.where(is_right, to_right, -to_left)
    return lean

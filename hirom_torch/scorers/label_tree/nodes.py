"""The nodes of a label tree: the labels, and hidden groups wherever a label has very many children.

Groups of similar labels come from balanced spherical 2-means, applied again to each half (Prabhu et al., 2018).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch

from ..._util.jit import in_threads, kernel, vectorised
from ...hierarchy import Hierarchy
from ...inputs.bags import compacted

MOST_CHILDREN = 128
HALVINGS_PER_LEVEL = 6
ROUNDS = 8
PROFILE_FEATURES = 200  # a label's largest, which say nearly all about it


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

    def of_labels(labels: slice) -> scipy.sparse.csr_array:
        starts = rows_of.indptr[labels.start : labels.stop + 1]
        arrays = _largest_of_sums(starts, rows_of.indices, x.indptr, x.indices, x.data, x.shape[1])
        return scipy.sparse.csr_array(arrays, (len(starts) - 1, x.shape[1]))

    return scipy.sparse.vstack(in_threads(of_labels, rows_of.shape[0], torch.get_num_threads()), format="csr")


def similar_order(profile: scipy.sparse.csr_array, labels: np.ndarray, halvings: int) -> np.ndarray:
    """The labels in an order in which each half is a cluster, and so on for each half of that."""
    order = labels.astype(np.int64)

    def halve(bounds: np.ndarray, parts: slice) -> None:
        own_bounds = bounds[parts.start : parts.stop + 1]
        _halve(order, own_bounds, profile.indptr, profile.indices, profile.data, profile.shape[1])

    for done in range(halvings):
        bounds = even_bounds(len(order), 2**done)
        in_threads(lambda parts, bounds=bounds: halve(bounds, parts), 2**done, torch.get_num_threads())  # type: ignore[misc]

    return order


def even_bounds(count: int, parts: int) -> np.ndarray:
    return count * np.arange(parts + 1) // parts


@kernel
def _largest_of_sums(
    label_starts: np.ndarray, rows: np.ndarray, starts: np.ndarray, features: np.ndarray, values: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels = len(label_starts) - 1
    kept_values = np.empty(labels * PROFILE_FEATURES, np.float32)
    kept_features = np.empty(labels * PROFILE_FEATURES, np.int32)
    kept_starts = np.zeros(labels + 1, np.int64)
    sums = np.zeros(width, np.float32)
    used = np.empty(width, np.int32)
    is_used = np.zeros(width, np.bool_)

    size = 0
    for label in range(labels):
        count = 0
        for row in rows[label_starts[label] : label_starts[label + 1]]:
            for entry in range(starts[row], starts[row + 1]):
                feature = np.uint32(features[entry])
                if not is_used[feature]:
                    is_used[feature] = True
                    used[count] = feature
                    count += 1
                sums[feature] += values[entry]

        first = size
        least = (
            0.0
            if count <= PROFILE_FEATURES
            else -np.partition(-np.abs(sums[used[:count]]), PROFILE_FEATURES - 1)[PROFILE_FEATURES - 1]
        )
        for feature in used[:count]:
            if abs(sums[feature]) >= least and size - first < PROFILE_FEATURES:
                kept_values[size] = sums[feature]
                kept_features[size] = feature
                size += 1
            sums[feature] = 0
            is_used[feature] = False

        own = kept_values[first:size]
        own /= max(np.sqrt((own * own).sum()), 1e-12)
        kept_starts[label + 1] = size

    return kept_values[:size], kept_features[:size], kept_starts


@vectorised
def _halve(
    order: np.ndarray, bounds: np.ndarray, starts: np.ndarray, features: np.ndarray, values: np.ndarray, width: int
) -> None:
    """Sort each part of `order` by which of two centres its labels lean to."""
    number = np.full(width, -1, np.int32)
    for part in range(len(bounds) - 1):
        labels = order[bounds[part] : bounds[part + 1]]
        own_starts, own_features, own_values, used = compacted(labels, starts, features, values, number)

        np.random.seed(bounds[part])  # noqa: NPY002
        lean = np.random.random(len(labels))  # noqa: NPY002
        for _ in range(ROUNDS):
            is_right = lean > np.median(lean)
            centres = np.zeros((2, len(used)), np.float32)
            for row in range(len(labels)):
                centre = centres[int(is_right[row])]
                for entry in range(own_starts[row], own_starts[row + 1]):
                    centre[own_features[np.uint64(entry)]] += own_values[np.uint64(entry)]

            scales = (1 / np.maximum(np.sqrt((centres * centres).sum(1)), 1e-12)).astype(np.float32)
            direction = centres[1] * scales[1] - centres[0] * scales[0]
            for row in range(len(labels)):
                total = np.float32(0)
                for entry in range(own_starts[row], own_starts[row + 1]):
                    total += direction[own_features[np.uint64(entry)]] * own_values[np.uint64(entry)]

                # A label that counted towards its own centre would never leave it.
                lean[row] = total - (scales[1] if is_right[row] else -scales[0])

        labels[:] = labels[np.argsort(lean)]

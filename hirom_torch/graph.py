"""Passes up and down a hierarchy in tensor operations: any device, differentiable and exportable."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .hierarchy import Hierarchy, Structure


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def by_label(values: Tensor) -> Tensor:
    """(..., labels) to (labels, rows), in which picking a label copies one contiguous run."""
    return values.reshape(-1, values.shape[-1]).T.contiguous()


class LabelGraph(nn.Module):
    """A hierarchy's index tensors. They are integers, so `.half()` leaves them alone."""

    main_parent: Tensor
    edge_parent: Tensor
    edge_child: Tensor
    link_source: Tensor
    link_above: Tensor
    link_of_label: Tensor

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        structure = hierarchy.structure
        self.is_tree = hierarchy.is_tree
        starts = structure.level_start.tolist()
        self.levels = [slice(first, last) for first, last in zip(starts, starts[1:])]
        self.edge_starts = structure.parent_start[starts].tolist()
        source, above, of_label, self.link_counts = _chain_links(structure)
        buffers = {
            "main_parent": structure.main_parent,
            "edge_parent": structure.parents,
            "edge_child": np.repeat(np.arange(len(hierarchy)), np.diff(structure.parent_start)),
            "link_source": source,
            "link_above": above,
            "link_of_label": of_label,
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.int64), persistent=False)

    def accumulate(self, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Combine each label's value with those of its ancestors, each taken once."""
        links = by_label(values)
        if not self.is_tree:
            links = links.index_select(0, self.link_source)
        layers = list(links.split(self.link_counts))
        for depth, above in enumerate(self.link_above.split(self.link_counts)[1:], start=1):
            layers[depth] = combine(layers[depth], layers[depth - 1].index_select(0, above))
        links = torch.cat(layers)
        if not self.is_tree:
            links = links.index_select(0, self.link_of_label)
        return links.T.reshape(values.shape)

    def marginals(self, probs: Tensor) -> Tensor:
        dtype = torch.promote_types(probs.dtype, torch.float32)
        # On a DAG a label and its parent multiply in different orders. Without the extra digits,
        # rounding could lift the label above the parent.
        working = dtype if self.is_tree else widest_float(probs.device)
        return self.accumulate(probs.to(working), torch.mul).to(dtype).contiguous()

    def prune(self, sets: Tensor) -> Tensor:
        """Drop the labels that lack an ancestor."""
        return self.accumulate(sets, torch.logical_and).contiguous()

    def fill(self, sets: Tensor) -> Tensor:
        """Add the ancestors of every label."""
        on = by_label(sets).to(torch.float32)
        for first, last in zip(self.edge_starts[-2:0:-1], self.edge_starts[::-1]):
            below = on.index_select(0, self.edge_child[first:last]).clamp_(max=1)
            on.index_add_(0, self.edge_parent[first:last], below)
        return (on > 0).T.reshape(sets.shape).contiguous()

    def eligible(self, target: Tensor) -> Tensor:
        """The cells whose parents are all on."""
        return ~self._any_over_edges(~target, self.edge_parent, self.edge_child)

    def most_specific(self, sets: Tensor) -> Tensor:
        """The labels that are on and have no child on."""
        return sets & ~self._any_over_edges(sets, self.edge_child, self.edge_parent)

    def _any_over_edges(self, sets: Tensor, source: Tensor, destination: Tensor) -> Tensor:
        flags = by_label(sets).to(torch.float32)
        counts = torch.zeros_like(flags).index_add_(0, destination, flags.index_select(0, source))
        return (counts > 0).T.reshape(sets.shape)


def _chain_links(structure: Structure) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[int]]:
    """Unfold a DAG into a forest of links in which each label's path holds each of its ancestors once.

    A label's links are its extras and then itself, hung below its main parent's last link. Returns the
    label that each link reads, the link above it (counted within the layer above), each label's last
    link, and the size of each layer.
    """
    count, levels = len(structure.main_parent), structure.level_start
    lengths = np.diff(structure.extra_start).astype(np.int64) + 1
    last = np.cumsum(lengths) - 1
    source = np.insert(structure.extras, structure.extra_start[1:], np.arange(count))
    above = np.arange(len(source)) - 1
    above[last - lengths + 1] = last[structure.main_parent]
    last_layer = lengths - 1
    for first, end in zip(levels[1:-1], levels[2:]):
        last_layer[first:end] += last_layer[structure.main_parent[first:end]] + 1
    layer = np.repeat(last_layer - last, lengths) + np.arange(len(source))
    order = np.argsort(layer, kind="stable")
    rank, counts = np.argsort(order), np.bincount(layer)
    within_layer = rank - (np.cumsum(counts) - counts)[layer]
    return source[order], within_layer[above][order], rank[last], counts.tolist()


_graphs: WeakKeyDictionary[Hierarchy, dict[torch.device, LabelGraph]] = WeakKeyDictionary()


def graph_of(hierarchy: Hierarchy, device: torch.device) -> LabelGraph:
    """The hierarchy's graph on a device, built once."""
    if torch.compiler.is_exporting():  # tensors made while exporting are fake, and must not be kept
        return LabelGraph(hierarchy).to(device)
    if torch.compiler.is_compiling():
        return torch.compiler.disable(graph_of)(hierarchy, device)
    graphs = _graphs.setdefault(hierarchy, {})
    if device not in graphs:
        with torch.inference_mode(False):  # indices made in inference mode could not serve a backward pass
            graphs[device] = LabelGraph(hierarchy).to(device)
    return graphs[device]

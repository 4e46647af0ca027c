"""Passes up and down a hierarchy in tensor operations: any device, differentiable and exportable.

The rule for marginals is written here, and once more as a compiled kernel in `decoding/kernels/threshold.py`.
"""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .._util.devices import widest_float
from .core import Hierarchy

ROUNDING = 1e-5  # a smaller share of a label's marginal is what subtracting its children leaves by rounding

Combine = Callable[[Tensor, Tensor], Tensor]


def by_label(values: Tensor) -> Tensor:
    """(..., labels) to (labels, rows), in which picking a label copies one contiguous run."""
    return values.reshape(-1, values.shape[-1]).T.contiguous()


class LabelGraph(nn.Module):
    """A hierarchy's index tensors. They are integers, so `.half()` leaves them alone."""

    main_parent: Tensor
    edge_parent: Tensor
    edge_child: Tensor
    given_parent: Tensor
    given_child: Tensor
    chain_parent: Tensor  # the last column stands for the root
    costs: Tensor  # only those from `graph_of` have them

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        structure = hierarchy.structure
        level_starts = structure.level_start.tolist()
        self.is_tree = hierarchy.is_tree
        self.is_exclusive = hierarchy.is_exclusive
        self.levels = [slice(first, last) for first, last in zip(level_starts, level_starts[1:])]
        self.edge_starts = structure.parent_start[level_starts].tolist()

        given_start, given_parents = structure.given()
        _register_indices(
            self,
            main_parent=structure.main_parent,
            edge_parent=structure.parents,
            edge_child=_owners(structure.parent_start),
            given_parent=given_parents,
            given_child=_owners(given_start),
            chain_parent=structure.chain_parent % (len(hierarchy) + 1),
        )

        self.lineages = _Paths(structure.main_parent, structure.extra_start, structure.extras)
        self.chains = None
        if structure.is_conditioned:
            no_extras = np.zeros_like(structure.extra_start)
            self.chains = _Paths(structure.conditioning_parent, no_extras, structure.extras[:0])

    def accumulate(self, values: Tensor, combine: Combine) -> Tensor:
        """Combine each label's value with those of its ancestors, each taken once."""
        return self.lineages(values, combine)

    def sum_below(self, values: Tensor) -> Tensor:
        """Add to each label's value those of its descendants, each taken once."""
        return self.lineages.sum_upwards(values)

    def max_below(self, values: Tensor) -> Tensor:
        """The largest value at or below each label."""
        largest = by_label(values)
        for first, last in zip(self.edge_starts[-2:0:-1], self.edge_starts[::-1]):
            parents = self.edge_parent[first:last, None].expand(-1, largest.shape[1])
            largest = largest.scatter_reduce(0, parents, largest.index_select(0, self.edge_child[first:last]), "amax")
        return largest.T.reshape(values.shape)

    def terminals(self, totals: Tensor) -> Tensor:
        """The inverse of `sum_below`: from the marginals of rows with one path, the chance that it ends at a label."""
        if self.is_tree:
            by_parent = by_label(totals)
            children = by_parent.index_select(0, self.edge_child)
            return by_parent.index_add(0, self.edge_parent, -children).T.reshape(totals.shape)

        own = totals
        for _ in self.levels[1:]:  # each round settles one more level, from the bottom
            own = totals - (self.sum_below(own) - own)
        return own

    def marginals(self, probs: Tensor) -> Tensor:
        """P(label), in float32 or wider."""
        dtype = torch.promote_types(probs.dtype, torch.float32)

        # Under the product over all ancestors, a label and its parent multiply in different orders.
        # Without the extra digits, rounding could lift the label above the parent.
        needs_digits = not self.is_tree and self.chains is None
        working = widest_float(probs.device) if needs_digits else dtype

        return self._chain_rule(probs.to(working), torch.mul).to(dtype).contiguous()

    def conditionals(self, marginals: Tensor) -> Tensor:
        """The inverse of `marginals` along one chain of parents, for marginals that never rise downwards."""
        parents = nn.functional.pad(marginals, (0, 1), value=1.0).index_select(-1, self.chain_parent)
        return (marginals / parents.clamp(min=1e-30)).clamp(max=1)

    def log_marginals(self, log_probs: Tensor) -> Tensor:
        """For deep hierarchies and for gradients, where the products would underflow."""
        return self._chain_rule(log_probs, torch.add)

    def _chain_rule(self, values: Tensor, combine: Combine) -> Tensor:
        if self.chains is None:
            return self.lineages(values, combine)

        along_chain = self.chains(values, combine)
        return self.lineages(along_chain, _least)

    def prune(self, sets: Tensor) -> Tensor:
        """Drop the labels that lack an ancestor."""
        return self.accumulate(sets, torch.logical_and).contiguous()

    def fill(self, sets: Tensor) -> Tensor:
        """Add the ancestors of every label."""
        return (self.sum_below(sets.float()) > 0).contiguous()

    def eligible(self, target: Tensor) -> Tensor:
        """Where the parents are on that a label's probability is conditional on; for a soft target, how far."""
        if not target.is_floating_point():
            return ~_any_over_edges(~target, self.given_parent, self.given_child)

        parents = target.index_select(-1, self.given_parent)
        return torch.ones_like(target).scatter_reduce(-1, self.given_child.expand_as(parents), parents, "amin")

    def most_specific(self, sets: Tensor) -> Tensor:
        """The labels that are on and have no child on."""
        return sets & ~_any_over_edges(sets, self.edge_child, self.edge_parent)

    def specific(self, marginals: Tensor) -> Tensor:
        """The probability that a label is on and none of its children is. Ancestors of a good answer score low."""
        if self.is_exclusive:
            terminals = self.terminals(marginals)
            return terminals * (terminals > ROUNDING * marginals)

        # P(child | parent) is a ratio of marginals, since a child implies its parent.
        by_row = by_label(marginals)
        parents = by_row.index_select(0, self.edge_parent).clamp(min=torch.finfo(marginals.dtype).tiny)
        child_is_off = (1 - by_row.index_select(0, self.edge_child) / parents).clamp(min=0)

        log_no_child = torch.zeros_like(by_row).index_add(0, self.edge_parent, child_is_off.log())
        return marginals * log_no_child.exp().T.reshape(marginals.shape)

    def known(self, target: Tensor) -> Tensor:
        """What is known of a target whose most specific labels say nothing about those below them."""
        return target | self.prune(~self.most_specific(target))


class _Paths(nn.Module):
    """A forest of links in which each label's path holds its parent's path, its extras, and then itself."""

    source: Tensor  # the label that each link reads
    above: Tensor  # the link above it, counted within the layer above
    last: Tensor  # each label's last link

    def __init__(self, parent: np.ndarray, extra_start: np.ndarray, extras: np.ndarray) -> None:
        super().__init__()
        lengths = np.diff(extra_start).astype(np.int64) + 1
        last = np.cumsum(lengths) - 1
        source = np.insert(extras, extra_start[1:], np.arange(len(parent)))

        above = np.arange(len(source)) - 1
        above[last - lengths + 1] = last[parent]

        last_layer = _sum_along_paths(lengths, parent) - 1
        layer = np.repeat(last_layer - last, lengths) + np.arange(len(source))
        layer_sizes = np.bincount(layer)

        order = np.argsort(layer, kind="stable")
        rank = np.argsort(order)
        within_layer = rank - (np.cumsum(layer_sizes) - layer_sizes)[layer]

        self.layer_sizes = layer_sizes.tolist()
        self.links_are_labels = np.array_equal(source[order], np.arange(len(parent)))
        _register_indices(self, source=source[order], above=within_layer[above][order], last=rank[last])

    def forward(self, values: Tensor, combine: Combine) -> Tensor:
        links = by_label(values)
        if not self.links_are_labels:
            links = links.index_select(0, self.source)

        layers = list(links.split(self.layer_sizes))
        for depth, above in enumerate(self.above.split(self.layer_sizes)[1:], start=1):
            layers[depth] = combine(layers[depth], layers[depth - 1].index_select(0, above))

        links = torch.cat(layers)
        if not self.links_are_labels:
            links = links.index_select(0, self.last)
        return links.T.reshape(values.shape)

    def sum_upwards(self, values: Tensor) -> Tensor:
        """The transpose of a sum along the paths."""
        labels = by_label(values)
        links = labels
        if not self.links_are_labels:
            links = labels.new_zeros(len(self.source), labels.shape[1]).index_add(0, self.last, labels)

        layers = list(links.split(self.layer_sizes))
        aboves = self.above.split(self.layer_sizes)
        for depth in range(len(layers) - 1, 0, -1):
            layers[depth - 1] = layers[depth - 1].index_add(0, aboves[depth], layers[depth])

        links = torch.cat(layers)
        if not self.links_are_labels:
            links = torch.zeros_like(labels).index_add(0, self.source, links)
        return links.T.reshape(values.shape)


def _least(one: Tensor, other: Tensor) -> Tensor:
    """The gradient of `torch.minimum` takes three times as long, to share itself out among equals."""
    return torch.where(one <= other, one, other) if one.requires_grad else torch.minimum(one, other)


def _sum_along_paths(values: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """By pointer jumping, in a number of steps that is logarithmic in the depth."""
    totals = np.append(values, 0)  # the last entry is the root's, which parent -1 reaches
    jump = np.append(parent, -1)
    while (jump >= 0).any():
        totals = totals + totals[jump]
        jump = jump[jump]

    return totals[:-1]


def _owners(start: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(start) - 1), np.diff(start))


def _register_indices(module: nn.Module, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(array, dtype=torch.int64), persistent=False)


def _any_over_edges(sets: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    flags = by_label(sets).to(torch.float32)
    counts = torch.zeros_like(flags).index_add_(0, destination, flags.index_select(0, source))
    return (counts > 0).T.reshape(sets.shape)


# By identity, since comparing two large hierarchies takes longer than a prediction.
_graphs: dict[int, dict[torch.device, LabelGraph]] = {}


def graph_of(hierarchy: Hierarchy, device: torch.device) -> LabelGraph:
    """The hierarchy's graph on a device, built once."""
    # Tensors made while exporting are fake, and must not be kept.
    if torch.compiler.is_exporting() and device not in _graphs.get(id(hierarchy), ()):
        return LabelGraph(hierarchy).to(device)

    _keep_graph(hierarchy, device)
    return _graphs[id(hierarchy)][device]


def _keep_graph(hierarchy: Hierarchy, device: torch.device) -> None:
    if id(hierarchy) not in _graphs:
        _graphs[id(hierarchy)] = {}
        weakref.finalize(hierarchy, _graphs.pop, id(hierarchy), None)

    by_device = _graphs[id(hierarchy)]
    if device not in by_device:
        with torch.inference_mode(False):  # indices made in inference mode could not serve a backward pass
            graph = LabelGraph(hierarchy).to(device)
            graph.costs = hierarchy.costs.to(device, widest_float(device))
            by_device[device] = graph


# The compiler then calls it, and does not trace it. Its decorator would take a second to import.
_keep_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]

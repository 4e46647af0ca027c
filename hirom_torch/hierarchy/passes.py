"""Passes up and down a hierarchy in tensor operations: any device, differentiable and exportable.

The rule for marginals is written here, and once more as a compiled kernel in `decoding/kernels/threshold.py`.
"""

import weakref

import numpy as np
import torch
from torch import Tensor, nn

from .._util.devices import is_exporting, run_while_compiling, widest_float
from . import paths
from .core import BY_IDENTITY, Hierarchy
from .paths import Combine, Paths, by_label, register_indices

ROUNDING = 1e-5  # a smaller share of a label's marginal is what subtracting its children leaves by rounding


class LabelGraph(nn.Module):
    """A hierarchy's index tensors and masks, which `.half()` leaves alone."""

    main_parent: Tensor
    edge_parent: Tensor
    edge_child: Tensor
    given_parent: Tensor
    given_child: Tensor
    chain_parent: Tensor  # the last column stands for the root
    leaves: Tensor
    is_terminal: Tensor  # a leaf, or an inner label at which training rows end

    # Only those from `graph_of` have these.
    costs: Tensor
    confusions: tuple[Tensor, ...]  # the true labels, the answered ones and their costs; empty if there are none

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        structure = hierarchy.structure
        level_starts = structure.level_start.tolist()
        self.is_tree = hierarchy.is_tree
        self.is_exclusive = hierarchy.is_exclusive
        self.levels = [slice(first, last) for first, last in zip(level_starts, level_starts[1:])]
        self.edge_starts = structure.parent_start[level_starts].tolist()

        given_start, given_parents = structure.given()
        register_indices(
            self,
            main_parent=structure.main_parent,
            edge_parent=structure.parents,
            edge_child=_owners(structure.parent_start),
            given_parent=given_parents,
            given_child=_owners(given_start),
            chain_parent=structure.chain_parent % (len(hierarchy) + 1),
        )

        inner_terminals = set(hierarchy.row_terminals) - {""}
        self.can_be_empty = "" in hierarchy.row_terminals
        self.has_inner_terminals = bool(inner_terminals)

        is_leaf = np.diff(structure.child_start) == 0
        is_terminal = is_leaf | [name in inner_terminals for name in hierarchy.names] if inner_terminals else is_leaf
        register_indices(self, leaves=np.flatnonzero(is_leaf))
        self.register_buffer("is_terminal", torch.tensor(is_terminal, device="cpu"), persistent=False)

        self.lineages = Paths(structure.main_parent, structure.extra_start, structure.extras)
        self.chains = None
        if structure.is_conditioned:
            no_extras = np.zeros_like(structure.extra_start)
            self.chains = Paths(structure.conditioning_parent, no_extras, structure.extras[:0])

    def accumulate(self, values: Tensor, combine: Combine) -> Tensor:
        """Combine each label's value with those of its ancestors, each taken once."""
        return self.lineages(values, combine)

    def sum_below(self, values: Tensor) -> Tensor:
        """Add to each label's value those of its descendants, each taken once."""
        return self.lineages.sum_upwards(values)

    def max_below(self, values: Tensor) -> Tensor:
        """The largest value at or below each label."""
        if self.lineages.can_jump and paths.prefers_jumps(values):
            return self.lineages.max_upwards(values)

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

    def along_chains(self, values: Tensor, combine: Combine) -> Tensor:
        """The chain rule, before each label is capped at its other parents."""
        return (self.chains or self.lineages)(values, combine)

    def _chain_rule(self, values: Tensor, combine: Combine) -> Tensor:
        along_chains = self.along_chains(values, combine)
        return along_chains if self.chains is None else self.lineages(along_chains, _least)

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


def _least(one: Tensor, other: Tensor) -> Tensor:
    """The gradient of `torch.minimum` takes three times as long, to share itself out among equals."""
    return torch.where(one <= other, one, other) if one.requires_grad else torch.minimum(one, other)


def _owners(start: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(start) - 1), np.diff(start))


def _any_over_edges(sets: Tensor, source: Tensor, destination: Tensor) -> Tensor:
    flags = by_label(sets).to(torch.float32)
    counts = torch.zeros_like(flags).index_add_(0, destination, flags.index_select(0, source))
    return (counts > 0).T.reshape(sets.shape)


class _Graphs:
    """An attribute for each hierarchy and device. The compiler would not see an entry join a dictionary."""


_graphs = _Graphs()


def graph_of(hierarchy: Hierarchy, device: torch.device) -> LabelGraph:
    """The hierarchy's graph on a device, built once."""
    # By identity, since comparing two large hierarchies takes longer than a prediction.
    name = _keep_graph(id(hierarchy), device)
    return getattr(_graphs, name) if name else _priced_graph(hierarchy, device)


@run_while_compiling
def _keep_graph(identity: int, device: torch.device) -> str | None:
    """Returns its name in `_graphs`. The compiler of torch 2.11 can pass only constants."""
    name = f"graph_{identity}_{device.type}_{device.index}"
    if hasattr(_graphs, name):
        return name
    if is_exporting():  # tensors made now are fake, and must not be kept
        return None

    hierarchy = BY_IDENTITY[identity]
    with torch.inference_mode(False):  # indices made in inference mode could not serve a backward pass
        setattr(_graphs, name, _priced_graph(hierarchy, device))
    weakref.finalize(hierarchy, vars(_graphs).pop, name, None)
    return name


def _priced_graph(hierarchy: Hierarchy, device: torch.device) -> LabelGraph:
    graph = LabelGraph(hierarchy).to(device)
    graph.costs = torch.tensor(hierarchy.cost_array, dtype=widest_float(device), device=device)
    graph.confusions = tuple(part.to(device) for part in confusion_tensors(hierarchy, {}, widest_float(device)))
    return graph


def confusion_tensors(hierarchy: Hierarchy, others: dict[tuple[str, str], float], dtype: torch.dtype) -> list[Tensor]:
    """The true labels, the answered ones and the costs of its own confusions and of `others`, on the CPU."""
    costs = {pair: cost for pair, cost in (hierarchy.confusion_costs | others).items() if cost}
    columns = [torch.tensor([hierarchy.index(name) for name in names], device="cpu") for names in zip(*costs)]
    return [*columns, torch.tensor(list(costs.values()), dtype=dtype, device="cpu")] if costs else []

"""Limiting answers to some branches of a hierarchy."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import InputError, at
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of

Labels = Iterable[str] | str | None


class Branches:
    """The labels at or below `only`, without those at or below `exclude`.

    Attributes:
        inside: A mask of those labels.
    """

    def __init__(self, hierarchy: Hierarchy, only: Labels, exclude: Labels) -> None:
        self.hierarchy = hierarchy
        self.inside = ~self._below(exclude or [], "exclude")
        if only:
            self.inside &= self._below(only, "only")
        if not self.inside.any():
            raise InputError("only and exclude leave no label")

    def limit(self, probs: Tensor, specific: Tensor | None) -> Tensor:
        """For one path a row, the probabilities given that it ends inside. Otherwise, the others are ruled out."""
        graph = graph_of(self.hierarchy, probs.device)
        inside = self.inside.to(probs.device)
        if not self.hierarchy.is_exclusive:
            return probs * graph.fill(inside)

        # Where the model rules out every ending inside, all of them are equally likely.
        leaves = graph.most_specific(inside)
        specific = graph.specific(graph.marginals(probs)) if specific is None else specific
        endings = specific * inside + 1e-30 * leaves
        marginals = graph.sum_below(endings / endings.sum(-1, keepdim=True))

        parents = torch.ones_like(marginals).index_copy(-1, graph.given_child, marginals[..., graph.given_parent])
        return (marginals / parents.clamp(min=1e-37)).clamp(max=1)

    def _below(self, labels: Iterable[str] | str, option: str) -> Tensor:
        named = torch.zeros(len(self.hierarchy), dtype=torch.bool)
        with at(option):
            named[[self.hierarchy.index(label) for label in ([labels] if isinstance(labels, str) else labels)]] = True
        return graph_of(self.hierarchy, named.device).accumulate(named, torch.logical_or)

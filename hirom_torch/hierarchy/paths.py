"""Combining values along the paths of a forest: a layer at a time on a CPU, and by pointer jumping on a device.

Layers do the least arithmetic. But a device spends its time on starting operations, and jumps need only two of them
for each doubling of the depth.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

MOST_JUMPS = 1 << 26  # entries in their tables, past which a device goes by layers too

Combine = Callable[[Tensor, Tensor], Tensor]

# Every other way to combine, such as the minimum, takes no harm from meeting a value twice.
NEUTRAL: dict[Combine, int] = {torch.add: 0, torch.mul: 1}


def by_label(values: Tensor) -> Tensor:
    """(..., labels) to (labels, rows), in which picking a label copies one contiguous run."""
    return values.movedim(-1, 0).reshape(values.shape[-1], -1).contiguous()


def prefers_jumps(values: Tensor) -> bool:
    return not values.is_cpu


class Paths(nn.Module):
    """A forest of links in which each label's path holds its parent's path, its extras, and then itself."""

    source: Tensor  # the label that each link reads
    above: Tensor  # the link above it, counted within the layer above
    last: Tensor  # each label's last link
    jumps: Tensor  # for each round, the link that each one takes in; or an added one, which holds a neutral value
    idle_jumps: Tensor  # the same without that added link: one that has nothing to take in takes itself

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
        register_indices(self, source=source[order], above=within_layer[above][order], last=rank[last])

        self.can_jump = (len(layer_sizes) - 1).bit_length() * len(source) <= MOST_JUMPS
        if self.can_jump:
            jumps = _jumps(rank[above][order], layer[order])
            idle_jumps = np.where(jumps < len(source), jumps, np.arange(len(source) + 1))[:, :-1]
            register_indices(self, jumps=jumps, idle_jumps=idle_jumps)

    def forward(self, values: Tensor, combine: Combine) -> Tensor:
        """Each label's value, combined with those on its path."""
        if self.can_jump and prefers_jumps(values):
            return self._by_jumps(values, combine)

        # A softmax and its gradient follow such sums, and transposing twice would cost more than picking columns.
        stays = combine is torch.add and values.requires_grad and values.stride(-1) == 1 and self.links_are_labels
        stays = stays and not torch.jit.is_tracing()  # which checks its graph against one without gradients
        dim = -1 if stays else 0

        links = values.reshape(-1, values.shape[-1]) if stays else self._at(by_label(values), self.source, 0)
        layers = list(links.split(self.layer_sizes, dim))
        for depth, above in enumerate(self.above.split(self.layer_sizes)[1:], start=1):
            layers[depth] = combine(layers[depth], layers[depth - 1].index_select(dim, above))

        links = torch.cat(layers, dim)
        return (links if stays else self._at(links, self.last, 0).T).reshape(values.shape)

    def sum_upwards(self, values: Tensor) -> Tensor:
        """The transpose of a sum along the paths."""
        if self.can_jump and prefers_jumps(values):
            links = nn.functional.pad(self._added_at(values, self.last, len(self.source), -1), (0, 1))
            for jump in self.jumps.unbind()[::-1]:
                links = links.index_add(-1, jump, links)
            return self._added_at(links[..., :-1], self.source, len(self.last), -1)

        layers = list(self._added_at(by_label(values), self.last, len(self.source), 0).split(self.layer_sizes))
        aboves = self.above.split(self.layer_sizes)
        for depth in range(len(layers) - 1, 0, -1):
            layers[depth - 1] = layers[depth - 1].index_add(0, aboves[depth], layers[depth])

        return self._added_at(torch.cat(layers), self.source, len(self.last), 0).T.reshape(values.shape)

    def max_upwards(self, values: Tensor) -> Tensor:
        """The largest value of the labels on whose paths each label lies, by jumps."""
        shape = (*values.shape[:-1], len(self.source))
        links = values.amin(-1, keepdim=True).detach().sub(1).expand(shape).index_copy(-1, self.last, values)
        for jump in self.idle_jumps.unbind()[::-1]:
            links = links.scatter_reduce(-1, jump.expand(shape), links, "amax")
        return values.scatter_reduce(-1, self.source.expand(shape), links, "amax")

    def _by_jumps(self, values: Tensor, combine: Combine) -> Tensor:
        links = self._at(values, self.source, -1)
        is_padded = combine in NEUTRAL
        if is_padded:
            links = nn.functional.pad(links, (0, 1), value=NEUTRAL[combine])

        for jump in (self.jumps if is_padded else self.idle_jumps).unbind():
            links = combine(links, links.index_select(-1, jump))
        return self._at(links[..., : len(self.source)], self.last, -1)

    def _at(self, values: Tensor, indices: Tensor, dim: int) -> Tensor:
        """From labels to links, or back."""
        return values if self.links_are_labels else values.index_select(dim, indices)

    def _added_at(self, values: Tensor, indices: Tensor, size: int, dim: int) -> Tensor:
        """The transpose of `_at`."""
        if self.links_are_labels:
            return values

        shape = (size, values.shape[1]) if dim == 0 else (*values.shape[:-1], size)
        return values.new_zeros(shape).index_add(dim, indices, values)


def register_indices(module: nn.Module, **arrays: np.ndarray) -> None:
    for name, array in arrays.items():
        module.register_buffer(name, torch.tensor(array, dtype=torch.int64, device="cpu"), persistent=False)


def _jumps(above: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Sklansky's scan: in round k, a link whose layer has bit k takes in the 2**k layers above those that it holds.

    A child thus multiplies in its parent's order, so that rounding cannot lift it above the parent.
    """
    jumps = np.full((int(layer[-1]).bit_length(), len(layer) + 1), len(layer))
    for bit, jump in enumerate(jumps):
        has_bit = (layer >> bit) & 1 == 1
        jump[:-1][has_bit] = above[has_bit]
        above = np.where(has_bit, above[above], above)

    return jumps


def _sum_along_paths(values: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """By pointer jumping, in a number of steps that is logarithmic in the depth."""
    totals = np.append(values, 0)  # the last entry is the root's, which parent -1 reaches
    jump = np.append(parent, -1)
    while (jump >= 0).any():
        totals = totals + totals[jump]
        jump = jump[jump]

    return totals[:-1]

"""Mixup, CutMix and label smoothing, as weighted means of losses.

That equals the loss on the mean of the targets, and holds also where no such mean exists: for rows with unknown
labels, with weights, or that an ensemble's member must not learn from.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util.fixed import Fixed
from ..backbones import Views
from ..errors import InputError
from ..hierarchy import Hierarchy

CUTMIX_ALPHA = 1.0  # as in the recipes of timm and torchvision
UNITS = 2**24  # float32 adds up whole numbers of them exactly


def mixed(inputs: Any, alpha: float, can_cut: bool) -> tuple[Any, float]:
    """Each row with some of the row before it, and the share that it keeps of its own."""
    from torchvision.transforms import v2

    if isinstance(inputs, Views) and inputs.bags is None:
        dense = {name: part for name, part in inputs._asdict().items() if part is not None}
        together, kept = mixed(torch.cat(list(dense.values()), dim=1), alpha, False)
        parts = together.split([part.shape[1] for part in dense.values()], dim=1)
        return inputs._replace(**dict(zip(dense, parts))), kept

    if not (isinstance(inputs, Tensor) and inputs.is_floating_point() and inputs.layout == torch.strided):
        raise InputError(
            "mixup blends one tensor of floats, such as one image a row or dense features. Tokens, n-grams, sparse "
            "features and rows of several parts cannot be blended: leave mixup out"
        )

    is_cut = can_cut and inputs.ndim == 4
    transform = v2.CutMix(alpha=CUTMIX_ALPHA) if is_cut else v2.MixUp(alpha=alpha)
    is_first = torch.eye(len(inputs), 1)  # as the label, it shows the share without asking the device
    images, shares = transform(inputs if inputs.ndim == 4 else inputs.reshape(len(inputs), 1, 1, -1), is_first)
    return images.reshape(inputs.shape), float(shares[0])


def mixed_losses(losses_of: Callable[[Tensor], Tensor], outputs: Tensor, kept: float, fold: Tensor | None) -> Tensor:
    """For each member and row, the loss on that row's target of the two outputs that its input went into."""
    own, lent = losses_of(outputs), losses_of(outputs.roll(-1, dims=1))
    return kept * unless_held_out(own, fold, 1) + (1 - kept) * unless_held_out(lent, fold, -1)


def unless_held_out(losses: Tensor, fold: Tensor | None, shift: int) -> Tensor:
    """A member must not see a row of its own fold, even blended into the one `shift` places further on."""
    if fold is None:
        return losses
    may_see = fold.roll(shift) != torch.arange(len(losses), device=losses.device)[:, None]
    return losses * may_see.reshape(*may_see.shape, *[1] * (losses.ndim - 2))


class EvenTarget(Fixed):
    """The soft target of a leaf drawn at random. Its sums are exact, so that no row seems to end above a leaf."""

    units: Tensor

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        leaves = np.flatnonzero(hierarchy.leaves.numpy())
        of_leaves = np.diff(np.arange(len(leaves) + 1) * UNITS // len(leaves))
        self.keep(False, units=torch.from_numpy(of_leaves @ hierarchy.close(leaves[:, None].tolist())))

    def forward(self, outputs: Tensor) -> Tensor:
        """For each row of the members' outputs."""
        return (self.units.float() / UNITS).expand(*outputs.shape[1:-1], -1)

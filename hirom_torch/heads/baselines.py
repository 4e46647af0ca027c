"""The heads that papers compare with. Each gives marginals directly, so every decoder and score applies."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..functional import masked_cross_entropy
from .base import HeldOut, LinearHead, MarginalHead
from .sigmoid import base_logits, platt_scaling
from .softmax import SoftmaxHead


class FlatHead(MarginalHead, LinearHead):
    """A sigmoid for each label, which learns from every row. For decoding, each label is capped at its parents."""

    def first_bias(self) -> np.ndarray:
        """One label a level."""
        level_sizes = np.diff(self.hierarchy.structure.level_start)
        return -np.log(np.repeat(level_sizes, level_sizes))

    def marginals(self, outputs: Tensor) -> Tensor:
        return self.graph.accumulate(outputs.sigmoid(), torch.minimum)

    def learned(self, target: Tensor, known: Tensor | None) -> Tensor:
        return torch.ones_like(target) if known is None else known

    def loss(self, outputs: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        return masked_cross_entropy(outputs, target, self.learned(target, known))

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        self.bias.data.copy_(base_logits(positives, eligible[0]))

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        return platt_scaling(held_out, self.learned, self.hierarchy)


class MaxConstraintHead(FlatHead):
    """C-HMCNN (Giunchiglia and Lukasiewicz, 2020): a label's output is the largest sigmoid at or below it."""

    def marginals(self, outputs: Tensor) -> Tensor:
        return self.graph.max_below(outputs).sigmoid()

    def loss(self, outputs: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        """A true label takes that maximum over its true descendants only."""
        on = (target * self.learned(target, known)).to(outputs.dtype)
        off = self.learned(target, known).to(outputs.dtype) - on

        of_true = self.graph.max_below(outputs.where(on > 0, outputs.detach().amin(-1, keepdim=True)))
        of_all = self.graph.max_below(outputs)
        return masked_cross_entropy(of_true, on, on) + masked_cross_entropy(of_all, torch.zeros_like(off), off)

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        """One slope and shift for all labels, so that the largest output below each stays the same one."""
        largest = [part._replace(outputs=self.graph.max_below(part.outputs)) for part in held_out]
        slope, shift = super().fit_calibration(largest)
        return slope.median(), shift.median()


class FlatSoftmaxHead(SoftmaxHead):
    """One softmax over the labels at which rows end, with no weights shared along a path."""

    def from_linear(self, linear: Tensor) -> Tensor:
        return linear

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        super().start(positives, eligible)
        self.bias.data.copy_(super().from_linear(self.bias.data))

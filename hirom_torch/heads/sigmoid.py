"""One sigmoid per label, which learns only from the rows that have the label's parents."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..hierarchy import Hierarchy
from .base import HeldOut, LinearHead
from .platt import platt_scaling


class SigmoidHead(LinearHead):
    """Masked sigmoids: the head for rows that can have any closed set of labels."""

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1) -> None:
        super().__init__(hierarchy, width, members)

        # Until it is told the rates, it expects one label among siblings. From a half each, the first steps
        # would go to switching them all off, through the backbone, and undo what that has learned.
        families = hierarchy.structure.main_parent + 1
        siblings = np.bincount(families)[families] - 1
        self.bias.data.copy_(torch.from_numpy(-np.log(siblings.clip(min=1))))

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        self.bias.data.copy_(base_logits(positives, eligible))

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        return platt_scaling(held_out, self.learned, self.hierarchy)


def base_logits(positives: Tensor, eligible: Tensor) -> Tensor:
    """The logit of each label's rate where its parents are on, kept off 0 and 1."""
    return ((positives + 0.2) / (eligible - positives + 0.8)).log().float()

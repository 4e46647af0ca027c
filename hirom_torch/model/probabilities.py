"""The part of a model that learns: from tensors to probabilities and a loss."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import backbones
from .._util.checks import check_probabilities, checks_on_host_only
from .._util.devices import full_precision, map_tensors, to_device
from ..batch import Precomputed, both_known, check_known, check_weights
from ..errors import InputError
from ..heads import Head, HeadChoice, make_head
from ..hierarchy import Hierarchy


class ProbabilityModel(nn.Module):
    """A backbone, a head and its calibration. `HierarchicalClassifier` describes the arguments."""

    slope: Tensor
    shift: Tensor
    excess: Tensor
    label_counts: Tensor
    _has_checked_on_device = False

    def __init__(
        self,
        backbone: nn.Module,
        hierarchy: Hierarchy,
        width: int | None,
        unknown_below: bool,
        head: HeadChoice | None,
        exclusive: bool,
        members: int | None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.width = int(width or backbones.output_width(backbone))

        # Released state dicts have the head's weights under this name.
        head = ("softmax" if exclusive else "sigmoid") if head is None else head
        self.heads = make_head(head, hierarchy, self.width, int(members or backbones.members_of(backbone)))
        self.hierarchy = self.head.hierarchy
        if exclusive and not self.exclusive:
            raise InputError(f"exclusive needs a head that gives each row one path; found {type(self.head).__name__}")

        self.register_buffer("slope", torch.ones(self.head.out_features))
        self.register_buffer("shift", torch.zeros(self.head.out_features))
        self.register_buffer("excess", torch.zeros(len(hierarchy)))
        self.register_buffer("label_counts", torch.zeros(2, len(hierarchy), dtype=torch.int64))

        self.unknown_below = bool(unknown_below)

    @property
    def head(self) -> Head:
        return self.heads

    @property
    def exclusive(self) -> bool:
        return self.hierarchy.is_exclusive

    @property
    def device(self) -> torch.device:
        return self.slope.device

    @property
    def training_rows(self) -> int:
        """0 for a model that was not told its label counts."""
        return int(self.label_counts[1, 0])

    def forward(
        self,
        x: Any = None,
        labels: Tensor | None = None,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
    ) -> Any:
        """Each label's probability given its parents.

        Args:
            x: What the backbone takes.
            labels: With the arguments that follow it, what the `Trainer` of transformers passes: closed label sets.
            input_ids: With `attention_mask` and `token_type_ids`, a tokenizer's tensors in place of `x`.
            pixel_values: An image processor's tensor in place of `x`.

        Returns:
            Calibrated `probs` of shape (..., labels), in float32 or wider. For the `Trainer`'s arguments, a dictionary
            of `probs` and, if there are `labels`, the `loss`.
        """
        if x is not None and labels is None:
            return self.head.probs(self.calibrated(self.outputs(x)))

        tokens = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        tokens = {name: tensor for name, tensor in tokens.items() if tensor is not None}
        features = Precomputed(self.features(next((own for own in (x, pixel_values) if own is not None), tokens)))

        found = {} if labels is None else {"loss": self.loss(features, labels)}
        return found | {"probs": self.head.probs(self.calibrated(self.outputs(features)))}

    def logits(self, x: Any) -> Tensor:
        """The log-odds of what `forward` returns."""
        return self.head.logits(self.calibrated(self.outputs(x)))

    def outputs(self, x: Any, fold: Tensor | None = None) -> Tensor:
        """The head's uncalibrated outputs; with `fold`, from the members that did not learn from these rows."""
        features = self.features(x)
        with full_precision(self.device):
            return self.head(features, self.head.checked_fold(fold))

    def features(self, x: Any) -> Any:
        """What the backbone hands to the head, in float32 or wider."""
        if isinstance(x, Precomputed):
            return x.features

        x = x if self.slope.is_cpu else to_device(x, self.device)
        if self.slope.dtype != torch.float32:  # as after `model.bfloat16()`
            x = map_tensors(lambda part: part.to(self.slope.dtype) if part.is_floating_point() else part, x)

        is_bare = backbones.is_from_transformers(self.backbone)
        features = backbones.bare_features(self.backbone, x) if is_bare else self.backbone(x)
        return self.head.checked_features(features)

    def calibrated(self, logits: Tensor) -> Tensor:
        return torch.addcmul(self.shift, logits, self.slope)

    def reset_calibration(self) -> None:
        self.slope.fill_(1)
        self.shift.fill_(0)
        self.excess.fill_(0)

    def marginals(self, probs: Tensor) -> Tensor:
        """`hr.marginals` under the model's own rule.

        Args:
            probs: Conditional probabilities, of shape (..., labels).

        Returns:
            Each label's probability outright, of shape (..., labels).
        """
        return self.head.graph.marginals(check_probabilities(probs, "probs", len(self.hierarchy)))

    def loss(self, x: Any, target: Tensor, weights: Tensor | None = None, known: Tensor | None = None) -> Tensor:
        """The negative log-likelihood of the rows' label sets, averaged over rows and ensemble members.

        Args:
            x: What the backbone takes.
            target: Closed label sets of shape (rows, labels), on the CPU or the model's device. On a device only
                the first batch is checked, since each check makes the host wait.
            weights: Of shape (rows,).
            known: Of the target's shape. Cells where it is False teach nothing.

        Returns:
            One number, to call `backward` on.
        """
        features = self.features(x)
        with full_precision(self.device):
            outputs = self.calibrated(self.head.member_outputs(features))

        with checks_on_host_only() if self._has_checked_on_device else nullcontext():
            target = self.head.checked(target)
            weights = None if weights is None else check_weights(weights, target)
            known = None if known is None else check_known(known, target)
        if not target.is_cpu:
            self._has_checked_on_device = True

        if outputs.shape[1:-1] != target.shape[:-1]:
            shapes = f"{(*outputs.shape[1:-1], len(self.hierarchy))} and {tuple(target.shape)}"
            raise InputError(f"probs and target must have the same shape; found {shapes}")

        target, weights, known = to_device((target, weights, known), self.device)
        return self.head.mean_loss(self.head.loss(outputs, target, self.known(target, known)), weights)

    def known(self, target: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """Where a target's truth is known, by `unknown_below` and by a batch's own mask; None for everywhere."""
        return both_known(self.head.graph_for(target).known(target) if self.unknown_below else None, mask)

"""A head's loss without its layer, for networks that have a last layer of their own."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_tensor
from .._util.devices import full_precision
from ..errors import InputError
from ..functional import Reduction, check_reduction, reduce_rows
from ..hierarchy import Hierarchy
from ..targets import IGNORED, as_dense
from . import Head, head_class
from .label_order import KnowsItsLabels


class HierarchicalLoss(KnowsItsLabels):
    """The loss of any head, where `CrossEntropyLoss` stood: on rows, pixels, tokens or boxes.

    Your last layer gives one logit for each label, inner ones included, in the order of `hierarchy.names`.

    A softmax answers with leaves, and with those inner labels at which a training row has ended. This module's
    state dict holds which those are, so if rows end above the leaves without `unknown_below`, save it too.

    The loss of a mean of label sets is the mean of their losses. For `max_constraint`, and for `sigmoid` on a DAG
    without conditioning parents, it is only near that, since the mean does not tell which labels came together.

    Args:
        hierarchy: The labels.
        head: A name in `hirom_torch.heads.HEADS`. If each row has one path, take `softmax`.
        dim: The dimension of the logits that holds the labels, such as 1 after a convolution.
        ignore_index: An index whose rows give no loss, and do not count in the mean.
        unknown_below: Whether a target that stops at an inner label says nothing about its children.
        reduction: Over rows: `mean`, which is weighted if they have weights; `sum`; or `none`.

    Attributes:
        hierarchy: The one to decode `probs` with. It knows whether rows have one path, and the rule for marginals.

    >>> criterion = hr.HierarchicalLoss(h, head="softmax", dim=1, ignore_index=255, unknown_below=True)
    >>> logits = torch.nn.Conv2d(3, len(h), 1)(torch.randn(2, 3, 8, 8))
    >>> criterion(logits, torch.full((2, 8, 8), h.index("animal"))).backward()
    >>> hr.decode(criterion.probs(logits), criterion.hierarchy, rule="one_path").shape
    torch.Size([2, 8, 8, 4])
    """

    dim: int
    ignore_index: int
    unknown_below: bool
    reduction: Reduction
    head: Head

    def __init__(
        self,
        hierarchy: Hierarchy,
        head: str = "sigmoid",
        *,
        dim: int = -1,
        ignore_index: int = IGNORED,
        unknown_below: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__()
        if not isinstance(hierarchy, Hierarchy):
            raise InputError(f"the first argument must be an hr.Hierarchy; found {type(hierarchy).__name__}")
        if not isinstance(head, str):
            raise InputError(f"head must be a name in hirom_torch.heads.HEADS; found {head!r}")
        if not (isinstance(dim, Integral) and isinstance(ignore_index, Integral)):
            raise InputError(f"dim and ignore_index must be whole numbers; found {dim!r} and {ignore_index!r}")

        self.dim = int(dim)
        self.ignore_index = int(ignore_index)
        self.unknown_below = bool(unknown_below)
        self.reduction = check_reduction(reduction)
        self.head = head_class(head)(hierarchy, 0, 1)
        self.hierarchy = self.head.hierarchy
        for name, _ in list(self.head.named_parameters(recurse=False)):
            delattr(self.head, name)

    def forward(self, logits: Tensor, target: Any, weights: Any = None, known: Any = None) -> Tensor:
        """The negative log-likelihood of the target, computed in float32 or wider.

        Args:
            logits: With `len(hierarchy)` values along `dim`.
            target: Indices, in the logits' shape without `dim`: each stands for that label and its ancestors.
                Or closed label sets in the logits' shape, or weighted means of them, as Mixup and smoothing make;
                means go with neither `known` nor `unknown_below`.
                On a device only the first batch is checked, since each check makes the host wait.
            weights: One for each row, in the shape of indices; or one for each entry of the first dimension.
            known: In the logits' shape. Cells where it is False teach nothing.

        Returns:
            One number; or with the reduction `none`, the logits' shape without `dim`.
        """
        logits = as_tensor(logits, "logits")
        rows = self._labels_last(logits).shape[:-1]
        target = self._like_logits(as_dense(target), logits, "target", rows)
        known = None if known is None else self._like_logits(as_tensor(known, "known"), logits, "known")

        truth = self.head.truth(target, rows, weights, known, self.unknown_below, self.ignore_index)
        self.head.note_endings(truth)
        with full_precision(logits.device):
            losses = self.head.chunked_losses(logits, truth, self._outputs, self.dim)
        return reduce_rows(losses, self.reduction, truth.weights)

    def probs(self, logits: Tensor) -> Tensor:
        """Each label's probability given its parents, for `hr.decode` and `hr.marginals`.

        Args:
            logits: With `len(hierarchy)` values along `dim`.

        Returns:
            `probs` with the labels last, in float32 or wider.
        """
        logits = as_tensor(logits, "logits")
        with full_precision(logits.device):
            return self.head.probs(self._outputs(self._labels_last(logits)))

    def _outputs(self, logits: Tensor) -> Tensor:
        return self.head.from_linear(logits.to(torch.promote_types(logits.dtype, torch.float32)))

    def _labels_last(self, logits: Tensor) -> Tensor:
        labels = len(self.hierarchy)
        if not -logits.ndim <= self.dim < logits.ndim or logits.shape[self.dim] != labels:
            remedy = f". Set dim={logits.shape.index(labels)}" if labels in logits.shape else ""
            raise InputError(
                f"logits must have {labels} values along dim={self.dim}, one for each label, inner ones included; "
                f"found shape {tuple(logits.shape)}{remedy}"
            )

        if self.head.anchor.device != logits.device:  # nobody moves a loss to the device
            with torch.inference_mode(False):
                self.head.to(logits.device)
        return logits.movedim(self.dim, -1)

    def _like_logits(self, values: Tensor, logits: Tensor, name: str, rows: torch.Size | None = None) -> Tensor:
        """Label sets get their labels last. With `rows`, indices of that shape are taken too."""
        if values.shape == logits.shape:
            return values.movedim(self.dim, -1)
        if values.shape == rows and not (values.is_floating_point() or values.dtype == torch.bool):
            return values

        or_indices = "" if rows is None else f", or be whole-number indices of shape {tuple(rows)}"
        found = f"{values.dtype} of shape {tuple(values.shape)}"
        raise InputError(f"{name} must have the logits' shape, {tuple(logits.shape)}{or_indices}; found {found}")

    def extra_repr(self) -> str:
        options = ("dim", "ignore_index", "unknown_below", "reduction")
        return ", ".join([repr(self.hierarchy), *(f"{name}={getattr(self, name)!r}" for name in options)])

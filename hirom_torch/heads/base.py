"""What every head does, and the linear layer that most of them are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._util import limits
from .._util.checks import can_look_at, checks_on_host_only, is_capturing
from .._util.devices import to_device
from .._util.fixed import Fixed
from ..batch import Batch
from ..errors import InputError, some
from ..functional import masked_cross_entropy, reduce_rows
from ..hierarchy import Hierarchy
from ..hierarchy.counts import check_sparse_closed, most_specific
from ..hierarchy.passes import LabelGraph, graph_of
from ..targets import IGNORED, SOFT_ROUNDING, Truth, check_closed, read_truth, sparse_rows

CHANNELS_FIRST = (
    "give your own last layer's logits to hr.HierarchicalLoss(hierarchy, dim=1); "
    "or end the backbone with .movedim(1, -1), or with pooling for one answer a row"
)
CHUNK_ENTRIES = 1 << 19
CHUNK_ROWS = 16  # at least
LOG_SLOPES = (-3.0, 3.0)  # the range in which calibration looks for a slope


class HeldOut(NamedTuple):
    """A head's uncalibrated outputs for rows that it did not learn from. `known` is None if all labels are."""

    outputs: Tensor
    target: Tensor
    known: Tensor | None
    weights: Tensor


class Head(Fixed, ABC):
    """Turns features into outputs, and those into conditional probabilities and a loss.

    The model calibrates the outputs by a slope and a shift. By default there is one a label, which is its logit.

    Args:
        hierarchy: The labels. The head keeps them, marked as exclusive if it is.
        width: The width of the features. In an ensemble, the members' features stand side by side.
        members: The size of the ensemble.

    Attributes:
        out_features: The number of outputs a row.
        config: Further keyword arguments that rebuild the head, as JSON values.
    """

    is_exclusive: ClassVar[bool] = False  # whether it gives each row one path
    anchor: Tensor
    _has_checked_on_device = False

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1) -> None:
        super().__init__()
        if hierarchy.is_exclusive != self.is_exclusive:
            hierarchy = hierarchy.replace(exclusive=self.is_exclusive)

        self.hierarchy = hierarchy
        self.width = width
        self.members = members
        self.out_features = len(hierarchy)
        self.config: dict[str, Any] = {}
        self.register_buffer("anchor", torch.zeros(()), persistent=False)

    def reset_parameters(self) -> None:
        """As it was made, for instance after `to_empty`."""
        self.anchor.zero_()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        loaded = next((own for name, own in state.items() if name.startswith(prefix)), None)
        if metadata.get("assign_to_params_buffers") and loaded is not None:  # the weights then bring their device
            self.anchor = torch.zeros((), device=loaded.device)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    @property
    def graph(self) -> LabelGraph:
        """The hierarchy's tensor passes, on the head's device."""
        return graph_of(self.hierarchy, self.anchor.device)

    @abstractmethod
    def member_outputs(self, features: Tensor) -> Tensor:
        """Each member's outputs for training, of shape (members, ..., out_features)."""

    def forward(self, features: Tensor, fold: Tensor | None = None) -> Tensor:
        """The members' mean outputs; or, for each row, those of the member that its `fold` was kept from."""
        outputs = self.member_outputs(features)
        if fold is None:
            return outputs.mean(0)
        return outputs[fold, torch.arange(len(fold), device=fold.device)]

    def from_linear(self, linear: Tensor) -> Tensor:
        """The outputs, from a linear layer's one value a label. It must itself be linear."""
        return linear

    def logits(self, outputs: Tensor) -> Tensor:
        """The log-odds of each label, given its parents."""
        return outputs

    def probs(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).sigmoid()

    def held_out(self, batch: Batch, unknown_below: bool) -> HeldOut:
        """What `fit_calibration` needs of a `Precomputed` batch on the head's device, with weights and a CSR target."""
        outputs = self(batch.inputs.features, batch.fold)
        dense = torch.from_numpy(batch.target.toarray()).to(outputs.device)
        self.check_target(dense)
        _, known = Truth(dense, None, batch.known, unknown_below).sets_and_known(self.hierarchy)
        return HeldOut(outputs, dense, known, batch.weights)  # type: ignore[arg-type]

    def loss(self, outputs: Tensor, target: Tensor, known: Tensor | None = None) -> Tensor:
        """The negative log-likelihood of each row's target. `outputs` may have a leading dimension of members.

        A soft target is of floats, and comes without `known`.
        """
        return masked_cross_entropy(self.logits(outputs), target, self.learned(target, known))

    def losses(self, outputs: Tensor, truth: Truth) -> Tensor:
        """`loss`, for a target in any form."""
        return self.loss(outputs, *truth.sets_and_known(self.hierarchy))

    def chunked_losses(
        self, values: Tensor, truth: Truth, to_outputs: Callable[[Tensor], Tensor] | None = None, dim: int = -1
    ) -> Tensor:
        """The `losses` of values that have their labels along `dim`, and perhaps a leading dimension of members.

        A CPU takes a map in pieces that fit its cache, since fresh memory for each step costs more than the step.
        """
        rows = truth.rows
        to_outputs = (lambda outputs: outputs) if to_outputs is None else to_outputs
        if is_capturing() or not values.is_cpu or values.numel() <= CHUNK_ENTRIES or rows.numel() <= CHUNK_ROWS:
            return self.losses(to_outputs(values.movedim(dim, -1)), truth)

        axis = max(range(len(rows)), key=rows.__getitem__)
        size = math.ceil(rows[axis] * max(CHUNK_ENTRIES / values.numel(), CHUNK_ROWS / rows.numel()))
        axis_of_values = [own for own in range(values.ndim) if own != dim % values.ndim][axis - len(rows)]

        losses = []
        for number, part in enumerate(values.split(size, axis_of_values)):
            own = truth.part(axis, number * size, part.shape[axis_of_values])
            losses.append(self.losses(to_outputs(part.movedim(dim, -1)), own))
        return torch.cat(losses, axis - len(rows))

    def truth(
        self,
        target: Any,
        rows: Sequence[int] | None,
        weights: Any = None,
        known: Any = None,
        unknown_below: bool = False,
        ignore_index: int = IGNORED,
    ) -> Truth:
        """A target that the head can learn, on its device. The arguments are those of `read_truth`.

        Of the targets that come on a device only the first is checked, since each check makes the host wait.
        """
        with checks_on_host_only() if self._has_checked_on_device else nullcontext():
            options: Any = {"can_be_soft": not unknown_below, "ignore_index": ignore_index}
            truth = read_truth(target, len(self.hierarchy), rows, weights, known, **options)
            if not truth.has_indices:
                self.check_target(truth.target)
            if not truth.target.is_cpu and can_look_at(truth.target):
                self._has_checked_on_device = True

        return to_device(truth._replace(unknown_below=unknown_below), self.anchor.device)

    def note_endings(self, truth: Truth) -> None:
        """Learn what no gradient teaches: where the rows of a training step end."""

    def checked_features(self, features: Any) -> Any:
        """In float32 or wider."""
        if not isinstance(features, Tensor) or features.shape[-1] != self.width:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            is_map = isinstance(features, Tensor) and features.ndim > 2
            remedy = f"If the channels come first, {CHANNELS_FIRST}. Otherwise set" if is_map else "Set"
            raise InputError(f"the backbone must return (rows, {self.width}); found {found}. {remedy} width to match")
        return features.to(torch.promote_types(features.dtype, torch.float32))

    def checked_fold(self, fold: Tensor | None) -> Tensor | None:
        if fold is not None and can_look_at(fold) and not ((fold >= 0) & (fold < self.members)).all():
            raise InputError(f"a held-out row's fold must name a member, from 0 to {self.members - 1}")
        return fold

    def check_target(self, target: Tensor) -> None:
        """Refuse label sets that are not closed, or that the head cannot learn."""
        if target.is_floating_point() or not self.is_exclusive:
            check_closed(target, graph_of(self.hierarchy, target.device))
        if self.is_exclusive and can_look_at(target):
            _check_one_path(target, self.hierarchy)

    def learned(self, target: Tensor, known: Tensor | None) -> Tensor:
        """The labels of each row that the loss looks at."""
        eligible = self.graph.eligible(target)
        return eligible if known is None else eligible & known

    def mean_loss(self, losses: Tensor, weights: Tensor | None = None, fold: Tensor | None = None) -> Tensor:
        """The weighted mean of losses of shape (members, ...), in which no member learns from its own fold."""
        if fold is not None:
            is_kept_from = fold == torch.arange(self.members, device=losses.device)[:, None]
            losses = losses * ~is_kept_from.reshape(*is_kept_from.shape, *[1] * (losses.ndim - 2))
        return reduce_rows(losses, "mean", weights)

    def start(self, positives: Tensor, eligible: Tensor) -> None:
        """Choose starting values from the training rows' label counts."""

    def fit_calibration(self, held_out: Sequence[HeldOut]) -> tuple[Tensor, Tensor]:
        """A slope and a shift for the outputs. By default one slope, of least loss: temperature scaling."""
        from scipy.optimize import minimize_scalar

        def total_loss(log_slope: float) -> float:
            slope = math.exp(log_slope)
            return sum(float(self.loss(slope * own.outputs, own.target, own.known) @ own.weights) for own in held_out)

        best = minimize_scalar(total_loss, bounds=LOG_SLOPES, options={"xatol": 0.01})
        return torch.tensor(math.exp(best.x)), torch.tensor(0.0)

    def extra_repr(self) -> str:
        return f"width={self.width}, members={self.members}, out_features={self.out_features}"


class MarginalHead(Head):
    """A head that gives marginals. Its conditional probabilities are their ratios, so that every decoder applies."""

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1) -> None:
        if not (self.is_exclusive or hierarchy.has_exact_chain_rule):  # ratios multiply back only along one chain
            hierarchy = hierarchy.conditioned_on(hierarchy.close([]))
        super().__init__(hierarchy, width, members)

    @abstractmethod
    def marginals(self, outputs: Tensor) -> Tensor:
        """Each label's probability outright, which must never rise from a parent to its child."""

    def probs(self, outputs: Tensor) -> Tensor:
        return self.graph.conditionals(self.marginals(outputs))

    def logits(self, outputs: Tensor) -> Tensor:
        return self.probs(outputs).logit(eps=1e-7)


class LinearHead(Head):
    """One linear layer a member. It computes in float32 or wider, whatever the precision of its weights."""

    def __init__(self, hierarchy: Hierarchy, width: int, members: int = 1) -> None:
        super().__init__(hierarchy, width, members)
        limits.check("the backbone's width times the labels", width * len(hierarchy), limits.HEAD_WEIGHTS)

        self.weight = nn.Parameter(torch.empty(members, width // members, len(hierarchy)))
        self.bias = nn.Parameter(torch.empty(members, 1, len(hierarchy)))
        LinearHead.reset_parameters(self)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not self._parameters:  # some heads are used without their layer
            return

        self.weight.uniform_(-1, 1).mul_(0.1 / max(1, self.weight.shape[1]) ** 0.5)
        bias = torch.from_numpy(self.first_bias()).float().expand(self.bias.shape)
        self.bias.copy_(_sharded_like(self.bias, bias))

    def first_bias(self) -> np.ndarray:
        """For each label, until `start` tells the head their rates."""
        return np.zeros(len(self.hierarchy))

    def member_outputs(self, features: Tensor) -> Tensor:
        features, weight, bias = self._widened(features)
        by_member = features.reshape(-1, *weight.shape[:2]).transpose(0, 1)
        if torch.is_grad_enabled() and not is_capturing() and by_member.shape[1] > weight.shape[1]:
            weight, bias = self.from_linear(torch.cat([weight, bias], 1)).split([weight.shape[1], 1], 1)  # fewer sums
            outputs = torch.baddbmm(bias, by_member, weight)
        else:
            outputs = self.from_linear(torch.baddbmm(bias, by_member, weight))
        return outputs.reshape(self.members, *features.shape[:-1], self.out_features)

    def forward(self, features: Tensor, fold: Tensor | None = None) -> Tensor:
        """As in `Head`, without computing every member's outputs."""
        if fold is not None:
            return super().forward(features, fold)

        features, weight, bias = self._widened(features)
        return self.from_linear(F.linear(features, weight.flatten(0, 1).T, bias.sum((0, 1))) / self.members)

    def _widened(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return features.to(dtype), self.weight.to(dtype), self.bias.to(dtype)


def _sharded_like(parameter: Tensor, values: Tensor) -> Tensor:
    """FSDP gives each process a part of a parameter."""
    if not hasattr(parameter, "placements"):
        return values

    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]


def _check_one_path(target: Tensor, hierarchy: Hierarchy) -> None:
    sets = sparse_rows(target > 0.5 + SOFT_ROUNDING if target.is_floating_point() else target)
    if not target.is_floating_point():
        check_sparse_closed(sets, hierarchy)

    last_labels = most_specific(sets, hierarchy)
    if len(rows := np.flatnonzero(np.diff(last_labels.indptr) > 1)):
        names = some(hierarchy.names[label] for label in sorted(last_labels[rows[:1]].indices))
        raise InputError(f"row {rows[0]} of target has two paths ({names}), and an exclusive model takes one")

"""Backbones for rows of numbers, dense or sparse."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._util import limits
from .._util.checks import is_capturing
from ..errors import InputError


class Linear(nn.Module):
    """Hands the features straight to the heads, which makes each label a logistic regression.

    Args:
        in_features: The width of the input, which has shape (..., in_features).

    >>> hr.HierarchicalClassifier(hr.Linear(8), h)(torch.randn(5, 8)).shape
    torch.Size([5, 4])
    """

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.config = {"in_features": in_features}
        self.out_features = in_features

    def forward(self, x: Tensor) -> Tensor:
        return _check_width(x, self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.out_features}"


class Ensemble(nn.Module):
    """A backbone whose output holds the features of `members` networks side by side."""

    members: int


def members_of(backbone: nn.Module) -> int:
    return backbone.members if isinstance(backbone, Ensemble) else 1


class MLP(Ensemble):
    """A multilayer perceptron, or an ensemble of them that trains in the same matrix products.

    The output holds the members' features side by side, and the model gives each member its own heads.

    Args:
        in_features: The width of the input.
        hidden: The width of each layer of one member.
        dropout: After each layer.
        input_dropout: On the input.
        input_noise: The standard deviation of normal noise added to the input in training, as a share of
            `deviations`, a buffer with each feature's own.
        members: The size of the ensemble.
        views: The input is this many versions of a row side by side, and each member reads one of them.

    >>> hr.MLP(8, hidden=[16], members=3)(torch.randn(5, 8)).shape
    torch.Size([5, 48])
    """

    deviations: Tensor

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.2,
        input_dropout: float = 0.0,
        input_noise: float = 0.0,
        members: int = 1,
        views: int = 1,
    ) -> None:
        super().__init__()
        self.config = _config(in_features, hidden, dropout, input_dropout, members)
        self.config |= {"input_noise": input_noise, "views": views}
        self.members = members
        self.out_features = members * hidden[-1]
        self.layers = _layers([in_features // views, *hidden], members)
        self.register_buffer("deviations", torch.ones(in_features))

    def reset_parameters(self) -> None:
        self.deviations.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        rows = _check_width(x, self.config["in_features"]).reshape(-1, x.shape[-1])
        features = _drop(self._per_member(rows), self.config["input_dropout"] * self.training)
        if self.training and self.config["input_noise"]:
            scale = self.config["input_noise"] * self._per_member(self.deviations[None])
            features = features + scale * torch.randn_like(features)
        for layer in self.layers:
            features = _drop(F.relu(layer(features)), self.config["dropout"] * self.training)
        return features.transpose(0, 1).reshape(*x.shape[:-1], self.out_features)

    def _per_member(self, rows: Tensor) -> Tensor:
        view_of = torch.arange(self.members, device=rows.device) % self.config["views"]
        return rows.unflatten(1, (self.config["views"], -1)).transpose(0, 1).index_select(0, view_of)


class SparseMLP(Ensemble):
    """An `MLP` whose first layer sums the embeddings of the features that a row has.

    The input is (feature numbers, where each row's run of them starts, values). With `linear`, that layer
    has no activation, so that a single layer makes a linear model of low rank. Each row may also have
    `dense_features`, which join the first layer.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int] = (128,),
        dropout: float = 0.2,
        input_dropout: float = 0.0,
        members: int = 1,
        linear: bool = False,
        dense_features: int = 0,
    ) -> None:
        super().__init__()
        self.config = _config(in_features, hidden, dropout, input_dropout, members) | {"linear": linear}
        self.members = members
        self.out_features = members * hidden[-1]
        self.embeddings = nn.Parameter(torch.empty(in_features, members * hidden[0]))
        self.bias = nn.Parameter(torch.empty(members * hidden[0]))
        if dense_features:
            self.config["dense_features"] = dense_features
            self.dense_weight = nn.Parameter(torch.empty(dense_features, members * hidden[0]))
        self.reset_parameters()
        self.layers = _layers(hidden, members)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):
            if weight is not self.bias:
                weight.normal_().mul_(0.01)
        self.bias.zero_()

    def forward(self, x: Sequence[Tensor], dense: Tensor | None = None) -> Tensor:
        indices, starts, values = x
        values = _drop(values, self.config["input_dropout"] * self.training).to(self.embeddings.dtype)
        features = F.embedding_bag(indices, self.embeddings, starts, mode="sum", per_sample_weights=values) + self.bias
        if dense is not None and dense.shape[1]:
            features = features + _drop(dense, self.config["input_dropout"] * self.training) @ self.dense_weight

        features = features.unflatten(1, (self.members, -1)).transpose(0, 1)
        rate = self.config["dropout"] * self.training
        features = _drop(features if self.config["linear"] else F.gelu(features), rate)
        for layer in self.layers:
            features = _drop(F.gelu(layer(features)), rate)
        return features.transpose(0, 1).flatten(1)


class MemberLinear(nn.Module):
    """One linear map per member, from (members, rows, inputs) to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.uniform_(-1, 1).mul_(1 / self.weight.shape[1] ** 0.5)
        self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.to(self.weight.dtype), self.weight)

    def extra_repr(self) -> str:
        return "members={}, inputs={}, outputs={}".format(*self.weight.shape)


def _config(width: int, hidden: Sequence[int], dropout: float, input_dropout: float, members: int) -> dict[str, Any]:
    if not hidden or min(width, members, *hidden) < 1:
        raise InputError(f"widths and members must be 1 or more; found hidden={hidden}, members={members}")
    limits.check("the widest hidden layer", max(hidden), limits.HIDDEN_WIDTH)
    weights = members * sum(inputs * outputs for inputs, outputs in zip([width, *hidden], hidden))
    limits.check("the number of weights in the hidden layers", weights, limits.HEAD_WEIGHTS)
    if not (0 <= dropout < 1 and 0 <= input_dropout < 1):
        raise InputError(f"dropout must be at least 0 and below 1; found {dropout} and {input_dropout}")
    rates = {"dropout": dropout, "input_dropout": input_dropout}
    return {"in_features": width, "hidden": list(hidden), "members": members, **rates}


def _layers(widths: Sequence[int], members: int) -> nn.ModuleList:
    return nn.ModuleList(MemberLinear(members, inputs, outputs) for inputs, outputs in zip(widths, widths[1:]))


def _drop(x: Tensor, rate: float) -> Tensor:
    if not rate or not x.is_cpu or is_capturing():
        return F.dropout(x, rate) if rate else x

    # Drawing random numbers is what takes the time on a CPU, so each one serves four values.
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    is_kept = draws[: x.numel()].view(x.shape) >= int((rate - 0.5) * 2**16)
    return x * (is_kept.view(torch.uint8).to(x.dtype).mul_(1 / (1 - rate)))


def _check_width(x: Tensor, width: int) -> Tensor:
    if x.shape[-1] != width:
        raise InputError(f"x must have shape (..., {width}); found {tuple(x.shape)}")
    return x

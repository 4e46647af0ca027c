"""What PyTorch's own training tools, and those of transformers, expect of a model."""

import re
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import register_pytree_node

from ._util.checks import is_capturing
from ._util.devices import evaluating
from .errors import InputError
from .heads.base import CHANNELS_FIRST
from .heads.label_order import LABEL_ORDER as LABEL_ORDER
from .heads.label_order import KnowsItsLabels

BLIND_SHARE = "blind_share"
LABEL_WEIGHTS = "label_weights"


# Every way to read a MutableMapping goes through __getitem__. Type checkers cannot order these two bases.
_READING_BY_KEY: Any = MutableMapping


class LazyOutput(_READING_BY_KEY, dict[str, Any]):
    """A dictionary in which a `partial` is computed when it is first read. transformers wants a real `dict`."""

    __setitem__, __delitem__, __len__ = dict.__setitem__, dict.__delitem__, dict.__len__
    __contains__ = dict.__contains__

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := dict.__getitem__(self, name), partial):
            with torch.enable_grad():
                value = self[name] = value()
        return value

    def __iter__(self) -> Iterator[str]:
        """With this overridden, Python copies a dictionary through `__getitem__`."""
        return dict.__iter__(self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


# FSDP finds a model's outputs this way, to hook their gradients.
register_pytree_node(LazyOutput, lambda own: ([*own.values()], [*own]), lambda values, names: dict(zip(names, values)))


class TrainableModule(KnowsItsLabels):
    """A loss that cannot bypass DDP, safe averaging, and checkpointing."""

    backbone: nn.Module
    blind_share = 0.0  # no buffer, since reading one would make the host wait for the device
    label_weights: Tensor | None = None
    width: int
    _has_channels_last = False

    def gradient_checkpointing_enable(self, *args: Any, **options: Any) -> None:
        """Recompute the backbone's activations in the backward pass. The arguments are those of transformers."""
        self._enable_checkpointing("gradient_checkpointing_enable", *args, **options)

    def activation_checkpointing_enable(self, *args: Any, **options: Any) -> None:
        """The same, by its name in later versions of transformers."""
        self._enable_checkpointing("activation_checkpointing_enable", *args, **options)

    def _enable_checkpointing(self, method: str, *args: Any, **options: Any) -> None:
        for part in self.backbone.modules():
            if hasattr(type(part), method):
                return getattr(part, method)(*args, **options)
            if hasattr(type(part), "set_grad_checkpointing"):  # timm's
                return type(part).set_grad_checkpointing(part)  # type: ignore[attr-defined]

        raise InputError(
            "only backbones from transformers and timm can switch gradient checkpointing on; "
            "in a module of your own, call torch.utils.checkpoint"
        )

    def _note_backbone_tables(self) -> None:
        """Whole numbers such as BERT's positions, which weight averaging rounds down as it would ours."""
        self._backbone_tables = [
            (part, name)
            for part in self.backbone.modules()
            for name, table in part.named_buffers(recurse=False)
            if name in part._non_persistent_buffers_set and not (table.is_floating_point() or table.is_meta)
            if type(part).__module__.startswith(("transformers.", "timm."))
        ]
        tables = enumerate(self._backbone_tables)
        self.keep(False, **{f"_table_{number}": getattr(part, name).clone() for number, (part, name) in tables})

    def _restore_backbone_tables(self) -> None:
        for number, (part, name) in enumerate(() if is_capturing() else self._backbone_tables):
            table, original = getattr(part, name), getattr(self, f"_table_{number}")
            if table.shape == original.shape:
                table.data.copy_(original)

    def __getattr__(self, name: str) -> Any:
        if name == "config":  # which the Trainer of transformers needs only to smooth class numbers
            raise AttributeError(
                "the model has no config. If you set label_smoothing_factor, leave it at 0 and smooth the labels "
                "themselves, as in 0.9 * target + 0.1 * target.float().mean(0)"
            )
        return super().__getattr__(name)

    @cached_property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """The calibration, which training never changes. DDP asks for this when it wraps the model."""
        return [name for name, _ in self.named_buffers(recurse=False)]

    def _refuse_bypassing_ddp(self) -> None:
        is_wrapped = "_ddp_params_and_buffers_to_ignore" in vars(self) and dist.is_initialized()
        if is_wrapped and torch.is_grad_enabled() and DistributedDataParallel._get_active_ddp_module() is None:
            raise InputError(
                "DDP averages only the gradients that come through forward, so each process would train alone: "
                'call the wrapped model, as in model(x, target)["loss"]'
            )

    def _refuse_channels_first(self, x: Any, features: Any) -> None:
        """Where a map is as wide as it is deep, only a wider input shows which of the two comes last."""
        is_map = isinstance(x, Tensor) and isinstance(features, Tensor) and min(x.ndim, features.ndim) > 2
        if not is_map or self._has_channels_last or is_capturing():
            return
        if not features.shape[1] == features.shape[-1] == self.width:
            return

        def grows_with_input(dim: int) -> bool:
            with evaluating(self.backbone), suppress(Exception):  # each network refuses another size in its own way
                return self.backbone(torch.cat([x[:1], x[:1]], dim)).shape[dim] != self.width
            return False

        if grows_with_input(-1) and not grows_with_input(1):
            raise InputError(f"the backbone returns its channels first, and a head reads them last: {CHANNELS_FIRST}")
        self._has_channels_last = True

    def _refuse_shards(self) -> None:
        """Gathering them here would hang where only one process saves."""
        if any(hasattr(weight, "placements") for weight in self.parameters()):
            raise InputError(
                "FSDP has spread this model over the processes. Have each call get_model_state_dict(model, options="
                "StateDictOptions(full_state_dict=True)) of torch.distributed.checkpoint.state_dict. Then let one "
                "load that into a new model that is not sharded, and save it"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self.blind_share:
            destination[prefix + BLIND_SHARE] = torch.tensor(self.blind_share, dtype=torch.float64)
        if self.label_weights is not None:
            destination[prefix + LABEL_WEIGHTS] = self.label_weights

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}slope" in state:  # and so the whole calibration
            self.blind_share = float(state.pop(prefix + BLIND_SHARE, 0))
            self.label_weights = state.pop(prefix + LABEL_WEIGHTS, None)
        for name in [name for name in state if name.startswith(prefix)]:
            state[prefix + current_name(name.removeprefix(prefix))] = state.pop(name)
        super()._load_from_state_dict(state, prefix, *rest)


def current_name(weight: str) -> str:
    """Releases up to 0.4 saved the head's weights under `heads`."""
    return re.sub(r"^heads\.", "head.", weight)

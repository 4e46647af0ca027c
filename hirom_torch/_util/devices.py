"""Choosing a device and a precision, and running a module there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def choose_device(name: str = "auto") -> torch.device:
    """`auto` and `gpu` mean the machine's accelerator; `auto` falls back on the CPU."""
    if name in ("auto", "gpu"):
        found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if found is None and name == "gpu":
            raise InputError("there is no GPU on this machine")
        return found or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {error}".splitlines()[0]) from None


def device_numbers(devices: Any, device: torch.device) -> list[int]:
    """On one machine, for the forms that Lightning's `devices` takes."""
    if isinstance(devices, list | tuple):
        return list(devices)
    if str(devices) in ("auto", "-1"):
        return list(range(torch.cuda.device_count() if device.type == "cuda" else 1))

    numbers = [int(part) for part in str(devices).split(",") if part.strip().isdecimal()]
    return (numbers if "," in str(devices) else list(range(sum(numbers)))) or [0]


def run_while_compiling(function: Function) -> Function:
    """The compiler calls it, and does not trace it. torch's own decorator would take a second to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_compiling
def is_exporting() -> bool:
    """Traced by the compiler of torch 2.11, the question would always be answered with yes."""
    return torch.compiler.is_exporting()


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64, and nor have many runtimes for exported graphs."""
    return torch.float32 if device.type == "mps" or is_exporting() else torch.float64


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Switch off mixed precision for a while: bfloat16 logits change one answer in eight."""
    # The usual devices are named, since torch 2.11 cannot compile the question.
    can_mix = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    is_mixed = can_mix and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_mixed else nullcontext()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients for a while."""
    in_training = _in_training(module)
    if in_training:
        module.eval()

    try:
        with torch.no_grad():
            yield
    finally:
        for part in in_training:
            part.training = True


def _in_training(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` also builds every part's name, which for one row takes as long as a layer."""
    parts = [part for child in module._modules.values() if child is not None for part in _in_training(child)]
    return [module, *parts] if module.training else parts


def to_device(batch: Any, device: torch.device) -> Any:
    """Without waiting for the device, except where that is unsafe: towards the host, and on Apple's GPUs."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type not in ("cpu", "mps")), batch)


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        mapped = [map_tensors(function, item) for item in batch]
        return type(batch)(*mapped) if hasattr(batch, "_fields") else type(batch)(mapped)
    return batch

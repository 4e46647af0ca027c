"""Checks of tensor arguments. Each returns the argument in the form that the computation needs."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .devices import is_exporting

LARGEST_SCORE = 1e200  # sums over any hierarchy stay finite

_waits_for_device = ContextVar("waits_for_device", default=True)


def is_capturing() -> bool:
    """Whether a graph is being recorded, in which values cannot be looked at."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def can_look_at(values: Tensor) -> bool:
    return not (is_capturing() or values.is_meta) and (values.is_cpu or _waits_for_device.get())


@contextmanager
def checks_on_host_only() -> Iterator[None]:
    """Skip the checks of values on a device, for each of which the host would wait until the device is idle."""
    if is_capturing():
        yield
        return

    token = _waits_for_device.set(False)
    try:
        yield
    finally:
        _waits_for_device.reset(token)


def plain(value: Any) -> Any:
    """NumPy's numbers and arrays, as a parameter search gives them, turned into Python's own."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a tensor of numbers; found {type(values).__name__}") from None


def check_width(values: Any, name: str, labels: int) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.ndim == 0 or tensor.shape[-1] != labels:
        raise InputError(f"{name} must have shape (..., {labels}), one column per label; found {tuple(tensor.shape)}")
    return tensor


def check_floats(values: Any, name: str, labels: int) -> Tensor:
    tensor = check_width(values, name, labels)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_probabilities(values: Any, name: str, labels: int) -> Tensor:
    return check_range(check_floats(values, name, labels), name, 0, 1, "lie in [0, 1]")


def assert_probabilities(probs: Tensor) -> None:
    assert_range(probs, "probs", 0, 1, "lie in [0, 1]")


def check_scores(values: Any, name: str, labels: int) -> Tensor:
    return assert_range(check_floats(values, name, labels), name, -LARGEST_SCORE, LARGEST_SCORE, "be finite")


def assert_range(values: Tensor, name: str, low: float, high: float, must: str) -> Tensor:
    """`check_range` for floats, but a device or a compiled graph checks for itself, so that the host need not wait."""
    if torch.jit.is_tracing() or is_exporting():
        return values
    if values.is_mps or (values.is_cpu and not is_capturing()):  # Apple's GPUs have no assertions
        return check_range(values, name, low, high, must)

    if values.numel():
        least, most = torch.aminmax(values.detach())
        largest = torch.finfo(values.dtype).max
        torch._assert_async((least >= max(low, -largest)) & (most <= min(high, largest)), f"{name} must {must}")
    return values


def check_range(values: Tensor, name: str, low: float, high: float, must: str) -> Tensor:
    if values.numel() and can_look_at(values):
        least, most = (float(end) for end in torch.aminmax(values.detach()))
        if not (low <= least and most <= high):
            wide = values.detach().cpu().double()
            index = (~((wide >= low) & (wide <= high))).nonzero()[0].tolist()
            found = f"{float(wide[tuple(index)]):.9g}".replace("nan", "NaN")
            raise InputError(f"{name} must {must}; found {found}" + (f" at {index}" if index else ""))
    return values


def check_sets(values: Any, name: str, labels: int) -> Tensor:
    tensor = check_width(values, name, labels)
    if tensor.dtype != torch.bool and can_look_at(tensor):
        odd = tensor[(tensor != 0) & (tensor != 1)]
        if len(odd):
            raise InputError(f"{name} must be label sets (bool, or 0 and 1); found {odd[0].item():.6g}")
    return tensor.bool()


def check_same_shape(**tensors: Tensor) -> None:
    if len({tensor.shape for tensor in tensors.values()}) > 1:
        found = " and ".join(str(tuple(tensor.shape)) for tensor in tensors.values())
        raise InputError(f"{' and '.join(tensors)} must have the same shape; found {found}")


def check_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more; found {value!r}")
    return operator.index(value)

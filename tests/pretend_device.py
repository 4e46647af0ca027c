"""A device that computes on the CPU, refuses to mix with it as CUDA does, and counts what a GPU would spend time on.

`pytest --device pretend` runs the tests that take a device on it. It shows nothing about real kernels or speed.
"""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "pretend"
aten = torch.ops.aten

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MOVING = {aten.copy_, aten._to_copy, aten._has_compatible_shallow_copy_type}
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.repeat_interleave}
READING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal}
ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}

_autocast = torch.library.Library("_", "IMPL")

waits = []
"""The operations at which the host would have waited for a result."""

uploads = []
"""The copies from the host that block it until the device is idle."""

operations = []
"""Those that start work on the device. Views, and tensors that are only allocated, start none."""


class Counts(NamedTuple):
    operations: list
    waits: list
    uploads: list


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, held.shape, device=torch.device(NAME, 0), **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    def __deepcopy__(self, memo):
        """It has no storage of its own to copy."""
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self) | {"held": twin.held})
        return twin

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"DeviceTensor({self.held})"


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(device):
    if device.type == NAME:
        return {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy(device)}
    return {"accelerator": device.type, "devices": 1}


class _Dispatching(TorchDispatchMode):
    """Also sees the operations that make a tensor from nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    destination = kwargs.get("device") and torch.device(kwargs["device"]).type
    is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if not is_on_device and destination != NAME:
        return operation(*args, **kwargs)
    if operation.overloadpacket is aten.to:
        with _Dispatching():
            return operation.decompose(*args, **kwargs)

    if is_on_device:
        _refuse_mixing(operation, args, tensors)
        if destination == "cpu" or _depends_on_values(operation, args):
            waits.append(str(operation))
    if _is_blocking_upload(operation, args, kwargs, destination):
        uploads.append(str(operation))
    if not (operation.is_view or operation.overloadpacket in ALLOCATING):
        operations.append(str(operation))

    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.held, (args, kwargs))
    result = operation(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if destination else {}))
    if destination == "cpu":
        return result

    changed = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors if operation._schema.is_mutable}
    return tree_map_only(
        torch.Tensor, lambda held: changed[id(held)] if id(held) in changed else DeviceTensor(held), result
    )


def _refuse_mixing(operation, args, tensors):
    if operation.overloadpacket in INDEXING:  # the indices may be on the host
        tensors = [args[0], *(value for value in args[2:3] if isinstance(value, torch.Tensor))]

    is_mixed = any(tensor.ndim and not isinstance(tensor, DeviceTensor) for tensor in tensors)
    if is_mixed and operation.overloadpacket not in MOVING:
        raise RuntimeError(f"{operation}: expected all tensors to be on the same device")


def _depends_on_values(operation, args):
    if operation.overloadpacket in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operation.overloadpacket in SIZED_BY_VALUES | READING


def _is_blocking_upload(operation, args, kwargs, destination):
    def is_on_host(value):
        return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor)

    if operation.overloadpacket in INDEXING:
        return any(is_on_host(index) and index.ndim for index in args[1])
    if operation.overloadpacket is aten.copy_:
        return is_on_host(args[1]) and not (kwargs.get("non_blocking") or any(args[2:]))
    is_sent = operation.overloadpacket is aten._to_copy and destination == NAME and is_on_host(args[0])
    return is_sent and not kwargs.get("non_blocking")


@contextmanager
def counting():
    """What happens within. On another device the lists stay empty."""
    counts = Counts([], [], [])
    totals = Counts(operations, waits, uploads)
    before = [len(own) for own in totals]
    yield counts
    for own, total, start in zip(counts, totals, before):
        own += total[start:]


def install():
    """Once in a process. These two functions copy to a device without the dispatcher."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.__future__.set_overwrite_module_params_on_conversion(True)

    # Autocast may be switched on, and changes nothing.
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    _autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    def by_way_of_host(make):
        def made(*args, device=None, **kwargs):
            return make(*args, **kwargs) if device is None else make(*args, **kwargs).to(device)

        return made

    _device_constructors()  # cached: `with torch.device(...)` must go on knowing the real two
    torch.tensor = by_way_of_host(torch.tensor)
    torch.as_tensor = by_way_of_host(torch.as_tensor)


@contextmanager
def in_use():
    with _Dispatching():
        yield torch.device(NAME, 0)

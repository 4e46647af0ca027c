"""The quick form of a frozen encoder on a CPU: the same network, with its products in fewer bits.

A text encoder's linear layers multiply in int8, and an image encoder runs in bfloat16. The form is made from the
weights in a fraction of a second, so it is never saved. No value is shared between rows, so a row's vector does not
depend on its batch.
"""

import copy
import threading
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from .._util.checks import is_capturing
from .._util.devices import full_precision
from .._util.jit import kernel
from .image import ImageEncoder
from .text import TextEncoder

Encode = Callable[[Any], Tensor]

ENCODERS = (TextEncoder, ImageEncoder)
CPU = torch.device("cpu")
TINY = 1e-30
MOST_ERROR = 0.1  # of the distance from a row's vector to the mean of the rows
WATCHED_VALUES = 64  # of each tensor
LEAST_SPEEDUP = 1.5
LEAST_WEIGHTS = 1_000_000  # of an encoder,
LEAST_WIDTH = 128  # and of a layer's narrower side: with less, converting takes longer than it saves


class _Made:
    """A form, and the weights that it was made from. Fused optimizers and `.data` change them without a new version."""

    def __init__(self, form: Encode | None, weights: list[Tensor]) -> None:
        self.form, self.versions = form, _versions(weights)
        self.starts = [weight.numpy().ravel("K")[:WATCHED_VALUES] for weight in weights]
        self.values = np.concatenate(self.starts).tobytes()

    def is_of(self, weights: list[Tensor]) -> bool:
        return self.versions == _versions(weights) and self.values == np.concatenate(self.starts).tobytes()


# Beside the encoders and not in them, so that copies and pickles go without.
_forms: WeakKeyDictionary[nn.Module, _Made] = WeakKeyDictionary()
_building = threading.Lock()


def quick_form(encoder: Any) -> Encode | None:
    """What to call in its place. None if it may learn, is on a device, or would answer otherwise or no faster."""
    if is_capturing() or encoder.training or not (isinstance(encoder, ENCODERS) and encoder.config["may_round"]):
        return None

    weights: list[Tensor] = list(encoder.parameters())
    if not all(weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad for weight in weights):
        _forms.pop(encoder, None)
        return None

    with _building:
        if encoder not in _forms or not _forms[encoder].is_of(weights):
            is_large = sum(weight.numel() for weight in weights) >= LEAST_WEIGHTS
            _forms[encoder] = _Made(_checked_form(encoder) if is_large else None, weights)
        return _forms[encoder].form


def _versions(weights: list[Tensor]) -> list[tuple[int, int]]:
    return [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]


def _checked_form(encoder: Any) -> Encode | None:
    """On made-up rows, it must stay close to the original, and give a row alone what it gives it among others."""
    is_text = isinstance(encoder, TextEncoder)
    if not is_faster_in(torch.int8 if is_text else torch.bfloat16):
        return None

    probe = _made_up_tokens(encoder) if is_text else _made_up_pixels(encoder)
    with torch.no_grad(), full_precision(CPU):
        try:
            form, expected = _in_int8(encoder, probe) if is_text else _in_bfloat16(encoder, probe)
            found, alone = form(probe), form([part[-1:] for part in probe])
        except RuntimeError:  # one of its operations has no such type
            return None

    spread = (expected - expected.mean(0)).norm()
    is_close = (found - expected).norm() <= MOST_ERROR * spread and (alone - found[-1]).norm() <= 1e-4 * spread
    return partial(_run, form) if is_close else None


def _run(form: Encode, x: Any) -> Tensor:
    with torch.no_grad(), full_precision(CPU):
        return form(x)


@cache
def is_faster_in(dtype: torch.dtype) -> bool:
    """Without the instructions for it, a processor is far slower. One thread's best time hardly depends on the load."""

    def seconds(dtype: torch.dtype) -> float:
        values = torch.ones(256, 256, dtype=dtype)
        product = partial(torch._int_mm if dtype == torch.int8 else torch.mm, values, values)
        return min(timeit.repeat(product, number=1, repeat=10))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return LEAST_SPEEDUP * seconds(dtype) < seconds(torch.float32)
    finally:
        torch.set_num_threads(threads)


def _made_up_tokens(encoder: TextEncoder) -> list[Tensor]:
    tokens = len(encoder.network.get_input_embeddings().weight)
    ids = torch.randint(tokens, (6, 12), generator=torch.Generator().manual_seed(0))
    return [ids, torch.ones_like(ids)]


def _made_up_pixels(encoder: Any) -> list[Tensor]:
    """Coloured squares of three sizes, whose vectors lie about as far apart as those of photos."""
    generator = torch.Generator().manual_seed(0)
    squares = (torch.randn(1, 3, count, count, generator=generator) for count in (2, 8, 32))
    return [torch.cat([nn.functional.interpolate(own, encoder.config["size"]) for own in squares])]


def _in_bfloat16(encoder: Any, probe: list[Tensor]) -> tuple[Encode, Tensor]:
    """The quick form, and the original's vectors for the probe."""
    twin = copy.deepcopy(encoder).to(dtype=torch.bfloat16, memory_format=torch.channels_last)
    twin.network.register_forward_pre_hook(lambda _, x: x[0].to(torch.bfloat16, memory_format=torch.channels_last))
    return twin, encoder(probe)


def _in_int8(encoder: TextEncoder, probe: list[Tensor]) -> tuple[Encode, Tensor]:
    """The same. It never pads, since the least change of a sum could round a value the other way."""
    twin = copy.deepcopy(encoder, {id(weight): weight for weight in encoder.parameters()})
    layers = [part for part in twin.network.modules() if type(part) is nn.Linear]

    inputs: dict[Any, Tensor] = {}
    with ExitStack() as hooks:
        for layer in (layer for layer in layers if min(layer.weight.shape) >= LEAST_WIDTH):
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, x: inputs.update({layer: x[0]})))
        expected = twin(probe)

    for layer, x in inputs.items():
        layer.forward = _Int8Linear(layer, x.flatten(0, -2))
    return partial(twin, may_pad=False), expected


class _Int8Linear:
    """Each token and each output has a scale of its own.

    A few of a transformer's channels are far larger than the others, and would take all the bits. So each channel's
    size, as `sample` shows it, is shared between the input and the weights (SmoothQuant; Xiao et al., 2023).
    """

    def __init__(self, layer: nn.Linear, sample: Tensor) -> None:
        power = sample.square().mean(0)
        sizes = ((power + power.mean() + TINY) / (layer.weight.square().mean(0) + TINY)) ** 0.25
        sizes = sizes.log2().round().exp2()  # which the sample's last bits then leave alone

        weight = layer.weight * sizes
        scales = weight.abs().amax(1) / 127 + TINY
        self.weight = (weight / scales[:, None]).round().to(torch.int8).T.contiguous()
        self.factors, self.scales = (1 / sizes).numpy(), scales.numpy()
        self.bias = np.zeros_like(self.scales) if layer.bias is None else layer.bias.numpy()

    def __call__(self, x: Tensor) -> Tensor:
        values = np.ascontiguousarray(x.numpy()).reshape(-1, len(self.factors))
        rounded, token_scales = np.empty(values.shape, np.int8), np.empty(len(values), np.float32)
        _round(values, self.factors, rounded, token_scales)

        sums = torch._int_mm(torch.from_numpy(rounded), self.weight).numpy()
        outputs = torch.empty(*x.shape[:-1], len(self.scales), dtype=torch.float32)
        _rescale(sums, token_scales, self.scales, self.bias, outputs.numpy().reshape(sums.shape))
        return outputs


@kernel
def _round(values: np.ndarray, factors: np.ndarray, rounded: np.ndarray, scales: np.ndarray) -> None:
    for row in range(len(values)):
        largest = np.int32(0)  # as the bits of a float, whose maximum the compiler can take many at a time
        for column in range(len(factors)):
            bits = np.float32(abs(values[row, column] * factors[column])).view(np.int32)
            largest = bits if bits > largest else largest

        scales[row] = np.int32(largest).view(np.float32) / 127 + TINY
        inverse = np.float32(1) / scales[row]
        for column in range(len(factors)):
            rounded[row, column] = np.int32(np.rint(values[row, column] * factors[column] * inverse))


@kernel
def _rescale(sums: np.ndarray, of_rows: np.ndarray, of_columns: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(sums)):
        scale = of_rows[row]
        for column in range(len(bias)):
            out[row, column] = np.float32(sums[row, column]) * scale * of_columns[column] + bias[column]

"""What every rule does around its work: flatten the batch, bound the memory, stay out of autograd."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch
from torch import Tensor

from .._util.checks import is_capturing
from .._util.devices import is_exporting
from ..errors import InputError

CHUNK_ENTRIES = 1 << 19  # float64 intermediates of this size stay in the processor's cache
GPU_CHUNK_ENTRIES = 1 << 25

P = ParamSpec("P")


def in_chunks(rule: Callable[[Tensor, slice], Tensor], values: Tensor) -> Tensor:
    """Apply `rule(chunk, its rows)` to (rows, labels) chunks, and give the result the shape of `values`."""
    rows = values.detach().reshape(-1, values.shape[-1])
    if is_capturing():  # for any number of rows
        return rule(rows, slice(0, None)).reshape(values.shape)

    entries = CHUNK_ENTRIES if rows.device.type == "cpu" else GPU_CHUNK_ENTRIES
    step = max(entries // rows.shape[1], torch.get_num_threads())
    parts = [slice(start, start + step) for start in range(0, max(len(rows), 1), step)]
    results = [rule(rows[part], part) for part in parts]
    return (torch.cat(results) if len(results) > 1 else results[0].contiguous()).reshape(values.shape)


def refuse_export() -> None:
    if torch.jit.is_tracing() or is_exporting():
        raise InputError(
            "this decoding searches on the CPU, so it cannot be exported. The default rules can be, "
            "with no max_labels, and on a DAG with one miss_cost and no confusion_costs"
        )


def eager(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Keep a function whose steps depend on the values out of recorded graphs."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        refuse_export()
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return run

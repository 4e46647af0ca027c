"""The boundary between tensors and compiled CPU code. Only this package's modules see NumPy rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.checks import is_capturing
from ..._util.jit import in_threads
from ...hierarchy import Hierarchy
from .budget import SOLVED, TOO_LARGE, UNPROVED, budget_rows
from .closure import best_set_rows
from .cssa import cssa_order_rows, cssa_rows
from .f1 import f1_rows
from .threshold import one_path_rows, threshold_rows

__all__ = [
    "SOLVED",
    "TOO_LARGE",
    "UNPROVED",
    "best_set_rows",
    "budget_rows",
    "cssa_order_rows",
    "cssa_rows",
    "f1_rows",
    "one_path_rows",
    "preferred_for",
    "run",
    "threshold_rows",
]

ENTRIES_PER_THREAD = 20_000  # below this, waking a thread takes longer than the work


def preferred_for(values: Tensor) -> bool:
    """Whether to use a kernel where tensor operations could do the same."""
    return values.is_cpu and not is_capturing()


def run(
    rows_kernel: Callable[..., Any],
    values: Tensor,
    hierarchy: Hierarchy,
    *options: Any,
    per_row: np.ndarray | None = None,
    dtype: type = np.bool_,
) -> Tensor:
    """Call `rows_kernel(values, out, per_row, structure, *options)` on slices of a (rows, labels) tensor.

    `per_row` holds one integer a row, which the kernel may read or write.
    """
    rows = values.detach().cpu().contiguous().numpy()
    out: np.ndarray = np.empty(rows.shape, dtype)
    numbers = np.zeros(len(rows), np.int64) if per_row is None else per_row
    in_threads(
        lambda part: rows_kernel(rows[part], out[part], numbers[part], hierarchy.structure, *options),
        len(rows),
        min(torch.get_num_threads(), rows.size // ENTRIES_PER_THREAD),
    )
    return torch.from_numpy(out).to(values.device)

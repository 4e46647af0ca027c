"""A fixed sparse linear map over bags of features: by a kernel, and for an export in tensor operations."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from .._util.checks import is_capturing
from .._util.fixed import Fixed
from .._util.jit import helper, in_threads, kernel
from ..inputs.weighting import Packed

ENTRIES_AT_ONCE = 1 << 12  # of the bags, where tensor operations list every weight that they touch
ENTRIES_PER_THREAD = 10_000
LEAST_OF_LINE = 0.08  # of its columns, from which a whole line is added faster than its entries
LINE_ENTRIES = 1 << 23


class Weights(NamedTuple):
    """For each feature, its columns in rising order and their weights."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    bias: np.ndarray


class Solved(Fixed):
    """A module whose tensors were solved for and not trained. Loading a state gives them their sizes."""

    is_solved = True
    sparse_parts: Sequence[str] = ()  # the attributes that are `SparseWeights`

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_check_loaded)
        for name in self.sparse_parts:
            setattr(self, name, SparseWeights())

    def check(self) -> None:
        """Kernels check no bounds, so the tensors of an altered folder must not reach them."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key, tensor in state.items():
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and "." not in name and (name in self._kept or not hasattr(self, name)):
                self.keep(**{name: torch.empty_like(tensor, device=self.kept().get(name, torch.empty(0)).device)})
        super()._load_from_state_dict(state, prefix, *rest)


class SparseWeights(Solved):
    """From bags to (rows, columns). For each feature it holds its columns and their weights, as a CSR matrix does."""

    def __init__(self, matrix: Any = None, bias: np.ndarray | None = None) -> None:
        """`matrix` has shape (features, columns)."""
        super().__init__()
        matrix = scipy.sparse.csr_array((0, 0) if matrix is None else matrix, dtype=np.float32)
        self.keep(
            starts=matrix.indptr.astype(np.int32, copy=False),
            entry_columns=matrix.indices.astype(np.int32, copy=False),
            entry_weights=matrix.data,
            bias=np.zeros(matrix.shape[1], np.float32) if bias is None else bias.astype(np.float32),
        )

    def check(self) -> None:
        vars(self).pop("_lines", None)  # of the weights before the loaded ones
        if self.can_use_kernel():
            self.matrix().check_format(full_check=True)
            if (self.starts.diff() < 0).any() or self.starts[-1] != len(self.entry_weights):
                raise ValueError("the sparse weights are out of order")

    def matrix(self) -> scipy.sparse.csr_array:
        arrays = (self.entry_weights.numpy(), self.entry_columns.numpy(), self.starts.numpy())
        return scipy.sparse.csr_array(arrays, (len(self.starts) - 1, len(self.bias)))

    def product(self, bags: Sequence[Tensor], columns: Tensor | None = None) -> Tensor:
        """By default in all columns."""
        if self.can_use_kernel():
            found = self._by_kernel(bags)
            return torch.from_numpy(found if columns is None else found.take(columns.numpy(), axis=1))

        rows = bags[1].shape[0]
        width = self.bias.shape[0]
        scores = self.bias.float().repeat(rows)
        for row, column, value in self.entries(bags):
            scores = scores.scatter_add(0, row * width + column, value)
        return scores.reshape(-1, width) if columns is None else scores.reshape(-1, width).index_select(1, columns)

    def largest(self, bags: Sequence[Tensor], k: int) -> tuple[Tensor, Tensor]:
        """Each row's `k` largest products, in falling order, and their columns. No product may be negative."""
        if not self.can_use_kernel():
            return self.product(bags).topk(k)

        rows, weights = self.checked(bags), self.arrays()
        values = np.zeros((len(bags[1]), k), np.float32)
        columns = np.zeros(values.shape, np.int64)
        in_threads(lambda own: _largest(rows.take(own), weights, values[own], columns[own]), len(values), threads(rows))
        return torch.from_numpy(values), torch.from_numpy(columns)

    def entries(self, bags: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The row, the column and the product of every weight that the bags touch, some at a time."""
        indices, starts, values = bags
        whole = (indices, _run_of_each(starts, indices.shape[0]), values.float())

        for feature, row, value in [whole] if is_capturing() else zip(*(x.split(ENTRIES_AT_ONCE) for x in whole)):
            first = self.starts[feature].long()
            sizes = self.starts[feature + 1] - first
            run_starts = sizes.cumsum(0) - sizes
            total: Any = sizes.sum().item()
            torch._check(total >= 0)

            entry = _run_of_each(run_starts, total)
            weight = torch.arange(total, device=values.device) + (first - run_starts).index_select(0, entry)
            products = value.index_select(0, entry) * self.entry_weights.index_select(0, weight)
            yield row.index_select(0, entry), self.entry_columns.index_select(0, weight).long(), products

    def can_use_kernel(self) -> bool:
        return self.bias.is_cpu and self.bias.dtype == torch.float32 and not is_capturing()

    def checked(self, bags: Sequence[Tensor]) -> Packed:
        """Kernels check no bounds."""
        indices, starts, values = bags
        features = indices.numpy()
        if features.astype(np.uint64).max(initial=0) >= max(1, self.starts.numel() - 1):
            raise IndexError("a feature's number is out of range")
        if values.numel() != len(features):
            raise IndexError("there must be one value for each feature")

        bounds = np.concatenate([starts.numpy(), [len(features)]])
        return Packed(values.numpy(force=True).astype(np.float32, copy=False), features, bounds)

    def extra_repr(self) -> str:
        return f"{len(self.entry_weights):,} weights"

    def arrays(self) -> Weights:
        return Weights(self.starts.numpy(), self.entry_columns.numpy(), self.entry_weights.numpy(), self.bias.numpy())

    def _by_kernel(self, bags: Sequence[Tensor]) -> np.ndarray:
        """In NumPy, whose steps take a fraction of the time of torch's for one row."""
        rows, weights, (lines, line_of) = self.checked(bags), self.arrays(), self._lines
        scores = weights.bias[None].repeat(len(bags[1]), axis=0)

        def work(own: slice) -> None:
            values, numbers, starts = map(torch.from_numpy, _add_sparse(rows.take(own), weights, line_of, scores[own]))
            if len(numbers):
                scores[own] += F.embedding_bag(numbers, lines, starts, mode="sum", per_sample_weights=values).numpy()

        in_threads(work, len(scores), threads(rows))
        return scores

    @cached_property
    def _lines(self) -> tuple[Tensor, np.ndarray]:
        """The features that have weights in the most columns, written out; and each feature's line, or -1."""
        sizes, width = self.starts.diff().numpy(), len(self.bias)
        full = np.flatnonzero(sizes > LEAST_OF_LINE * width)
        full = full[np.argsort(-sizes[full], kind="stable")[: LINE_ENTRIES // max(1, width)]]

        line_of = np.full(len(sizes), -1, np.int32)
        line_of[full] = np.arange(len(full))
        return torch.from_numpy(self.matrix()[full].toarray()), line_of

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_lines"}


def threads(rows: Packed) -> int:
    return min(torch.get_num_threads(), len(rows.features) // ENTRIES_PER_THREAD)


def _run_of_each(starts: Tensor, total: int) -> Tensor:
    """For `total` items in consecutive runs, the run that each is in."""
    beginning_here = starts.new_zeros(total + 1).scatter_add(0, starts, torch.ones_like(starts))
    return beginning_here.cumsum(0).narrow(0, 0, total) - 1


def check_numbers(numbers: Tensor, count: int, length: int) -> None:
    if numbers.shape != (length,) or (length and not 0 <= int(numbers.min()) <= int(numbers.max()) < count):
        raise ValueError("a table of numbers is out of range")


def _check_loaded(module: Solved, _: Any) -> None:
    module.check()


@kernel
def _largest(bags: Packed, matrix: Weights, best: np.ndarray, best_columns: np.ndarray) -> None:
    """Visits only the columns that a row touches."""
    (values, indices, bounds), (starts, columns, weights, bias) = bags, matrix
    sums = np.zeros(len(bias), np.float32)
    for row in range(len(best)):
        features = indices[bounds[row] : bounds[row + 1]]
        firsts = starts[features]
        lasts = starts[features + 1]
        for value, first, last in zip(values[bounds[row] : bounds[row + 1]], firsts, lasts):
            for entry in range(np.uint32(first), np.uint32(last)):
                sums[np.uint32(columns[entry])] += value * weights[entry]

        least = np.float32(0)
        for first, last in zip(firsts, lasts):
            for entry in range(np.uint32(first), np.uint32(last)):
                column = np.uint32(columns[entry])
                if sums[column] > least:
                    least = _insert(sums[column], column, best[row], best_columns[row])
                sums[column] = 0


@helper
def _insert(value: float, column: int, best: np.ndarray, best_columns: np.ndarray) -> float:
    """Into values in falling order, in place of the last. Returns the new last."""
    index = len(best) - 1
    while index and best[index - 1] < value:
        best[index] = best[index - 1]
        best_columns[index] = best_columns[index - 1]
        index -= 1

    best[index] = value
    best_columns[index] = column
    return best[-1]


@kernel
def _add_sparse(bags: Packed, matrix: Weights, line_of: np.ndarray, scores: np.ndarray) -> Packed:
    """Adds the features that have no line, and returns bags of the others' lines."""
    (values, indices, bounds), (starts, columns, weights, _) = bags, matrix
    lines, line_values = np.empty(bounds[-1] - bounds[0], np.int64), np.empty(bounds[-1] - bounds[0], np.float32)
    line_starts, spans = np.empty(len(scores), np.int64), np.empty((len(lines), 3), np.uint32)
    size = 0
    for row in range(len(scores)):
        line_starts[row] = size
        others = 0
        for index in range(bounds[row], bounds[row + 1]):  # without a branch, so that many reads are under way at once
            feature = np.uint64(indices[index])
            lines[size], line_values[size] = line_of[feature], values[index]
            spans[others, 0], spans[others, 1], spans[others, 2] = starts[feature], starts[feature + 1], index
            size += line_of[feature] >= 0
            others += (line_of[feature] < 0) & (spans[others, 0] < spans[others, 1])

        for other in range(others):
            value = values[spans[other, 2]]
            for entry in range(spans[other, 0], spans[other, 1]):
                scores[row, np.uint32(columns[entry])] += value * weights[entry]

    return Packed(line_values[:size], lines[:size], line_starts)

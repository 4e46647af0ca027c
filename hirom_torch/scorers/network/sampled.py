"""A linear layer's outputs for some labels in every row, and for the others only where the masked loss looks."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._util.jit import in_threads, vectorised
from ...heads import Head
from ...heads.objective import Objective


class SampledObjective(Objective):
    def sampled(self, head: Head, features: Tensor, by_label: Tensor, target: Tensor, known: Tensor | None) -> Tensor:
        """The same for masked sigmoids on a CPU, without the logits that no term looks at.

        `by_label` stands in for the head's weight, and has shape (members, labels, width).
        """
        learned = head.learned(target, known)
        labels, rows = (learned & ~self.is_common).T.nonzero().T.contiguous()

        bias = head.get_parameter("bias")
        by_member = features.unflatten(1, (head.members, -1)).transpose(0, 1)
        common, others = SampledLinear.apply(by_member, by_label, self.columns, labels, rows)
        common = common + bias.index_select(2, self.columns)
        others = others + bias[:, 0].index_select(1, labels)

        losses = F.softplus(others * (1 - 2.0 * target[rows, labels]))
        of_others = losses.new_zeros(head.members, len(target)).index_add(1, rows, losses)
        return of_others + self.of_common(common, target, learned, known) if self.marginal_weight else of_others


class SampledLinear(torch.autograd.Function):
    """On the CPU, in float32. `features` are (members, rows, width), and `weight` is (members, labels, width).

    Returns outputs of shape (members, rows, columns), and of shape (members, entries) for the entries
    (`labels`, `rows`), which are in the order of their labels.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, columns: Tensor, labels: Tensor, rows: Tensor) -> Any:
        features = features.contiguous()
        in_columns = weight.index_select(1, columns)
        ctx.save_for_backward(features, weight, in_columns, columns, labels, rows)

        entries = features.new_empty(len(features), len(rows))
        _by_members(_products, features, weight, labels, rows, entries)
        return features @ in_columns.mT, entries

    @staticmethod
    def backward(ctx: Any, of_columns: Tensor, of_entries: Tensor) -> Any:  # type: ignore[override]
        features, weight, in_columns, columns, labels, rows = ctx.saved_tensors
        of_features = of_columns @ in_columns
        by_label = np.zeros(weight.shape, np.float32)  # NumPy asks for huge pages, which are quicker to touch
        by_label[:, columns.numpy()] = (of_columns.mT @ features).numpy()

        _by_members(
            _add_gradients,
            features,
            weight,
            labels,
            rows,
            of_entries.contiguous(),
            of_features,
            torch.from_numpy(by_label),
        )

        return of_features, torch.from_numpy(by_label), None, None, None


def _by_members(kernel: Any, *tensors: Tensor) -> None:
    arrays = [tensor.detach().numpy() for tensor in tensors]
    in_threads(lambda own: kernel(own.start, own.stop, *arrays), len(tensors[0]), torch.get_num_threads())


@vectorised
def _products(
    first: int,
    last: int,
    features: np.ndarray,
    weight: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    for member in range(first, last):
        for entry, (label, row) in enumerate(zip(labels, rows)):
            total = np.float32(0)
            for index in range(features.shape[2]):
                total += features[member, row, index] * weight[member, label, index]
            out[member, entry] = total


@vectorised
def _add_gradients(
    first: int,
    last: int,
    features: np.ndarray,
    weight: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    of_entries: np.ndarray,
    of_features: np.ndarray,
    of_weight: np.ndarray,
) -> None:
    for member in range(first, last):
        for label, row, gradient in zip(labels, rows, of_entries[member]):
            for index in range(features.shape[2]):
                of_features[member, row, index] += gradient * weight[member, label, index]
            for index in range(features.shape[2]):
                of_weight[member, label, index] += gradient * features[member, row, index]

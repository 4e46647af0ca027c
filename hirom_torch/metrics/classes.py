"""The package's scores as torchmetrics metrics, which add up over batches and processes.

Each `update` takes label sets or indices as its target, and the rows' weights as its last argument.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from .. import functional
from .._util.checks import check_scores
from .._util.devices import widest_float
from ..costs import PerLabel, prices
from ..hierarchy import Hierarchy
from ..targets import one_per_row
from . import functions as metrics
from .curves import PrecisionCurve

EXACT_ENTRIES = 1 << 24

_serial_numbers = itertools.count()


class _Separate(Metric):
    """A MetricCollection merges the metrics whose states are equal after one batch, though ours may differ later."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        digits = list(next(_serial_numbers).to_bytes(8))  # small numbers, since states are compared with a tolerance
        self.add_state("serial_number", torch.tensor(digits), dist_reduce_fx="max")


class _MeanCost(_Separate):
    higher_is_better = False
    full_state_update = False
    total: Tensor
    rows: Tensor

    def __init__(self, hierarchy: Hierarchy, miss_cost: PerLabel = 1.0, **options: Any) -> None:
        pricing: dict[str, Any] = {name: options.pop(name) for name in ("alpha", "beta", "costs") if name in options}
        super().__init__(**options)
        self.hierarchy = hierarchy
        self.by_row: dict[str, Any] = {"hierarchy": hierarchy, "miss_cost": miss_cost, "reduction": "none", **pricing}
        prices(hierarchy, torch.device("cpu"), miss_cost, **pricing)  # which checks them
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0.0), dist_reduce_fx="sum")

    def _add(self, losses: Tensor, weights: Tensor | None) -> None:
        self.total += functional.reduce_rows(losses.detach(), "sum", weights)
        self.rows += losses.numel() if weights is None else weights.sum()

    def compute(self) -> Tensor:
        return self.total / self.rows.clamp(min=1e-12)


class HMCLoss(_MeanCost):
    """`hr.hmc_loss`, or with `part` only its `false_negative` or `false_positive` term."""

    def __init__(
        self, hierarchy: Hierarchy, miss_cost: PerLabel = 1.0, part: str | None = None, **options: Any
    ) -> None:
        super().__init__(hierarchy, miss_cost, **options)
        self.part = None if part is None else functional.LossParts._fields.index(part)

    def update(self, pred: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        pred, target, weights = _checked(pred, target, weights, self.hierarchy)
        if self.part is None:
            self._add(functional.hmc_loss(pred, target, **self.by_row), weights)
        else:
            self._add(functional.hmc_loss_parts(pred, target, **self.by_row)[self.part], weights)


class HLoss(_MeanCost):
    """`hr.h_loss`."""

    def update(self, pred: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        pred, target, weights = _checked(pred, target, weights, self.hierarchy)
        self._add(functional.h_loss(pred, target, **self.by_row), weights)


class Risk(_MeanCost):
    """`hr.risk`."""

    def update(self, pred: Tensor, marginals: Tensor, weights: Tensor | None = None) -> None:
        self._add(functional.risk(pred, marginals, **self.by_row), weights)


class _Outcomes(Metric):
    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, hierarchy: Hierarchy, **options: Any) -> None:
        super().__init__(**options)
        self.hierarchy = hierarchy
        self.add_state("counts", torch.zeros(3, len(hierarchy)), dist_reduce_fx="sum")

    def update(self, pred: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        pred, target, weights = _checked(pred, target, weights, self.hierarchy)
        self.counts += metrics.count_outcomes(pred, target, weights=weights)


class HierarchicalPrecision(_Outcomes):
    """`hr.hierarchical_precision`."""

    def compute(self) -> Tensor:
        return metrics.precision_of(self.counts).float()


class HierarchicalRecall(_Outcomes):
    """`hr.hierarchical_recall`."""

    def compute(self) -> Tensor:
        return metrics.recall_of(self.counts).float()


class HierarchicalF1(_Outcomes):
    """`hr.hierarchical_f1`."""

    def compute(self) -> Tensor:
        return metrics.f1_of(self.counts.sum(1)).float()


class MacroF1(_Outcomes):
    """`hr.macro_f1`."""

    def compute(self) -> Tensor:
        return metrics.f1_of(self.counts).mean().float()


class MicroAP(_Separate):
    """`hr.micro_average_precision`.

    It is exact up to 16 million cells in a process. Past that, scores are kept to five digits so that equal
    ones can be merged, which bounds the memory. `hirom evaluate` reads the rows twice and is always exact.
    """

    higher_is_better = True
    full_state_update = False
    scores: list[Tensor]
    of_true: list[Tensor]  # the weight of the true cells with that score,
    of_all: list[Tensor]  # and of all of them
    is_coarse: Tensor
    columns: Tensor

    def __init__(self, hierarchy: Hierarchy, ignore: Iterable[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.hierarchy = hierarchy
        self.kept = metrics.kept_labels(hierarchy, ignore)
        self.register_buffer("columns", self.kept.nonzero()[:, 0], persistent=False)
        self.add_state("is_coarse", torch.tensor(0), dist_reduce_fx="max")
        for name in ("scores", "of_true", "of_all"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, marginals: Tensor, target: Tensor, weights: Tensor | None = None) -> None:
        marginals = check_scores(marginals, "marginals", len(self.kept)).detach().float()
        target, counts = functional.true_sets(target, marginals, self.hierarchy)
        weights = _of_rows(weights, counts, target)

        # Picking out the true cells now would make the host wait for the device.
        columns = self.columns.to(marginals.device)
        of_all = metrics.weighted(torch.ones_like(marginals), weights).float()
        for state, values in [(self.scores, marginals), (self.of_true, of_all * target), (self.of_all, of_all)]:
            state.append(values.index_select(-1, columns).flatten())

        if sum(map(len, self.scores[1:])) > EXACT_ENTRIES:
            self._merge()

    def compute(self) -> Tensor:
        if isinstance(self.scores, list) and not self.scores:
            return torch.tensor(0.0)

        scores, of_true, of_all = (dim_zero_cat(state).cpu() for state in (self.scores, self.of_true, self.of_all))
        scores = _coarse(scores) if self.is_coarse else scores

        curve = PrecisionCurve(scores[of_true > 0].numpy(), of_true[of_true > 0].numpy())
        curve.count_repeated(scores.numpy(), of_all.numpy())
        return torch.tensor(curve.average_precision(), dtype=torch.float32)

    def _merge(self) -> None:
        distinct, indices = _coarse(torch.cat(self.scores)).unique(return_inverse=True)
        zeros = torch.zeros_like(distinct, dtype=widest_float(distinct.device))

        sums = [zeros.index_add(0, indices, torch.cat(state).to(zeros)) for state in (self.of_true, self.of_all)]
        self.scores, self.of_true, self.of_all = ([values.float()] for values in (distinct, *sums))
        self.is_coarse.fill_(1)


def _checked(
    pred: Tensor, target: Tensor, weights: Tensor | None, hierarchy: Hierarchy
) -> tuple[Tensor, Tensor, Tensor | None]:
    pred, target, counts = functional.check_pair(pred, target, hierarchy)
    return pred, target, _of_rows(weights, counts, target)


def _of_rows(weights: Tensor | None, counts: Tensor | None, target: Tensor) -> Tensor | None:
    """A weight for each row, which is 0 where it does not count."""
    weights = None if weights is None else one_per_row(weights, "weights", target)
    return weights if counts is None else counts.float() if weights is None else weights * counts


def _coarse(scores: Tensor) -> Tensor:
    return (scores.view(torch.int32) & ~0x7F).view(torch.float32)

"""The package's scores as torchmetrics metrics, which add up over batches and processes."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from .. import functional
from .._util.checks import check_probabilities, check_same_shape, check_scores, check_sets
from ..costs import PerLabel, prices
from ..hierarchy import Hierarchy
from ..hierarchy.passes import graph_of
from . import functions as metrics

EXACT_CELLS = 1 << 24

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
    miss: Tensor
    false_alarm: Tensor

    def __init__(self, hierarchy: Hierarchy, miss_cost: PerLabel = 1.0, **options: Any) -> None:
        pricing: dict[str, Any] = {name: options.pop(name) for name in ("alpha", "beta", "costs") if name in options}
        super().__init__(**options)
        self.hierarchy = hierarchy
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

        # Buffers, so that an update copies nothing to the device.
        miss, false_alarm = prices(hierarchy, torch.device("cpu"), miss_cost, **pricing)
        self.register_buffer("miss", miss.float(), persistent=False)
        self.register_buffer("false_alarm", false_alarm.float(), persistent=False)

    def _add(self, missed: Tensor, wrong: Tensor) -> None:
        self.total += (missed * self.miss + wrong * self.false_alarm).sum()
        self.rows += missed.shape[:-1].numel()

    def compute(self) -> Tensor:
        return self.total / self.rows.clamp(min=1)


class HMCLoss(_MeanCost):
    """`hr.hmc_loss`, or with `part` only its `false_negative` or `false_positive` term."""

    def __init__(
        self, hierarchy: Hierarchy, miss_cost: PerLabel = 1.0, part: str | None = None, **options: Any
    ) -> None:
        super().__init__(hierarchy, miss_cost, **options)
        if part is not None:
            {"false_negative": self.false_alarm, "false_positive": self.miss}[part].zero_()

    def update(self, pred: Tensor, target: Tensor) -> None:
        pred, target = functional.check_pair(pred, target, self.hierarchy)
        self._add(target & ~pred, pred & ~target)


class HLoss(_MeanCost):
    """`hr.h_loss`."""

    def update(self, pred: Tensor, target: Tensor) -> None:
        functional.require_tree(self.hierarchy)
        pred, target = functional.check_pair(pred, target, self.hierarchy)
        charged = graph_of(self.hierarchy, pred.device).eligible(pred & target)
        self._add(charged & target & ~pred, charged & pred & ~target)


class Risk(_MeanCost):
    """`hr.risk`."""

    def update(self, pred: Tensor, marginals: Tensor) -> None:
        pred = check_sets(pred, "pred", len(self.hierarchy))
        marginals = check_probabilities(marginals, "marginals", len(self.hierarchy)).detach()
        check_same_shape(pred=pred, marginals=marginals)
        self._add(marginals * ~pred, (1 - marginals) * pred)


class _Outcomes(Metric):
    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(self, hierarchy: Hierarchy, **options: Any) -> None:
        super().__init__(**options)
        self.hierarchy = hierarchy
        self.add_state("counts", torch.zeros(3, len(hierarchy), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, pred: Tensor, target: Tensor) -> None:
        self.counts += metrics.count_outcomes(*functional.check_pair(pred, target, self.hierarchy))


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
    true_scores: list[Tensor]
    scores: list[Tensor]
    truths: list[Tensor]
    merged: Tensor | list[Tensor]
    columns: Tensor

    def __init__(self, hierarchy: Hierarchy, ignore: Iterable[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self.kept = metrics.kept_labels(hierarchy, ignore)
        self.register_buffer("columns", self.kept.nonzero()[:, 0], persistent=False)
        for name in ("true_scores", "scores", "truths", "merged"):
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, marginals: Tensor, target: Tensor) -> None:
        marginals = check_scores(marginals, "marginals", len(self.kept)).detach().float()
        target = check_sets(target, "target", len(self.kept))
        check_same_shape(marginals=marginals, target=target)

        # Picking out the true cells now would make the host wait for the device.
        columns = self.columns.to(marginals.device)
        self.scores.append(marginals.index_select(-1, columns).flatten())
        self.truths.append(target.index_select(-1, columns).flatten().to(torch.uint8))

        if not self.merged:  # every process must have something to gather
            self.merged = [marginals.new_zeros(0, 2, dtype=torch.int64)]
            self.true_scores.append(marginals.new_zeros(0))
        if sum(map(len, self.scores)) > EXACT_CELLS:
            self._merge()

    def compute(self) -> Tensor:
        if isinstance(self.scores, list) and not self.scores:
            return torch.tensor(0.0)

        states = (self.true_scores, self.scores, self.truths, self.merged)
        true_scores, scores, truths, merged = (dim_zero_cat(state).cpu() for state in states)
        true_scores = torch.cat([true_scores, scores[truths.bool()]])
        if len(merged):
            true_scores, scores = (_coarse_bits(part).view(torch.float32) for part in (true_scores, scores))

        curve = metrics.PrecisionCurve(true_scores.numpy())
        curve.count(scores.numpy())
        curve.count_repeated(merged[:, 0].int().view(torch.float32).numpy(), merged[:, 1].numpy())
        return torch.tensor(curve.average_precision(), dtype=torch.float32)

    def _merge(self) -> None:
        scores = torch.cat(self.scores)
        self.true_scores.append(scores[torch.cat(self.truths).bool()])
        self.truths = [self.truths[0].new_zeros(0)]

        bits, times = np.unique(_coarse_bits(scores).cpu().numpy(), return_counts=True)
        pairs = torch.cat([dim_zero_cat(self.merged), torch.tensor(np.stack([bits, times], 1), device=self.device)])
        distinct, place = pairs[:, 0].unique(return_inverse=True)
        self.merged = [torch.stack([distinct, torch.zeros_like(distinct).index_add_(0, place, pairs[:, 1])], 1)]
        self.scores = [self.scores[0].new_zeros(0)]


def _coarse_bits(scores: Tensor) -> Tensor:
    return scores.view(torch.int32) & ~0x7F

"""The scores of one pass over held-out rows, in all processes. Adding a batch never makes the host wait."""

import sys
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..decoding.on_graph import RULES_ON_GRAPH, GraphDecoder
from ..errors import InputError
from ..functional import check_closed
from ..metrics import classes
from ..metrics.accumulator import where_known
from ..metrics.cafa import go_roots
from ..model import HierarchicalClassifier


class HeldOutScores:
    def __init__(self, model: HierarchicalClassifier) -> None:
        hierarchy = model.hierarchy
        self.model = model
        self.of_sets = {
            "hmc_loss": classes.HMCLoss(hierarchy, model.miss_cost),
            "false_negative_cost": classes.HMCLoss(hierarchy, model.miss_cost, "false_negative"),
            "false_positive_cost": classes.HMCLoss(hierarchy, model.miss_cost, "false_positive"),
            "precision": classes.HierarchicalPrecision(hierarchy),
            "recall": classes.HierarchicalRecall(hierarchy),
            "micro_f1": classes.HierarchicalF1(hierarchy),
            "macro_f1": classes.MacroF1(hierarchy),
        }
        self.risk = classes.Risk(hierarchy, model.miss_cost)
        self.micro_ap = classes.MicroAP(hierarchy, go_roots(hierarchy))

        self.metrics = {**self.of_sets, "risk": self.risk, "micro_ap": self.micro_ap}
        for metric in self.metrics.values():
            metric.to(model.device)
        self.sums = torch.zeros(6, device=model.device)

        self.decoder = None
        if model.device.type != "cpu" and model.rule in RULES_ON_GRAPH:
            self.decoder = GraphDecoder(hierarchy, model.miss_cost, model.rule, model.device)

    def add(self, outputs: Tensor, target: Tensor, weights: Tensor | None) -> None:
        model = self.model
        graph = model.head.graph
        check_closed(target, graph)
        known = model.known(target)

        is_nan = outputs.isnan()
        outputs = outputs.masked_fill(is_nan, 0)
        losses = model.head.loss(outputs, target, known)
        weights = torch.ones_like(losses) if weights is None else weights

        probs = model.head.probs(outputs)
        pred = where_known(self.decoder(probs, graph) if self.decoder else model.decode(probs), known)
        marginals = where_known(graph.marginals(probs), known)

        for metric in self.of_sets.values():
            metric.update(pred, target)
        self.risk.update(pred, marginals)
        self.micro_ap.update(marginals, target)

        counted = [losses * weights, weights, is_nan, torch.ones_like(losses), pred, (pred == target).all(1)]
        self.sums += torch.stack([values.sum().to(self.sums) for values in counted])

    def compute(self, strategy: pl.strategies.Strategy) -> dict[str, float]:
        loss, weight, nans, rows, labels, exact_rows = strategy.reduce(self.sums, reduce_op="sum").tolist()
        if nans:
            raise InputError("training diverged: the model's output is NaN. Try a lower lr")

        rows = rows or 1
        own = {"loss": loss / (weight or 1), "labels_per_row": labels / rows, "exact_match": exact_rows / rows}
        return own | {name: float(metric.compute()) for name, metric in self.metrics.items()}


def own_rows(loader: Any) -> int:
    """A distributed sampler repeats rows at the end so that all processes get as many. Those must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return sys.maxsize
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]

"""The scores of one pass over held-out rows, in all processes. Adding a batch never makes the host wait."""

import sys
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..decoding.on_graph import GraphDecoder, can_decode_on_graph
from ..errors import InputError
from ..functional import check_closed
from ..metrics import classes
from ..metrics.accumulator import where_known
from ..metrics.cafa import go_roots
from ..model import HierarchicalClassifier


class HeldOutScores:
    def __init__(self, model: HierarchicalClassifier) -> None:
        hierarchy = model.hierarchy
        miss_cost = model.resolve_miss_cost(None)
        self.model = model
        self.of_sets = {
            "hmc_loss": classes.HMCLoss(hierarchy, miss_cost),
            "false_negative_cost": classes.HMCLoss(hierarchy, miss_cost, "false_negative"),
            "false_positive_cost": classes.HMCLoss(hierarchy, miss_cost, "false_positive"),
            "precision": classes.HierarchicalPrecision(hierarchy),
            "recall": classes.HierarchicalRecall(hierarchy),
            "micro_f1": classes.HierarchicalF1(hierarchy),
            "macro_f1": classes.MacroF1(hierarchy),
        }
        self.risk = classes.Risk(hierarchy, miss_cost)
        self.micro_ap = classes.MicroAP(hierarchy, go_roots(hierarchy))

        self.metrics = {**self.of_sets, "risk": self.risk, "micro_ap": self.micro_ap}
        for metric in self.metrics.values():
            metric.to(model.device)
        self.sums = torch.zeros(5, device=model.device)

        self.decoder = None
        if model.device.type != "cpu" and can_decode_on_graph(hierarchy, miss_cost, model.rule):
            self.decoder = GraphDecoder(hierarchy, miss_cost, model.rule, model.device)

    def add(self, outputs: Tensor, target: Any, weights: Tensor | None, mask: Tensor | None) -> None:
        model = self.model
        graph = model.head.graph
        check_closed(target, graph)
        known = model.known(target, mask)

        is_nan = outputs.isnan()
        outputs = outputs.masked_fill(is_nan, 0)
        losses = model.head.loss(outputs, target, known)
        weights = torch.ones_like(losses) if weights is None else weights

        probs = model.head.probs(outputs)
        pred = where_known(self.decoder(probs, graph) if self.decoder else model.decode(probs), known)
        marginals = where_known(graph.marginals(probs), known)
        target = where_known(target, known)

        for metric in self.of_sets.values():
            metric.update(pred, target, weights)
        self.risk.update(pred, marginals, weights)
        self.micro_ap.update(marginals, target, weights)

        counted = [losses * weights, weights, is_nan, pred.sum(1) * weights, (pred == target).all(1) * weights]
        self.sums += torch.stack([values.sum().to(self.sums) for values in counted])

    def compute(self, strategy: pl.strategies.Strategy) -> dict[str, float]:
        loss, weight, nans, labels, exact_rows = strategy.reduce(self.sums, reduce_op="sum").tolist()
        if nans:
            raise InputError("training diverged: the model's output is NaN. Try a lower lr")

        weight = weight or 1
        own = {"loss": loss / weight, "labels_per_row": labels / weight, "exact_match": exact_rows / weight}
        return own | {name: float(metric.compute()) for name, metric in self.metrics.items()}


def own_rows(loader: Any) -> int:
    """A distributed sampler repeats rows at the end so that all processes get as many. Those must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return sys.maxsize
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]

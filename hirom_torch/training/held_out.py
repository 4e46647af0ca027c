"""The scores of a validation or a test, added up on the device."""

import sys
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from .._util.checks import check_sets
from .._util.devices import map_tensors
from ..costs import confusions_of, prices
from ..decoding.threshold import GraphDecoder, can_decode_on_graph
from ..errors import InputError
from ..metrics.accumulator import ScoreAccumulator, where_known
from ..metrics.cafa import go_roots
from ..metrics.classes import MicroAP
from ..metrics.functions import weighted
from ..model import HierarchicalClassifier
from ..targets import Truth


class HeldOutScores:
    def __init__(self, model: HierarchicalClassifier) -> None:
        hierarchy = model.hierarchy
        miss_cost = model.resolve_miss_cost(None)
        self.model = model
        self.prices = prices(hierarchy, torch.device("cpu"), miss_cost)
        self.sums = ScoreAccumulator(len(hierarchy), model.device, confusions_of(hierarchy, model.device))
        self.micro_ap = MicroAP(hierarchy, go_roots(hierarchy)).to(model.device)
        self.loss = torch.zeros((), device=model.device)
        self.count = torch.zeros((), device=model.device)  # of the rows, whatever their weights

        self.decoder = None
        if model.device.type != "cpu" and can_decode_on_graph(hierarchy, miss_cost, model.rule):
            self.decoder = GraphDecoder(hierarchy, miss_cost, model.rule, model.device)

    def add(self, outputs: Tensor, truth: Truth) -> None:
        """Each position of a map or a sequence is a row."""
        model = self.model
        graph = model.head.graph
        if truth.target.is_floating_point():
            truth = truth._replace(target=check_sets(truth.target, "target", len(model.hierarchy)))

        weights = None if truth.weights is None else truth.weights.flatten()
        losses = weighted(model.head.losses(outputs, truth).reshape(-1, 1), weights)
        target, known = map_tensors(lambda sets: sets.flatten(0, -2), truth.sets_and_known(model.hierarchy))
        outputs = outputs.flatten(0, -2)

        self.count += len(outputs)
        self.loss += losses.sum().masked_fill(outputs.isnan().any(), torch.nan)

        probs = model.head.probs(outputs.nan_to_num())
        pred = where_known(self.decoder(probs, graph) if self.decoder else model.decode(probs), known)
        marginals = where_known(graph.marginals(probs), known)
        target = where_known(target, known)

        self.sums.add(marginals, pred, target, None, weights)
        self.micro_ap.update(marginals, target, weights)

    def compute(self, strategy: pl.strategies.Strategy) -> dict[str, float]:
        for total in (self.loss, self.count, *self.sums.totals):
            total.copy_(strategy.reduce(total, reduce_op="sum"))
        if self.loss.isnan():
            raise InputError("training diverged: the model's output is NaN. Try a lower lr")

        loss = float(self.loss) / (float(self.sums.rows) or 1)
        return {"loss": loss, "micro_ap": float(self.micro_ap.compute()), **self.sums.scores(*self.prices)}


def own_rows(loader: Any) -> int:
    """A distributed sampler repeats rows at the end so that all processes get as many. Those must not count."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return sys.maxsize
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]

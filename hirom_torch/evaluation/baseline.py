"""The feature-blind baseline: every row gets the label frequencies of the training rows."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..decoding import decode_marginals
from ..decoding.single_path import never_empty
from ..functional import marginals as marginals_of
from ..hierarchy.passes import graph_of
from ..model import HierarchicalClassifier
from .truth import CPU


def blind_prediction(model: HierarchicalClassifier, rule: str = "hirom", **options: Any) -> tuple[Tensor, Tensor]:
    """The label frequencies of the training rows, and the one label set that they decode to."""
    positives, eligible = model.label_counts.cpu().double()
    if model.label_weights is not None:
        weights = F.pad(model.label_weights.cpu(), (0, 1), value=1)  # last, the root's
        positives, eligible = positives * weights[:-1], eligible * weights[graph_of(model.hierarchy, CPU).chain_parent]
    rates = (positives / eligible.clamp(min=1e-12)).clamp(max=1)

    # A share of all rows would count the rows in which a label is unknown against it.
    shares = (positives / model.training_rows).clamp(max=1)
    frequencies = marginals_of(rates, model.hierarchy) if model.unknown_below else shares

    if rule in ("hirom", "non_empty"):
        pred = decode_marginals(frequencies, model.hierarchy, **options)
        top_labels = int(model.hierarchy.structure.level_start[1])
        is_filled = rule == "non_empty" and options.get("max_labels") != 0
        return frequencies, never_empty(pred, frequencies, top_labels) if is_filled else pred
    return frequencies, model.decode(rates, rule=rule, **options)


def blind_ranking_of(model: HierarchicalClassifier) -> Tensor:
    """By the training rows that surely ended at each label: those that its children cannot account for."""
    if model.unknown_below:  # no row is known to end at an inner label
        return blind_prediction(model)[0] * model.hierarchy.leaves

    positives = model.label_counts[0].cpu().double()
    graph = graph_of(model.hierarchy, CPU)
    endings = positives.index_add(0, graph.edge_parent, -positives[graph.edge_child]).clamp(min=0)
    return endings if model.label_weights is None else endings * model.label_weights.cpu()

"""The feature-blind baseline: every row gets the label frequencies of the training rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..decoding import decode_marginals
from ..decoding.single_path import never_empty
from ..functional import marginals as marginals_of
from ..hierarchy.passes import graph_of
from ..inference.predictor import BATCH_ENTRIES
from ..model import HierarchicalClassifier
from .scoring import PredictedRows


def blind_prediction(model: HierarchicalClassifier, rule: str = "hirom", **options: Any) -> tuple[Tensor, Tensor]:
    """The label frequencies of the training rows, and the one label set that they decode to."""
    positives, eligible = model.label_counts.cpu().double()
    rates = positives / eligible.clamp(min=1)

    # A share of all rows would count the rows in which a label is unknown against it.
    frequencies = marginals_of(rates, model.hierarchy) if model.unknown_below else positives / model.training_rows

    if rule in ("hirom", "non_empty"):
        pred = decode_marginals(frequencies, model.hierarchy, **options)
        top_labels = int(model.hierarchy.structure.level_start[1])
        is_filled = rule == "non_empty" and options.get("max_labels") != 0
        return frequencies, never_empty(pred, frequencies, top_labels) if is_filled else pred
    return frequencies, model.decode(rates, rule=rule, **options)


def blind_ranking_of(model: HierarchicalClassifier) -> Tensor:
    """By the training rows that surely ended at each label: those that its children cannot account for."""
    positives = model.label_counts[0].cpu().double()
    graph = graph_of(model.hierarchy, torch.device("cpu"))
    return positives.index_add(0, graph.edge_parent, -positives[graph.edge_child]).clamp(min=0)


def known_and_exact(pred: Tensor, scored: PredictedRows, weights: np.ndarray) -> tuple[Tensor, float]:
    """The weight of the rows in which each label is known, and of those for which `pred` is wholly right."""
    unknown = scored.labelled.unknown_entries
    if not scored.model.unknown_below and unknown is None:
        agreement = scored.target @ np.where(pred.numpy(), 1, -1)
        return torch.full(pred.shape, weights.sum(), dtype=torch.float64), weights @ (agreement == int(pred.sum()))

    graph = graph_of(scored.model.hierarchy, torch.device("cpu"))
    size = max(1, BATCH_ENTRIES // len(pred))
    known_weight = np.zeros(len(pred))
    exact_weight = 0.0
    for start in range(0, len(scored), size):
        rows = slice(start, start + size)
        target = torch.from_numpy(scored.target[rows].toarray())
        known = graph.known(target) if scored.model.unknown_below else torch.ones_like(target)
        known &= True if unknown is None else torch.from_numpy(~unknown[rows].toarray())

        known_weight += weights[rows] @ known.numpy()
        exact_weight += weights[rows] @ ((pred & known) == target).all(1).numpy()

    return torch.from_numpy(known_weight), exact_weight

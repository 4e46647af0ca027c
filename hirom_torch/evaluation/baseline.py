"""The feature-blind baseline: every row gets the label frequencies of the training rows."""

from collections.abc import Iterator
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
    if model.unknown_below:  # no row is known to end at an inner label
        return blind_prediction(model)[0] * model.hierarchy.leaves

    positives = model.label_counts[0].cpu().double()
    graph = graph_of(model.hierarchy, torch.device("cpu"))
    return positives.index_add(0, graph.edge_parent, -positives[graph.edge_child]).clamp(min=0)


def known_weights(scored: PredictedRows, weights: np.ndarray) -> Tensor:
    """The weight of the rows in which each label is known."""
    if not scored.unknown_below and scored.labelled.unknown_entries is None:
        return torch.full((scored.target.shape[1],), weights.sum(), dtype=torch.float64)
    return torch.from_numpy(np.sum([weights[rows] @ known for rows, _, known in _with_known(scored)], axis=0))


def right_for_all(pred: Tensor, scored: PredictedRows) -> np.ndarray:
    """The rows for which this one label set is wholly right."""
    answer = pred.numpy()
    if not scored.unknown_below and scored.labelled.unknown_entries is None:
        is_right = scored.target @ np.where(answer, 1, -1) == answer.sum()
    else:
        is_right = np.concatenate([((answer & known) == target).all(1) for _, target, known in _with_known(scored)])
    return is_right & (scored.labelled.unknown_per_row == 0)


def _with_known(scored: PredictedRows) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Some rows at a time, with their dense target and where it is known."""
    graph = graph_of(scored.model.hierarchy, torch.device("cpu"))
    unknown = scored.labelled.unknown_entries
    size = max(1, BATCH_ENTRIES // scored.target.shape[1])
    for start in range(0, len(scored), size):
        rows = slice(start, start + size)
        target = scored.target[rows].toarray()
        known = graph.known(torch.from_numpy(target)).numpy() if scored.unknown_below else np.ones_like(target)
        yield rows, target, known if unknown is None else known & ~unknown[rows].toarray()

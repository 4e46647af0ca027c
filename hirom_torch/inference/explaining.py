"""The words or columns that spoke for an answer, found by leaving each out. This works for any backbone."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..inputs import kind_of
from ..model import HierarchicalClassifier
from .predictor import Predictor

MOST_PARTS = 5
LEAST_SHARE = 0.1  # of the strongest part's effect
MIN_MARGINAL = 1e-4  # down to which a label is followed as it loses its evidence


def explain(model: HierarchicalClassifier, row: Any, labels: list[int]) -> list[str]:
    """The parts of one row without which the log-odds of `labels` fall the most, strongest first."""
    if model.schema is None:
        raise InputError("explain needs a model that knows its words or columns, such as one from fit")

    parts, variants = kind_of(model.schema).without_each_part(row, model.schema)
    if not parts or not labels:
        return []

    effects = _log_odds(model, row, labels) - _log_odds(model, variants, labels)
    strongest, places = effects.topk(min(MOST_PARTS, len(parts)))
    counts = (strongest > 0) & (strongest >= LEAST_SHARE * strongest[0])
    return [parts[place] for place in places[counts].tolist()]


def _log_odds(model: HierarchicalClassifier, inputs: Any, labels: list[int]) -> Tensor:
    marginals = [
        predictions.at(predictions.marginals, torch.tensor(labels).expand(len(predictions.marginals), -1))
        for predictions in Predictor(model, 1.0, "hirom", min_marginal=MIN_MARGINAL).in_batches(inputs)
    ]
    return torch.cat(marginals).double().logit(eps=1e-9).sum(1)

"""What both ways to fit do with a backbone and a head."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..batch import Batch
from ..data.label_tables import LabelCosts
from ..functional import balance
from ..hierarchy.counts import LabelCounts
from ..inputs import Preprocessor
from ..inputs.fit_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import Recipe
from .choosing import Plan


class Learned(NamedTuple):
    """A model that has yet to be calibrated.

    Attributes:
        held_out: `Precomputed` batches of the validation rows, or else of training rows that it did not learn from.
        points: The dense features of some training rows, if it has any, and `point_rows` their numbers.
        has_twin: The training rows that were held out while a near copy was learned, if any were.
    """

    model: HierarchicalClassifier
    held_out: list[Batch]
    points: torch.Tensor | None
    point_rows: Any = slice(None)
    has_twin: np.ndarray | None = None


def new_model(
    rows: TrainingRows, plan: Plan, backbone: nn.Module, preprocessor: Preprocessor, head: Any, counts: LabelCounts
) -> HierarchicalClassifier:
    """`counts` are those of the rows that it learns from."""
    model = HierarchicalClassifier(
        backbone,
        plan.hierarchy,
        plan.recipe.width,
        preprocessor=preprocessor,
        unknown_below=rows.unknown_below,
        head=head,
    )
    model.schema = rows.train.schema
    take_settings(model, plan.recipe, plan.label_costs, rows.seed)

    model.label_counts.copy_(torch.stack([counts.positives, counts.eligible]))
    model.miss_costs["balanced"] = balance(int(counts.positives.sum()), int(counts.known.sum()))
    return model


def take_settings(model: HierarchicalClassifier, recipe: Recipe, label_costs: LabelCosts, seed: int) -> None:
    model.settings = {**recipe.as_settings(), "seed": seed}
    if not isinstance(recipe.miss_cost, str):
        model.miss_cost = recipe.miss_cost

    costs, model.label_miss_costs = label_costs
    model.resolve_miss_cost(None)  # which checks them
    if costs:
        model.costs = costs

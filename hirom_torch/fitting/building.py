"""The one builder of a fit's model, and what learning hands on to calibration."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..batch import Batch
from ..costs import per_label
from ..data.provenance import Provenance
from ..familiarity import Familiarity
from ..hierarchy.counts import LabelCounts
from ..inputs import Preprocessor
from ..inputs.fit_rows import TrainingRows
from ..model import HierarchicalClassifier
from .calibration import take_counts
from .labels import Source
from .plan import Plan


class UncalibratedModel(NamedTuple):
    """A model that has yet to be calibrated.

    Attributes:
        held_out: `Precomputed` batches of the validation rows, or else of training rows that it did not learn from.
        points: The dense features of some training rows, if it has any, and `point_rows` their numbers.
        has_twin: The training rows that were held out while a near copy was learned, if any were.
        familiarity: One without rows, which says what signals the model has.
    """

    model: HierarchicalClassifier
    held_out: list[Batch]
    points: torch.Tensor | None
    point_rows: Any = slice(None)
    has_twin: np.ndarray | None = None
    familiarity: Familiarity = Familiarity([], is_angular=True, ranges={})


def new_model(
    rows: Source,
    plan: Plan,
    backbone: nn.Module,
    preprocessor: Preprocessor | None,
    head: Any,
    counts: LabelCounts | None,
    kind: type[HierarchicalClassifier] = HierarchicalClassifier,
) -> HierarchicalClassifier:
    """`counts` are those of the rows that it learns from, if they are known."""
    recipe = plan.recipe
    model = kind(
        backbone, plan.hierarchy, recipe.width, preprocessor=preprocessor, unknown_below=rows.unknown_below, head=head
    )
    model.settings = {**recipe.as_settings(), "seed": rows.seed}
    model.provenance = Provenance(rows.seed)
    if isinstance(rows, TrainingRows):
        model.schema = rows.train.schema
        model.provenance = Provenance(rows.seed, salt=rows.salt)  # so that a checkpoint knows which rows were held out
    elif preprocessor:
        model.schema = rows.schema
    if counts is not None:
        take_counts(model, counts, rows.target, rows.train.weights if isinstance(rows, TrainingRows) else rows.weights)

    if not isinstance(recipe.miss_cost, str):  # so that training scores the answers that the model will give
        model.miss_cost = recipe.miss_cost
    costs, model.label_miss_costs, confusion_costs = plan.label_costs
    model.resolve_miss_cost(None)  # which checks them
    per_label(costs, "costs", model.hierarchy, 1.0)
    if costs or confusion_costs:
        model.change_hierarchy(costs=costs, confusion_costs=confusion_costs)
    return model

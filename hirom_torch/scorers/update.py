"""An earlier model's scorers learn some new rows, and keep what they knew."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..fitting.building import UncalibratedModel
from ..inputs import WordPreprocessor
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows
from . import Scorers
from .base import Changes
from .nodes import Nodes
from .plan import ScorerPlan
from .shared_head.stacking import fit_head
from .trials import HELD_ROWS, held_out_batches, scorer_model, training_set, validation_fold
from .warm_start import ScorerWarmStart

ROWS_FOR_A_NEW_HEAD = 400  # held out. So many new rows change what the scores mean, by more than a slope can mend.


def update_scorers(
    rows: TrainingRows, plan: ScorerPlan, fitted: FittedParts, warm_start: ScorerWarmStart
) -> UncalibratedModel:
    earlier = warm_start.backbone
    assert isinstance(earlier, Scorers)
    parts = fitted.parts
    if earlier.config["has_words"]:
        names = plan.label_texts[0] if plan.label_texts else [[title] for title in plan.hierarchy.titles]
        parts = replace(parts, words=WordPreprocessor.fit([name for own in names for name in own]))

    backbone = Scorers(plan.hierarchy, fitted.encoder, **earlier.config)
    warm_start.copy_scales(backbone)
    training = training_set(rows, plan, parts, backbone, fits_scales=False)

    old_node = _old_nodes(earlier.nodes, backbone.nodes, warm_start.old_label)
    old_word = _old_words(warm_start.parts.words, parts.words)
    earlier_features = warm_start.parts.bags.width if warm_start.parts.bags else 0
    changes = Changes(old_node, warm_start.old_feature, old_word, len(earlier.nodes), earlier_features)

    earlier_counts = (old_node >= 0) * earlier.row_counts.numpy()[old_node]
    row_counts = training.take(~warm_start.is_seen).row_counts + earlier_counts
    backbone.use({name: scorer.updated(training, changes) for name, scorer in earlier.scorers.items()}, row_counts)

    model = scorer_model(rows, plan, backbone, parts, warm_start.label_counts(plan.hierarchy))
    model.head.load_state_dict(dict(warm_start.model.head.named_parameters()))
    model.head.config["lifts"] = warm_start.model.head.config["lifts"]
    model.use_tail(warm_start.model.head.config["tail"])
    model.settings["scorers"] = list(backbone.scorers)

    # Every terminal has the same calibration, and so has every inner label.
    a_terminal, an_inner_label = int(earlier.commonest), int(earlier.nodes.is_terminal[:-1].long().argmin())
    for new, old in [(model.slope, warm_start.model.slope), (model.shift, warm_start.model.shift)]:
        new.copy_(torch.where(backbone.nodes.is_terminal[:-1], old[a_terminal], old[an_inner_label]))

    held = validation_fold(rows, training, backbone, HELD_ROWS).held if rows.val else None
    judged = list(held_out_batches(backbone, held)) if held else []
    if held and len(held) >= ROWS_FOR_A_NEW_HEAD and warm_start.can_be_judged_by(rows.val_target):
        model.reset_calibration()
        fit_head(model, judged, training)
    return UncalibratedModel(model, judged, training.dense.standardized, familiarity=backbone.blank_familiarity)


def _old_words(old: Any, new: Any) -> np.ndarray:
    return pd.Index(old.vocabulary).get_indexer(new.vocabulary) if old else np.zeros(0, int)


def _old_nodes(old: Nodes, new: Nodes, old_label: np.ndarray) -> np.ndarray:
    """A label stays a label, and a stop takes its label's earlier terminal."""
    of_stop_nodes = old_label[new.label[len(old_label) : -1].numpy()]
    return np.append(old_label, np.where(of_stop_nodes >= 0, old.terminal.numpy()[of_stop_nodes], -1))

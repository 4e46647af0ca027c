"""What a fit of scorers settles before it learns anything, by sizes and options."""

from dataclasses import dataclass

import numpy as np

from .._util.progress import log
from ..errors import InputError, suggest
from ..fitting.labels import Source
from ..fitting.needs import Need
from ..fitting.plan import Plan, leaves_encoder_open, may_fine_tune
from ..inputs import kind_of
from ..inputs.base import Vocabulary
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .table import SCORERS
from .warm_start import ScorerWarmStart

SCORERS_OF_BACKBONE = {"svm": ["linear", "regression", "names", "embedded_names"], "tree": ["label_tree"]}

# Past any of these, scoring every label for every row takes minutes, and the label tree stands in.
MOST_CHARACTERS = 20_000_000  # their n-grams take about 100 bytes each
MOST_WORK = 4e9  # characters times the labels that have rows; there the flat SVMs take twice the tree's time
MOST_LABELS = 200_000
CHARACTERS_PER_FEATURE = 0.3


@dataclass(frozen=True, kw_only=True)
class ScorerPlan(Plan):
    """Scorers learn from fixed features.

    Attributes:
        is_large: Whether rows and labels are too many to score every pair of them.
        most_epochs: The Trainer's limit, which also holds for the scorer `network`.
        tries_encoder: Whether the default sentence encoder may be tried beside the n-grams.
        tries_tuning: Whether a fine-tuned encoder is among the candidates.
    """

    is_large: bool
    most_epochs: int | None
    tries_encoder: bool
    tries_tuning: bool

    @property
    def vocabulary(self) -> Vocabulary:
        return "light" if self.is_large else "full"

    def needs_met(self, rows: Source, fitted: FittedParts) -> set[Need]:
        recipe = self.recipe
        met = super().needs_met(rows, fitted)
        has_bags = fitted.parts.bags is not None
        is_listed = "network" in recipe.scorers if recipe.scorers else not has_bags or bool(recipe.network_options())
        has_network = is_listed and rows.count > 0 and not self.is_update
        tunes = self.tries_tuning and rows.count > 0

        facts = {
            Need.SCORERS: not self.is_update,
            Need.NETWORK: has_network or tunes,
            Need.MARGINALS: bool(recipe.marginal_weight)
            or (recipe.marginal_weight is None and has_network and not (has_bags or recipe.exclusive)),
            Need.LAYERS: has_network,
            Need.SPARSE_LAYERS: has_network and has_bags,
            Need.DENSE_LAYERS: has_network and not has_bags,
            Need.LIGHTNING: tunes,
            Need.WORKERS: tunes,
            Need.BACKBONE_LEARNS: tunes,
            Need.CHANGING_IMAGES: tunes and Need.IMAGES in met,
            Need.FREEZABLE: self.tries_encoder and recipe.freeze is not False,
            **dict.fromkeys([Need.PRETRAINED, Need.TEXT_ENCODER, Need.TOKENS], self.tries_encoder),
        }
        return met | {need for need, is_met in facts.items() if is_met}


def plan_scorers(
    rows: TrainingRows, asked: Recipe, recipe: Recipe, run: Run, earlier: HierarchicalClassifier | None
) -> tuple[TrainingRows, ScorerPlan, ScorerWarmStart | None]:
    """`recipe` is the one that was `asked` for, with its backbone filled in."""
    recipe = recipe.filled(scorers=SCORERS_OF_BACKBONE.get(asked.backbone))  # type: ignore[arg-type]
    warm_start = ScorerWarmStart(earlier, rows, recipe) if earlier else None
    rows, recipe = (warm_start.rows, warm_start.continued(recipe)) if warm_start else (rows, recipe)
    for name in recipe.scorers or ():
        if name not in SCORERS:
            raise InputError(f"there is no scorer {name!r} in hirom_torch.scorers.SCORERS{suggest(name, SCORERS)}")

    tries_tuning = not warm_start and may_fine_tune(asked, recipe, rows, run)
    devices = str(run.trainer.get("devices", 1))
    if devices == "0":
        raise InputError("devices must be 1 or more")
    if devices not in ("1", "auto") and not tries_tuning:
        log.info("Scorers are fitted in one process. Several devices serve a network that is trained end to end.")

    is_update = bool(warm_start and warm_start.continues_training)
    has_use_for_one = any(SCORERS[name].reads_embedding for name in recipe.scorers or SCORERS)
    plan = ScorerPlan.of(
        rows,
        recipe,
        run,
        warm_start,
        is_update=is_update,
        only_head_learns=is_update,
        is_large=warm_start.is_large if warm_start and is_update else _is_large(recipe, rows),
        most_epochs=run.trainer.get("max_epochs"),
        tries_encoder=leaves_encoder_open(asked, rows) and has_use_for_one and not (warm_start or recipe.backbone),
        tries_tuning=tries_tuning,
    )
    return rows, plan, warm_start


def _is_large(recipe: Recipe, rows: TrainingRows) -> bool:
    schema = rows.train.schema
    kind = kind_of(schema).main_kind(schema)
    named = {"linear", "label_tree"} & set(recipe.scorers or ())
    if len(named) == 1:
        return "label_tree" in named
    if not (kind.has_bags and len(rows.train)) or recipe.freeze:
        return False

    inputs = rows.train.inputs
    if hasattr(inputs, "nnz"):
        characters = CHARACTERS_PER_FEATURE * inputs.nnz
    else:
        characters = sum(len(cell) for cell in np.asarray(inputs).ravel() if isinstance(cell, str))

    work = characters * len(np.unique(rows.target.indices))
    return (
        kind.keeps_whole_rows or characters > MOST_CHARACTERS or work > MOST_WORK or len(rows.hierarchy) > MOST_LABELS
    )

"""What a fit chooses before it learns anything, by sizes and options, and the model that it then starts with."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import nn

from .._util.devices import choose_device, device_numbers
from .._util.processes import local_rank
from .._util.progress import log
from ..batch import Batch
from ..costs import per_label
from ..data.label_tables import LabelCosts, read_label_costs
from ..errors import InputError, some, suggest
from ..familiarity import Familiarity
from ..functional import balance
from ..heads import head_class
from ..hierarchy import Hierarchy
from ..hierarchy.counts import LabelCounts, most_specific, terminals_of
from ..hierarchy.label_text import has_meaningful_names
from ..inputs import BackboneChoice, CombinedPreprocessor, Preprocessor, kind_of
from ..inputs.base import Vocabulary, report_cut
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows
from ..inputs.label_text import LabelText, Texts, texts_of
from ..inputs.text import ON_NGRAMS
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from .calibration import check_default_miss_cost
from .warm_start import WarmStart

NETWORKS = ("mlp", "linear", "ngram")
SCORERS_OF_BACKBONE = {"svm": ["linear", "regression", "names", "embedded_names"], "tree": ["label_tree"]}
STEP_OPTIONS = (
    "callbacks",
    "max_steps",
    "min_steps",
    "min_epochs",
    "max_time",
    "val_check_interval",
    "gradient_clip_val",
    "limit_train_batches",
)
STRAY_SHARE = 0.01  # of the rows; allowing several paths costs the others about a point

# Past any of these, scoring every label for every row takes minutes, and the label tree stands in.
MOST_CHARACTERS = 20_000_000  # their n-grams take about 100 bytes each
MOST_WORK = 4e9  # characters times the labels that have rows; there the flat SVMs take twice the tree's time
MOST_LABELS = 200_000
CHARACTERS_PER_FEATURE = 0.3


@dataclass(frozen=True)
class Plan:
    """What a fit is going to do.

    Attributes:
        recipe: With its `backbone`, `exclusive` and `freeze`, and end to end with its `head`.
        hierarchy: The model's, with its rule for marginals.
        label_texts: From `texts_of`, if the rows can be compared with them.
        is_end_to_end: Whether Lightning trains one network. Otherwise scorers learn from fixed features.
        is_large: Whether rows and labels are too many to score every pair of them.
        is_update: Whether an earlier model's weights go on learning.
        tries_encoder: Whether the default sentence encoder may be tried beside the n-grams.
        tries_tuning: Whether a fine-tuned encoder is among the candidates.
        label_costs: The user's own prices.
    """

    recipe: Recipe
    hierarchy: Hierarchy
    label_texts: tuple[Texts, ...]
    device: torch.device
    is_end_to_end: bool
    is_large: bool
    is_update: bool
    tries_encoder: bool
    tries_tuning: bool
    label_costs: LabelCosts

    def before_fork(self, run: Run) -> "Plan":
        return replace(self, device=torch.device("cpu")) if run.forks else self

    def label_text(self, parts: CombinedPreprocessor, encoder: Any) -> LabelText:
        source = self.recipe.backbone if self.recipe.pretrained and isinstance(self.recipe.backbone, str) else None
        return LabelText(self.label_texts, parts, encoder, self.device, source)


def choose(rows: TrainingRows, recipe: Recipe, run: Run, warm_start: WarmStart | None) -> Plan:
    from ..scorers import SCORERS

    check_default_miss_cost(recipe.miss_cost, rows.hierarchy)
    device = device_of(run)
    kind = kind_of(rows.train.schema)
    is_text = kind.reads_text(rows.train.schema)
    leaves_encoder_open = recipe.encoder is None and recipe.backbone is None and recipe.pretrained
    asked_for = recipe
    recipe = replace(recipe, encoder=None) if str(recipe.encoder).lower() == "none" else recipe
    _check_recipe(recipe, rows, is_text)

    tries_tuning = "fine_tuned" in recipe.scorers if recipe.scorers else device.type == "cuda"
    tries_tuning &= recipe.freeze is None and recipe.pretrained and not warm_start
    if warm_start:
        recipe = warm_start.continued(asked_for, rows)
        is_end_to_end = warm_start.is_end_to_end
    else:
        recipe = _with_encoder(recipe, rows, device)
        tries_tuning &= bool(recipe.freeze or recipe.encoder or (is_text and leaves_encoder_open))
        is_end_to_end = _is_end_to_end(recipe, run, rows, tries_tuning)

    recipe = with_exclusive(recipe, rows)
    if is_end_to_end:
        usual = kind.main_kind(rows.train.schema).default_backbone
        recipe = recipe.filled(backbone=usual, head="softmax" if recipe.exclusive else "sigmoid")
    else:
        devices = str(run.trainer.get("devices", 1))
        if devices == "0":
            raise InputError("devices must be 1 or more")
        if devices not in ("1", "auto") and not tries_tuning:
            log.info("Scorers are fitted in one process. Several devices serve a network that is trained end to end.")
        recipe = recipe.filled(epochs=run.trainer.get("max_epochs"), scorers=SCORERS_OF_BACKBONE.get(recipe.backbone))  # type: ignore[arg-type]

    hierarchy = _model_hierarchy(recipe, rows, warm_start)
    can_use_names = is_text or kind.reads_images(rows.train.schema)
    label_texts = (
        texts_of(hierarchy, as_captions=not is_text) if can_use_names and has_meaningful_names(hierarchy) else ()
    )
    is_update = bool(warm_start and warm_start.continues_training)
    is_large = warm_start.is_large if warm_start and is_update else _is_large(recipe, rows)

    label_costs = read_label_costs(recipe.label_costs, hierarchy)
    label_costs = warm_start.label_costs() if warm_start and not recipe.label_costs else label_costs

    has_use_for_one = any(SCORERS[name].reads_embedding for name in recipe.scorers or SCORERS)
    tries_encoder = leaves_encoder_open and is_text and has_use_for_one and not (warm_start or recipe.backbone)
    choices = (is_end_to_end, is_large, is_update, tries_encoder, tries_tuning)
    return Plan(recipe, hierarchy, label_texts, device, *choices, label_costs)


def fit_inputs(rows: TrainingRows, plan: Plan, warm_start: WarmStart | None) -> FittedParts:
    """The preprocessor, always as a list of parts, and the pretrained encoder if there is one."""
    recipe = plan.recipe
    schema = rows.train.schema
    kind = kind_of(schema)

    backbone = recipe.backbone or kind.main_kind(schema).default_backbone
    label_texts = [text for texts in plan.label_texts for own in texts for text in own]
    vocabulary: Vocabulary = "small" if plan.is_end_to_end else "light" if plan.is_large else "full"
    choice = BackboneChoice(backbone, recipe, plan.device, label_texts, vocabulary)

    preprocessor, encoder = (
        warm_start.inputs(rows, choice) if warm_start else kind.fit(rows.train.inputs, schema, choice)
    )
    report_cut(preprocessor.count_cut(rows.train.inputs), len(rows.train))

    if encoder is not None and len(rows.train) and recipe.freeze is not False and not plan.tries_tuning:
        hint = "" if plan.is_end_to_end else " To try fine-tuning it too, list fine_tuned in --model.scorers."
        log.info("The encoder is frozen, and its features are computed once.%s", hint)
    return FittedParts(CombinedPreprocessor.of(preprocessor, encoder is not None), encoder)


def device_of(run: Run) -> torch.device:
    """The one that Lightning would give this process. Naming it does not start CUDA."""
    accelerator = run.trainer.get("accelerator", "auto")
    is_cuda = accelerator == "cuda" and torch.cuda.is_available()
    device = torch.device("cuda") if is_cuda else choose_device(accelerator if isinstance(accelerator, str) else "auto")
    if device.type != "cuda":
        return device

    numbers = device_numbers(run.trainer.get("devices", "auto"), device)
    return torch.device("cuda", numbers[local_rank()] if local_rank() < len(numbers) else local_rank())


def with_exclusive(recipe: Recipe, rows: TrainingRows) -> Recipe:
    if recipe.head is not None:
        exclusive = head_class(recipe.head).is_exclusive
        if recipe.exclusive not in (None, exclusive):
            raise InputError(f"the head {recipe.head} does not go with exclusive={recipe.exclusive}")
    elif recipe.exclusive is not None:
        exclusive = recipe.exclusive
    else:
        exclusive = _has_one_path_a_row(rows)
        if exclusive and len(rows.train):
            log.info("Each row will get one path, as in training. --model.exclusive false allows several.")

    if exclusive:
        _refuse_two_paths(rows)
    return replace(recipe, exclusive=exclusive)


def without_stray_paths(rows: TrainingRows) -> TrainingRows:
    """A few rows with a second path must not cost all the others their one path. They keep their rarest.

    A label that never stands alone is no stray, since it could then never be answered.
    """
    targets = [target for _, target in rows.labelled_sets()] if rows.hierarchy.is_tree and not rows.stream else []
    terminals = [most_specific(target, rows.hierarchy) for target in targets]
    if not terminals or rows.unknown is not None:
        return rows

    together = scipy.sparse.vstack(terminals, format="csr")
    has_several = np.diff(together.indptr) > 1
    times_alone = together[~has_several].sum(0)
    if (
        not 0 < has_several.sum() <= STRAY_SHARE * len(has_several)
        or not times_alone[together[has_several].indices].all()
    ):
        return rows

    log.info("Only %s rows have several paths, and each keeps its rarest.", f"{has_several.sum():,}")
    rarest = [sorted(own, key=times_alone.__getitem__)[:1] for own in np.split(together.indices, together.indptr[1:-1])]
    target = rows.hierarchy.close(rarest)
    return replace(rows, target=target[: len(rows.train)], val_target=target[len(rows.train) :] if rows.val else None)


def _check_recipe(recipe: Recipe, rows: TrainingRows, is_text: bool) -> None:
    from ..scorers import SCORERS

    schema = rows.train.schema
    if recipe.encoder and not is_text:
        raise InputError(f"encoder adds to the n-grams of texts, and this is {schema.kind} data")
    if recipe.encoder and kind_of(schema).reads_images(schema):
        raise InputError("a model has one encoder, which here reads the images; n-grams read the texts beside them")
    if recipe.lora_rank and recipe.freeze:
        raise InputError("lora_rank fine-tunes a backbone, and freeze leaves it unchanged; give one of them")
    if recipe.encoder and recipe.freeze is False:
        raise InputError("to fine-tune an encoder alone, give it as the backbone; beside n-grams, list fine_tuned")
    if recipe.freeze and "fine_tuned" in (recipe.scorers or ()):
        raise InputError("fine_tuned changes the encoder, and freeze leaves it unchanged; give one of them")

    for name in recipe.scorers or ():
        if name not in SCORERS:
            raise InputError(f"there is no scorer {name!r} in hirom_torch.scorers.SCORERS{suggest(name, SCORERS)}")

    if isinstance(recipe.backbone, str) and recipe.backbone in SCORERS_OF_BACKBONE:
        if rows.stream:
            raise InputError(f"stream trains a network end to end, and the {recipe.backbone} backbone is none")
        if not kind_of(schema).main_kind(schema).has_bags:
            raise InputError(
                f"the {recipe.backbone} backbone takes texts, sequences or sparse features; found {schema.kind} data"
            )
        if options := recipe.network_options() + ["head"] * bool(recipe.head):
            raise InputError(f"the {recipe.backbone} backbone takes no {some(options)}")


def _with_encoder(recipe: Recipe, rows: TrainingRows, device: torch.device) -> Recipe:
    """Where the backbone is a pretrained encoder: with its name, and whether it is frozen."""
    schema = rows.train.schema
    backbone = recipe.backbone or kind_of(schema).main_kind(schema).default_backbone
    if not isinstance(backbone, str) or backbone in ON_NGRAMS:
        if recipe.lora_rank:
            raise InputError("lora_rank needs a pretrained backbone by its name, as --model.backbone NAME")
        return recipe

    is_tuned_alone = recipe.lora_rank or (device.type not in ("cpu", "mps") and _need_one_network(recipe, rows))
    stays = not len(rows.train) or (recipe.pretrained and not is_tuned_alone)
    return recipe.filled(backbone=backbone, freeze=stays)


def _need_one_network(recipe: Recipe, rows: TrainingRows) -> list[str]:
    """The options that scorers cannot serve."""
    is_product = recipe.marginals == "product" and not rows.hierarchy.is_tree
    return [
        name for name, value in [("stream", rows.stream), ("head", recipe.head), ("marginals", is_product)] if value
    ]


def _is_end_to_end(recipe: Recipe, run: Run, rows: TrainingRows, tries_tuning: bool) -> bool:
    backbone = recipe.backbone
    if not len(rows.train) or (isinstance(backbone, str) and backbone in SCORERS_OF_BACKBONE):
        return False
    if backbone is not None and (not isinstance(backbone, str) or backbone in NETWORKS):
        return True
    if backbone is not None and recipe.freeze is False:
        return True

    steering: dict[str, Any] = {name: run.trainer.get(name) for name in STEP_OPTIONS}
    steering |= {"optimizer": run.optimizer, "lr_scheduler": run.lr_scheduler, "ckpt_path": run.checkpoint}
    if tries_tuning:  # they steer the fine-tuning, if that was asked for or has begun
        steering = {} if backbone or recipe.encoder or recipe.scorers else steering | {"ckpt_path": None}

    if reasons := [name for name, value in steering.items() if value] + _need_one_network(recipe, rows):
        log.info("Because of %s, one network is trained end to end, in place of scorers.", some(reasons))
    return bool(reasons)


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


def _model_hierarchy(recipe: Recipe, rows: TrainingRows, warm_start: WarmStart | None) -> Hierarchy:
    """The rows' hierarchy, with the rule for marginals that the model will carry, and where its rows end."""
    targets = (target for _, target in rows.training_sets())
    terminals = [name for target in targets for name in terminals_of(target, rows.hierarchy, rows.unknown_below)]
    terminals += warm_start.row_terminals() if warm_start else []

    changes = {} if rows.hierarchy.is_exclusive == recipe.exclusive else {"conditioning": None}
    hierarchy = rows.hierarchy.replace(exclusive=recipe.exclusive, row_terminals=terminals, **changes)

    if recipe.marginals == "product":
        return hierarchy.conditioned_on(None)
    return hierarchy if hierarchy.conditioning else hierarchy.conditioned_on(rows.target)


def _has_one_path_a_row(rows: TrainingRows) -> bool:
    """A label with two parents lies on two paths."""
    has_two_parents = np.diff(rows.hierarchy.structure.parent_start) > 1
    return all(
        not has_two_parents[target.indices].any() and (np.diff(most_specific(target, rows.hierarchy).indptr) <= 1).all()
        for _, target in rows.labelled_sets()
    )


def _refuse_two_paths(rows: TrainingRows) -> None:
    for labelled, target in rows.labelled_sets():
        last_labels = most_specific(target, rows.hierarchy)
        if len(found := np.flatnonzero(np.diff(last_labels.indptr) > 1)):
            names = some(rows.hierarchy.titles[label] for label in last_labels[[found[0]]].indices)
            raise InputError(
                f"{labelled.locations[found[0]]} has two paths ({names}), and an exclusive model takes one "
                f"({len(found):,} such rows); mend them, or set exclusive to false"
            )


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
    rows: TrainingRows,
    plan: Plan,
    backbone: nn.Module,
    preprocessor: Preprocessor,
    head: Any,
    counts: LabelCounts,
    kind: type[HierarchicalClassifier] = HierarchicalClassifier,
) -> HierarchicalClassifier:
    """`counts` are those of the rows that it learns from."""
    model = kind(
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

    costs, model.label_miss_costs, confusion_costs = label_costs
    model.resolve_miss_cost(None)  # which checks them
    per_label(costs, "costs", model.hierarchy, 1.0)
    if costs or confusion_costs:
        model.change_hierarchy(costs=costs, confusion_costs=confusion_costs)

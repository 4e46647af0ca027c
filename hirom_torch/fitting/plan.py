"""What a fit settles before it learns anything: its route, its labels, and the preparation of its inputs."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from .._util.devices import choose_device, device_numbers
from .._util.processes import local_rank
from .._util.progress import log
from ..backbones import TextEncoder
from ..data.label_tables import LabelCosts, read_label_costs
from ..errors import InputError, some
from ..heads import MarginalHead, head_class
from ..hierarchy import Hierarchy
from ..hierarchy.label_text import has_meaningful_names
from ..inputs import BackboneChoice, CombinedPreprocessor, ImagePreprocessor, NgramPreprocessor, kind_of
from ..inputs.base import Vocabulary, report_cut
from ..inputs.combined import FittedParts
from ..inputs.fit_rows import TrainingRows
from ..inputs.label_text import LabelText, Texts, texts_of
from ..inputs.text import ON_NGRAMS
from ..inputs.tokens import TokenPreprocessor
from ..recipe import Recipe, Run
from .labels import Source, model_hierarchy, with_exclusive
from .needs import OF_ARGUMENTS, Need
from .warm_start import WarmStart

NETWORKS = ("mlp", "linear", "ngram")
ONE_SCORER = ("svm", "tree")
STEPS_OF_TRAINER = (
    *("callbacks", "max_steps", "min_steps", "min_epochs", "max_time"),
    *("val_check_interval", "gradient_clip_val", "limit_train_batches"),
)
STEPS_OF_RECIPE = ("mixup", "label_smoothing", "layer_decay", "monitor", "lr_interval")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What every route knows. A plan for a network or one for scorers adds its own choices.

    Attributes:
        recipe: With its `backbone`, `exclusive` and `freeze`, and end to end with its `head`.
        hierarchy: The model's, with its rule for marginals.
        label_costs: The user's own prices.
        label_texts: The labels' names and descriptions, if the rows can be compared with them.
        is_update: Whether an earlier model's weights go on learning.
        only_head_learns: Whether they do so from new rows alone, so that all below the head must stay.
    """

    recipe: Recipe
    hierarchy: Hierarchy
    device: torch.device
    label_costs: LabelCosts
    label_texts: tuple[Texts, ...] = ()
    is_update: bool = False
    only_head_learns: bool = False

    @classmethod
    def of(cls, rows: Source, recipe: Recipe, run: Run, warm_start: WarmStart | None, **choices: Any) -> Self:
        """It describes the labels."""
        recipe = with_exclusive(recipe, rows)
        hierarchy = model_hierarchy(recipe, rows, warm_start.row_terminals() if warm_start else [])
        costs = read_label_costs(recipe.label_costs, hierarchy)
        costs = warm_start.label_costs() if warm_start and not recipe.label_costs else costs
        plan = cls(recipe=recipe, hierarchy=hierarchy, device=device_of(run), label_costs=costs, **choices)
        if not isinstance(rows, TrainingRows):  # only the encoder will tell what a loader's tensors hold
            return plan

        schema = rows.train.schema
        is_text = kind_of(schema).reads_text(schema)
        return plan.with_names(of_images=not is_text) if is_text or kind_of(schema).reads_images(schema) else plan

    def with_names(self, of_images: bool) -> Self:
        has_names = has_meaningful_names(self.hierarchy)
        return replace(self, label_texts=texts_of(self.hierarchy, as_captions=of_images) if has_names else ())

    @property
    def vocabulary(self) -> Vocabulary:
        return "small"

    def before_fork(self, run: Run) -> Self:
        return replace(self, device=torch.device("cpu")) if run.forks else self

    def label_text(self, parts: CombinedPreprocessor, encoder: Any) -> LabelText:
        source = self.recipe.backbone if self.recipe.pretrained and isinstance(self.recipe.backbone, str) else None
        return LabelText(self.label_texts, parts, encoder, self.device, source)

    def needs_met(self, rows: Source, fitted: FittedParts) -> set[Need]:
        """Which options it can apply. These are the needs that go by the inputs alone."""
        parts = [fitted.parts.encoded, fitted.parts.table]
        facts = {
            Need.LEARNING: True,
            Need.CONDITIONALS: self.hierarchy.is_tree or self.recipe.marginals != "product",
            Need.WORKERS: any(isinstance(part, ImagePreprocessor) for part in parts),
            Need.NGRAMS: isinstance(fitted.parts.bags, NgramPreprocessor),
            Need.PRETRAINED: fitted.encoder is not None,
            Need.FREEZABLE: fitted.encoder is not None,
            Need.TEXT_ENCODER: isinstance(fitted.encoder, TextEncoder),
            Need.TOKENS: any(isinstance(part, TokenPreprocessor) for part in parts),
            Need.IMAGES: any(isinstance(part, ImagePreprocessor) for part in parts),
        }
        met = OF_ARGUMENTS if isinstance(rows, TrainingRows) else OF_ARGUMENTS - {Need.ROWS, Need.FILES}
        return {*met, *(need for need, is_met in facts.items() if is_met)}


@dataclass(frozen=True, kw_only=True)
class NetworkPlan(Plan):
    """Lightning trains one network, end to end."""

    def needs_met(self, rows: Source, fitted: FittedParts) -> set[Need]:
        recipe = self.recipe
        met = super().needs_met(rows, fitted)
        has_rows = isinstance(rows, TrainingRows)
        trains = not self.only_head_learns
        is_own = isinstance(recipe.backbone, nn.Module)
        is_tuned = fitted.encoder is not None and recipe.freeze is False
        backbone_learns = trains and (is_tuned or (is_own and not recipe.freeze))
        is_plain = is_own or is_tuned or recipe.backbone == "linear" or (fitted.encoder is not None and not has_rows)

        facts = {
            Need.ONE_NETWORK: True,
            Need.CONDITIONALS: not issubclass(head_class(str(recipe.head)), MarginalHead),
            Need.NETWORK: trains,
            Need.LIGHTNING: trains,
            Need.WORKERS: trains,
            Need.HELD_SHARE: trains and (not rows.val or bool(rows.stream)),
            Need.MARGINALS: True,  # which only the presets can tell
            Need.LAYERS: trains and bool(fitted.parts.bags or not is_plain),
            Need.SPARSE_LAYERS: trains and bool(fitted.parts.bags),
            Need.DENSE_LAYERS: trains and not (fitted.parts.bags or is_plain),
            Need.FREEZABLE: is_own,
            Need.OWN_MODULE: is_own,
            Need.OWN_ON_TEXTS: is_own and Need.TOKENS in met,
            Need.BACKBONE_LEARNS: backbone_learns,
            Need.TUNED_ALONE: backbone_learns and is_tuned,
            Need.CHANGING_IMAGES: backbone_learns and has_rows and Need.IMAGES in met,
        }
        return met | {need for need, is_met in facts.items() if is_met}


def plan_network(rows: Source, recipe: Recipe, run: Run, warm_start: WarmStart | None, has_length: bool) -> NetworkPlan:
    """`has_length` is whether the user said how long to train. Only then do new rows alone train a whole network."""
    only_head_learns = bool(warm_start and not (has_length or warm_start.has_all_rows))
    plan = NetworkPlan.of(rows, recipe, run, warm_start, is_update=bool(warm_start), only_head_learns=only_head_learns)

    usual = _default_backbone(rows) if isinstance(rows, TrainingRows) else "mlp"
    head = "softmax" if plan.recipe.exclusive else "sigmoid"
    if plan.recipe.exclusive and rows.unknown_below and not warm_start and _are_mostly_coarse(rows):
        head = "flat_softmax"  # weights that add up along paths learn the leaves less well from such rows
    return replace(plan, recipe=plan.recipe.filled(backbone=usual, head=head))


def _are_mostly_coarse(rows: Source) -> bool:
    has_leaf = rows.target @ rows.hierarchy.leaves.numpy()
    return 2 * has_leaf.sum() < len(has_leaf)


def with_backbone(recipe: Recipe, rows: Source, run: Run) -> Recipe:
    """For a fresh fit. Where the backbone is a pretrained encoder: with its name, and whether it is frozen."""
    recipe = replace(recipe, encoder=None) if str(recipe.encoder).lower() == "none" else recipe
    _check_backbone(recipe, rows)

    backbone = recipe.backbone or (_default_backbone(rows) if isinstance(rows, TrainingRows) else "mlp")
    if not isinstance(backbone, str) or backbone in ON_NGRAMS:
        return recipe
    if not isinstance(rows, TrainingRows):
        return recipe.filled(freeze=False)

    changes_inputs = recipe.layer_decay or recipe.mixup or callable(recipe.augment)
    is_on_gpu = device_of(run).type not in ("cpu", "mps")
    is_tuned_alone = recipe.lora_rank or (changes_inputs and not recipe.scorers)
    is_tuned_alone = is_tuned_alone or (is_on_gpu and bool(_beyond_scorers(recipe, rows)))
    return recipe.filled(backbone=backbone, freeze=not rows.count or (recipe.pretrained and not is_tuned_alone))


def may_fine_tune(asked: Recipe, recipe: Recipe, rows: TrainingRows, run: Run) -> bool:
    """Whether a fine-tuned encoder would be among the scorers. `asked` is the recipe before `with_backbone`."""
    is_wanted = "fine_tuned" in asked.scorers if asked.scorers else device_of(run).type == "cuda"
    has_encoder = recipe.freeze or recipe.encoder or leaves_encoder_open(asked, rows)
    return bool(is_wanted and has_encoder and asked.freeze is None and asked.pretrained)


def leaves_encoder_open(asked: Recipe, rows: TrainingRows) -> bool:
    schema = rows.train.schema
    return kind_of(schema).reads_text(schema) and asked.encoder is None and asked.backbone is None and asked.pretrained


def is_one_network(asked: Recipe, recipe: Recipe, rows: Source, run: Run) -> bool:
    """For a fresh fit. Otherwise scorers learn from fixed features."""
    backbone = recipe.backbone
    if not isinstance(rows, TrainingRows) or (rows.count and isinstance(backbone, nn.Module)):
        return True
    if not rows.count or backbone in ONE_SCORER:
        return False
    if backbone in NETWORKS or (backbone and recipe.freeze is False):
        return True

    steering: dict[str, Any] = {name: run.trainer.get(name) for name in STEPS_OF_TRAINER}
    steering |= {name: getattr(recipe, name) for name in STEPS_OF_RECIPE}
    steering |= {"optimizer": run.optimizer, "lr_scheduler": run.lr_scheduler, "ckpt_path": run.checkpoint}
    if may_fine_tune(asked, recipe, rows, run):  # they steer the fine-tuning, if that was asked for or has begun
        steering = {} if backbone or recipe.encoder or recipe.scorers else steering | {"ckpt_path": None}

    if reasons := [name for name, value in steering.items() if value] + _beyond_scorers(recipe, rows):
        log.info("Because of %s, one network is trained end to end, in place of scorers.", some(reasons))
    return bool(reasons)


def fit_inputs(rows: TrainingRows, plan: Plan, warm_start: WarmStart | None) -> FittedParts:
    """The preprocessor, always as a list of parts, and the pretrained encoder if there is one."""
    recipe = plan.recipe
    schema = rows.train.schema
    label_texts = [text for texts in plan.label_texts for own in texts for text in own]
    choice = BackboneChoice(
        recipe.backbone or _default_backbone(rows), recipe, plan.device, label_texts, plan.vocabulary
    )

    preprocessor, encoder = (
        warm_start.inputs(rows, choice) if warm_start else kind_of(schema).fit(rows.train.inputs, schema, choice)
    )
    report_cut(preprocessor.count_cut(rows.train.inputs), len(rows.train))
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


def _default_backbone(rows: TrainingRows) -> str:
    schema = rows.train.schema
    return kind_of(schema).main_kind(schema).default_backbone


def _beyond_scorers(recipe: Recipe, rows: TrainingRows) -> list[str]:
    """The options that scorers cannot serve."""
    is_product = recipe.marginals == "product" and not rows.hierarchy.is_tree
    return [
        name for name, value in [("stream", rows.stream), ("head", recipe.head), ("marginals", is_product)] if value
    ]


def _check_backbone(recipe: Recipe, rows: Source) -> None:
    """Options that contradict each other, or the kind of input."""
    if recipe.lora_rank and recipe.freeze:
        raise InputError("lora_rank fine-tunes a backbone, and freeze leaves it unchanged; give one of them")
    if recipe.encoder and recipe.freeze is False:
        raise InputError("to fine-tune an encoder alone, give it as the backbone; beside n-grams, list fine_tuned")
    if recipe.freeze and "fine_tuned" in (recipe.scorers or ()):
        raise InputError("fine_tuned changes the encoder, and freeze leaves it unchanged; give one of them")
    if recipe.backbone in ONE_SCORER and recipe.scorers:
        raise InputError(f"the backbone {recipe.backbone} is itself a choice of scorers; give one of the two")

    if not isinstance(rows, TrainingRows):
        if recipe.backbone in (*ONE_SCORER, "ngram"):
            raise InputError(f"the backbone {recipe.backbone} takes texts or sparse rows, and a loader gives tensors")
        return

    schema = rows.train.schema
    kind = kind_of(schema)
    if recipe.encoder and not kind.reads_text(schema):
        raise InputError(f"encoder adds to the n-grams of texts, and this is {schema.kind} data")
    if recipe.encoder and kind.reads_images(schema):
        raise InputError("a model has one encoder, which here reads the images; n-grams read the texts beside them")
    if recipe.backbone in NETWORKS and kind.reads_images(schema):
        raise InputError(f"for images the backbone must be an encoder, such as timm/resnet18; found {recipe.backbone}")
    if recipe.backbone in ONE_SCORER and not kind.main_kind(schema).has_bags:
        raise InputError(
            f"the {recipe.backbone} backbone takes texts, sequences or sparse features; found {schema.kind} data"
        )

"""The other way to fit: one network, which Lightning trains on our rows or on the user's own loaders."""

from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import backbones
from .._util.progress import log
from ..backbones import SparseMLP
from ..backbones.hub import adapted
from ..batch import Batch, as_batch, as_sparse_batch
from ..data.label_tables import read_label_costs
from ..data.provenance import Provenance
from ..data.rows import relative_weights
from ..errors import InputError
from ..heads import Head, LinearHead, MarginalHead, head_class, name_start
from ..hierarchy import Hierarchy
from ..hierarchy.counts import LabelCounts, count_labels
from ..inputs import CombinedPreprocessor, Preprocessor, TablePreprocessor
from ..inputs.combined import FittedParts
from ..inputs.encoding import dense_views, encode_once, prepare_views
from ..inputs.fit_rows import TrainingRows, divide
from ..inputs.pretrained import PRETRAINED_OPTIONS
from ..inputs.reading.training_rows import hierarchy_from
from ..model import HierarchicalClassifier
from ..recipe import Recipe, Run
from . import presets
from .calibration import calibrate_from, check_default_miss_cost, precomputed, record_scores
from .plan import Plan, UncalibratedModel, device_of, new_model, take_settings
from .presets import dense_network, sparse_network
from .rehearsing import copy_weights, refit_head, rehearsal_of, with_new_rows
from .warm_start import WarmStart

SAMPLED_ROWS = 3_000
NAME_SCALE_ROWS = 128
EPOCHS = 10  # the number of rows is not known beforehand


class Network(NamedTuple):
    """With the recipe filled in for it, and the training rows prepared for it."""

    recipe: Recipe
    batch_size: int
    backbone: nn.Module
    preprocessor: Preprocessor
    prepared: Any


def train_end_to_end(
    rows: TrainingRows, plan: Plan, fitted: FittedParts, run: Run, warm_start: WarmStart | None
) -> UncalibratedModel:
    rows.report_groups()
    splits, recipe = _untrained(rows, plan, fitted, run, warm_start)
    model = splits.model
    if warm_start and not warm_start.has_all_rows and plan.recipe.epochs is None:
        return _fit_head_alone(splits, warm_start)
    if warm_start:
        copy_weights(warm_start.model.head, model.head, warm_start.old_label)
    _train(splits, recipe, plan, fitted, run, is_fresh=not warm_start)

    sample = np.sort(np.random.default_rng(rows.seed).permutation(splits.train.rows)[:SAMPLED_ROWS])
    points, sample = _features(splits, sample)
    model.rehearsal = rehearsal_of(points, rows.count)
    return UncalibratedModel(model, _precomputed(splits, splits.val, in_train=not rows.val), points, sample)


def fine_tune(rows: TrainingRows, plan: Plan, fitted: FittedParts, run: Run) -> Head:
    """Train the encoder in place, alone under a plain head, which is returned."""
    head = "softmax" if plan.hierarchy.is_exclusive else "sigmoid"
    plan = replace(plan, recipe=replace(plan.recipe, freeze=False, head=head, members=None))

    splits, recipe = _untrained(rows, plan, fitted, run, None)
    _train(splits, recipe, plan, fitted, run, is_fresh=True)
    return splits.model.cpu().head


def _untrained(
    rows: TrainingRows, plan: Plan, fitted: FittedParts, run: Run, warm_start: WarmStart | None
) -> tuple[Any, Recipe]:
    """The model with its rows, and the recipe that was filled in for it."""
    from ..training.running import Splits  # Lightning is slow to import

    plan = plan.before_fork(run) if plan.recipe.freeze else plan
    network = _build(rows, plan, fitted, warm_start)
    learn, *_ = divide(rows, backbones.members_of(network.backbone))

    counts = warm_start.label_counts(plan.hierarchy) if warm_start else _count_labels(rows, learn, plan)
    filled = replace(plan, recipe=network.recipe)
    model = new_model(rows, filled, network.backbone, network.preprocessor, plan.recipe.head, counts)
    model.provenance = Provenance(rows.seed, salt=rows.salt)  # so that a checkpoint knows which rows were held out
    model.head.start(counts.positives, counts.eligible)
    return Splits(rows, model, plan.device, network.batch_size, network.prepared), network.recipe


def _train(splits: Any, recipe: Recipe, plan: Plan, fitted: FittedParts, run: Run, is_fresh: bool) -> None:
    from ..training.running import train

    if is_fresh and recipe.freeze is False and recipe.pretrained and fitted.encoder is not None:
        start_from_names(splits.model, splits.rows, plan.before_fork(run), fitted)
    with adapted(fitted.encoder, recipe.lora_rank):
        train(splits.model, splits, recipe, plan.recipe, run)


def _count_labels(rows: TrainingRows, learn: np.ndarray, plan: Plan) -> LabelCounts:
    targets = (target for _, target in rows.training_sets()) if rows.stream else [rows.target[learn]]
    parts = (torch.stack(list(count_labels(target, plan.hierarchy, rows.unknown_below))) for target in targets)
    return LabelCounts(*reduce(torch.add, parts))


def _fit_head_alone(splits: Any, warm_start: WarmStart) -> UncalibratedModel:
    model = splits.model
    earlier = warm_start.model
    assert earlier.rehearsal is not None

    log.info("The earlier model's rows are not among these, so only its head learns, and it keeps what it knew.")
    features, rows = _features(splits, np.arange(len(splits.rows.train)))
    target = torch.from_numpy(splits.rows.target[rows].toarray())
    weights = torch.from_numpy(relative_weights(splits.rows.train)[rows]).float()
    unknown = splits.rows.unknown
    known = model.known(target, None if unknown is None else torch.from_numpy(~unknown[rows].toarray()))
    refit_head(
        earlier.head, model.cpu().head, warm_start.old_label, earlier.rehearsal, features, target, known, weights
    )

    model.rehearsal = with_new_rows(earlier.rehearsal, features)
    return UncalibratedModel(
        model, _precomputed(splits, splits.val, in_train=False) if splits.rows.val else [], features, rows
    )


def _features(splits: Any, rows: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    """Of these training rows, or of a sample if they are very many; and the rows that they are of."""
    batches = _precomputed(splits, replace(splits.train, rows=rows), in_train=True)
    features, numbers = (torch.cat([batch.inputs[part] for batch in batches]).cpu() for part in (0, 1))
    return features, numbers.numpy()


def _precomputed(splits: Any, split: Any, in_train: bool) -> list[Batch]:
    model = splits.model.to(splits.device)
    loader = split.loader(splits.scoring_batch_size, splits.workers)
    batches = precomputed(model, (as_sparse_batch(batch, model.hierarchy) for batch in loader))
    if not in_train:
        return batches

    numbers = torch.from_numpy(split.rows)
    return [batch._replace(inputs=batch.inputs._replace(row=numbers[batch.inputs.row])) for batch in batches]


def _build(rows: TrainingRows, plan: Plan, fitted: FittedParts, warm_start: WarmStart | None) -> Network:
    """With `warm_start`, its network goes on learning, for a fraction of the epochs."""
    recipe = plan.recipe
    if (
        issubclass(head_class(str(recipe.head)), MarginalHead) or recipe.exclusive
    ):  # its loss already compares all labels on every row
        recipe = recipe.filled(marginal_weight=0.0)

    preprocessor, encoder = fitted.parts.simplified(), fitted.encoder
    if encoder is not None and recipe.freeze is False:
        network = _fine_tuned(rows, recipe, fitted, warm_start)
    elif isinstance(recipe.backbone, nn.Module) and not isinstance(preprocessor, TablePreprocessor):
        network = _own(rows, recipe, preprocessor)
    elif encoder is not None or preprocessor.is_sparse or isinstance(preprocessor, CombinedPreprocessor):
        network = _on_fixed_views(rows, recipe, fitted, plan.device, warm_start)
    else:
        network = _on_table(rows, recipe, preprocessor, warm_start)

    if warm_start and recipe.epochs is None:
        epochs = max(1, round(presets.EPOCHS_OF_UPDATE * (network.recipe.epochs or 1)))
        network = network._replace(recipe=replace(network.recipe, epochs=epochs))
    return network


def _on_table(rows: TrainingRows, recipe: Recipe, plain: Preprocessor, warm_start: WarmStart | None) -> Network:
    inputs = rows.train.inputs
    features = plain.prepare(inputs)
    recipe = _dense_recipe(rows, recipe, features)
    if warm_start:
        return Network(recipe, _batch_size(rows), warm_start.model.backbone, plain, features)

    is_ensemble = recipe.backbone == "mlp" and recipe.members != 1
    preprocessor = plain.with_views(inputs) if is_ensemble else plain
    if preprocessor is not plain:
        features = preprocessor.prepare(inputs)

    backbone = _dense_network(recipe, torch.from_numpy(features), views=preprocessor.width // plain.width)
    return Network(recipe, _batch_size(rows), backbone, preprocessor, features)


def _on_fixed_views(
    rows: TrainingRows, recipe: Recipe, fitted: FittedParts, device: torch.device, warm_start: WarmStart | None
) -> Network:
    """Bags, a frozen encoder's features and a table, whichever there are."""
    parts = fitted.parts
    prepared = prepare_views(parts, fitted.encoder, rows.train.inputs, device)

    backbone = backbones.Composite(fitted.encoder, has_bags=parts.bags is not None, table_width=parts.table_width)
    dense = dense_views(prepared)
    backbone.fit_scales(dense.embedding, dense.table)

    if parts.bags:
        recipe = presets.for_sparse(recipe, rows.count, parts.bags.width, len(rows.hierarchy), _batch_size(rows))
        backbone.network = sparse_network(recipe, parts.bags.width, backbone.dense_width)
    else:
        features = backbone.standardized(dense)
        recipe = _dense_recipe(rows, recipe, features.numpy())
        backbone.network = _dense_network(recipe, features)

    if warm_start:
        backbone.network = warm_start.backbone.network
        warm_start.copy_scales(backbone)
    return Network(recipe, _batch_size(rows), backbone, fitted.parts.simplified(), prepared)


def _own(rows: TrainingRows, recipe: Recipe, preprocessor: Preprocessor) -> Network:
    """A module of the user's own for texts, images or sparse rows."""
    assert isinstance(recipe.backbone, nn.Module)
    batch_size = rows.batch_size or presets.FINE_TUNING_BATCH_SIZE
    filled = presets.for_own_module(recipe, rows.count, batch_size)
    return Network(filled, batch_size, recipe.backbone, preprocessor, preprocessor.prepare(rows.train.inputs))


def _fine_tuned(rows: TrainingRows, recipe: Recipe, fitted: FittedParts, warm_start: WarmStart | None) -> Network:
    preprocessor, backbone = fitted.parts.simplified(), fitted.encoder
    _freeze_unused(backbone, fitted.parts.encoded)
    if isinstance(preprocessor, CombinedPreprocessor):
        bags = preprocessor.bags
        layout: Any = {"has_bags": bool(bags), "table_width": preprocessor.table_width}
        backbone = backbones.Composite(backbone, is_frozen=False, **layout)
        backbone.network = backbones.Linear(backbone.dense_width)
        if bags:
            recipe = presets.for_sparse(recipe.filled(members=1), rows.count, bags.width, len(rows.hierarchy), 32)
            backbone.network = sparse_network(recipe, bags.width, backbone.dense_width)
        if warm_start:
            backbone.network = warm_start.backbone.network

    batch_size = rows.batch_size or presets.FINE_TUNING_BATCH_SIZE
    recipe = presets.for_fine_tuning(recipe, rows.count, batch_size)
    return Network(recipe, batch_size, backbone, preprocessor, preprocessor.prepare(rows.train.inputs))


def _freeze_unused(encoder: nn.Module, preprocessor: Any) -> None:
    """DDP would wait for the gradient of a weight that no input reaches."""
    inputs = [tensor for tensor, _ in preprocessor.example().values()]
    weights = [weight for weight in encoder.parameters() if weight.requires_grad]

    with torch.enable_grad():
        features = encoder.eval()(inputs[0] if len(inputs) == 1 else inputs)
        gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)

    for weight, gradient in zip(weights, gradients):
        weight.requires_grad_(gradient is not None)
    encoder.train()


def _batch_size(rows: TrainingRows) -> int:
    return rows.batch_size or presets.batch_size_for(rows.count, len(rows.hierarchy))


def _dense_recipe(rows: TrainingRows, recipe: Recipe, features: Any) -> Recipe:
    if isinstance(recipe.backbone, nn.Module):
        recipe = recipe.filled(members=1, lr=2e-3, weight_decay=0.01)
    elif recipe.backbone == "linear":
        recipe = recipe.filled(members=1, marginal_weight=0.0)
    return presets.for_dense(recipe, features, rows.target, _batch_size(rows), rows.count)


def _dense_network(recipe: Recipe, features: torch.Tensor, views: int = 1) -> nn.Module:
    if isinstance(recipe.backbone, nn.Module):
        return recipe.backbone
    if recipe.backbone == "linear":
        return backbones.Linear(features.shape[1])
    return dense_network(recipe, features, views)


def start_from_names(model: HierarchicalClassifier, rows: TrainingRows, plan: Plan, fitted: FittedParts) -> None:
    """A label's logit starts as a multiple of the cosine between the row and its names."""
    parts = fitted.parts
    label_text = plan.label_text(parts, fitted.encoder)

    head = model.head
    sees_embedding = not isinstance(getattr(model.backbone, "network", None), SparseMLP)
    if not (label_text.has_embeddings and isinstance(head, LinearHead) and sees_embedding and parts.encoded):
        return

    sample = parts.split(rows.train.inputs).embedding[:: len(rows.train) // NAME_SCALE_ROWS + 1]
    embeddings = torch.from_numpy(encode_once(fitted.encoder, parts.encoded, sample, plan.device))
    name_start.start_from_names(head, torch.from_numpy(label_text.embeddings[0]), embeddings)


def fit_on_loaders(data: Any, hierarchy: Any, recipe: Recipe, run: Run, seed: int) -> HierarchicalClassifier:
    from ..training.data import OwnData  # Lightning is slow to import
    from ..training.running import run_trainer

    own = OwnData(data)
    own.require("val_dataloader", "to calibrate the model")
    labels = hierarchy_from(hierarchy or own.hierarchy, {})
    check_default_miss_cost(recipe.miss_cost, labels)

    model = _model_for(own, labels, recipe)
    take_settings(model, recipe, read_label_costs(recipe.label_costs, labels), seed)
    model.provenance = Provenance(seed)

    device = device_of(run)
    with adapted(model.backbone, recipe.lora_rank):
        run_trainer(model, data, _filled(recipe, model.backbone), recipe, run, device)

    scored = calibrate_from(model.to(device).eval(), own.batches("val"), recipe.calibrate)
    record_scores(model, scored.target, recipe, scored)
    return model.cpu()


def _model_for(own: Any, hierarchy: Hierarchy, recipe: Recipe) -> HierarchicalClassifier:
    options: dict[str, Any] = {"head": recipe.head, "exclusive": bool(recipe.exclusive), "width": recipe.width}
    backbone = recipe.backbone or "mlp"
    if recipe.lora_rank and (not isinstance(backbone, str) or backbone in ("mlp", "linear")):
        raise InputError("lora_rank needs a pretrained backbone by its name, as --model.backbone NAME")

    if isinstance(backbone, nn.Module):
        model = HierarchicalClassifier(backbone, hierarchy, **options)
    elif backbone in ("mlp", "linear"):
        model = HierarchicalClassifier(_small_network(own, hierarchy, recipe), hierarchy, **options)
    else:
        options |= {name: getattr(recipe, name) for name in PRETRAINED_OPTIONS if hasattr(recipe, name)}
        model = HierarchicalClassifier.from_pretrained(backbone, hierarchy, **options)

    if recipe.freeze:
        model.backbone.requires_grad_(False)
    return model


def _small_network(own: Any, hierarchy: Hierarchy, recipe: Recipe) -> nn.Module:
    x = as_batch(next(iter(own.batches("val"))), len(hierarchy)).inputs
    if not (isinstance(x, Tensor) and x.ndim == 2 and torch.is_floating_point(x)):
        raise InputError("these batches hold no plain features: name a backbone, or give a module of your own")
    if recipe.backbone == "linear":
        return backbones.Linear(x.shape[1])

    given = {name: getattr(recipe, name) for name in ("hidden", "members", "dropout", "input_dropout")}
    return backbones.MLP(x.shape[1], **{name: value for name, value in given.items() if value is not None})


def _filled(recipe: Recipe, backbone: nn.Module) -> Recipe:
    if isinstance(backbone, backbones.TextEncoder | backbones.ImageEncoder):
        return presets.for_fine_tuning(recipe.filled(epochs=EPOCHS, freeze=False), 1, 1)
    return presets.for_own_module(replace(recipe.filled(epochs=EPOCHS), backbone=backbone), 1, 1)

"""The backbone of a network that is trained end to end, and the recipe that is filled in for it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import backbones
from .._util.devices import evaluating, to_device
from ..errors import InputError
from ..heads import MarginalHead, head_class
from ..inputs import CombinedPreprocessor, Preprocessor, TablePreprocessor
from ..inputs.combined import FittedParts
from ..inputs.encoding import dense_views, prepare_views
from ..inputs.fit_rows import TrainingRows
from ..recipe import Recipe
from . import presets
from .labels import Source
from .loaders import LoaderRows
from .plan import Plan
from .presets import dense_network, sparse_network
from .warm_start import WarmStart

EPOCHS = 10  # where the number of rows is not known
NAME_SCALE_ROWS = 128


class Network(NamedTuple):
    """With the recipe filled in for it. Rows from files also get its preprocessor, and are `prepared` by that."""

    recipe: Recipe
    batch_size: int
    backbone: nn.Module
    preprocessor: Preprocessor | None
    prepared: Any = None


def build_network(rows: Source, plan: Plan, fitted: FittedParts, warm_start: WarmStart | None) -> Network:
    """With `warm_start`, its network goes on learning, for a fraction of the epochs."""
    recipe = plan.recipe if rows.count else plan.recipe.filled(epochs=EPOCHS)
    if issubclass(head_class(str(recipe.head)), MarginalHead) or recipe.exclusive:
        recipe = recipe.filled(marginal_weight=0.0)  # its loss already compares all labels on every row
    if isinstance(recipe.backbone, nn.Module) and recipe.freeze:
        recipe.backbone.requires_grad_(False)

    if isinstance(rows, TrainingRows):
        network = _for_rows(rows, recipe, fitted, plan.device, warm_start)
    else:
        network = _for_loaders(rows, recipe, fitted, plan.device, warm_start)

    if plan.recipe.brier_weight and not network.recipe.marginal_weight:
        raise InputError("this fit cannot apply brier_weight, which needs a marginal_weight above 0.")
    if warm_start and recipe.epochs is None:
        epochs = max(1, round(presets.EPOCHS_OF_UPDATE * (network.recipe.epochs or 1)))
        network = network._replace(recipe=replace(network.recipe, epochs=epochs))
    return network


def sample_embeddings(rows: LoaderRows, encoder: nn.Module, device: torch.device) -> Tensor:
    home = next(encoder.parameters()).device
    inputs = rows.sample[: -(-NAME_SCALE_ROWS // (rows.batch_size or 1))]
    with evaluating(encoder.to(device)):
        embeddings = torch.cat([encoder(to_device(x, device)).float().cpu() for x in inputs])
    encoder.to(home)
    return embeddings


def _for_rows(
    rows: TrainingRows, recipe: Recipe, fitted: FittedParts, device: torch.device, warm_start: WarmStart | None
) -> Network:
    preprocessor, encoder = fitted.parts.simplified(), fitted.encoder
    if encoder is not None and recipe.freeze is False:
        network = _fine_tuned(rows, recipe, fitted, warm_start)
    elif isinstance(recipe.backbone, nn.Module) and not isinstance(preprocessor, TablePreprocessor):
        network = _own(rows, recipe, preprocessor)
    elif encoder is not None or preprocessor.is_sparse or isinstance(preprocessor, CombinedPreprocessor):
        return _on_fixed_views(rows, recipe, fitted, device, warm_start)
    else:
        return _on_table(rows, recipe, preprocessor, warm_start)
    return network._replace(prepared=preprocessor.prepare(rows.train.inputs))


def _for_loaders(
    rows: LoaderRows, recipe: Recipe, fitted: FittedParts, device: torch.device, warm_start: WarmStart | None
) -> Network:
    """The same networks, on inputs that the loaders have prepared."""
    preprocessor = warm_start.model.preprocessor if warm_start else fitted.parts.encoded
    if isinstance(preprocessor, TablePreprocessor | CombinedPreprocessor):  # the loaders need not scale as it did
        preprocessor = None

    if fitted.encoder is not None and recipe.freeze is False:
        network = _fine_tuned(rows, recipe, fitted, warm_start)
    elif fitted.encoder is not None:
        network = _on_frozen_encoder(rows, recipe, fitted.encoder, device, warm_start)
    elif isinstance(recipe.backbone, nn.Module) and _plain_features(rows) is None:
        network = _own(rows, recipe, preprocessor)
    elif (features := _plain_features(rows)) is not None:
        recipe = _dense_recipe(rows, recipe, features.numpy())
        backbone = warm_start.model.backbone if warm_start else _dense_network(recipe, features)
        network = Network(recipe, _batch_size(rows), backbone, None)
    else:
        raise InputError("these batches hold no plain features: name a backbone, or give a module of your own")
    return network._replace(preprocessor=preprocessor)


def _plain_features(rows: LoaderRows) -> Tensor | None:
    """Of the first rows, if they are a table of numbers with one target a row."""
    are_plain = all(isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point() for x in rows.sample)
    return torch.cat(rows.sample).float().cpu()[: rows.count] if rows.sample and are_plain else None


def _on_frozen_encoder(
    rows: LoaderRows, recipe: Recipe, encoder: nn.Module, device: torch.device, warm_start: WarmStart | None
) -> Network:
    """A linear head, since each epoch runs the encoder again, and a larger network would need many."""
    backbone = warm_start.backbone if warm_start else backbones.Composite(encoder)
    if not warm_start:
        backbone.network = backbones.Linear(backbone.dense_width)
        backbone.fit_scales(sample_embeddings(rows, encoder, device) if rows.sample else None, None)

    batch_size = rows.batch_size or presets.FINE_TUNING_BATCH_SIZE
    return Network(presets.for_fine_tuning(recipe, rows.count, batch_size), batch_size, backbone, None)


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
    backbone = backbones.Composite(fitted.encoder, has_bags=parts.bags is not None, table_width=parts.table_width)

    prepared = prepare_views(parts, fitted.encoder, rows.train.inputs, device)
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


def _own(rows: Source, recipe: Recipe, preprocessor: Preprocessor | None) -> Network:
    """A module of the user's own for texts, images or sparse rows."""
    assert isinstance(recipe.backbone, nn.Module)
    batch_size = rows.batch_size or presets.FINE_TUNING_BATCH_SIZE
    filled = presets.for_own_module(recipe, rows.count, batch_size)
    return Network(filled, batch_size, recipe.backbone, preprocessor)


def _fine_tuned(rows: Source, recipe: Recipe, fitted: FittedParts, warm_start: WarmStart | None) -> Network:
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
    return Network(recipe, batch_size, backbone, preprocessor)


def _freeze_unused(encoder: nn.Module, preprocessor: Any) -> None:
    """DDP would wait for the gradient of a weight that no input reaches.

    It only walks the graph, since a process that forks after a backward pass loses its children.
    """
    inputs = [tensor for tensor, _ in preprocessor.example().values()]
    with torch.enable_grad():
        features = encoder.eval()(inputs[0] if len(inputs) == 1 else inputs)

    reached, newest = set(), {features.grad_fn} - {None}
    while newest:
        reached |= newest
        newest = {source for node in newest for source, _ in node.next_functions if source} - reached

    used = {node.variable for node in reached if hasattr(node, "variable")}
    for weight in encoder.parameters():
        weight.requires_grad_(weight in used)
    encoder.train()


def _batch_size(rows: Source) -> int:
    return rows.batch_size or presets.batch_size_for(rows.count, len(rows.hierarchy))


def _dense_recipe(rows: Source, recipe: Recipe, features: Any) -> Recipe:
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

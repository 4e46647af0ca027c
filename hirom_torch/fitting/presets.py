"""The settings of a network that a recipe leaves out, worked out from the rows, and the network that they describe."""

import math
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..backbones import MLP, SparseMLP, is_from_transformers
from ..recipe import Recipe

MOST_MEMBERS = 10
MANY_ROWS = 20_000  # with more, batches are larger and sparse features get one network
ENSEMBLE_HEAD_WEIGHTS = 20_000_000  # training takes about 40 bytes for each
FINE_TUNING_BATCH_SIZE = 32
EPOCHS_OF_UPDATE = 0.15  # of those of a fresh fit
SAMPLED_ROWS = 50_000


def batch_size_for(rows: int, labels: int) -> int:
    size = 512 if rows > MANY_ROWS else 128 if rows > 500 else 32
    return max(8, min(size, (1 << 22) // labels))


def for_dense(recipe: Recipe, x: np.ndarray, target: scipy.sparse.csr_array, batch_size: int, rows: int = 0) -> Recipe:
    """Heavy regularisation where the features say little about the labels, and light where they say much.

    `rows` counts all of them, where `x` is only a sample.
    """
    rows = rows or len(x)
    features = x.shape[1]
    labels = target.shape[1]
    explained = explained_share(x, target)

    noisy = _ramp(explained, 0.38, 0.25)
    wide = _ramp(features / rows, 0.05, 0.25)
    # Many features that explain nothing are what a network overfits most easily.
    uninformative = _ramp(explained, 0, -0.03) * _ramp(features / rows, 0.05, 0.15)

    # Few columns and labels need less width, and so fewer steps.
    width = int(np.clip(32 * round(2 + (features + labels) / 24), 96, 256))
    recipe = recipe.filled(
        hidden=[width, width],
        dropout=round(0.15 + noisy * (0.35 - 0.15 * wide) + 0.3 * uninformative, 2),
        input_dropout=round(0.1 + 0.3 * noisy * wide, 2),
        input_noise=round(0.5 * noisy, 2),
        epochs=_epochs(
            rows, batch_size, steps=400 if noisy > 0.5 else 25 * width // 4, least=min(40, 1_000_000 // rows)
        ),
        lr=8e-3,
        weight_decay=round(0.3 + 2 * uninformative, 2),
        marginal_weight=round(0.5 + 0.3 * uninformative, 1),
        brier_weight=round(16 * uninformative),
    )

    # As many members as two processor cores train in twenty seconds, or forty for a large hierarchy.
    hidden = recipe.hidden or [1]
    work = rows * (recipe.epochs or 1) * max(*hidden, 256) * (features + 600 + labels)
    affordable = (5e11 if labels > 1_000 else 2.2e11) / work
    return recipe.filled(members=_members(affordable, MOST_MEMBERS, hidden[-1] * labels))


def for_sparse(recipe: Recipe, rows: int, features: int, labels: int, batch_size: int) -> Recipe:
    width = 128 if labels <= 64 else 256
    return recipe.filled(
        hidden=[width],
        members=_members(2.6e7 / (features * width), 5, width * labels) if rows <= MANY_ROWS else 1,
        dropout=0.5,
        input_dropout=0.3,
        epochs=_epochs(rows, batch_size, steps=450, least=3),
        lr=2e-2,
        weight_decay=0.02,
        embedding_eps=round(0.055 / math.sqrt(rows), 6),
        marginal_weight=0.0,
    )


def for_fine_tuning(recipe: Recipe, rows: int, batch_size: int) -> Recipe:
    return recipe.filled(
        members=1,
        epochs=min(20, _epochs(rows, batch_size, steps=1_000, least=3)),
        lr=2e-3,
        backbone_lr=1e-3 if recipe.lora_rank else 1e-4,
        weight_decay=0.01,
        marginal_weight=0.0,
    )


def for_own_module(recipe: Recipe, rows: int, batch_size: int) -> Recipe:
    """One that comes from timm or Hugging Face is taken to be pretrained."""
    backbone: Any = recipe.backbone
    is_pretrained = is_from_transformers(backbone) or hasattr(backbone, "pretrained_cfg")
    return for_fine_tuning(recipe if is_pretrained else recipe.filled(backbone_lr=recipe.lr or 2e-3), rows, batch_size)


def explained_share(x: np.ndarray, target: scipy.sparse.csr_array) -> float:
    """The share of the targets' variance that kernel ridge regression explains on rows left out one by one.

    It takes a second, and tells noisy problems (gene function, under 0.1) from clean ones (images, over 0.4).
    """
    rows = np.random.default_rng(0).permutation(len(x))[:2_000]
    points = torch.from_numpy(x[rows]).float()
    labels = target[rows].astype(np.float32)

    distances = torch.cdist(points, points)
    similarity = torch.exp(-3 * (distances / distances.mean().clamp(min=1e-9)) ** 2)
    inverse = torch.linalg.inv(similarity + 0.3 * torch.eye(len(rows)))

    # Residuals are linear in the targets, so their squares need only the targets' inner products.
    products = torch.from_numpy((labels @ labels.T).toarray())
    products = products - products.mean(0) - products.mean(1, keepdim=True) + products.mean()
    residuals = inverse / inverse.diagonal()[:, None]
    return float(1 - (residuals @ products * residuals).sum() / products.trace().clamp(min=1e-9))


def _ramp(value: float, start: float, end: float) -> float:
    """0 at `start`, 1 at `end`, and linear between them."""
    return float(np.clip((value - start) / (end - start), 0, 1))


def _members(affordable: float, most: int, head_weights: int) -> int:
    return int(np.clip(min(affordable, ENSEMBLE_HEAD_WEIGHTS / max(head_weights, 1)), 1, most))


def _epochs(rows: int, batch_size: int, steps: int, least: int) -> int:
    epochs = min(100, max(3, least, round(steps / math.ceil(max(rows, 1) / batch_size))))
    return epochs if epochs < 20 else round(epochs, -1)


def dense_network(recipe: Any, features: Tensor, views: int = 1) -> MLP:
    network = MLP(
        features.shape[1],
        hidden=recipe.hidden,
        dropout=recipe.dropout,
        input_dropout=recipe.input_dropout,
        input_noise=recipe.input_noise,
        members=recipe.members,
        views=views,
    )
    network.deviations.copy_(torch.std(features[:SAMPLED_ROWS], dim=0, correction=0))
    return network


def sparse_network(recipe: Any, width: int, dense_width: int) -> SparseMLP:
    return SparseMLP(
        width,
        hidden=recipe.hidden,
        dropout=recipe.dropout,
        input_dropout=recipe.input_dropout,
        members=recipe.members,
        linear=recipe.backbone == "linear",
        dense_features=dense_width,
    )

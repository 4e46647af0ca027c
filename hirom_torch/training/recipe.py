"""The default recipe: settings worked out from the training rows, never from a data set's name."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import nn

FOLDS = 10
FOLD_ROWS = 20_000  # with more rows than this, a plain held-out share is large enough
ENSEMBLE_HEAD_WEIGHTS = 20_000_000  # training takes about 40 bytes for each


@dataclass(frozen=True)
class Recipe:
    """How to train. Whatever is left out is chosen from the training rows.

    Args:
        backbone: mlp or linear; for text also ngram, or a Hugging Face encoder's name or folder; for images
            timm/NAME or torchvision/NAME. For tables it may be a module of your own.
        pretrained: Whether a named text or image backbone starts from its published weights.
        freeze: Compute a pretrained backbone's features once and leave it unchanged. Default: without a GPU.
        hidden: The width of each hidden layer.
        members: The number of networks in the ensemble.
        dropout: After each hidden layer.
        input_dropout: On the features.
        input_noise: The deviation of noise added to dense features, as a share of their own.
        epochs: Passes over the training rows.
        patience: Validation checks with no record in average precision or loss before training stops.
        lr: The peak learning rate.
        backbone_lr: The peak learning rate of a backbone that is fine-tuned.
        weight_decay: For AdamW.
        embedding_eps: Adam's epsilon for the embeddings of sparse features; larger is more cautious with rare ones.
        marginal_weight: The share of the loss that is on the marginals; 0 is the plain masked loss.
        calibrate: Whether to calibrate the probabilities on held-out rows.
        miss_cost: The saved model's default: a number, balanced or best_f1.
        image_size: The side in pixels that images are resized to.
        augment: Whether images are cropped, mirrored and tinted at random while fine-tuning.
        max_tokens: How much of each text a transformer reads.
        brier_weight: The weight of the marginals' squared error, where their cross-entropy has 1.
    """

    backbone: str | nn.Module | None = None
    pretrained: bool = True
    freeze: bool | None = None
    hidden: list[int] | None = None
    members: int | None = None
    dropout: float | None = None
    input_dropout: float | None = None
    input_noise: float | None = None
    epochs: int | None = None
    patience: int = 5
    lr: float | None = None
    backbone_lr: float | None = None
    weight_decay: float | None = None
    embedding_eps: float | None = None
    marginal_weight: float | None = None
    calibrate: bool = True
    miss_cost: float | str = "best_f1"
    image_size: int | None = None
    augment: bool = True
    max_tokens: int = 256
    brier_weight: float | None = None

    def filled(self, **defaults: Any) -> "Recipe":
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def as_settings(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: v for name, v in values.items() if v is not None and not isinstance(v, nn.Module)}


def for_dense(recipe: Recipe, x: np.ndarray, target: scipy.sparse.csr_array, batch_size: int) -> Recipe:
    """Heavy regularisation where the features say little about the labels, and light where they say much."""
    (rows, features), labels = x.shape, target.shape[1]
    explained = explained_share(x, target)
    noise = float(np.interp(explained, [0.25, 0.38], [1, 0]))
    faint = float(np.interp(explained, [-0.03, 0], [1, 0]))  # the probe does no better than label frequencies
    wide = float(np.interp(features / rows, [0.05, 0.25], [0, 1]))
    # Many features that explain nothing are what a network most easily makes things up from.
    idle = faint * float(np.interp(features / rows, [0.05, 0.15], [0, 1]))
    recipe = recipe.filled(
        hidden=[256, 256],
        dropout=round(0.15 + noise * (0.35 - 0.15 * wide) + 0.3 * idle, 2),
        input_dropout=round(0.1 + 0.3 * noise * wide, 2),
        input_noise=round(0.5 * noise, 2),
        epochs=_epochs(rows, batch_size, steps=400 if noise > 0.5 else 1_600, least=min(40, 1_000_000 // rows)),
        lr=8e-3,
        weight_decay=round(0.3 + 2 * idle, 2),
        marginal_weight=round(0.5 + 0.3 * faint, 2),
        brier_weight=round(16 * faint, 1),
    )
    # As many members as two processor cores train in about a minute, or two for a large hierarchy.
    work = rows * (recipe.epochs or 1) * max(recipe.hidden or [1]) * (features + 600 + labels)
    affordable = (7.5e11 if labels > 1_000 else 4e11) / work
    return recipe.filled(members=_members(affordable, FOLDS, (recipe.hidden or [1])[-1] * labels))


def for_sparse(recipe: Recipe, rows: int, features: int, labels: int, batch_size: int) -> Recipe:
    width = 128 if labels <= 64 else 256
    return recipe.filled(
        hidden=[width],
        members=_members(2.6e7 / (features * width), 5, width * labels) if rows <= FOLD_ROWS else 1,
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
        backbone_lr=1e-4,
        weight_decay=0.01,
        marginal_weight=0.0,
    )


def explained_share(x: np.ndarray, target: scipy.sparse.csr_array) -> float:
    """The share of the targets' variance that kernel ridge regression explains on rows left out one by one.

    It takes a second, and tells noisy problems (gene function, under 0.1) from clean ones (images, over 0.4).
    """
    rows = np.random.default_rng(0).permutation(len(x))[:2_000]
    points, labels = torch.from_numpy(x[rows]).double(), target[rows].astype(float)
    distances = torch.cdist(points, points)
    similarity = torch.exp(-3 * (distances / distances.mean().clamp(min=1e-9)) ** 2)
    inverse = torch.linalg.inv(similarity + 0.3 * torch.eye(len(rows)))
    # Residuals are linear in the targets, so their squares need only the targets' inner products.
    products = torch.from_numpy((labels @ labels.T).toarray())
    products = products - products.mean(0) - products.mean(1, keepdim=True) + products.mean()
    residuals = inverse / inverse.diagonal()[:, None]
    return float(1 - (residuals @ products * residuals).sum() / products.trace().clamp(min=1e-9))


def _members(affordable: float, most: int, head_weights: int) -> int:
    return int(np.clip(min(affordable, ENSEMBLE_HEAD_WEIGHTS / max(head_weights, 1)), 1, most))


def _epochs(rows: int, batch_size: int, steps: int, least: int) -> int:
    epochs = min(100, max(3, least, round(steps / math.ceil(rows / batch_size))))
    return epochs if epochs < 20 else round(epochs / 10) * 10  # so that ten checks end with the last epoch

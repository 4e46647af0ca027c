"""The network that a filled recipe describes."""

from typing import Any

import torch
from torch import Tensor

from ...backbones import MLP, SparseMLP

SAMPLED_ROWS = 50_000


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

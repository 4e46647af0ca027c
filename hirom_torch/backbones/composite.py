"""Backbones for rows that are seen in several ways: as bags of features, through an encoder, and as a table."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .mlp import Ensemble, SparseMLP, members_of

TABLE_LENGTH = 0.5  # of a typical row of features, where the n-grams and the embedding each have 1


class Views(NamedTuple):
    """A batch past the encoder. Passing it in place of the input skips the encoder."""

    bags: tuple[Tensor, ...] | None
    embedding: Tensor | None
    table: Tensor | None
    words: tuple[Tensor, ...] | None = None


class MultiView(Ensemble):
    """Takes the tensors of the bags, the encoder, the table and the words, one after another.

    Args:
        encoder: A pretrained encoder.
        has_bags: Whether the input starts with bags.
        table_width: The number of table features.
        is_frozen: Whether the encoder stays as it is.
    """

    mean: Tensor
    std: Tensor
    table_scale: Tensor

    def __init__(
        self, encoder: Any = None, has_bags: bool = False, table_width: int = 0, is_frozen: bool = True
    ) -> None:
        super().__init__()
        self.config: dict[str, Any] = {"has_bags": has_bags, "table_width": table_width, "is_frozen": is_frozen}
        self.encoder = encoder.requires_grad_(False).eval() if encoder and is_frozen else encoder

        self.embedding_width = encoder.out_features if encoder is not None else 0
        self.dense_width = self.embedding_width + table_width
        self.register_buffer("mean", torch.zeros(self.dense_width))
        self.register_buffer("std", torch.ones(self.dense_width))
        self.register_buffer("table_scale", torch.ones(()))

    def reset_parameters(self) -> None:
        self.mean.zero_()
        self.std.fill_(1)
        self.table_scale.fill_(1)

    def fit_scales(self, embedding: Tensor | None, table: Tensor | None) -> None:
        """From the training rows."""
        if embedding is not None and embedding.any():
            std, mean = torch.std_mean(embedding[embedding.any(1)], dim=0, correction=0)
            self.mean[: len(mean)] = mean
            self.std[: len(std)] = std.square().mean().sqrt() + 1e-8  # a scale for each would lift the weak and noisy

        if table is not None:
            self.table_scale.fill_(TABLE_LENGTH / table.square().sum(1).mean().sqrt().clamp(min=1e-6))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder and self.config["is_frozen"]:
            self.encoder.eval()
        return self

    def dense(self, views: Views) -> Tensor:
        """The embedding and the table, on the scale of a row of n-grams."""
        parts = []
        if views.embedding is not None:
            parts.append(F.normalize(self.standardized(views)[:, : self.embedding_width], dim=1))
        if views.table is not None:
            parts.append(views.table * self.table_scale)
        if parts:
            return torch.cat(parts, dim=1)

        assert views.bags is not None
        _, starts, values = views.bags
        return values.new_zeros(starts.shape[0], 0)

    def standardized(self, views: Views) -> Tensor:
        """A row without an image has an embedding of zeros, and gets the mean."""
        embedding = views.embedding
        if embedding is not None:
            embedding = torch.where((embedding != 0).any(1, keepdim=True), embedding, self.mean[: self.embedding_width])

        features = torch.cat([part for part in (embedding, views.table) if part is not None], dim=1)
        return (features - self.mean) / self.std

    def views(self, x: Any) -> Views:
        if isinstance(x, Views):
            return x

        tensors: list[Any] = [x] if isinstance(x, Tensor | Mapping) else list(x)
        words = None
        if self.config.get("has_words"):
            words = tuple(tensors[-3:])
            tensors = tensors[:-3]
        table = tensors.pop() if self.config["table_width"] else None

        bags = None
        if self.config["has_bags"]:
            bags = tuple(tensors[:3])
            tensors = tensors[3:]

        embedding = self.embedded(tensors[0] if len(tensors) == 1 else tensors) if self.encoder else None
        return Views(bags, embedding, table, words)

    def embedded(self, x: Any) -> Tensor:
        from .quick import quick_form  # with numba, which a model of the user's own does not load

        form = quick_form(self.encoder) if self.config["is_frozen"] else None
        return (form or self.encoder)(x)


class Composite(MultiView):
    """Returns what a network learned from the views.

    Args:
        network: A `SparseMLP` if there are bags, and otherwise a network on the embedding and the table.
        options: Those of `MultiView`.
    """

    def __init__(self, encoder: Any = None, network: Any = None, **options: Any) -> None:
        super().__init__(encoder, **options)
        self.network = network

    @property
    def members(self) -> int:  # type: ignore[override]
        return members_of(self.network)

    @property
    def out_features(self) -> int:
        return self.network.out_features

    def forward(self, x: Any) -> Tensor:
        views = self.views(x)
        if isinstance(self.network, SparseMLP):
            return self.network(views.bags, self.dense(views))
        return self.network(self.standardized(views))

"""A head's start from the labels' names: each logit is a multiple of the cosine between the row and those."""

import numpy as np
import torch
from torch import Tensor

from .base import LinearHead
from .baselines import FlatHead, FlatSoftmaxHead

NAME_WEIGHT = 14.0  # of the cosine between a row's embedding and a label's names, in the label's logit


def start_from_names(head: LinearHead, names: Tensor, embeddings: Tensor, least_spread: float = 0.1) -> None:
    """`names` has a direction for each label, and `embeddings` are those of some rows, which set the scale.

    `least_spread` bounds the weights where those lie close together. It is a share of their mean's length.
    """
    mean = embeddings.mean(0)
    length = (embeddings - mean).norm(dim=1).mean().clamp(min=least_spread * mean.norm())

    weights = NAME_WEIGHT / length * _against_rivals(names, head).T
    head.weight.data[:, : len(weights)] += weights
    head.bias.data -= mean @ weights


def _against_rivals(names: Tensor, head: LinearHead) -> Tensor:
    """A softmax adds up the weights along a path, and a sigmoid tells a label from its siblings."""
    parents = torch.from_numpy(head.hierarchy.structure.main_parent.astype(np.int64)) + 1
    if isinstance(head, FlatHead | FlatSoftmaxHead):
        return names - names.mean(0)  # what all names share tells no label from another
    if head.is_exclusive:
        return names - torch.nn.functional.pad(names, (0, 0, 1, 0))[parents]

    family_sums = names.new_zeros(len(names) + 1, names.shape[1]).index_add(0, parents, names)
    return names - family_sums[parents] / torch.bincount(parents)[parents, None]

"""A head that is about to be fine-tuned starts from the labels' names, so that it knows labels with few rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..backbones import SparseMLP
from ..heads import LinearHead
from ..inputs.combined import FittedParts
from ..inputs.encoding import encode_once
from ..inputs.training_rows import TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import Run
from ..scorers.regression import NAME_WEIGHT
from .choosing import Plan

SAMPLED_ROWS = 128


def start_from_names(
    model: HierarchicalClassifier, rows: TrainingRows, plan: Plan, fitted: FittedParts, run: Run
) -> None:
    """A label's logit starts as a multiple of the cosine between the row and its names."""
    plan = replace(plan, device=torch.device("cpu")) if run.forks else plan
    parts = fitted.parts
    label_text = plan.label_text(parts, fitted.encoder)

    head = model.head
    sees_embedding = not isinstance(getattr(model.backbone, "network", None), SparseMLP)
    if not (label_text.has_embeddings and isinstance(head, LinearHead) and sees_embedding and parts.encoded):
        return

    sample = parts.split(rows.train.inputs).embedding[:: len(rows.train) // SAMPLED_ROWS + 1]
    embeddings = torch.from_numpy(encode_once(fitted.encoder, parts.encoded, sample, plan.device))
    mean = embeddings.mean(0)
    length = (embeddings - mean).norm(dim=1).mean().clamp(min=0.1 * mean.norm())

    weights = NAME_WEIGHT / length * _against_rivals(torch.from_numpy(label_text.embeddings[0]), head).T
    head.weight.data[:, : len(weights)] += weights
    head.bias.data -= mean @ weights


def _against_rivals(names: Tensor, head: LinearHead) -> Tensor:
    """A softmax adds up the weights along a path, and a sigmoid tells a label from its siblings."""
    parents = torch.from_numpy(head.hierarchy.structure.main_parent.astype(np.int64)) + 1
    if head.is_exclusive:
        return names - torch.nn.functional.pad(names, (0, 0, 1, 0))[parents]

    family_sums = names.new_zeros(len(names) + 1, names.shape[1]).index_add(0, parents, names)
    return names - family_sums[parents] / torch.bincount(parents)[parents, None]

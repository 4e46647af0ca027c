"""For very many labels: a tree of labels and hidden groups, with one convex problem for each family of siblings."""

from torch import nn

from ...heads import Head
from .head import ExclusiveTreeHead, TreeHead
from .scorer import LabelTree
from .scores import TreeScores

__all__ = ["BACKBONES", "HEADS", "LabelTree"]

# In models of format 2 the tree's two parts were the model's own backbone and head.
BACKBONES: dict[str, type[nn.Module]] = {"tree": TreeScores}
HEADS: dict[str, type[Head]] = {"tree": TreeHead, "exclusive_tree": ExclusiveTreeHead}

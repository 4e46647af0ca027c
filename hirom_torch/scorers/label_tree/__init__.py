"""For very many labels: a tree of labels and hidden groups, with one convex problem for each family of siblings."""

from .head import TreeHead, TreeScores
from .scorer import LabelTree

__all__ = ["LabelTree", "TreeHead", "TreeScores"]

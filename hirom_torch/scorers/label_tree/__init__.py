"""For very many labels: a tree of labels and hidden groups, with one convex problem for each family of siblings."""

from .head import TreeHead
from .scorer import LabelTree
from .scores import TreeScores

__all__ = ["LabelTree", "TreeHead", "TreeScores"]

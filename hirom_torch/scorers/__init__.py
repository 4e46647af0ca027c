"""What learns from fixed features. Each scorer gives every label a score, and the shared head weighs them.

A new scorer is a subclass of `Scorer`, and a line in `SCORERS`.
"""

from .backbone import Scorers
from .base import Features, Prior, Scorer, TrainingSet
from .coverage import Coverage
from .forest import Forest
from .label_tree import LabelTree
from .linear import Linear
from .names import Centroids, EmbeddedNames, Names
from .neighbours import EmbeddedNeighbours, Neighbours
from .network import FineTuned, Network
from .regression import Regression

__all__ = ["SCORERS", "Features", "Prior", "TrainingSet", "Scorer", "Scorers"]

# A closed table, so that opening a model never imports or calls something that the folder names.
# Of two that do equally well, the earlier stays.
SCORERS: dict[str, type[Scorer]] = {
    "linear": Linear,
    "label_tree": LabelTree,
    "centroids": Centroids,
    "fine_tuned": FineTuned,
    "regression": Regression,
    "forest": Forest,
    "network": Network,
    "neighbours": Neighbours,
    "embedded_neighbours": EmbeddedNeighbours,
    "names": Names,
    "embedded_names": EmbeddedNames,
    "coverage": Coverage,
}

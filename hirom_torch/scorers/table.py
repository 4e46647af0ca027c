"""Every scorer, by the name that options and model folders know it by."""

from .base import Scorer
from .coverage import Coverage
from .forest import Forest
from .label_tree import LabelTree
from .linear import Linear
from .names import Centroids, EmbeddedNames, Names
from .neighbours import EmbeddedNeighbours, Neighbours
from .network import FineTuned, Network
from .regression import Regression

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

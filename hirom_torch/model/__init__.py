"""The module: a backbone, a head, ancestor products and a decoder."""

from .classifier import HierarchicalClassifier, load, require_model
from .given_scores import from_scores
from .predictor import Predictor

__all__ = ["HierarchicalClassifier", "Predictor", "from_scores", "load", "require_model"]

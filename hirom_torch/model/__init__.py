"""The module: a backbone, a head, ancestor products and a decoder."""

from .classifier import HierarchicalClassifier, load
from .predictor import Predictor

__all__ = ["HierarchicalClassifier", "Predictor", "load"]

"""A model's scores on labelled rows."""

from .comparing import compare
from .scores import evaluate

__all__ = ["compare", "evaluate"]

"""A model's scores on labelled rows."""

from .scores import evaluate

__all__ = ["evaluate"]

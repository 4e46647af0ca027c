"""An ensemble of small networks as a scorer, and the settings and layers that end-to-end fits share with it."""

from .scorer import Network

__all__ = ["Network"]

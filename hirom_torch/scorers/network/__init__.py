"""An ensemble of small networks as a scorer, and the settings and layers that end-to-end fits share with it."""

from .scorer import FineTuned, Network

__all__ = ["FineTuned", "Network"]

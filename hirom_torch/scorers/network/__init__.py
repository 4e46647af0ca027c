"""An ensemble of small networks as a scorer."""

from .scorer import FineTuned, Network

__all__ = ["FineTuned", "Network"]

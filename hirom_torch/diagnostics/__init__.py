"""What a fitted model can be left to do, where it errs, and which miss cost to choose."""

from .diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "diagnose"]

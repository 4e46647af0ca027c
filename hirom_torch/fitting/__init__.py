"""From rows to a model: read, choose, hold out, fit, calibrate, save."""

from .auditing import audit
from .calibration import calibrate
from .steps import fit

__all__ = ["audit", "calibrate", "fit"]

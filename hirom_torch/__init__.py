"""Hierarchical classification with decisions of least expected cost.

Tensors have shape (..., labels), in the order of `hierarchy.names`. `probs` are conditional
probabilities, `marginals` their ancestor products, and label sets are bool.
"""

import importlib
import re
from pathlib import Path
from typing import Any

__version__ = "0.5.0"

# Names are imported on first use, so that `hirom --help` loads no torch and prediction no Lightning.
# The stub lists them, for editors and type checkers too.
_STUB = Path(__file__).with_suffix(".pyi").read_text()
_HOME = {name: module for module, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOME[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

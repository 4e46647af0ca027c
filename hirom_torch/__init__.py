"""Hierarchical classification with decisions of least expected cost.

Tensors have shape (..., labels), in the order of `hierarchy.names`. `probs` are conditional
probabilities, `marginals` their ancestor products, and label sets are bool.
"""

import importlib
from typing import Any

__version__ = "0.5.0"

# Names are imported on first use, so that `hirom --help` loads no torch and prediction no Lightning.
_MODULES = {
    "errors": ["InputError", "InputWarning", "TimeLimitWarning"],
    "hierarchy": ["Hierarchy"],
    "functional": [
        "balanced_miss_cost",
        "gains",
        "h_loss",
        "hmc_loss",
        "hmc_loss_parts",
        "marginals",
        "masked_loss",
        "risk",
    ],
    "decoding": ["Decoder", "best_set", "cssa", "cssa_order", "decode", "decode_marginals"],
    "data.hierarchies": ["read_hierarchy"],
    "data.options": ["ReadOptions"],
    "inputs.reading": ["make_rows", "read_data"],
    "batch": ["Batch"],
    "heads.criterion": ["HierarchicalLoss"],
    "fitting.calibration": ["calibrate"],
    "fit_sequence": ["fit"],
    "auditing": ["audit"],
    "metrics": [
        "calibration_error",
        "fmax",
        "hierarchical_f1",
        "hierarchical_precision",
        "hierarchical_recall",
        "macro_f1",
        "micro_average_precision",
        "smin",
    ],
    "backbones": ["MLP", "Linear"],
    "model": ["HierarchicalClassifier"],
    "given_scores": ["from_scores"],
    "storage": ["load"],
    "evaluation": ["compare", "evaluate"],
    "inference.answers": ["answer"],
    "inference.files": ["predict_file"],
    "inference.exporting": ["export"],
    "training": ["Task"],
    "estimators": ["HiromClassifier", "PerLabelClassifier", "hmc_scorer"],
    "penalty_trees": ["CostSensitiveTree", "penalty_sweep"],
    "diagnostics": ["diagnose"],
}
_HOME = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOME[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""Kinds of input: how each is recognised, prepared, batched and saved, and which backbone it gets.

A new kind is a subclass of `InputKind` with its `Preprocessor`, and a line in `KINDS`.
"""

from dataclasses import fields
from typing import Any

import numpy as np

from ..data.rows import Schema
from ..errors import InputError
from .bags import SparseKind, SparsePreprocessor
from .base import BackboneChoice, Fitted, InputKind, Preprocessor
from .combined import CombinedKind, CombinedPreprocessor
from .image import ImageKind, ImagePreprocessor
from .ngrams import NgramPreprocessor
from .own import FunctionPreprocessor
from .scores import ScoresKind
from .table import TableKind, TablePreprocessor
from .text import SequenceKind, TextKind
from .tokens import TokenPreprocessor
from .words import WordPreprocessor

__all__ = [
    "KINDS",
    "BackboneChoice",
    "CombinedPreprocessor",
    "Fitted",
    "FunctionPreprocessor",
    "ImagePreprocessor",
    "InputKind",
    "NgramPreprocessor",
    "Preprocessor",
    "Schema",
    "SparsePreprocessor",
    "TablePreprocessor",
    "TokenPreprocessor",
    "WordPreprocessor",
]

# A closed table, so that opening a model never imports or calls something that the folder names.
# Data goes to the last kind that claims it.
KINDS: dict[str, InputKind] = {
    "table": TableKind(),
    "sparse": SparseKind(),
    "text": TextKind(),
    "sequence": SequenceKind(),
    "image": ImageKind(),
    "combined": CombinedKind({"text": TextKind(), "sequence": SequenceKind(), "image": ImageKind()}),
    "scores": ScoresKind(),
}


def kind_of(schema: Schema) -> InputKind:
    if schema.kind not in KINDS:
        raise InputError(f"there is no input kind {schema.kind!r} in hirom_torch.inputs.KINDS")
    return KINDS[schema.kind]


def describe_preprocessor(preprocessor: Preprocessor) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its name and JSON values, and its arrays."""
    names = {kind: name for name, kind in _preprocessors().items()}
    if type(preprocessor) not in names:
        own = type(preprocessor).__name__
        raise InputError(f"a model folder cannot hold your own {own}: add its kind to hirom_torch.inputs.KINDS")

    description: dict[str, Any] = {"type": names[type(preprocessor)], "config": {}}
    arrays: dict[str, np.ndarray] = {}
    for field in (field for field in fields(preprocessor) if field.metadata.get("is_saved", True)):
        value = getattr(preprocessor, field.name)
        if isinstance(value, Preprocessor):
            part, part_arrays = describe_preprocessor(value)
            description.setdefault("parts", {})[field.name] = part
            arrays |= {f"{field.name}.{name}": array for name, array in part_arrays.items()}
        elif isinstance(value, np.ndarray):
            arrays[field.name] = value
        else:
            description["config"][field.name] = value

    return description, arrays


def rebuild_preprocessor(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Preprocessor:
    known = _preprocessors()
    if description["type"] not in known:
        raise InputError(f"its input is your own {description['type']!r}: add that kind to hirom_torch.inputs.KINDS")

    values: dict[str, Any] = {name: array for name, array in arrays.items() if "." not in name}
    for part_name, part in description.get("parts", {}).items():
        prefix = f"{part_name}."
        own = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
        values[part_name] = rebuild_preprocessor(part, own)

    return known[description["type"]](**description["config"], **values)


def _preprocessors() -> dict[str, type[Preprocessor]]:
    of_kinds = {name: preprocessor for kind in KINDS.values() for name, preprocessor in kind.preprocessors.items()}
    return of_kinds | {"function": FunctionPreprocessor}

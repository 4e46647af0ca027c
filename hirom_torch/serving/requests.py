"""From a request's JSON to a model's inputs. Nothing in it is ever taken for a path or an address."""

import base64
import binascii
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .._util import limits
from ..data.cells import cell_text, find_column
from ..data.features import conform
from ..data.images import load_image
from ..data.rows import Schema
from ..errors import InputError, suggest
from ..inputs.sequence import checked_sequence
from ..model import HierarchicalClassifier

MOST_ROWS = 10_000
MOST_RANKED = 1_000
OPTIONS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "top_k": (f"a whole number up to {MOST_RANKED:,}", lambda value: type(value) is int and 0 <= value <= MOST_RANKED),
    "explain": ("true or false", lambda value: isinstance(value, bool)),
    "only": ("a list of labels", lambda value: _are_labels(value)),
    "exclude": ("a list of labels", lambda value: _are_labels(value)),
    "miss_cost": ("a number or a name", lambda value: isinstance(value, str) or _is_number(value)),
    "min_familiarity": ("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1),
}


class BadField(InputError):
    """`place` leads from the body to the field."""

    def __init__(self, place: tuple[str | int, ...], problem: str) -> None:
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
        super().__init__(f"{name or 'the body'}: {problem}")
        self.place = place


class Request(NamedTuple):
    ids: list[str]
    inputs: Any
    options: dict[str, Any]


def fields_of(schema: Schema) -> dict[str, str]:
    """What each row must hold, and of which kind."""
    return schema.columns or {"image" if schema.kind == "image" else "features": schema.kind}


def parse(body: bytes, model: HierarchicalClassifier, schema: Schema) -> Request:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise BadField((), f"must be JSON ({error})") from None

    rows = given.get("rows") if isinstance(given, dict) else None
    if not isinstance(rows, list) or len(rows) > MOST_ROWS:
        raise BadField(("rows",), f"must be a list of at most {MOST_ROWS:,} rows")

    options = {name: value for name, value in given.items() if name != "rows" and value is not None}
    for name, value in options.items():
        if name not in OPTIONS:
            raise BadField((name,), f"is no option{suggest(name, OPTIONS)}")
        if not OPTIONS[name][1](value):
            raise BadField((name,), f"must be {OPTIONS[name][0]}")

    records = [_record(row, number, schema) for number, row in enumerate(rows)]
    ids = [_id(row, number, schema) for number, row in enumerate(rows)]
    if not records:
        return Request(ids, np.empty(0), options)

    raw = scipy.sparse.vstack([row["features"] for row in records]) if schema.kind == "sparse" else records
    return Request(ids, model.accept(raw), options)


def _record(row: Any, number: int, schema: Schema) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadField(("rows", number), f"must be an object with the fields {', '.join(fields_of(schema))}")

    record = {}
    for name, kind in fields_of(schema).items():
        with _in_field("rows", number, name):
            key = name if name in row else find_column(name, row)
            if key is None:
                raise InputError("is missing; give null for a value that is not known")
            record[name] = _value(row[key], kind, schema)

    return record


def _id(row: dict[str, Any], number: int, schema: Schema) -> str:
    name = schema.options.id_column or "id"
    with _in_field("rows", number, name):
        key = find_column(name, row)
        return str(number + 1) if key is None else _text(row[key])


def _value(value: Any, kind: str, schema: Schema) -> Any:
    if kind == "image":
        return _image(value)
    if kind == "sparse":
        return _features(value, schema.options.first_feature)
    if kind == "number":
        return _written_number(value, schema) if isinstance(value, str) else _number(value)
    if kind == "sequence":
        return checked_sequence(_text(value))
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError("must be a text, a number or null")
    return cell_text(value)


def _number(value: Any) -> float:
    if value is None:
        return math.nan
    if not isinstance(value, int | float) or abs(value) > 1e300:
        raise InputError("must be a finite number or null")
    return float(value)


def _written_number(text: str, schema: Schema) -> float:
    """As a file's cell is read."""
    try:
        return conform(pd.DataFrame({"x": [text]}), {"x": "number"}, decimal=schema.options.decimal).iat[0, 0]
    except InputError:
        raise InputError(f"must be a number or null; found {text[:40]!r}") from None


def _image(value: Any) -> bytes:
    try:
        data = base64.b64decode("".join(value.rpartition(";base64,")[2].split()), validate=True)
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("must be an image file's bytes in base64; paths and addresses are never opened") from None

    load_image(data, size=32)
    return data


def _features(value: Any, first_feature: int | None) -> scipy.sparse.csr_array:
    """Numbered as in the model's LIBSVM files."""
    first = 1 if first_feature is None else first_feature
    is_numbered = isinstance(value, dict) and all(key.isascii() and key.isdecimal() and len(key) < 12 for key in value)
    if not is_numbered or not all(first <= int(key) < limits.SPARSE_FEATURES for key in value):
        raise InputError(f'must be an object from feature numbers, from {first}, to values, as {{"7": 0.5}}')

    values = np.array([_number(number) for number in value.values()])
    if not (abs(values) < np.finfo(np.float32).max).all():
        raise InputError("must hold finite numbers")

    columns = np.array([int(key) - first for key in value], np.int32)
    return scipy.sparse.csr_array((values, (np.zeros_like(columns), columns)), (1, limits.SPARSE_FEATURES))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _are_labels(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(label, str) for label in value))


@contextmanager
def _in_field(*place: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise BadField(place, str(error)) from None

"""The pydantic models of a request and its reply, with one model's own fields.

Nothing in a request is ever taken for a path or an address.
"""

import base64
import binascii
import io
from functools import partial
from typing import Annotated, Any

import numpy as np
import scipy.sparse
from PIL import Image
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, create_model, model_validator

from .._util import limits
from ..data.cells import column_key, prose
from ..data.rows import Schema
from ..inputs.sequence import checked_sequence

MOST_ROWS = 10_000
MOST_RANKED = 1_000
MOST_CHARACTERS = 200_000
MOST_PIXELS = 60_000_000
MOST_IMAGES = 16
OF_UNKNOWN_INPUT = {"text": "text", "image": "image", "features": "vector"}

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Labels = str | Annotated[list[str], Field(max_length=MOST_ROWS)] | None


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int | None = Field(None, strict=True, ge=0, le=MOST_RANKED, description="How many ranked labels to add.")
    explain: bool | None = Field(None, strict=True, description="Add the words or columns that spoke for the answer.")
    only: Labels = Field(None, description="Answer from these branches alone.")
    exclude: Labels = Field(None, description="Never answer from these branches.")
    miss_cost: Number | str | None = Field(None, description="A number, balanced or best_f1.")
    min_familiarity: Number | None = Field(None, ge=0, le=1, description="Rows below it get no label.")


def fields_of(schema: Schema | None) -> dict[str, str]:
    """What each row must hold, and of which kind. A model that does not know its input takes any one of three."""
    if schema is None:
        return OF_UNKNOWN_INPUT
    return schema.columns or {"image" if schema.kind == "image" else "features": schema.kind}


def id_name(schema: Schema | None) -> str:
    return (schema and schema.options.id_column) or "id"


def request_model(schema: Schema | None) -> type[Options]:
    """A row's fields go by their aliases, since a column can have any name."""
    kinds = fields_of(schema)
    spellings = {column_key(name): name for name in [id_name(schema), *kinds]}

    def respelled(row: Any) -> Any:
        if not isinstance(row, dict):
            raise ValueError(f"must be an object with the fields {', '.join(kinds)}")
        return {spellings.get(column_key(key), key): value for key, value in row.items() if key not in kinds} | row

    default = ... if schema else None
    fields: dict[str, Any] = {"row_id": (_type_of("category", schema), Field(None, alias=id_name(schema)))}
    for number, (name, kind) in enumerate(kinds.items()):
        fields[f"field_{number}"] = (_type_of(kind, schema), Field(default, alias=name, title=name))

    row = create_model("Row", __validators__={"respelled": model_validator(mode="before")(respelled)}, **fields)  # type: ignore[dict-item]
    rows = Annotated[list[row], Field(max_length=MOST_ROWS, fail_fast=True)]  # type: ignore[valid-type]
    return create_model("Request", __base__=Options, rows=(rows, ...))


def reply_model(usual: dict[str, Any], on_request: dict[str, Any]) -> type[BaseModel]:
    """From the types of `Answerer.fields`."""
    fields: dict[str, Any] = {name: (kind | None, None) for name, kind in (usual | on_request).items()}
    fields |= {name: (usual[name], ...) for name in ("labels", "probabilities")}
    answer = create_model("Answer", id=(str, ...), **fields)
    return create_model("Reply", rows=(list[answer], ...))  # type: ignore[valid-type]


def _type_of(kind: str, schema: Schema | None) -> Any:
    if kind == "number":
        return Number | str | bool | None
    if kind == "vector":
        return list[Number] | None
    if kind == "sparse":
        first = schema.options.first_feature if schema else None
        return Annotated[dict[str, Number], AfterValidator(partial(_features, first=1 if first is None else first))]
    if kind == "image":
        return Annotated[Any, PlainValidator(_images, json_schema_input_type=str | list[str] | None)]

    convert = {"text": _text, "sequence": lambda value: checked_sequence(_cell(value))}.get(kind, _cell)
    return Annotated[Any, PlainValidator(convert, json_schema_input_type=str | float | list[str] | None)]


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("must be a text, a number or null")
    return _text(value)


def _text(value: Any) -> str:
    text = prose(value)
    limits.check("its length", len(text), MOST_CHARACTERS)
    return text


def _images(value: Any) -> list[bytes]:
    given = value if isinstance(value, list) else [value] if value else []
    limits.check("the number of images", len(given), MOST_IMAGES)
    try:
        images = [base64.b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True) for text in given]
        pixels = pixels_in(images)
    except (AttributeError, ValueError, OSError, binascii.Error):
        raise ValueError("must be an image file's bytes in base64; paths and addresses are never opened") from None
    except Image.DecompressionBombError:
        raise ValueError(f"has more than the limit of {MOST_PIXELS:,} pixels") from None

    limits.check("the number of pixels", pixels, MOST_PIXELS)
    return images


def pixels_in(images: list[bytes]) -> int:
    """Only their headers are read."""
    return sum(int(np.prod(Image.open(io.BytesIO(image)).size)) for image in images)


def _features(given: dict[str, float], first: int) -> scipy.sparse.csr_array:
    """Numbered as in the model's LIBSVM files."""
    is_numbered = all(key.isascii() and key.isdecimal() and len(key) < 12 for key in given)
    if not is_numbered or not all(first <= int(key) < limits.SPARSE_FEATURES for key in given):
        raise ValueError(f'must be an object from feature numbers, from {first}, to values, as {{"7": 0.5}}')

    values = np.array(list(given.values()))
    if not (abs(values) < np.finfo(np.float32).max).all():
        raise ValueError("must hold finite numbers")

    columns = np.array([int(key) - first for key in given], np.int32)
    return scipy.sparse.csr_array((values, (np.zeros_like(columns), columns)), (1, limits.SPARSE_FEATURES))

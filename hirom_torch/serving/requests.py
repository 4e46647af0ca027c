"""From a request's JSON to rows that a model accepts, by pydantic models that have that model's own fields.

Nothing in a request is ever taken for a path or an address.
"""

import base64
import binascii
import io
import json
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    create_model,
    model_validator,
)

from .._util import limits
from ..data.cells import column_key, prose
from ..data.features import conform
from ..data.rows import Schema
from ..errors import InputError, suggest
from ..inference.predictor import accept, check_fits
from ..inputs.text import checked_sequence
from ..model import HierarchicalClassifier

MOST_ROWS = 10_000
MOST_RANKED = 1_000
MOST_CHARACTERS = 200_000
MOST_PIXELS = 60_000_000
MOST_IMAGES = 16
OF_UNKNOWN_INPUT = {"text": "text", "image": "image", "features": "vector"}

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Labels = str | Annotated[list[str], Field(max_length=MOST_ROWS)] | None
MOST_RANKED_IN_ALL = 100_000
MOST_EXPLAINED = 20_000  # characters of a row, which is predicted again for each word that is left out

# Work is guessed in characters of text.
WORK_OF_FIELD = 50
WORK_OF_IMAGE = 20_000
PIXELS_PER_WORK = 50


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


class BadField(InputError):
    """`location` leads from the body to the field."""

    def __init__(self, location: tuple[str | int, ...], problem: str) -> None:
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
        super().__init__(f"{name or 'the body'}: {problem}")
        self.location = location


class Request(NamedTuple):
    """`work` guesses how long each row takes, and `options` are the arguments of `Answerer` as JSON."""

    ids: list[str]
    rows: list[dict[str, Any]]
    work: list[int]
    options: str
    explains: bool


class Reader:
    def __init__(self, model: HierarchicalClassifier) -> None:
        self.model = model
        self.schema = model.schema
        self.kinds = fields_of(self.schema)
        self.sized_kinds = {name: kind for name, kind in self.kinds.items() if kind != "number"}
        self.request_model: Any = request_model(self.schema)

    def read(self, body: bytes) -> Request:
        try:
            request = self.request_model.model_validate(json.loads(body))
        except ValidationError as error:
            raise _first_fault(error) from None
        except (ValueError, RecursionError) as error:
            raise BadField((), f"must be JSON ({error})") from None

        if len(request.rows) * min(request.top_k or 0, len(self.model.hierarchy)) > MOST_RANKED_IN_ALL:
            raise BadField(("top_k",), f"times the number of rows must be at most {MOST_RANKED_IN_ALL:,}")

        ids = [row.row_id or str(number) for number, row in enumerate(request.rows, 1)]
        rows = [dict(zip(self.kinds, list(vars(row).values())[1:])) for row in request.rows]
        for name, kind in self.kinds.items() if any(str in map(type, row.values()) for row in rows) else ():
            if kind == "number":
                self._read_written_numbers(rows, name)

        for number, row in enumerate(rows if request.explain else ()):
            if sum(len(value) for value in row.values() if isinstance(value, str)) > MOST_EXPLAINED:
                raise BadField(("rows", number), f"explain takes at most {MOST_EXPLAINED:,} characters a row")

        options = {name: value for name in Options.model_fields if (value := getattr(request, name)) is not None}
        return Request(ids, rows, list(map(self._work_of, rows)), json.dumps(options), bool(request.explain))

    def inputs(self, rows: list[dict[str, Any]]) -> Any:
        """What `Answerer` takes, for the rows of one request or of several."""
        if self.schema is None:
            items = list(map(_only_value, rows))
            check_fits(self.model, items[:1])
            return accept(self.model, items)
        if self.schema.kind == "sparse":
            return accept(self.model, scipy.sparse.vstack([row["features"] for row in rows]))
        return accept(self.model, rows)

    def _read_written_numbers(self, rows: list[dict[str, Any]], name: str) -> None:
        """As a file's column is read. One request's decimal mark must not decide another's."""
        written = {number: row[name] for number, row in enumerate(rows) if isinstance(row[name], str)}
        if not written:
            return

        try:
            values = self._as_numbers(list(written.values()))
        except InputError as error:
            number = next((number for number, text in written.items() if not self._is_number(text)), None)
            raise BadField(("rows", min(written) if number is None else number, name), str(error)) from None
        for number, value in zip(written, values):
            rows[number][name] = value

    def _as_numbers(self, texts: list[str]) -> list[float]:
        assert self.schema is not None
        marks = {"decimal": self.schema.options.decimal, "likely_decimal": self.schema.decimal}
        return conform(pd.DataFrame({"value": texts}), {"value": "number"}, **marks)["value"].tolist()  # type: ignore[arg-type]

    def _is_number(self, text: str) -> bool:
        try:
            self._as_numbers([text])
        except InputError:
            return False
        return True

    def _work_of(self, row: dict[str, Any]) -> int:
        work = WORK_OF_FIELD * len(row)
        for name, kind in self.sized_kinds.items():
            value = row[name]
            if kind == "image" and value:
                work += WORK_OF_IMAGE * len(value) + pixels_in(value) // PIXELS_PER_WORK
            elif kind == "sparse":
                work += value.nnz
            elif isinstance(value, str | list):
                work += len(value)
        return work


def _only_value(row: dict[str, Any]) -> Any:
    given = {name: value for name, value in row.items() if value}
    if len(given) != 1 or len(given.get("image", ())) > 1:
        raise InputError("this model does not know its input, so a row must hold one text, one image or features")
    return given["image"][0] if "image" in given else given.popitem()[1]


def _first_fault(error: ValidationError) -> BadField:
    fault = error.errors(include_url=False, include_input=False)[0]
    location = fault["loc"][: 3 if fault["loc"][:1] == ("rows",) else 1]  # the rest names the members of a union

    if fault["type"] == "extra_forbidden":
        return BadField(location, f"is no option{suggest(str(location[0]), Options.model_fields)}")
    if fault["type"] == "missing" and len(location) > 1:
        return BadField(location, "is missing; give null for a value that is not known")
    return BadField(location, fault["msg"].removeprefix("Value error, "))

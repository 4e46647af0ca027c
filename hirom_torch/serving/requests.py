"""From a request's JSON to rows that a model accepts."""

import json
from typing import Any, NamedTuple

import pandas as pd
import scipy.sparse
from pydantic import ValidationError

from ..data.features import conform
from ..errors import InputError, suggest
from ..inference.predictor import accept, check_fits
from ..model import HierarchicalClassifier
from .fields import Options, fields_of, pixels_in, request_model

MOST_RANKED_IN_ALL = 100_000
MOST_EXPLAINED = 20_000  # characters of a row, which is predicted again for each word that is left out

# Work is guessed in characters of text.
WORK_OF_FIELD = 50
WORK_OF_IMAGE = 20_000
PIXELS_PER_WORK = 50


class BadField(InputError):
    """`place` leads from the body to the field."""

    def __init__(self, place: tuple[str | int, ...], problem: str) -> None:
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
        super().__init__(f"{name or 'the body'}: {problem}")
        self.place = place


class Request(NamedTuple):
    """`work` guesses how long each row takes, and `options` are the arguments of `Answerer` as JSON."""

    ids: list[str]
    rows: list[dict[str, Any]]
    work: list[int]
    options: str


class Reader:
    def __init__(self, model: HierarchicalClassifier) -> None:
        self.model = model
        self.schema = model.schema
        self.kinds = fields_of(self.schema)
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
        for name in (name for name, kind in self.kinds.items() if kind == "number"):
            self._read_written_numbers(rows, name)

        for number, row in enumerate(rows if request.explain else ()):
            if sum(len(value) for value in row.values() if isinstance(value, str)) > MOST_EXPLAINED:
                raise BadField(("rows", number), f"explain takes at most {MOST_EXPLAINED:,} characters a row")

        options = {name: value for name in Options.model_fields if (value := getattr(request, name)) is not None}
        return Request(ids, rows, list(map(self._work_of, rows)), json.dumps(options))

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
        for name, value in row.items():
            if self.kinds[name] == "image" and value:
                work += WORK_OF_IMAGE * len(value) + pixels_in(value) // PIXELS_PER_WORK
            elif self.kinds[name] == "sparse":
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
    place = fault["loc"][: 3 if fault["loc"][:1] == ("rows",) else 1]  # the rest names the members of a union

    if fault["type"] == "extra_forbidden":
        return BadField(place, f"is no option{suggest(str(place[0]), Options.model_fields)}")
    if fault["type"] == "missing" and len(place) > 1:
        return BadField(place, "is missing; give null for a value that is not known")
    return BadField(place, fault["msg"].removeprefix("Value error, "))

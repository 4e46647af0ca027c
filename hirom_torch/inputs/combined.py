"""Several inputs in one row: numbers and categories beside texts or images, and n-grams beside an encoder."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ..data.cells import require_column
from ..data.features import infer_types
from ..data.frames import Chunk
from ..data.options import ReadOptions, as_list
from ..data.provenance import Digest
from ..data.rows import MAIN, Rows, Schema, object_array
from ..errors import InputError, some
from .base import BackboneChoice, Example, Fitted, InputKind, Preprocessor, Variants
from .table import TableKind, TablePreprocessor, warn_of_categories

FEATURE_TYPES = ("number", "category")


@dataclass(frozen=True)
class Parts:
    """What several preprocessors prepared for the same rows. None stands for one that is not there."""

    bags: Any = None
    embedding: Any = None
    table: Any = None
    words: Any = None

    def __getitem__(self, rows: Any) -> "Parts":
        return Parts(*(None if part is None else part[rows] for part in vars(self).values()))


@dataclass(eq=False, repr=False)
class CombinedPreprocessor(Preprocessor):
    """Gives the tensors of its parts one after another, in the order of its fields."""

    bags: Preprocessor | None = None
    encoded: Preprocessor | None = None
    table: Preprocessor | None = None
    words: Preprocessor | None = None

    @classmethod
    def of(cls, preprocessor: Preprocessor, has_encoder: bool) -> "CombinedPreprocessor":
        """Any preprocessor, by its parts."""
        if isinstance(preprocessor, CombinedPreprocessor):
            return preprocessor
        if has_encoder:
            return cls(encoded=preprocessor)
        return cls(bags=preprocessor) if preprocessor.is_sparse else cls(table=preprocessor)

    def simplified(self) -> Preprocessor:
        """The one part, if there is only one."""
        first, *others = filter(None, self._parts)
        return self if others else first

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return min(part.batch_size for part in self._parts if part)

    @property
    def reads_files(self) -> bool:  # type: ignore[override]
        return any(part.reads_files for part in self._parts if part)

    @property
    def table_width(self) -> int:
        return self.table.width if self.table else 0

    def accept(self, raw: Any) -> Any:
        main = next(filter(None, self._parts))
        if self.table is None:
            return main.accept(raw)

        if not isinstance(raw, pd.DataFrame):
            raise InputError(f"the model reads several columns: give it a DataFrame; found {type(raw).__name__}")
        return with_main(self.table.accept(raw), main.accept(raw[MAIN].tolist()))

    def split(self, inputs: Any) -> tuple[Any, Any]:
        """The texts or images, and the table."""
        if self.table is None:
            return inputs, None
        return inputs[MAIN].to_numpy() if self.bags or self.encoded else None, inputs

    def prepare(self, inputs: Any) -> Parts:
        main, table = self.split(inputs)
        return Parts(*(part and part.prepare(own) for part, own in zip(self._parts, (main, main, table, main))))

    def of_inputs(self, inputs: Any) -> tuple[Tensor, ...]:
        main, table = self.split(inputs)
        return _in_a_row(part.of_inputs(own) for part, own in zip(self._parts, (main, main, table, main)) if part)

    def batch(self, prepared: Parts, training: bool = False) -> tuple[Tensor, ...]:
        return _in_a_row(part.batch(own, training) for part, own in zip(self._parts, vars(prepared).values()) if part)

    def signatures(self, inputs: Any, salt: int) -> np.ndarray:
        """Half from the text or image, and half from the table."""
        main, table = self.split(inputs)
        found = [
            part.signatures(own, salt) for part, own in [(self.bags or self.encoded, main), (self.table, table)] if part
        ]
        return found[0] if len(found) == 1 else np.where(np.arange(found[0].shape[1]) % 2, *found)

    def lengths(self, inputs: Any) -> np.ndarray | None:
        return self.encoded.lengths(self.split(inputs)[0]) if self.encoded else None

    def example(self) -> Example:
        return {name: example for part in self._parts if part for name, example in part.example().items()}

    @property
    def _parts(self) -> tuple[Preprocessor | None, ...]:
        return self.bags, self.encoded, self.table, self.words


class CombinedKind(InputKind):
    """The columns named in `feature_columns`, beside those of one of the `main_kinds`."""

    preprocessors = {"combined": CombinedPreprocessor}

    def __init__(self, main_kinds: dict[str, InputKind]) -> None:
        self.main_kinds = main_kinds

    def main_kind(self, schema: Schema) -> InputKind:
        return self._main(schema)[0]

    def reads_text(self, schema: Schema) -> bool:
        kind, main_schema = self._main(schema)
        return kind.reads_text(main_schema)

    def fit(self, inputs: pd.DataFrame, schema: Schema, choice: BackboneChoice) -> Fitted:
        kind, main_schema = self._main(schema)
        preprocessor, encoder = kind.fit(inputs[MAIN].to_numpy(), main_schema, choice)

        table = TablePreprocessor.fit(inputs, _feature_schema(schema).columns)
        return Fitted(replace(CombinedPreprocessor.of(preprocessor, encoder is not None), table=table), encoder)

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        if not options.feature_columns:
            return None

        remedy = " (the columns of labels and ids cannot be features)"
        features = [require_column(name, list(frame), source, remedy) for name in as_list(options.feature_columns)]
        types = infer_types(frame[features], as_list(options.categorical))
        if twice := set(features) & {*as_list(options.text_columns), options.image_column}:
            raise InputError(f"{some(twice)} cannot be both in feature_columns and the text or image")
        warn_of_categories(frame[[name for name in features if types.get(name) == "category"]], options, source)

        others = frame.drop(columns=features)
        claims = (kind.claim_table(others, options, source) for kind in reversed(self.main_kinds.values()))
        main_schema = next(filter(None, claims), None)
        if main_schema is None:
            return Schema("table", types, options)
        return Schema("combined", main_schema.columns | types, options)

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> pd.DataFrame:
        kind, main_schema = self._main(schema)
        features = TableKind().from_table(chunk, _feature_schema(schema), options, source)
        return with_main(features, kind.from_table(chunk, main_schema, options, source))

    def select(self, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
        if MAIN in frame:  # as a reader returned it
            return frame

        kind, main_schema = self._main(schema)
        return with_main(frame, kind.select(frame, main_schema))

    def check(self, rows: Rows, options: ReadOptions) -> Rows:
        kind, main_schema = self._main(rows.schema)
        numbered = replace(
            rows, schema=main_schema, inputs=rows.inputs[MAIN].to_numpy(), ids=list(map(str, range(len(rows))))
        )
        return rows.take(list(map(int, kind.check(numbered, options).ids)))

    def without_each_part(self, row: pd.DataFrame, schema: Schema) -> Variants:
        kind, main_schema = self._main(schema)
        words, texts = kind.without_each_part(row[MAIN].to_numpy(), main_schema)
        columns, features = TableKind().without_each_part(row, _feature_schema(schema))

        without_words = with_main(row.iloc[np.zeros(len(words), int)], texts)
        without_columns = with_main(features, row[MAIN].tolist() * len(columns))
        return Variants(words + columns, pd.concat([without_words, without_columns], ignore_index=True))

    def digest(self, inputs: pd.DataFrame, schema: Schema) -> Digest:
        kind, main_schema = self._main(schema)
        return kind.digest(inputs[MAIN].to_numpy(), main_schema).add(inputs.drop(columns=MAIN), place=("features",))

    def _main(self, schema: Schema) -> tuple[InputKind, Schema]:
        columns = {name: kind for name, kind in schema.columns.items() if kind not in FEATURE_TYPES}
        name = next(iter(columns.values()))
        return self.main_kinds[name], Schema(name, columns, schema.options)


def with_main(features: pd.DataFrame, main: Any) -> pd.DataFrame:
    column = pd.Series(object_array(list(main)), index=features.index, dtype=object)
    return features.assign(**{MAIN: column})


def _in_a_row(batches: Iterable[Any]) -> tuple[Tensor, ...]:
    return tuple(tensor for batch in batches for tensor in (batch if isinstance(batch, tuple) else [batch]))


def _feature_schema(schema: Schema) -> Schema:
    columns = {name: kind for name, kind in schema.columns.items() if kind in FEATURE_TYPES}
    return Schema("table", columns, schema.options)

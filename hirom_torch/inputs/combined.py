"""Several inputs in one row: texts, images, numbers and categories together, and n-grams beside an encoder."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from ..data.cells import cell_text, require_column
from ..data.features import guessed_uses, infer_types
from ..data.frames import Chunk
from ..data.images import images_in, readable_rows
from ..data.options import ReadOptions, as_list
from ..data.provenance import Digest, contents_of
from ..data.rows import IMAGES, MAIN, Rows, Schema, object_array
from ..errors import InputError, some
from .base import BackboneChoice, Example, Fitted, InputKind, Preprocessor, Variants
from .table import TableKind, TablePreprocessor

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
        if self.table is None and not (self.bags and self.reads_files):
            return main.accept(raw)

        if not isinstance(raw, pd.DataFrame):
            raise InputError(f"the model reads several columns: give it a DataFrame; found {type(raw).__name__}")

        frame = self.table.accept(raw) if self.table else pd.DataFrame(index=range(len(raw)))
        readers = {MAIN: main, IMAGES: self.encoded}
        return with_columns(
            frame, {name: part.accept(raw[name].tolist()) for name, part in readers.items() if part and name in raw}
        )

    def split(self, inputs: Any) -> Parts:
        """The inputs of each part."""
        texts = images = inputs
        if isinstance(inputs, pd.DataFrame):
            texts, images = (inputs[name].to_numpy() if name in inputs else None for name in (MAIN, IMAGES))

        wanted = (texts, images if self.reads_files else texts, inputs, texts)
        return Parts(*(own if part else None for part, own in zip(self._parts, wanted)))

    def prepare(self, inputs: Any) -> Parts:
        return Parts(*(part and part.prepare(own) for part, own in self._beside(self.split(inputs))))

    def of_inputs(self, inputs: Any) -> tuple[Tensor, ...]:
        return _in_a_row(part.of_inputs(own) for part, own in self._beside(self.split(inputs)) if part)

    def batch(self, prepared: Parts, training: bool = False) -> tuple[Tensor, ...]:
        return _in_a_row(part.batch(own, training) for part, own in self._beside(prepared) if part)

    def signatures(self, inputs: Any) -> np.ndarray:
        """The text, the image and the table give the bytes in turn."""
        bags, encoded, table, _ = self._beside(self.split(inputs))
        distinct = [bags, table] if self.bags and not self.reads_files else [bags, encoded, table]
        found = [part.signatures(own) for part, own in distinct if part]
        return np.choose(-np.arange(1, found[0].shape[1] + 1) % len(found), found)

    def count_cut(self, inputs: Any) -> int:
        return self.encoded.count_cut(self.split(inputs).embedding) if self.encoded else 0

    def lengths(self, inputs: Any) -> np.ndarray | None:
        return self.encoded.lengths(self.split(inputs).embedding) if self.encoded else None

    def example(self) -> Example:
        return {name: example for part in self._parts if part for name, example in part.example().items()}

    @property
    def _parts(self) -> tuple[Preprocessor | None, ...]:
        return self.bags, self.encoded, self.table, self.words

    def _beside(self, values: Parts) -> list[tuple[Any, Any]]:
        return list(zip(self._parts, vars(values).values()))


class FittedParts(NamedTuple):
    parts: CombinedPreprocessor
    encoder: Any = None


class CombinedKind(InputKind):
    """At least two of these: a text or a sequence, images, and the columns named in `feature_columns`."""

    preprocessors = {"combined": CombinedPreprocessor}

    def __init__(self, main_kinds: dict[str, InputKind]) -> None:
        self.main_kinds = main_kinds

    def main_kind(self, schema: Schema) -> InputKind:
        mains = self._mains(schema)
        return mains[IMAGES if IMAGES in mains else MAIN][0]

    def reads_text(self, schema: Schema) -> bool:
        return "text" in schema.columns.values()

    def reads_images(self, schema: Schema) -> bool:
        return "image" in schema.columns.values()

    def fit(self, inputs: pd.DataFrame, schema: Schema, choice: BackboneChoice) -> Fitted:
        """Beside images, the backbone is theirs, and n-grams read the text."""
        if not isinstance(choice.backbone, str):
            raise InputError("a backbone of your own takes one kind of input; for several, bring your own DataModule")

        mains = self._mains(schema)
        column = IMAGES if IMAGES in mains else MAIN
        preprocessor, encoder = mains[column][0].fit(inputs[column].to_numpy(), mains[column][1], choice)
        if column == IMAGES:
            preprocessor = replace(preprocessor, takes_any_number=True)  # type: ignore[call-arg]
        parts = CombinedPreprocessor.of(preprocessor, encoder is not None)

        if len(mains) > 1:
            kind, own = mains[MAIN]
            parts.bags = kind.fit(inputs[MAIN].to_numpy(), own, replace(choice, backbone="ngram")).preprocessor
        if (features := _feature_schema(schema)).columns:
            parts.table = TablePreprocessor.fit(inputs, features)
        return Fitted(parts, encoder)

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        remedy = " (the columns of labels and ids cannot be features)"
        features = [require_column(name, list(frame), source, remedy) for name in as_list(options.feature_columns)]
        if twice := set(features) & {*as_list(options.text_columns), *as_list(options.image_column)}:
            raise InputError(f"{some(twice)} cannot be both in feature_columns and the text or image")

        others = frame.drop(columns=features)
        detections = [
            detected for kind in self.main_kinds.values() if (detected := kind.claim_table(others, options, source))
        ]
        if not features and len(detections) < 2:
            return None

        types = infer_types(frame[features], as_list(options.categorical) if features else ())
        categories = [name for name in features if types.get(name) == "category"]
        uses = guessed_uses(frame[categories], as_list(options.categorical), source)
        has_sequence = any(detected.kind == "sequence" for detected in detections)
        texts = {name: use for name, use in uses.items() if use == "text" and not has_sequence}

        columns = {name: kind for detected in detections for name, kind in detected.columns.items()} | texts
        columns |= {name: kind for name, kind in types.items() if name not in uses}
        if not columns:
            raise InputError(f"{source}: nothing can be learned from {some(features)}, unless they are categorical")

        kinds = {"table" if kind in FEATURE_TYPES else kind for kind in columns.values()}
        left_out = {name: use for name, use in uses.items() if name not in texts}
        return Schema(kinds.pop() if len(kinds) == 1 else "combined", columns, options, left_out=left_out)

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> pd.DataFrame:
        features = TableKind().from_table(chunk, _feature_schema(schema), options, source)
        mains = {
            name: kind.from_table(chunk, own, options, source) for name, (kind, own) in self._mains(schema).items()
        }
        return with_columns(features.reindex(range(len(chunk.frame))), mains)

    def select(self, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
        if MAIN in frame or IMAGES in frame:  # as a reader returned it
            return frame
        return with_columns(frame, {name: kind.select(frame, own) for name, (kind, own) in self._mains(schema).items()})

    def check(self, rows: Rows, options: ReadOptions) -> Rows:
        if IMAGES not in rows.inputs:
            return rows
        return rows.take(readable_rows(rows.inputs[IMAGES], rows.locations, options.skip_unreadable))

    def lacks_input(self, inputs: pd.DataFrame, schema: Schema) -> np.ndarray:
        if IMAGES not in inputs:
            return super().lacks_input(inputs, schema)

        lacking = np.array([not images_in(item) for item in inputs[IMAGES]], bool)
        others = inputs.drop(columns=IMAGES)[lacking].to_numpy(object)
        lacking[lacking] = [not any(map(cell_text, cells)) for cells in others]
        return lacking

    def without_each_part(self, row: pd.DataFrame, schema: Schema) -> Variants:
        """Each word, each column, and the images together."""
        columns, features = TableKind().without_each_part(row, _feature_schema(schema))
        mains = self._mains(schema)
        variants = [with_columns(features, {name: row[name].tolist() * len(columns) for name in mains})]

        if MAIN in mains:
            words, texts = mains[MAIN][0].without_each_part(row[MAIN].to_numpy(), mains[MAIN][1])
            columns += words
            variants.append(with_columns(row.iloc[np.zeros(len(words), int)], {MAIN: texts}))
        if IMAGES in mains:
            columns.append(", ".join(mains[IMAGES][1].columns))
            variants.append(with_columns(row, {IMAGES: [()]}))
        return Variants(columns, pd.concat([frame for frame in variants if len(frame)] or variants, ignore_index=True))

    def digest(self, inputs: pd.DataFrame, schema: Schema) -> Digest:
        mains = self._mains(schema)
        digest, *others = (kind.digest(inputs[name].to_numpy(), own) for name, (kind, own) in mains.items())
        for other in others:
            digest.add(other.hexdigest(), path=("images",))

        features = inputs.drop(columns=list(mains))
        return digest.add(features, path=("features",)) if features.shape[1] else digest

    def row_contents(self, inputs: pd.DataFrame, schema: Schema) -> Iterable[bytes]:
        mains = self._mains(schema)
        parts = [kind.row_contents(inputs[name].to_numpy(), own) for name, (kind, own) in mains.items()]
        features = inputs.drop(columns=list(mains))
        return map(b"".join, zip(*parts, *([contents_of(features)] if features.shape[1] else [])))

    def _mains(self, schema: Schema) -> dict[str, tuple[InputKind, Schema]]:
        """By the column of the rows' frame that holds them."""
        found = {}
        for name, kind in self.main_kinds.items():
            if columns := {column: name for column, own in schema.columns.items() if own == name}:
                found[IMAGES if name == "image" else MAIN] = kind, Schema(name, columns, schema.options)
        return found


def with_columns(frame: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    as_objects = {name: pd.Series(object_array(list(own)), frame.index, object) for name, own in columns.items()}
    return frame.assign(**as_objects)


def _in_a_row(batches: Iterable[Any]) -> tuple[Tensor, ...]:
    return tuple(tensor for batch in batches for tensor in (batch if isinstance(batch, tuple) else [batch]))


def _feature_schema(schema: Schema) -> Schema:
    columns = {name: kind for name, kind in schema.columns.items() if kind in FEATURE_TYPES}
    return Schema("table", columns, schema.options, schema.decimal)

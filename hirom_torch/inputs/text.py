"""Texts, proteins and nucleotide sequences, which become n-grams or a transformer's tokens."""

import re
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from ..data.cells import cell_text, find_column, prose, require_column
from ..data.frames import Chunk
from ..data.options import ReadOptions, as_list
from ..data.rows import JoinedTexts, Schema, first_row, object_array
from ..errors import InputError, at
from .base import BackboneChoice, Fitted, InputKind, Variants
from .combined import CombinedPreprocessor
from .ngrams import NgramPreprocessor
from .tokens import TokenPreprocessor, for_own_module, load_transformer
from .words import WordPreprocessor

ON_NGRAMS = ("ngram", "svm", "tree", "mlp", "linear")
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
EXPLAINED_WORDS = 60  # each costs one prediction
_WORD = re.compile(r"[\u2e80-\ud7af]{1,2}|[^\W\u2e80-\ud7af]+")  # scripts without spaces go by pairs of characters
WINDOWS = 8  # of max_tokens each; the rest of a longer sequence is not read
_SEQUENCE = re.compile(r"[A-Za-z*.-]+")
_SURE_SEQUENCE = re.compile(r"([.-]*+[A-Z*]){25,}+[.-]*|([.-]*+[acgtun]){25,}+[.-]*")  # perhaps with gaps


class TextKind(InputKind):
    default_backbone = "ngram"
    has_bags = True
    preprocessors = {"ngram": NgramPreprocessor, "tokens": TokenPreprocessor, "words": WordPreprocessor}

    def fit(self, inputs: np.ndarray, schema: Schema, choice: BackboneChoice) -> Fitted:
        if isinstance(choice.backbone, nn.Module):
            return for_own_module(choice)
        if choice.backbone not in ON_NGRAMS:
            if choice.recipe.encoder:
                raise InputError("encoder adds to the n-grams; give either that or a pretrained backbone")
            return transformer_for(inputs, str(choice.backbone), choice)

        ngrams = NgramPreprocessor.fit(inputs, choice.label_texts, choice.vocabulary)
        if not choice.recipe.encoder:
            return Fitted(ngrams)

        tokens, encoder = transformer_for(inputs, choice.recipe.encoder, choice)
        return Fitted(CombinedPreprocessor(bags=ngrams, encoded=tokens), encoder)

    def reads_text(self, schema: Schema) -> bool:
        return True

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        if not options.text_columns and not find_column("text", frame):
            return None

        columns = as_list(options.text_columns or "text")
        return Schema("text", dict.fromkeys(columns, "text"), options)

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> np.ndarray:
        remedy = "; set text_columns to the column to read"
        is_as_in_training = as_list(options.text_columns) in ([], as_list(schema.options.text_columns))
        names = list(schema.columns) if is_as_in_training else as_list(options.text_columns)
        columns = [chunk.frame[require_column(name, list(chunk.frame), source, remedy)].tolist() for name in names]

        return object_array([JoinedTexts.of(tuple(map(prose, row))) for row in zip(*columns)])

    def select_records(self, records: list[dict[str, Any]], schema: Schema) -> np.ndarray:
        """Without a DataFrame where the names match exactly: making one takes as long as predicting a row."""
        if not all(record.keys() >= schema.columns.keys() for record in records):
            return super().select_records(records, schema)
        return object_array([JoinedTexts.of(tuple(prose(row[name]) for name in schema.columns)) for row in records])

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        return Schema("text", {"text": "text"}, options) if isinstance(first_row(values), str) else None

    def from_values(self, values: Any) -> np.ndarray:
        return object_array([text if isinstance(text, JoinedTexts) else cell_text(text) for text in values])

    def without_each_part(self, row: np.ndarray, schema: Schema) -> Variants:
        """The first words of each column. A word goes from all columns at once, or its copies would stand in."""
        columns = getattr(row[0], "columns", (row[0],))
        pieces = [re.split(f"({_WORD.pattern})", column) for column in columns]

        spellings: dict[str, str] = {}
        for own in sorted(pieces, key=len):
            for word in own[1::2]:
                spellings.setdefault(word.casefold(), word)
        words = list(spellings)[:EXPLAINED_WORDS]

        def without(word: str) -> str:
            return JoinedTexts.of(tuple("".join(part for part in own if part.casefold() != word) for own in pieces))

        return Variants([spellings[word] for word in words], object_array([without(word) for word in words]))


class SequenceKind(InputKind):
    """Claims a column `sequence` of letters, or a lone column that is plainly one under another name."""

    default_backbone = "ngram"
    has_bags = True
    keeps_whole_rows = True
    preprocessors = {}  # those of texts

    def fit(self, inputs: np.ndarray, schema: Schema, choice: BackboneChoice) -> Fitted:
        if isinstance(choice.backbone, nn.Module):
            return for_own_module(choice)
        if choice.backbone not in ON_NGRAMS:
            return load_transformer(str(choice.backbone), choice, windows=WINDOWS)

        return Fitted(NgramPreprocessor.fit_sequences(inputs, choice.vocabulary))

    def claim_table(self, frame: pd.DataFrame, options: ReadOptions, source: object) -> Schema | None:
        if options.text_columns or options.image_column or find_column("text", frame) or find_column("image", frame):
            return None

        named = find_column("sequence", frame)
        column = named or (frame.columns[0] if frame.shape[1] == 1 else None)
        texts = list(filter(None, map(cell_text, frame[column].head(100)))) if column else []

        sure = [text for text in texts if _SURE_SEQUENCE.fullmatch(text.upper() if named else text)]
        are_long = 2 * len(sure) > len(texts)
        is_alone = named and frame.shape[1] == 1 and texts and all(map(_SEQUENCE.fullmatch, texts))
        return Schema("sequence", {str(column): "sequence"}, options) if are_long or is_alone else None

    def from_table(self, chunk: Chunk, schema: Schema, options: ReadOptions, source: Any) -> np.ndarray:
        name = "sequence" if find_column("sequence", chunk.frame) else next(iter(schema.columns))
        sequences = []
        for cell, location in zip(chunk.frame[require_column(name, list(chunk.frame), source)], chunk.locations):
            with at(location):
                sequences.append(checked_sequence(cell))
        return object_array(sequences)

    def claim_values(self, values: Any, options: ReadOptions) -> Schema | None:
        first = first_row(values)
        is_sequence = isinstance(first, str) and _SURE_SEQUENCE.fullmatch(first)
        return Schema("sequence", {"sequence": "sequence"}, options) if is_sequence else None

    def from_values(self, values: Any) -> np.ndarray:
        return object_array([checked_sequence(sequence) for sequence in values])


def transformer_for(texts: np.ndarray, name: str, choice: BackboneChoice, title: str = "") -> Fitted:
    fitted = load_transformer(name, choice)
    if not fitted.preprocessor.can_read(texts):  # type: ignore[attr-defined]
        raise InputError(
            f"the tokenizer of {title or name} cannot read these texts; name one for their language, as {MULTILINGUAL}"
        )
    return fitted


def checked_sequence(cell: Any) -> str:
    """In capitals, without spaces and without the stop sign at its end."""
    sequence = "".join(cell_text(cell).split()).upper().rstrip("*")
    if sequence and not _SEQUENCE.fullmatch(sequence):
        raise InputError(f"a sequence must be letters; found {sequence[:40]!r}")
    return sequence

"""Multilabel LIBSVM files, read in chunks and with line numbers for mistakes."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.sparse

from .._util import limits
from .._util.batches import batched
from .._util.files import PathLike
from .._util.progress import log
from ..errors import InputError, at
from .line_formats import located_lines
from .options import ReadOptions
from .rows import CHUNK_ROWS, Rows, Schema, require_kind, row_numbers


def read_libsvm(path: PathLike, options: ReadOptions, schema: Schema | None, labelled: bool) -> Iterator[Rows]:
    require_kind(schema, path, "sparse")
    names = _label_names(path, options, look_beside=schema is None)
    first = options.first_feature
    if first is None:
        uses_zero = schema is None and any(" 0:" in f" {' '.join(tokens)}" for _, tokens in _lines(path, options))
        first = 0 if uses_zero else 1

    schema = schema or Schema("sparse", {}, replace(options, label_names=names, first_feature=first))
    for batch in batched(_lines(path, options), CHUNK_ROWS):
        rows = []
        for location, tokens in batch:
            with at(location):
                split = next((i for i, token in enumerate(tokens) if ":" in token), len(tokens))
                rows.append((_labels(tokens[:split], names) if labelled else None, *_features(tokens[split:], first)))

        labels, columns, values = zip(*rows)
        indices = np.concatenate(columns)
        start = np.cumsum([0, *map(len, columns)], dtype=np.int32)
        shape = (len(batch), int(indices.max(initial=0)) + 1)
        inputs = scipy.sparse.csr_array((np.concatenate(values), indices, start), shape)
        locations = [location for location, _ in batch]
        yield Rows(schema, inputs, list(labels), row_numbers(len(batch)), locations, is_numbered=True)


def _lines(path: PathLike, options: ReadOptions) -> Iterator[tuple[str, list[str]]]:
    """The Extreme Classification Repository starts with the numbers of rows, features and labels, which are no row."""
    lines = ((location, line.partition("#")[0].split()) for location, line in located_lines(path, options.encoding))
    for number, (location, tokens) in enumerate(line for line in lines if line[1]):
        if number or len(tokens) != 3 or not all(map(str.isdecimal, tokens)):
            yield location, tokens


def _label_names(path: PathLike, options: ReadOptions, look_beside: bool) -> list[str] | None:
    source = options.label_names
    beside = Path(path).with_name("labels.txt")
    if source is None and look_beside and beside.is_file():
        log.info("Taking label names from %s.", beside)
        source = str(beside)
    return [line.strip() for _, line in located_lines(source, options.encoding)] if isinstance(source, str) else source


def _labels(tokens: list[str], names: list[str] | None) -> list[str]:
    labels = list(filter(None, ",".join(tokens).split(",")))
    if names is None:
        return labels
    for label in labels:
        if not (label.isdecimal() and len(label) < 10 and int(label) < len(names)):
            raise InputError(f"the label {label[:40]!r} must be a number from 0 to {len(names) - 1}")
    return [names[int(label)] for label in labels]


def _features(tokens: list[str], first: int) -> tuple[np.ndarray, np.ndarray]:
    numbers = []
    values = []
    for token in tokens:
        number, _, value = token.partition(":")
        if number != "qid":
            try:
                numbers.append(int(number) - first)
                values.append(float(value))
            except ValueError:
                raise InputError(f"expected feature:value; found {token[:40]!r}") from None
            if numbers[-1] < 0 or not abs(values[-1]) < 1e38:
                raise InputError(f"features count from {first} and values are finite; found {token[:40]!r}")

    limits.check("a feature's number", min(max(numbers, default=0), 10**18), limits.SPARSE_FEATURES)
    return np.array(numbers, np.int32), np.array(values, np.float32)

"""From the columns that hold rows' labels to the labels as written, and from labels back to a cell."""

import ast
import difflib
import fnmatch
import itertools
import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ..errors import InputError, some
from ..hierarchy import PATH_SEPARATOR, join_path, split_path
from ..hierarchy.lookup import visible
from ..hierarchy.spellings import value_key
from .cells import MISSING, bare_uri, cell_text, column_key, find_column, require_column, unescaped
from .frames import Chunk
from .options import ReadOptions, as_list
from .rows import object_array
from .sanity import check_not_indicators

YES = {"1", "yes", "y", "x"}
UNKNOWN = "?"
PRODIGY_ANSWERS = {"accept", "reject", "ignore"}
VERDICT = re.compile(r"(is|label)? ?(confidence|verdict|judge?ment|correct|relevant|relevance|applies|applicable)")
VERDICT_IF_NEXT = re.compile(
    r"(is|label)? ?(present|accept(ed)?|approved|confirmed|verified|positive|true|match)|valid"
)
NO = {"0", "no", "n", ""}
# The likeliest first.
LABEL_WORDS = ("label", "categor", "class", "topic", "subject", "intent", "type", "tag", "cats", "taxon")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(
    rf"""\s*+(?:(?:np\.str_\()?({_QUOTED})\)?\s*,?|(-?[\d.]++)(?:\s*,|\s++(?=[-\d.]++(?:\s|$))|$)|([^,'"\[\]{{}}][^,\[\]{{}}]*+)(?:,|$))"""
)
_LIST = re.compile(
    r"""\[(\s*|\s*['"\[{].*|[-\d.\s]+|[^\[\]]*,[^\[\]]*)\]|\((\s*|\s*['"].*|[\d\s]+,[\d\s,]*)\)|\{[^{}]*\}|\{\s*['"].*\}""",
    re.DOTALL,
)
_EMPTY_RANK = re.compile("[a-z]__")  # as QIIME ends a lineage
_URIS = re.compile(r"(<\w+:[^\s<>]+>[\s,]*)+")


class NoLabelColumn(InputError):
    """`likely` is the column that seems to hold the labels, if one does."""

    def __init__(self, message: str, likely: str | None = None) -> None:
        super().__init__(message)
        self.likely = likely


def label_column_names(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """The columns that the labels are expected in."""
    if patterns := as_list(options.label_columns):
        return [name for pattern in patterns for name in matching_columns(pattern, frame) or [pattern]]

    singular = find_column("labels", frame) is None and find_column("label", frame)
    return options.level_columns or as_list(options.label_column or singular or "labels")


def label_columns_in(frame: pd.DataFrame, options: ReadOptions) -> list[str]:
    """Those of the expected columns that it has."""
    return list(filter(None, (find_column(name, frame) for name in label_column_names(frame, options))))


def matching_columns(pattern: str, frame: pd.DataFrame) -> list[str]:
    key = pattern.replace("_", " ").casefold()  # with its last space, so that p_* does not match price
    return [name for name in frame if name == pattern or fnmatch.fnmatchcase(column_key(name), key)]


def require_label_columns(frame: pd.DataFrame, options: ReadOptions, source: object) -> list[str]:
    names = label_column_names(frame, options)
    if names != ["labels"] or find_column("labels", frame):
        return [require_column(name, list(frame), source, f"; it has {some(frame, most=20)}") for name in names]

    likely = _likely_label_column(frame)
    raise NoLabelColumn(
        f"{source} has no column 'labels'; it has {some(frame, most=20)}. "
        f"Set label_column to {f'{likely!r} or ' if likely else ''}the right one, level_columns for a column a level, "
        "label_columns for a 0/1 column a label, or labels for a second file",
        likely,
    )


def _likely_label_column(frame: pd.DataFrame) -> str | None:
    filled = [name for name, column in frame.head(1_000).items() if any(map(cell_text, column.tolist()))]
    by_word = (name for word in LABEL_WORDS for name in filled if word in column_key(name))
    return next(by_word, None) or next(iter(difflib.get_close_matches("labels", filled, n=1, cutoff=0.8)), None)


def refuse_further_labels(others: pd.DataFrame, label_columns: list[str], source: object) -> None:
    """Such as `label2` beside `label`."""
    stems = {re.sub(r"s?\s*\d*$", "", column_key(name)) for name in label_columns}
    numbered = {name: re.fullmatch(r"(.+?)s?\s*\d+", column_key(name)) for name in others}
    further = [name for name, found in numbered.items() if found and found[1] in stems]

    if any(cell_text(cell) for name in further for cell in others[name].tolist()):
        together = f"[{', '.join(map(str, [*label_columns, *further]))}]"
        raise InputError(
            f"{source}: {some(further)} may hold labels too. If each is a further label, set label_column to "
            f"'{together}'; if they are levels, set level_columns to that; or name them in ignore_columns"
        )


def refuse_verdicts(frame: pd.DataFrame, options: ReadOptions, source: object, features: Collection[str] = ()) -> None:
    """As in Open Images, where a confidence of 0 says that the row's label does not apply."""
    is_our_sheet = any(find_column(name, frame) for name in ("probabilities", "predicted", "checked"))
    if options.label_columns or is_our_sheet:  # which has a column `accepted`
        return

    uses = (options.feature_columns, options.categorical, options.ignore_columns, options.weight_column)
    labels = label_columns_in(frame, options)
    named = [*features, *labels, *(name for names in uses for name in as_list(names))]
    for before, name in zip([None, *frame], frame):
        is_next = before in labels and VERDICT_IF_NEXT.fullmatch(column_key(name))
        if (is_next or VERDICT.fullmatch(column_key(name))) and not find_column(str(name), set(named)):
            marks = {_mark(cell_text(cell)) for cell in frame[name].tolist()} - {""}
            if marks <= {*YES, *NO, "-1"} and marks - YES:
                raise InputError(
                    f"{source}: {name!r} holds {some(sorted(marks))}, and may say whether a row's label is true. "
                    "If so, empty the labels of the rows where it is not, and delete the column. If not, name it in "
                    "ignore_columns or, to learn from it, in categorical (or beside a text, in feature_columns)"
                )


def table_labels(chunk: Chunk, columns: list[str], options: ReadOptions) -> list[list[str]]:
    if not options.label_separator or options.path_separator in ("", options.label_separator):
        raise InputError("label_separator and path_separator must differ, and neither can be empty")

    rows = zip(*(chunk.frame[column].tolist() for column in columns))
    if options.label_columns:
        return [_marked(cells, columns, options, location) for cells, location in zip(rows, chunk.locations)]
    if options.level_columns:
        return [_path_of_levels(cells, columns, location) for cells, location in zip(rows, chunk.locations)]

    labels = [
        [label for cell in cells for label in parse_labels(cell, options, location)]
        for cells, location in zip(rows, chunk.locations)
    ]
    _check_answers(chunk, labels)
    if labels and not options.literal_labels:
        check_not_indicators(labels, chunk.locations[0])
    return labels


def unknown_labels(chunk: Chunk, columns: list[str], options: ReadOptions) -> np.ndarray | None:
    """For each row, the label columns in which it has a question mark."""
    if not options.label_columns:
        return None

    rows = zip(*(chunk.frame[column].tolist() for column in columns))
    marked = [[column for cell, column in zip(cells, columns) if cell_text(cell) == UNKNOWN] for cells in rows]
    return object_array([parse_labels(own, options, "") for own in marked]) if any(marked) else None


def label_lists(labels: Any, options: ReadOptions | None = None) -> list[list[str]]:
    """Each row's labels, from a list of them or from a cell such as `A > b|C`."""
    options = options or ReadOptions()
    if isinstance(labels, pd.DataFrame) and options.lists_are_paths:
        labels = labels.to_numpy(object).tolist()
    is_matrix = getattr(labels, "ndim", 1) == 2 and np.asarray(labels).dtype.kind in "bif" and np.shape(labels)[1] > 1
    if isinstance(labels, pd.DataFrame) or scipy.sparse.issparse(labels) or (is_matrix and not options.lists_are_paths):
        raise InputError(
            "expected label names or paths for each row; hierarchy.names_of converts a 0/1 matrix, "
            "and lists_are_paths=True reads a column for each level"
        )

    cells = (sorted(cell) if isinstance(cell, set | frozenset) else cell for cell in labels)
    found = [parse_labels(cell, options, f"row {row}") for row, cell in enumerate(cells)]
    if not options.literal_labels:
        check_not_indicators(found, "the data")
    return found


def _check_answers(chunk: Chunk, labels: list[list[str]]) -> None:
    """Prodigy writes the labels that an annotator turned down like the others, with `"answer": "reject"`."""
    answers = list(map(cell_text, chunk.frame["answer"].tolist())) if "answer" in chunk.frame else []
    for location, answer, own in zip(chunk.locations, answers if set(answers) <= PRODIGY_ANSWERS else (), labels):
        if answer == "ignore" or (answer == "reject" and own):
            raise InputError(
                f"{location}: its answer is {answer}, so its labels are not true. "
                "Keep the rejected records, which teach what a label is not, "
                "and make their labels an empty list; leave out only the ignored ones"
            )


@lru_cache(maxsize=64)
def _mark(text: str) -> str:
    return value_key(text).lower()


def _marked(cells: tuple[Any, ...], columns: list[str], options: ReadOptions, location: str) -> list[str]:
    marks = [_mark(cell_text(cell)) for cell in cells]
    for mark, column in zip(marks, columns):
        if mark not in (*YES, *NO, UNKNOWN):
            raise InputError(
                f"{location}: {column!r} is among the label_columns, so it must hold 0 or 1, or ? if unknown; "
                f"found {mark[:40]!r}"
            )

    return parse_labels([column for mark, column in zip(marks, columns) if mark in YES], options, location)


def _path_of_levels(cells: tuple[Any, ...], columns: list[str], location: str) -> list[str]:
    parts = [cell_text(cell) for cell in cells]
    while parts and not parts[-1]:
        parts.pop()
    if "" in parts and not all(part.lower() in MISSING for part in parts[parts.index("") :]):
        raise InputError(f"{location}: {columns[parts.index('')]!r} is empty, but a level below it is not")

    path = ""
    for part in filter(None, parts):
        if ">" in part and join_path(split_path(part)) != part:
            raise InputError(f"{location}: the level {part!r} would be cut in two at '>'; write that sign as a word")
        is_whole_path = part.startswith(join_path([path, ""]))  # as Algolia's levels are
        path = join_path([path, part]) if path and not is_whole_path else part

    return [path] if path else []


def parse_labels(cell: Any, options: ReadOptions, location: str) -> list[str]:
    if isinstance(cell, str):
        cell = _items(unescaped(cell.strip()), options, location)
    elif isinstance(cell, dict) and all(mark in (0, 1, None) for mark in cell.values()):  # as spaCy's `cats`
        cell = [label for label, mark in cell.items() if mark]
    if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, dict) for item in cell)):
        raise InputError(
            f"{location}: labels must be text or a list of texts, or a 0 or 1 for each label; found an object"
        )

    items = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    labels = [_label(item, options.path_separator) for item in items]
    labels = [label for label in labels if label.strip("> ")]
    return [join_path(labels)] if options.lists_are_paths and labels else labels


def as_cell(labels: list[str], separator: str) -> str:
    """What `parse_labels` reads back as these labels: a JSON list, if joining them would not do."""
    joined = separator.join(labels)
    is_safe = not any(separator in label for label in labels) and joined[:1] not in ("[", "(", "{", "'")
    if is_safe or (not _LIST.fullmatch(joined) and unescaped(joined).split(separator) == labels):
        return joined
    return json.dumps(labels, ensure_ascii=False)


def _items(text: str, options: ReadOptions, location: str) -> Any:
    if text[:1] == "<" and _URIS.fullmatch(text):
        return re.findall("<[^>]+>", text)
    if text[:1] not in "[({" or not _LIST.fullmatch(text) or (options.literal_labels and text[1:2] not in "'\"]"):
        return text.split(options.label_separator)

    try:
        return ast.literal_eval(text) if text[1:].lstrip()[:1] in "[{(" else _flat_list(text[1:-1].strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{location}: cannot read {text[:80]!r} as a list of labels; if it is one name, set literal_labels"
        ) from None


def _flat_list(inside: str) -> list[str]:
    """As Python, NumPy, JSON or PostgreSQL write one. Numbers stay as written, so that 01 and 1.10 survive."""
    items = []
    position = 0
    while position < len(inside):
        found = _ITEM.match(inside, position)
        if found is None or (found[3] or "").startswith(":"):
            raise ValueError(inside)

        items.append(_unquoted(found[1]) if found[1] else found[2] or found[3])
        position = found.end()

    return items


def _unquoted(text: str) -> str:
    if "\\" not in text:
        return text[1:-1]
    return json.loads(text) if text[0] == '"' and "\\x" not in text and "\\'" not in text else ast.literal_eval(text)


def _label(item: Any, path_separator: str) -> str:
    if isinstance(item, list | tuple | np.ndarray):
        return join_path(map(cell_text, item))

    text = bare_uri(visible(cell_text(item)))
    if path_separator == PATH_SEPARATOR:
        return text
    parts = split_path(text, path_separator)
    return join_path(itertools.takewhile(lambda part: not _EMPTY_RANK.fullmatch(part), parts))

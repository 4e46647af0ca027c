"""From one cell to the labels that it holds, and back."""

import ast
import itertools
import json
import re
from typing import Any

import numpy as np

from ..errors import InputError
from ..hierarchy import PATH_SEPARATOR, join_path, split_path
from ..hierarchy.lookup import visible
from .cells import bare_uri, cell_text, unescaped
from .options import ReadOptions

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


def parse_labels(cell: Any, options: ReadOptions, place: str) -> list[str]:
    if isinstance(cell, str):
        cell = _items(unescaped(cell.strip()), options, place)
    elif isinstance(cell, dict) and all(mark in (0, 1, None) for mark in cell.values()):  # as spaCy's `cats`
        cell = [label for label, mark in cell.items() if mark]
    if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, dict) for item in cell)):
        raise InputError(
            f"{place}: labels must be text or a list of texts, or a 0 or 1 for each label; found an object"
        )

    items = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
    labels = [_label(item, options.path_separator) for item in items]
    labels = [label for label in labels if label.strip("> ")]
    return [join_path(labels)] if options.lists_are_paths and labels else labels


def as_cell(labels: list[str], separator: str) -> str:
    """What `parse_labels` reads back as these labels: a JSON list, if joining them would not do."""
    joined = separator.join(labels)
    is_safe = not any(separator in label for label in labels) and joined[:1] not in ("[", "(", "{", "'")
    return joined if is_safe or _reads_back(joined, labels, separator) else json.dumps(labels, ensure_ascii=False)


def _reads_back(text: str, labels: list[str], separator: str) -> bool:
    return not _LIST.fullmatch(text) and unescaped(text).split(separator) == labels


def _items(text: str, options: ReadOptions, place: str) -> Any:
    if text[:1] == "<" and _URIS.fullmatch(text):
        return re.findall("<[^>]+>", text)
    if text[:1] not in "[({" or not _LIST.fullmatch(text) or (options.literal_labels and text[1:2] not in "'\"]"):
        return text.split(options.label_separator)

    try:
        return ast.literal_eval(text) if text[1:].lstrip()[:1] in "[{(" else _flat_list(text[1:-1].strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{place}: cannot read {text[:80]!r} as a list of labels; if it is one name, set literal_labels"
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
    return join_path(
        itertools.takewhile(lambda part: not _EMPTY_RANK.fullmatch(part), split_path(text, path_separator))
    )

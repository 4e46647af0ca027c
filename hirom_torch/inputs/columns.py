"""What the columns of a table hold that are not numbers: prose, categories, dates or identifiers."""

import re
from collections import Counter
from collections.abc import Iterable

import pandas as pd

from ..data.cells import MISSING, cell_text, column_key
from ..data.numbers import share_of_numbers
from ..errors import InputError, some

DATES = "it holds dates"
IDENTIFIERS = "most of its values occur once"
LONE_SHARE = 2 / 3  # of the rows; a category that only one row has teaches nothing
MOST_NUMBERED_CATEGORIES = 12  # as in 2, 3, 4 and "5 or more"

_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.](\d\d){1,2})([ T]\d\d?:\d\d.{0,22})?")
_PHRASE = re.compile(r"[^\W\d_].* |\S .*[^\W\d_]|[\u0e00-\u0e7f\u2e80-\ud7af]{3}")


def guessed_uses(frame: pd.DataFrame, categorical: Iterable[str], source: object) -> dict[str, str]:
    """For each column that is not to be read as categories: `text`, `DATES` or `IDENTIFIERS`."""
    named = set(map(column_key, categorical))
    uses = {str(name): _use_of(column, source) for name, column in frame.items() if column_key(name) not in named}
    return {name: use for name, use in uses.items() if use}


def _use_of(column: pd.Series, source: object) -> str | None:
    texts = [text for text in map(cell_text, column.tolist()) if text.lower() not in MISSING]
    first = texts[:1_000]
    if 2 * sum(bool(_DATE.fullmatch(text)) for text in first) > len(first):
        return DATES
    if _is_prose(first):
        return "text"

    times = Counter(texts)
    if len(times) > MOST_NUMBERED_CATEGORIES and share_of_numbers(column) >= 0.5:
        words = [text for text in set(first) if not share_of_numbers(pd.Series([text], dtype=object))]
        raise InputError(
            f"{source}: {column.name!r} holds numbers, and also {some(sorted(words), most=3)}; "
            "correct or empty those cells, or name the column as categorical"
        )

    lone_values = sum(count == 1 for count in times.values())
    return IDENTIFIERS if lone_values > max(LONE_SHARE * len(texts), 5) else None


def _is_prose(texts: list[str]) -> bool:
    """Of several words or in a script that has no spaces; and mostly different, or long."""
    distinct = set(texts)
    phrases = sum(bool(_PHRASE.search(text[:200])) for text in distinct)
    are_long = sum(map(len, distinct)) > 60 * len(distinct)
    return (len(distinct) > min(len(texts) / 2, 100) or are_long) and phrases > len(distinct) / 2

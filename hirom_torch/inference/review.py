"""The review sheet: predictions with their inputs, for a person to check and hand back to `fit`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ..data.writers import SHEET_ROWS
from .answers import DOUBT, Record

FIELDS: dict[str, Any] = {"checked": str, "predicted": list[str]}
REPEAT_PENALTY = 0.03  # of a margin, for each row above that the model hesitates about in the same way


def for_review(record: Record) -> Record:
    """`predicted` keeps the model's answer, so that a change to `labels` shows."""
    return record | {"checked": "", "predicted": record["labels"]}


def most_doubtful_first(records: Iterable[Record]) -> Iterator[Record]:
    """By the margin between their two best labels, with the accepted rows last.

    A row drops for each row above it that has the same best label, since checking those teaches the same thing.
    """
    rows = sorted(islice(records, SHEET_ROWS + 1), key=lambda record: record[DOUBT].margin)
    met = Counter[int]()
    keys = []
    for record in rows:
        margin, label = record.pop(DOUBT)
        keys.append((record.get("accepted", False), margin + REPEAT_PENALTY * met[label]))
        met[label] += 1

    return (rows[place] for place in sorted(range(len(rows)), key=keys.__getitem__))

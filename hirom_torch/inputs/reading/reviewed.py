"""Reading a review sheet back. A model must not learn its own guesses, so only what a person vouched for counts."""

import numpy as np
import pandas as pd

from ..._util.progress import log
from ...data.cells import cell_text, find_column
from ...data.frames import Chunk
from ...data.labels import table_labels
from ...data.options import ReadOptions
from ...data.rows import Review, Rows, object_array
from ...errors import InputError
from ...hierarchy.lookup import fold
from .joining import input_keys

NO = {"", "false", "falsch", "faux", "falso", "no", "nein", "non", "n", "0", "0.0", "-", "?"}


def review_of(chunk: Chunk, labels: list[list[str]], options: ReadOptions) -> np.ndarray | None:
    """None for a table that is no review sheet."""
    frame = chunk.frame
    predicted = find_column("predicted", frame)
    if not (predicted and (find_column("checked", frame) or find_column("probabilities", frame))):
        return None

    guesses = table_labels(chunk, [predicted], options)
    is_changed = [set(map(fold, own)) != set(map(fold, guess)) for own, guess in zip(labels, guesses)]
    is_confirmed = np.array(is_changed, bool) | _is_marked(frame, "checked") | _is_marked(frame, "accepted")
    return object_array([Review.CONFIRMED if own else Review.UNCHECKED for own in is_confirmed])


def with_reviews_applied(rows: Rows) -> Rows:
    """A confirmed row replaces every other row that has the same input, unless a later sheet confirms that."""
    if rows.review is None:
        return rows

    keys = input_keys(rows)
    latest = {keys[row]: row for row in np.flatnonzero(rows.review == Review.CONFIRMED)}
    kept = [row for row, key in enumerate(keys) if latest.get(key, row) == row and rows.review[row] != Review.UNCHECKED]

    unchecked = int((rows.review == Review.UNCHECKED).sum())
    if not kept:
        raise InputError(
            f"none of the review sheet's {unchecked:,} rows was changed, checked or accepted. Correct the column "
            "labels, or put an x under checked where it is right"
        )

    replaced = len(rows) - len(kept) - unchecked
    log.info(
        "Of the review sheet, %s rows were changed, checked or accepted, and %s that nobody checked are left out.%s",
        f"{len(latest):,}",
        f"{unchecked:,}",
        f" They replace {replaced:,} earlier rows." if replaced else "",
    )
    return rows.take(kept)


def _is_marked(frame: pd.DataFrame, name: str) -> np.ndarray:
    column = find_column(name, frame)
    cells = frame[column].tolist() if column else [""] * len(frame)
    return np.array([cell_text(cell).casefold() not in NO for cell in cells], bool)

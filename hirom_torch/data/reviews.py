"""Reading a review sheet back: who vouched for each row, and which rows count. A person always wins over a model."""

import numpy as np
import pandas as pd

from .._util.progress import log
from ..errors import InputError
from ..hierarchy.lookup import fold
from .cells import cell_text, find_column
from .frames import Chunk
from .labels import table_labels
from .options import ReadOptions
from .provenance import contents_of
from .rows import Review, Rows

YES = {"x", "✓", "✔", "ok", "y", "yes", "ja", "oui", "si", "sí", "1", "1.0"}
YES |= {"true", "wahr", "vrai", "vero", "verdadero"}  # as spreadsheets show a tick, in their languages
NO = {"?", "n", "no", "nein", "non", "0", "0.0", "false", "falsch", "faux", "falso"}
BLANK = {"", "-"}


def with_reviews_applied(rows: Rows) -> Rows:
    return rows if rows.review is None else rows.take(kept_after_review(input_keys(rows), rows.review))


def input_keys(rows: Rows) -> np.ndarray:
    """Equal for rows whose inputs are."""
    return pd.util.hash_array(np.array(list(contents_of(rows.inputs)), object), categorize=False)


def kept_after_review(keys: np.ndarray, review: np.ndarray) -> np.ndarray:
    """The last confirmed row replaces all others of its input. An accepted guess stands only where no label does."""
    inputs = pd.Index(keys)
    is_confirmed = review == Review.CONFIRMED
    is_given = (review == Review.NO_SHEET) & ~inputs.isin(keys[is_confirmed])
    is_accepted = (review == Review.ACCEPTED) & ~inputs.isin(keys[is_confirmed | is_given])
    is_last = ~pd.DataFrame({"key": keys, "review": review}).duplicated(keep="last").to_numpy()

    of_sheet = (is_confirmed | is_accepted) & is_last
    unchecked = (review == Review.UNCHECKED).sum()
    if not (is_given | of_sheet).any():
        raise InputError(
            f"none of the review sheet's {unchecked:,} rows was changed, checked or accepted. Correct the column "
            "labels, or put an x under checked where it is right"
        )

    replaced = (review == Review.NO_SHEET).sum() - is_given.sum()
    log.info(
        "Of the review sheet, %s rows were changed, checked or accepted, and %s that nobody checked are left out.%s",
        f"{of_sheet.sum():,}",
        f"{unchecked:,}",
        f" They replace {replaced:,} earlier rows." if replaced else "",
    )
    return np.flatnonzero(is_given | of_sheet)


def review_of(chunk: Chunk, labels: list[list[str]], options: ReadOptions) -> np.ndarray | None:
    """Each row's `Review`, or None for a table that is no review sheet."""
    frame = chunk.frame
    predicted = find_column("predicted", frame)
    if not (predicted and (find_column("checked", frame) or find_column("probabilities", frame))):
        return None

    guesses = table_labels(chunk, [predicted], options)
    is_changed = np.array([set(map(fold, own)) != set(map(fold, guess)) for own, guess in zip(labels, guesses)], bool)
    is_checked, is_rejected = _marks(chunk, "checked")
    is_accepted, _ = _marks(chunk, "accepted")

    conditions = [is_changed | is_checked, is_accepted & ~is_rejected]
    return np.select(conditions, [Review.CONFIRMED, Review.ACCEPTED], Review.UNCHECKED).astype(np.int8)


def _marks(chunk: Chunk, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows that say yes in this column, and those that say no."""
    column = find_column(name, chunk.frame)
    words = [cell_text(cell).casefold() for cell in chunk.frame[column]] if column else [""] * len(chunk.frame)

    for word, location in zip(words, chunk.locations):
        if word not in YES and word not in NO and word not in BLANK:
            raise InputError(
                f"{location}: {word[:40]!r} under {name} is neither x nor no. Put an x where the labels are right, and "
                "correct the column labels where they are wrong"
            )
    return np.isin(words, list(YES)), np.isin(words, list(NO))

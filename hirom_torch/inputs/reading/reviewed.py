"""Reading a review sheet back: who vouched for each of its rows."""

import numpy as np

from ...data.cells import cell_text, find_column
from ...data.frames import Chunk
from ...data.labels import table_labels
from ...data.options import ReadOptions
from ...data.rows import Review
from ...errors import InputError
from ...hierarchy.lookup import fold

YES = {
    "x",
    "✓",
    "✔",
    "ok",
    "true",
    "wahr",
    "vrai",
    "vero",
    "verdadero",
    "yes",
    "ja",
    "oui",
    "si",
    "sí",
    "y",
    "1",
    "1.0",
}
NO = {"false", "falsch", "faux", "falso", "no", "nein", "non", "n", "0", "0.0", "?"}
BLANK = {"", "-"}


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

    for word, place in zip(words, chunk.places):
        if word not in YES and word not in NO and word not in BLANK:
            raise InputError(
                f"{place}: {word[:40]!r} under {name} is neither x nor no. Put an x where the labels are right, and "
                "correct the column labels where they are wrong"
            )
    return np.isin(words, list(YES)), np.isin(words, list(NO))

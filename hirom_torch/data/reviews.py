"""Which rows count where review sheets are among the files. A person's label always wins over a model's guess."""

import numpy as np
import pandas as pd

from .._util.progress import log
from ..errors import InputError
from .provenance import contents_of
from .rows import Review, Rows


def with_reviews_applied(rows: Rows) -> Rows:
    return rows if rows.review is None else rows.take(kept_after_review(input_keys(rows), rows.review))


def input_keys(rows: Rows) -> np.ndarray:
    """Equal for rows whose inputs are."""
    return pd.util.hash_array(np.array(list(contents_of(rows.inputs)), object), categorize=False)


def kept_after_review(keys: np.ndarray, review: np.ndarray) -> np.ndarray:
    """The last confirmed row replaces all others of its input. An accepted guess stands only where no label does."""
    is_confirmed = review == Review.CONFIRMED
    is_given = (review == Review.NO_SHEET) & ~np.isin(keys, keys[is_confirmed])
    is_accepted = (review == Review.ACCEPTED) & ~np.isin(keys, keys[is_confirmed | is_given])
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

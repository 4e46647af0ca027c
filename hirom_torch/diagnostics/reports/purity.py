"""The four purity measures of Vasco and Low-Choy."""

from typing import Any

import numpy as np

MEASURES = ("LCP", "iLCP", "iLCPT", "iPrCMT")


def purity(right: np.ndarray, wrong: np.ndarray, rows_of_class: int) -> dict[str, Any]:
    """The measures and their counts, given the rows that each leaf predicting a class gets right and wrong.

    A leaf is pure if it gets none wrong. An empty denominator gives None.
    """
    pure = (wrong == 0) & (right > 0)
    counts = {
        "leaves": int((right + wrong > 0).sum()),
        "pure_leaves": int(pure.sum()),
        "rows_in_pure": int(right[pure].sum()),
        "rows_correct": int(right.sum()),
        "rows_wrong": int(wrong.sum()),
        "rows_of_class": int(rows_of_class),
    }
    return counts | {
        "LCP": share(counts["pure_leaves"], counts["leaves"]),
        "iLCP": share(counts["rows_in_pure"], counts["rows_correct"]),
        "iLCPT": share(counts["rows_in_pure"], rows_of_class),
        "iPrCMT": share(counts["rows_wrong"], counts["rows_wrong"] + counts["rows_correct"]),
    }


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None

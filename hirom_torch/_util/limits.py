"""Sizes past which input is refused at once, before it can exhaust time or memory."""

import os
from collections.abc import Hashable, Iterable

from ..errors import InputError
from .batches import batched

LABELS = 2_000_000
DEPTH = 10_000
PATH_DEPTH = 500  # of a label that is written as a path
COLUMNS = 65_000  # of a table, which is room for every human gene
CELL = 10_000_000  # characters
LINE = 50_000_000
WHOLE_FILE = 500_000_000  # bytes of JSON, YAML or RDF
SHEET = 2_000_000_000  # bytes of a workbook once unpacked
ANCESTOR_PAIRS = 50_000_000  # DAGs only: a tree never lists its pairs
IMAGE_PIXELS = 150_000_000
IMAGE_SIZE = 2_048  # the side that images are resized to
SPARSE_FEATURES = 100_000_000
HEAD_WEIGHTS = 1_000_000_000  # and those of the hidden layers
HIDDEN_WIDTH = 65_536
KNAPSACK_ENTRIES = 100_000_000  # labels worth predicting in one row, times max_labels
F1_LABELS = 50_000
F1_EXPECTED_SIZE = 1_000
NPZ_LABELS = 200_000
REQUEST_BYTES = 10_000_000  # unless the server is told otherwise
BYTES_PER_CELL = 8  # a float32 result, and the parts that it is joined from


def check(what: str, found: float, limit: int) -> None:
    if found > limit:
        raise InputError(f"{what} is {found:,.0f}, above the limit of {limit:,}")


def check_columns(count: int) -> None:
    if count > COLUMNS:
        raise InputError(
            f"the table has {count:,} columns, above the limit of {COLUMNS:,}; "
            "give fewer, or a sparse matrix or LIBSVM file"
        )


def check_dense(rows: int, labels: int) -> None:
    """Refuse a table of probabilities that the machine's memory cannot hold."""
    if not hasattr(os, "sysconf"):
        return

    needed = BYTES_PER_CELL * rows * labels
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"probabilities for {rows:,} rows and {labels:,} labels need {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f}. Ask for the best labels with model.rank or model.predict, or for fewer rows"
        )


def check_label_count(mentions: Iterable[Hashable]) -> None:
    """Count distinct labels, and stop as soon as there are too many. This is far quicker than building them."""
    seen: set[Hashable] = set()
    for batch in batched(mentions, 100_000):
        seen.update(batch)
        # A file can mention a few things that are not labels, such as its root and its header.
        if len(seen) > LABELS + 100:
            check("the number of labels so far", len(seen), LABELS)

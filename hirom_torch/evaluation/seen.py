"""Rows that a model has seen count in no score and no guarantee, and in a guarantee a group counts once."""

import numpy as np

from .._util.progress import log
from ..data.holding_out import find_groups
from ..data.rows import Rows
from ..errors import InputError
from ..inputs.training_rows import FEWEST_UNSEEN, likeness_of
from ..model import HierarchicalClassifier
from .scoring import Labelled

COPIES_PER_UNSEEN = 3  # with more near copies than that, the other rows are likely to be copies that were missed


def without_seen(
    model: HierarchicalClassifier, rows: Labelled, counts_calibration: bool = True
) -> tuple[Labelled, int]:
    """The rows that are no near copies of its own, and how many are. Batches hold no rows to compare, and all stay."""
    provenance = model.provenance
    seen = np.concatenate([provenance.learned, provenance.calibrated]) if counts_calibration else provenance.learned
    if not isinstance(rows, Rows) or model.preprocessor is None or not len(seen):
        return rows, 0

    likeness = likeness_of(rows, model.preprocessor, provenance.salt, seen)
    unseen = np.flatnonzero(likeness == 0)
    left_out = len(rows) - len(unseen)
    if not left_out:
        return rows, 0

    found = f"{left_out:,} of these {len(rows):,} rows"
    near_copies = left_out - int((likeness == 1).sum())
    if len(unseen) < min(FEWEST_UNSEEN, left_out) or near_copies > COPIES_PER_UNSEEN * len(unseen):
        raise InputError(
            f"the model saw {found}, or near copies of them, and too few are left to judge it. Give rows that fit "
            "never saw. To score these all the same, evaluate takes include_seen"
        )

    log.info("The model saw %s, or near copies of them. Those are left out.", found)
    return rows.take(unseen), left_out


def one_of_each_group(model: HierarchicalClassifier, rows: Labelled) -> np.ndarray | None:
    """A random row of each, or None if all rows stand alone. Rows of one group are right or wrong together."""
    if not isinstance(rows, Rows) or model.preprocessor is None:
        return None

    groups = find_groups(rows.groups, model.preprocessor.signatures(rows.inputs, model.provenance.salt))
    order = np.random.default_rng(0).permutation(len(rows))
    picks = np.sort(order[np.unique(groups[order], return_index=True)[1]])
    if len(picks) == len(rows):
        return None

    log.info("These %s rows lie in %s groups, and a guarantee counts each once.", f"{len(rows):,}", f"{len(picks):,}")
    return picks

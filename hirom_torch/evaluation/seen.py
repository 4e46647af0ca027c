"""A file of a model's own training rows must flatter no score and no guarantee. Other rows all count."""

import numpy as np

from .._util.progress import log
from ..data.holding_out import named_groups
from ..data.provenance import fingerprint, handed_back, joined
from ..data.rows import Rows
from ..data.targets import encode_targets
from ..errors import InputError
from ..inputs import kind_of
from ..inputs.training_rows import FEWEST_UNSEEN, digests_of
from ..model import HierarchicalClassifier
from .scoring import Labelled


def without_seen(
    model: HierarchicalClassifier, rows: Labelled, counts_calibration: bool = True
) -> tuple[Labelled, int]:
    """The rows less any of its own that were handed back, and how many those are. Batches all stay."""
    if not isinstance(rows, Rows) or not model.provenance.fitted_on:
        return rows, 0

    unseen = np.flatnonzero(~_are_seen(model, rows, counts_calibration))
    left_out = len(rows) - len(unseen)
    if not left_out:
        return rows, 0

    found = f"{left_out:,} of these {len(rows):,} rows"
    if len(unseen) < min(FEWEST_UNSEEN, left_out):
        raise InputError(
            f"the model saw {found}, and too few are left to judge it. Give rows that fit never saw. "
            "To score these all the same, evaluate takes include_seen"
        )

    log.info("The model saw %s, far more than chance explains. Those are left out.", found)
    return rows.take(unseen), left_out


def one_of_each_group(rows: Labelled, count: int) -> np.ndarray:
    """A random row of each group that the user named. Rows of one group are right or wrong together."""
    groups = named_groups(rows.groups if isinstance(rows, Rows) else None, count)
    order = np.random.default_rng(0).permutation(count)
    picks = np.sort(order[np.unique(groups[order], return_index=True)[1]])

    if len(picks) < count:
        log.info("These %s rows lie in %s groups, and a guarantee counts each once.", f"{count:,}", f"{len(picks):,}")
    return picks


def _are_seen(model: HierarchicalClassifier, rows: Rows, counts_calibration: bool) -> np.ndarray:
    provenance = model.provenance
    if not len(provenance.learned) + len(provenance.calibrated):
        # It knows only whole sets, of which it learned the first.
        target = encode_targets(rows, model.hierarchy, strict=False).closed
        whole = fingerprint(target, kind_of(rows.schema).digest(rows.inputs, rows.schema))
        return np.full(len(rows), provenance.has_seen(whole, None if counts_calibration else 1))

    digests = digests_of(rows, provenance.salt)
    all_seen = joined(provenance.learned, provenance.calibrated) if counts_calibration else provenance.learned
    return handed_back(digests, provenance.learned) | handed_back(digests, all_seen)

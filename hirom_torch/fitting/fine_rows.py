"""Under `unknown_below`, only the rows that go down to leaves can show how often an answer is right.

They are no fair sample: a row whose label is a leaf near the top can never be coarse. So each stands for the rows
that look the same down to the level that all rows have.
"""

import numpy as np
import pandas as pd
import scipy.sparse

from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific

FEWEST_ROWS = 50
PRIOR_ROWS = 5  # by which a rare set of labels takes the rate of all sets with as many inner labels


def weights_of_fine_rows(target: scipy.sparse.csr_array, hierarchy: Hierarchy) -> np.ndarray | None:
    """One over each fine row's chance to be one, and 0 for the coarse. None if none is coarse, or too few are fine."""
    is_inner, depths = ~hierarchy.leaves.numpy(), hierarchy.depths.numpy()
    stops = most_specific(target, hierarchy)[:, is_inner]
    is_fine = stops.sum(1) == 0
    if is_fine.all() or is_fine.sum() < FEWEST_ROWS:
        return None

    level = depths[is_inner][stops.indices].min()
    upper = target[:, depths <= level].sorted_indices()
    sets = [own.tobytes() for own in np.split(upper.indices, upper.indptr[1:-1])]

    usual = pd.Series(is_fine).groupby(target[:, is_inner & (depths == level)].sum(1)).transform("mean")
    alike = pd.Series(is_fine).groupby(sets)
    chances = (alike.transform("sum") + PRIOR_ROWS * usual) / (alike.transform("size") + PRIOR_ROWS)
    return is_fine / chances.to_numpy().clip(min=1e-9)

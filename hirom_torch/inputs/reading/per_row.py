"""What `hr.fit` is given for each row beside its labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import torch

from ...batch import check_known, check_weights
from ...data.cells import cell_text
from ...data.rows import Rows, object_array
from ...data.targets import encode_targets
from ...errors import InputError
from ...hierarchy import Hierarchy


def with_values_per_row(rows: Rows, hierarchy: Hierarchy | None, groups: Any, weights: Any, known: Any) -> Rows:
    for name, column, values in [("groups", "group_column", groups), ("weights", "weight_column", weights)]:
        if values is not None and (isinstance(values, str) or len(values) != len(rows)):
            found = f"the text {values!r}; a column goes in {column}" if isinstance(values, str) else len(values)
            raise InputError(f"{name} must have a value for each of the {len(rows):,} rows; found {found}")

    if groups is not None:
        names = groups.tolist() if hasattr(groups, "tolist") else groups
        rows = replace(rows, groups=object_array([cell_text(name) for name in names]))
    if weights is not None:
        rows = replace(rows, weights=check_weights(weights, torch.empty(len(rows), 0)).double().cpu().numpy())
    return rows if known is None else _with_known(rows, hierarchy, known)


def _with_known(rows: Rows, hierarchy: Hierarchy | None, known: Any) -> Rows:
    if hierarchy is None:
        raise InputError("known has a column for each label, so give a Hierarchy that says their order")

    target = encode_targets(rows, hierarchy, strict=True).closed
    is_known = check_known(known, torch.empty(()).expand(target.shape)).numpy()

    def names_in(sets: Any) -> list[Any]:
        sets = scipy.sparse.csr_array(sets)
        return [[hierarchy.names[label] for label in own] for own in np.split(sets.indices, sets.indptr[1:-1])]

    return replace(rows, labels=names_in(target.toarray() & is_known), unknown=object_array(names_in(~is_known)))

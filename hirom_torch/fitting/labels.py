"""What the rows' labels say about the model: whether rows have one path, its rule for marginals, and where rows end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import scipy.sparse

from .._util.progress import log
from ..errors import InputError, some
from ..heads import head_class
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific
from ..inputs.fit_rows import TrainingRows
from ..recipe import Recipe
from .loaders import LoaderRows

Source = TrainingRows | LoaderRows
"""The rows of a fit. Files and loaders differ only in where batches come from."""

AnySource = TypeVar("AnySource", bound=Source)

STRAY_SHARE = 0.01  # of the rows; allowing several paths costs the others about a point


def with_exclusive(recipe: Recipe, rows: Source) -> Recipe:
    if recipe.head is not None:
        exclusive = head_class(recipe.head).is_exclusive
        if recipe.exclusive not in (None, exclusive):
            raise InputError(f"the head {recipe.head} does not go with exclusive={recipe.exclusive}")
    elif recipe.exclusive is not None:
        exclusive = recipe.exclusive
    else:
        exclusive = _has_one_path_a_row(rows) and (rows.count > 0 or isinstance(rows, TrainingRows))
        if exclusive and rows.count:
            log.info("Each row will get one path, as in training. --model.exclusive false allows several.")

    if exclusive:
        _refuse_two_paths(rows)
    return replace(recipe, exclusive=exclusive)


def without_stray_paths(rows: AnySource) -> AnySource:
    """A few rows with a second path must not cost all the others their one path. They keep their rarest.

    A label that never stands alone is no stray, since it could then never be answered.
    """
    targets = [target for _, target in rows.located_targets()] if rows.hierarchy.is_tree and not rows.stream else []
    terminals = [most_specific(target, rows.hierarchy) for target in targets]
    if not terminals or rows.has_unknown:
        return rows

    together = scipy.sparse.vstack(terminals, format="csr")
    has_several = np.diff(together.indptr) > 1
    times_alone = together[~has_several].sum(0)
    if (
        not 0 < has_several.sum() <= STRAY_SHARE * len(has_several)
        or not times_alone[together[has_several].indices].all()
    ):
        return rows

    log.info("Only %s rows have several paths, and each keeps its rarest.", f"{has_several.sum():,}")
    rarest = [sorted(own, key=times_alone.__getitem__)[:1] for own in np.split(together.indices, together.indptr[1:-1])]
    target = rows.hierarchy.close(rarest)
    return rows.with_targets(target[: rows.count], target[rows.count :], times_alone)  # type: ignore[return-value]


def model_hierarchy(recipe: Recipe, rows: Source, earlier_terminals: Sequence[str]) -> Hierarchy:
    """The rows' hierarchy, with the rule for marginals that the model will carry, and where its rows end."""
    terminals = [*rows.terminals(), *earlier_terminals]
    changes = {} if rows.hierarchy.is_exclusive == recipe.exclusive else {"conditioning": None}
    hierarchy = rows.hierarchy.replace(exclusive=recipe.exclusive, row_terminals=terminals, **changes)

    if recipe.marginals == "product":
        return hierarchy.conditioned_on(None)
    return hierarchy if hierarchy.conditioning else hierarchy.conditioned_on(rows.target)


def _has_one_path_a_row(rows: Source) -> bool:
    """A label with two parents lies on two paths."""
    has_two_parents = np.diff(rows.hierarchy.structure.parent_start) > 1
    return all(
        not has_two_parents[target.indices].any() and (np.diff(most_specific(target, rows.hierarchy).indptr) <= 1).all()
        for _, target in rows.located_targets()
    )


def _refuse_two_paths(rows: Source) -> None:
    for location, target in rows.located_targets():
        last_labels = most_specific(target, rows.hierarchy)
        if len(found := np.flatnonzero(np.diff(last_labels.indptr) > 1)):
            names = some(rows.hierarchy.titles[label] for label in last_labels[[found[0]]].indices)
            raise InputError(
                f"{location(found[0])} has two paths ({names}), and an exclusive model takes one "
                f"({len(found):,} such rows); mend them, or set exclusive to false"
            )

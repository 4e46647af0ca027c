"""Two models, or two sets of seeds, on the same rows at one miss cost."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.progress import log
from ..costs import PerLabel
from ..data.copies import named_groups
from ..data.rows import Rows, excerpts
from ..errors import InputError, decimals
from ..hierarchy import Hierarchy
from ..hierarchy.counts import most_specific
from ..inference.predictor import adopt_schema
from ..inputs.reading import read_data
from ..model import HierarchicalClassifier, require_model
from ..storage import MANIFEST, load
from .intervals import paired_intervals
from .row_scores import RowScores
from .scoring import PredictedRows, unseen_by

Models = HierarchicalClassifier | str | os.PathLike | Sequence[HierarchicalClassifier | str | os.PathLike]
SECOND_LOOK = 1.3  # times the interval's width, which makes it one of 99%


class Comparison(NamedTuple):
    """`changed` has the rows whose answer changed."""

    table: pd.DataFrame
    changed: pd.DataFrame


def compare(
    old: Models, new: Models, rows: Any, miss_cost: PerLabel | str | None = None, *, rule: str | None = None
) -> pd.DataFrame:
    """Score two models on the same rows, and say how sure each difference is.

    The rows are resampled for both together, by their groups if they have any. With several seeds a side, the
    interval also allows for the spread between them. Models with other hierarchies are compared on their common labels.

    Args:
        old: A model, its folder, a pattern such as `runs/flat_*`, or a list of them: the same fit with several seeds.
        new: The same.
        rows: Labelled files, what `read_data` or `make_rows` returns, or batches. A model's training file is left out.
        miss_cost: At which both answer and are scored. Default: that of `old`, whose label costs score both too.
        rule: As in `model.decode`. Default: each model's own.

    Returns:
        A row for each score, with `old`, `new`, their `difference`, and its 95% interval from `low` to `high`.
        `attrs` has the `miss_cost`, the number of `rows`, and the `verdict` in a sentence.

    >>> table = hr.compare(model, model, hr.make_rows(new_texts, new_paths))
    >>> table.loc["accuracy"].tolist()
    [1.0, 1.0, 0.0, 0.0, 0.0]
    """
    olds, news = (models_in(side) for side in (old, new))
    is_paths = isinstance(rows, str | os.PathLike) or (isinstance(rows, list) and isinstance(next(iter(rows), 0), str))
    if is_paths:
        return comparison(olds, news, [_read_for(model, rows) for model in olds + news], miss_cost, rule).table

    same = rows if isinstance(rows, Rows) else list(rows)  # a loader may shuffle, and a generator runs once
    return comparison(olds, news, [same] * len(olds + news), miss_cost, rule).table


def models_in(given: Any, open_folder: Any = load) -> list[HierarchicalClassifier]:
    if isinstance(given, list | tuple) and given:
        return [model for own in given for model in models_in(own, open_folder)]
    if not isinstance(given, str | os.PathLike):
        require_model(given)
        return [given]

    matches = sorted(path for path in glob.glob(os.fspath(given)) if os.path.isfile(os.path.join(path, MANIFEST)))
    return [open_folder(folder) for folder in ([given] if os.path.exists(given) or not matches else matches)]


def _read_for(model: HierarchicalClassifier, paths: Any) -> Rows:
    """Each model reads its own columns."""
    rows = read_data(paths, schema=model.schema)
    adopt_schema(model, rows)
    return rows


def comparison(
    olds: list[HierarchicalClassifier],
    news: list[HierarchicalClassifier],
    sources: list[Any],
    miss_cost: PerLabel | str | None,
    rule: str | None,
) -> Comparison:
    """`sources` has the same rows as each model reads them."""
    models = olds + news
    common = _common_labels(models)
    have_same_labels = all(len(model.hierarchy) == len(common) for model in models)
    sources = _unseen(models, sources)

    price = olds[0].resolve_miss_cost(miss_cost)
    by_name = None if isinstance(price, float) else dict(zip(olds[0].hierarchy.names, price.tolist()))
    scores = []
    for model, rows in zip(models, sources):
        own_price = price if by_name is None else {name: by_name[name] for name in common.names}
        decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(own_price), "rule": rule or model.rule}
        scores.append(RowScores(PredictedRows(model, rows, **decoding), decoding, common, own_price, have_same_labels))

    rows = sources[0]
    groups = named_groups(rows.groups if isinstance(rows, Rows) else None, len(scores[0].weights))
    table = paired_intervals(scores[: len(olds)], scores[len(olds) :], scores[0].weights, groups)
    changed = _changed(scores[: len(olds)], scores[len(olds) :], common, rows)

    table.attrs = {"miss_cost": price if by_name is None else None, "rows": len(groups)}
    table.attrs["verdict"] = _verdict(table, changed)
    return Comparison(table, changed)


def _common_labels(models: list[HierarchicalClassifier]) -> Hierarchy:
    """With the first model's edges and costs."""
    first = models[0].hierarchy
    if all(first.has_same_labels(model.hierarchy) for model in models):
        return first

    everywhere = set.intersection(*(set(model.hierarchy.names) for model in models))
    if not everywhere:
        raise InputError("the models have no label in common")
    if len(everywhere) < max(len(model.hierarchy) for model in models):
        sizes = f"{len(first):,} and {len(models[-1].hierarchy):,}"
        log.warning("The models have %s labels, and are compared on the %s in common.", sizes, f"{len(everywhere):,}")

    costs = {name: cost for name, cost in zip(first.names, first.cost_array.tolist()) if name in everywhere}
    edges = [edge for edge in first.edges if everywhere.issuperset(edge)]
    return first.replace(names=costs, edges=edges, costs=costs, conditioning=None, exclusive=False)


def _unseen(models: list[HierarchicalClassifier], sources: list[Any]) -> list[Any]:
    if not isinstance(sources[0], Rows):
        return sources
    if any(rows.ids != sources[0].ids for rows in sources):
        raise InputError("the models read different rows from this file; give each row an id of its own")

    picks = unseen_by(models, sources)
    return [rows.take(picks) for rows in sources]


def _changed(olds: list[RowScores], news: list[RowScores], hierarchy: Hierarchy, rows: Any) -> pd.DataFrame:
    """With several seeds, a side's answer is the commonest among them."""

    def named(sets: scipy.sparse.csr_array) -> list[tuple[str, ...]]:
        last = most_specific(sets, hierarchy).sorted_indices()
        return [tuple(hierarchy.names[label] for label in own) for own in np.split(last.indices, last.indptr[1:-1])]

    old, new = (
        [Counter(answers).most_common(1)[0][0] for answers in zip(*(named(own.answers) for own in side))]
        for side in (olds, news)
    )
    table = pd.DataFrame(
        {"id": news[0].ids, "change": "changed", "old": old, "new": new, "truth": named(news[0].target)}
    )
    table.loc[table["new"] == table["truth"], "change"] = "fixed"
    table.loc[table["old"] == table["truth"], "change"] = "broken"

    title_of = dict(zip(hierarchy.names, hierarchy.titles))
    for side in ("old", "new", "truth") if hierarchy.has_titles else ():
        table[f"{side}_names"] = [tuple(map(title_of.get, labels)) for labels in table[side]]

    if isinstance(rows, Rows) and any(texts := excerpts(rows.inputs)):
        table["excerpt"] = texts
    return table[table["old"] != table["new"]]


def _verdict(table: pd.DataFrame, changed: pd.DataFrame) -> str:
    """By the HMC-loss. Where that is undecided, rows that are wholly right can decide, by a stricter test."""
    _, _, change, low, high = table.loc["hmc_loss"].tolist()
    _, _, more_right, _, most_right = table.loc["exact_match"].tolist()

    is_clear = low > 0 or high < 0
    has_more_right = abs(more_right) > SECOND_LOOK * (most_right - more_right)
    better = "NEW" if (change < 0 if is_clear else more_right > 0) else "OLD"
    finding = f"{better} is better" if is_clear or has_more_right else "Neither is clearly better"

    fixed, broken = (int((changed["change"] == kind).sum()) for kind in ("fixed", "broken"))
    loss = f"HMC-loss changes by {decimals(change, 4)} ({decimals(low, 4)} to {decimals(high, 4)})"
    return f"{finding}: {fixed:,} row{'s' * (fixed != 1)} fixed, {broken:,} broken. {loss}."

"""Two models, or two sets of seeds, on the same rows at one miss cost."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from .._util.progress import log
from ..costs import PerLabel
from ..data.rows import Rows, excerpts
from ..data.targets import encode_targets
from ..errors import InputError, decimals, some
from ..hierarchy import PATH_SEPARATOR, Hierarchy
from ..hierarchy.counts import labels_by_row, most_specific
from ..inference.predictor import adopt_schema
from ..inputs.reading import read_data
from ..model import HierarchicalClassifier, require_model
from ..storage import MANIFEST, load
from .intervals import paired_intervals
from .row_scores import RowScores
from .scoring import PredictedRows, unseen_by

Models = HierarchicalClassifier | str | os.PathLike | Sequence[HierarchicalClassifier | str | os.PathLike]
SECOND_LOOK = 1.3  # times the interval's width, which makes it one of 99%


def compare(
    old: Models, new: Models, rows: Any, miss_cost: PerLabel | str | None = None, *, rule: str | None = None
) -> pd.DataFrame:
    """Score two models on the same rows, and say how sure each difference is.

    The rows are resampled for both together, by their groups if they have any. With several seeds a side, the
    interval also allows for the spread between them. Models with other hierarchies are compared against one truth, on
    the labels that both have with the same labels below them.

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
    same = rows if is_paths or isinstance(rows, Rows) else list(rows)  # a loader may shuffle, and a generator runs once
    sources = [_read_for(model, rows) if is_paths else same for model in olds + news]
    return comparison(olds, news, sources, miss_cost, rule)[0]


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
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores, and the rows whose answer changed. `sources` has the same rows as each model reads them."""
    models = olds + news
    common = _common_labels(models)
    if isinstance(sources[0], Rows):
        if any(rows.ids != sources[0].ids for rows in sources):
            raise InputError("the models read different rows from this file; give each row an id of its own")
        picks = unseen_by(models, sources)
        sources = [rows.take(picks) for rows in sources]
        if any(len(model.hierarchy) != len(common) for model in models):
            sources = _with_one_truth(models, sources, common)
    elif any(model.hierarchy.names != models[0].hierarchy.names for model in models):
        raise InputError("the models' labels differ, so one target cannot serve both; give files, or hr.make_rows")
    unknown_below = any(model.unknown_below for model in models)

    price = olds[0].resolve_miss_cost(miss_cost, rule)
    by_name = None if isinstance(price, float) else dict(zip(olds[0].hierarchy.names, price.tolist()))
    scores = []
    for model, rows in zip(models, sources):
        own_price = price if by_name is None else {name: by_name[name] for name in common.names}
        decoding: dict[str, Any] = {"miss_cost": model.resolve_miss_cost(own_price), "rule": rule or model.rule}
        scored = PredictedRows(model, rows, unknown_below=unknown_below, **decoding)
        scores.append(RowScores(scored, decoding, common, own_price))

    old, new = scores[: len(olds)], scores[len(olds) :]
    table = paired_intervals(old, new, old[0].truth.weights, scored.labelled.groups)
    changed = _changed(old, new, scored.ids, sources[0])

    old_loss, new_loss = (np.mean([own.ratios["hmc_loss"].part for own in side], axis=0) for side in (old, new))
    verdict = _verdict(table, changed, (new_loss - old_loss).round(9))
    table.attrs = {"miss_cost": price if by_name is None else None, "rows": len(scored), "verdict": verdict}
    return table, changed


def _common_labels(models: list[HierarchicalClassifier]) -> Hierarchy:
    """Those that mean the same to all, with the first model's costs. A branch that lost or gained one does not."""
    first, *others = (model.hierarchy for model in models)
    if all(first.has_same_labels(other) for other in others):
        return first

    everywhere = set(first.names).intersection(*(other.names for other in others))
    above = {name: everywhere.intersection(first.ancestors(name)) for name in everywhere}
    changed = {label for other in others for name in everywhere for label in above[name] ^ {*other.ancestors(name)}}

    # Where labels are paths, one that has moved has another name, but the same last part.
    above_own, *above_others = (_above_unshared(own, everywhere) for own in (first, *others))
    changed.update(*(above_own[name] ^ other[name] for other in above_others for name in above_own.keys() & other))
    common = everywhere - changed
    if not common:
        raise InputError("the models have no label in common")

    if len(common) < max(len(model.hierarchy) for model in models):
        sizes = f"{len(first):,} and {len(others[-1]):,} labels, and are compared on the {len(common):,} in common"
        moves = f" Labels were moved into or out of {some(sorted(changed & everywhere))}, so those do not count."
        log.warning("The models have %s.%s", sizes, moves if common < everywhere else "")

    costs = {name: cost for name, cost in zip(first.names, first.cost_array.tolist()) if name in common}
    lineages = {name: above[name] & common for name in costs}
    parents = {name: own.difference(*(lineages[label] for label in own)) for name, own in lineages.items()}
    return Hierarchy(
        costs,
        [(parent, name) for name, own in parents.items() for parent in sorted(own)],
        titles={name: title for name, title in zip(first.names, first.titles) if name in common and title != name},
        costs=costs,
        confusion_costs={pair: cost for pair, cost in first.confusion_costs.items() if common.issuperset(pair)},
    )


def _above_unshared(hierarchy: Hierarchy, shared: set[str]) -> dict[str, set[str]]:
    """The ancestors of the other labels, by the last part of their paths."""
    found: dict[str, set[str]] = {}
    for name in set(hierarchy.names) - shared:
        found.setdefault(name.rpartition(PATH_SEPARATOR)[2].strip(), set()).update(hierarchy.ancestors(name))
    return found


def _with_one_truth(models: list[HierarchicalClassifier], sources: list[Any], common: Hierarchy) -> list[Rows]:
    """A model that lacks a row's label may not know its ancestors either, so each learns them from the others."""
    truth = sum(
        encode_targets(rows, model.hierarchy, strict=False).closed[:, list(map(model.hierarchy.index, common.names))]
        for model, rows in zip(models, sources)
    )
    labels = [list(own) for own in _named(scipy.sparse.csr_array(truth, dtype=bool), common)]
    return [replace(rows, labels=list(labels)) for rows in sources]


def _named(sets: scipy.sparse.csr_array, hierarchy: Hierarchy) -> list[tuple[str, ...]]:
    return [tuple(hierarchy.names[label] for label in own) for own in labels_by_row(most_specific(sets, hierarchy))]


def _changed(olds: list[RowScores], news: list[RowScores], ids: list[str], rows: Any) -> pd.DataFrame:
    """With several seeds, a side's answer is the commonest among them."""
    truth = news[0].truth
    hierarchy = truth.hierarchy
    old, new = (
        [Counter(answers).most_common(1)[0][0] for answers in zip(*(_named(own.answers, hierarchy) for own in side))]
        for side in (olds, news)
    )
    table = pd.DataFrame({"id": ids, "change": "changed", "old": old, "new": new})
    table["truth"] = _named(truth.target, hierarchy)
    can_be_right = truth.lacking == 0
    table.loc[(table["new"] == table["truth"]) & can_be_right, "change"] = "fixed"
    table.loc[(table["old"] == table["truth"]) & can_be_right, "change"] = "broken"

    title_of = dict(zip(hierarchy.names, hierarchy.titles))
    for side in ("old", "new", "truth") if hierarchy.has_titles else ():
        table[f"{side}_names"] = [tuple(map(title_of.get, labels)) for labels in table[side]]

    if isinstance(rows, Rows) and any(texts := excerpts(rows.inputs)):
        table["excerpt"] = texts
    return table[table["old"] != table["new"]]


def _verdict(table: pd.DataFrame, changed: pd.DataFrame, by_row: np.ndarray) -> str:
    """By the HMC-loss. Where that is undecided, rows that are wholly right can decide, by a stricter test."""
    _, _, change, low, high = table.loc["hmc_loss"].tolist()
    _, _, more_right, _, most_right = table.loc["exact_match"].tolist()

    is_clear = low > 0 or high < 0
    has_more_right = abs(more_right) > SECOND_LOOK * (most_right - more_right)
    better = "NEW" if (change < 0 if is_clear else more_right > 0) else "OLD"
    score = "HMC-loss" if is_clear else "exact match" if has_more_right else None
    finding = f"{better} is better by {score}" if score else "Neither is clearly better"
    if is_clear and "written_f1" in table.index:
        _, _, _, least_f1, most_f1 = table.loc["written_f1"].tolist()
        if most_f1 < 0 if better == "NEW" else least_f1 > 0:
            other = "OLD" if better == "NEW" else "NEW"
            finding = f"{better} has the lower HMC-loss, but {other} the better F1 of the labels as written"

    fixed, broken = (int((changed["change"] == kind).sum()) for kind in ("fixed", "broken"))
    rows = f"{fixed:,} row{'s' * (fixed != 1)} fixed, {broken:,} broken"
    has_several = (changed[["old", "new", "truth"]].map(len) > 1).any(axis=None)
    if has_several and score != "exact match":  # such rows mostly change by degrees
        rows = f"NEW's loss is lower in {(by_row < 0).sum():,} rows, and higher in {(by_row > 0).sum():,}"
    loss = f"HMC-loss changes by {decimals(change, 4)} ({decimals(low, 4)} to {decimals(high, 4)})"
    return f"{finding}: {rows}. {loss}."

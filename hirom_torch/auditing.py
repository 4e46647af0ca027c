"""Training rows whose labels are probably wrong, by confident learning (Northcutt et al., 2021)."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd
import torch

from ._util.progress import log, progress
from .data.copies import hold_out
from .data.rows import Rows, excerpts
from .errors import InputError, InputWarning
from .evaluation.scoring import PredictedRows
from .fit_sequence import fit_rows, plan_fit
from .fitting.arguments import read_arguments, trainer_run
from .fitting.labels import Source
from .fitting.plan import fit_inputs
from .fitting.settings import Settings
from .hierarchy import Hierarchy
from .hierarchy.counts import most_specific
from .inputs.fit_rows import TrainingRows
from .model import HierarchicalClassifier
from .recipe import Run

FOLDS = 5


def audit(
    train: Any,
    labels: Any = None,
    *,
    groups: Any = None,
    folds: int = FOLDS,
    seed: int = 0,
    trainer: dict[str, Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Rank training rows by how little a model that never saw them believes their labels, against the best other.

    This is confident learning (Northcutt et al., 2021). It takes one fit for each fold.

    Args:
        train: As in `fit`.
        labels: As in `fit`.
        groups: As in `fit`. A row is never judged by a model that saw its group, or a near copy of it.
        folds: Into how many parts the rows are divided.
        seed: For the division and the fits.
        trainer: As in `fit`.
        options: As in `fit`.

    Returns:
        All rows, the most suspect first: `id`, the given `labels`, the `suggested` ones, and a `score` from 0 to 1.
        Above 0.5, the model would rather give other labels. Display names and an `excerpt` follow where there are any.

    >>> wrong = ["Tools > Saws", *paths[1:]]
    >>> hr.audit(texts, wrong, folds=3).loc[0, ["id", "suggested"]].tolist()
    ['1', ['Drinks > Tea']]
    """
    run = trainer_run(trainer, None)
    rows, settings = read_arguments(train, labels, options, run, seed, groups=groups)
    if settings.earlier:
        raise InputError("an audit takes no init_from: the earlier model may have memorised the wrong labels")
    return audit_rows(rows, settings, run, folds).reset_index(drop=True)


def audit_rows(rows: Source, settings: Settings, run: Run, folds: int) -> pd.DataFrame:
    if not isinstance(rows, TrainingRows) or rows.stream or rows.train.schema.kind == "scores":
        raise InputError("an audit fits models to rows in memory, so it takes no loader, stream or score_columns")

    count = len(rows.train)
    if not 2 <= folds <= count // 2:
        raise InputError(f"an audit takes 2 folds or more, with two rows in each; found {folds} for {count} rows")

    _, plan, _ = plan_fit(rows, settings, run)
    settings = replace(settings, recipe=replace(settings.recipe, exclusive=plan.recipe.exclusive))  # for every fold
    grouped = rows.grouped(fit_inputs(rows, plan, None).parts.simplified())
    grouped.report_groups()
    fold_of = (hold_out(grouped.groups, rows.seed) * folds).astype(int)

    tables = []
    for fold in progress("Auditing", np.unique(fold_of), unit=" folds"):
        held = np.flatnonzero(fold_of == fold)
        with _without_notices():
            model = fit_rows(rows.take(np.flatnonzero(fold_of != fold)), settings, run)
            tables.append(pd.DataFrame(_judged(model, rows.train.take(held)), index=held))

    table = _described(pd.concat(tables).sort_index(), rows.train, rows.hierarchy)
    return table.sort_values("score", ascending=False, kind="stable")


def _judged(model: HierarchicalClassifier, rows: Rows) -> Iterator[dict[str, Any]]:
    scored = PredictedRows(model, rows)
    given = most_specific(scored.target, model.hierarchy)

    start = 0
    for predictions, marginals, target, known in scored:
        own = given[start : start + len(target)]
        start += len(target)

        # Without `unknown_below`, a label that stops too early is a mistake too.
        belief = torch.where(predictions.sets_at_candidates(own), marginals, 1).amin(1).double()
        is_other = ~target if known is None else ~target & known
        rival = (predictions.specific * is_other).amax(1).clamp(min=0).double()

        # By their odds: a model that has learned from wrong labels never quite rules the given one out.
        for_rival, for_given = rival * (1 - belief), belief * (1 - rival)
        scores = torch.maximum(for_rival / (for_rival + for_given + 1e-18), rival)

        suggested = (
            predictions.ranked(1)
            if model.exclusive
            else predictions.chosen(predictions.decode(**scored.predictor.decoding))
        )
        for labels, others, score in zip(np.split(own.indices, own.indptr[1:-1]), suggested, scores.tolist()):
            yield {"labels": sorted(labels), "suggested": [label for label, _ in others], "score": score}


def _described(judged: pd.DataFrame, rows: Rows, hierarchy: Hierarchy) -> pd.DataFrame:
    def named(column: str, names: tuple[str, ...]) -> list[list[str]]:
        return [[names[label] for label in labels] for labels in judged[column]]

    table = pd.DataFrame({"id": rows.ids, **{name: named(name, hierarchy.names) for name in ("labels", "suggested")}})
    table["score"] = judged["score"].to_numpy()
    if hierarchy.has_titles:
        table["names"] = named("labels", hierarchy.titles)
        table["suggested_names"] = named("suggested", hierarchy.titles)

    if any(texts := excerpts(rows.inputs)):
        table["excerpt"] = texts
    return table


@contextmanager
def _without_notices() -> Iterator[None]:
    """Each fold would repeat what was said about the whole."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with catch_warnings(action="ignore", category=InputWarning):
            yield
    finally:
        log.setLevel(level)

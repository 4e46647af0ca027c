"""Training rows whose labels are probably wrong, by confident learning (Northcutt et al., 2021)."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from warnings import catch_warnings

import numpy as np
import pandas as pd

from ._util.progress import log, progress
from .data.copies import hold_out
from .data.rows import Rows, excerpts
from .errors import InputError, InputWarning
from .evaluation.scoring import PredictedRows
from .evaluation.suspects import Judged, find_suspects
from .fit_sequence import fit_rows, learn, once_among_processes, plan_fit
from .fitting.arguments import trainer_run
from .fitting.labels import Source
from .fitting.plan import NetworkPlan, Plan, fit_inputs
from .fitting.settings import Settings
from .hierarchy import Hierarchy
from .inputs.fit_rows import TrainingRows
from .recipe import Run

FOLDS = 5
ROWS_IN_ONE_FIT = 20_000
ENTRIES_IN_ONE_FIT = 40_000_000
NAMES_OF = {"labels": "names", "suggested": "suggested_names", "add": "add_names", "remove": "remove_names"}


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
    """Rank training rows by how much a model that never saw them doubts their labels, and say what to change.

    This is confident learning (Northcutt et al., 2021). It takes about as long as a fit. A network, validation rows or
    more than 20,000 rows take one fit for each fold.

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
        A row above 0.5 is a suspect, and has the labels to `add` and to `remove`. Display names and an `excerpt` follow
        where there are any.

    >>> wrong = ["Tools > Saws", *paths[1:]]
    >>> hr.audit(texts, wrong, folds=3).loc[0, ["id", "suggested"]].tolist()
    ['1', ['Drinks > Tea']]
    """
    work = partial(audit_rows, folds=folds)
    table = once_among_processes(work, train, labels, options, trainer_run(trainer, None), seed, groups=groups)
    return table.reset_index(drop=True)


def audit_rows(rows: Source, settings: Settings, run: Run, folds: int) -> pd.DataFrame:
    if settings.earlier:
        raise InputError("an audit takes no init_from: the earlier model may have memorised the wrong labels")
    if not isinstance(rows, TrainingRows) or rows.stream or rows.train.schema.kind == "scores":
        raise InputError("an audit fits models to rows in memory, so it takes no loader, stream or score_columns")

    count = len(rows.train)
    if not 2 <= folds <= count // 2:
        raise InputError(f"an audit takes 2 folds or more, with two rows in each; found {folds} for {count} rows")

    learned_rows, plan, _ = plan_fit(rows, settings, run)
    assert isinstance(learned_rows, TrainingRows)
    settings = replace(settings, recipe=replace(settings.recipe, exclusive=plan.recipe.exclusive))  # for every fold

    judge = _from_one_fit if _is_one_fit_enough(rows, plan) else _from_a_fit_for_each_fold
    suspects = find_suspects(
        judge(learned_rows, settings, run, plan, folds), rows.target, plan.hierarchy, bool(plan.recipe.exclusive)
    )
    return _described(suspects, rows.train, rows.hierarchy).sort_values("score", ascending=False, kind="stable")


def _is_one_fit_enough(rows: TrainingRows, plan: Plan) -> bool:
    """Scorers learn fold by fold in any fit, but all their held-out scores must then lie in memory together."""
    entries = rows.count * (1 if getattr(plan, "is_large", False) else len(rows.hierarchy))
    has_one_network = isinstance(plan, NetworkPlan) or getattr(plan, "tries_tuning", False)
    return not (has_one_network or rows.val) and rows.count <= ROWS_IN_ONE_FIT and entries <= ENTRIES_IN_ONE_FIT


def _from_one_fit(rows: TrainingRows, settings: Settings, run: Run, plan: Plan, folds: int) -> Iterator[Judged]:
    with _without_notices():
        learned = learn(replace(rows, audit_folds=folds), settings, run)

    numbers = [number for batch in learned.held_out for number in batch.inputs.row.tolist()]
    if len(numbers) < rows.count:
        raise InputError("an audit needs labelled rows in at least two groups, so that one can judge the other")
    yield np.array(numbers), PredictedRows(learned.model, learned.held_out, miss_cost=1.0, rule="hirom")


def _from_a_fit_for_each_fold(
    rows: TrainingRows, settings: Settings, run: Run, plan: Plan, folds: int
) -> Iterator[Judged]:
    grouped = rows.grouped(fit_inputs(rows, plan, None).parts.simplified())
    grouped.report_groups()
    fold_of = (hold_out(grouped.groups, rows.seed) * folds).astype(int)

    for fold in progress("Auditing", np.unique(fold_of), unit=" folds"):
        held = np.flatnonzero(fold_of == fold)
        with _without_notices():
            model = fit_rows(rows.take(np.flatnonzero(fold_of != fold)), settings, run)
            scored = PredictedRows(model, rows.train.take(held), miss_cost=1.0, rule="hirom")
        yield held, scored


def _described(suspects: pd.DataFrame, rows: Rows, hierarchy: Hierarchy) -> pd.DataFrame:
    def named(column: str, names: tuple[str, ...]) -> list[list[str]]:
        return [[names[label] for label in labels] for labels in suspects[column]]

    table = suspects.assign(**{column: named(column, hierarchy.names) for column in NAMES_OF})
    table.insert(0, "id", rows.ids)
    if hierarchy.has_titles:
        table = table.assign(**{name: named(column, hierarchy.titles) for column, name in NAMES_OF.items()})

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

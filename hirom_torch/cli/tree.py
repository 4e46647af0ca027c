"""`hirom tree`."""

import json
import warnings
from argparse import Namespace
from pathlib import Path

from .._util.progress import log
from ..data.cells import require_column
from ..data.hierarchies import read_hierarchy
from ..errors import InputError, some
from ..inputs.reading.files import read_data
from ..pages.page import check_report_name
from ..penalty_trees.problems import GuessedPresence, label_problem, read_problem
from ..penalty_trees.report import measures, recommendation, summary, write_report
from ..penalty_trees.sweep import PENALTIES, penalty_sweep
from .shared import print_findings, read_options

PASSED_ON = "penalised criterion minsplit minbucket maxdepth maxsurrogate cp positive folds max_error coverage seed"


def run(options: Namespace) -> None:
    out = options.out or (None if options.json else "report.html")
    if out:
        check_report_name(out)

    if options.target:
        X, y = read_problem(options.file, options.target, options.predictors, read_options(options))
    else:
        hierarchy = read_hierarchy(options.hierarchy) if options.hierarchy else None
        X, y = label_problem(read_data(options.file, read_options(options)), options.label, hierarchy)
        X = X[[require_column(name, list(X), options.file) for name in options.predictors or X]]

    penalties = PENALTIES if options.penalties is None else [int(p) if p.is_integer() else p for p in options.penalties]
    try:
        with warnings.catch_warnings(action="error", category=GuessedPresence):
            sweep = penalty_sweep(X, y, penalties, **{name: getattr(options, name) for name in PASSED_ON.split()})
    except GuessedPresence:
        raise InputError(f"which of {some(sorted(set(y)))} means presence? Say so with --positive") from None

    if out:
        write_report(sweep, out, f"Which penalty? {y.name} in {Path(options.file).name}", options.compare or ())

    if options.json:
        print(json.dumps(sweep.to_dict()))
    else:
        meanings = (f"{name}: {meaning}" for name, meaning in measures(sweep).items())
        print_findings([*recommendation(sweep), "", *meanings], summary(sweep))

    if out:
        log.info("\nWrote %s", out)

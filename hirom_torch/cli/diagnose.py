"""`hirom diagnose`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .._util.files import PathLike
from .._util.progress import log
from ..diagnostics.diagnosis import MISS_COSTS, Diagnosis, diagnose
from ..diagnostics.report import decision, recommendation, summary
from ..evaluation.scoring import Labelled
from ..model import HierarchicalClassifier
from ..pages.page import check_report_name
from .shared import files, labelled_rows, open_model, print_findings


def run(options: Namespace) -> None:
    model = open_model(options.model, options.backbone, options.device)
    source = ", ".join(Path(path).name for path in files(options))
    diagnose_by_options(model, labelled_rows(options, model), options, options.model, options.out, source)


def diagnose_by_options(
    model: HierarchicalClassifier, rows: Labelled, options: Any, folder: str, report: PathLike, source: str
) -> None:
    check_report_name(report)
    diagnosis = diagnose(
        model,
        rows,
        mean_labels=options.mean_labels,
        miss_rate=options.miss_rate,
        precision=options.precision,
        confidence=options.confidence,
        miss_costs=options.miss_costs or MISS_COSTS,
        examples=options.rows,
        batch_size=getattr(options, "batch_size", None),
    )
    diagnosis.write_report(report, f"{Path(folder).resolve().name} on {source}")

    if options.json:
        _print_json(diagnosis)
    else:
        print_findings([*decision(diagnosis), "", *recommendation(diagnosis)], summary(diagnosis))
    log.info("\nWrote %s", report)

    if options.save:
        _save(diagnosis, model, folder)


def _print_json(diagnosis: Diagnosis) -> None:
    found = {
        "miss_cost": diagnosis.miss_cost,
        "goal": diagnosis.goal[0],
        "rows": diagnosis.all_rows,
        "seen_rows": diagnosis.seen_rows,
        "rule": diagnosis.rule,
        "acceptance": asdict(diagnosis.acceptance),
        "exact_match": diagnosis.coverage["precision"].iloc[-1],
        "rules": diagnosis.rules.replace(float("nan"), None).to_dict("records"),
    }
    print(json.dumps(found, indent=2))


def _save(diagnosis: Diagnosis, model: HierarchicalClassifier, folder: str) -> None:
    if diagnosis.goal[0] == "precision":
        model.acceptance = diagnosis.acceptance
        model.save(folder)
        log.info("With %s, predict now adds accepted and safe_label", folder)
    else:
        model.rule = diagnosis.rule
        model.settings["goal"] = dict([diagnosis.goal])
        model.miss_cost = model.miss_costs["chosen"] = diagnosis.miss_cost
        model.save(folder)
        log.info("The default miss cost of %s is now %.4g", folder, model.miss_cost)

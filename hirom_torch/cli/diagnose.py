"""`hirom diagnose`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from .._util.progress import log
from ..diagnostics.diagnosis import MISS_COSTS, Diagnosis, diagnose
from ..diagnostics.report import decision, recommendation, summary, write_report
from ..model import HierarchicalClassifier
from .shared import check_report_name, files, labelled_rows, open_model, print_findings


def run(options: Namespace) -> None:
    check_report_name(options.out)
    model = open_model(options.model, options.backbone, options.device)
    sources = files(options)

    diagnosis = diagnose(
        model,
        labelled_rows(options, model),
        mean_labels=options.mean_labels,
        miss_rate=options.miss_rate,
        precision=options.precision,
        confidence=options.confidence,
        miss_costs=options.miss_costs or MISS_COSTS,
        examples=options.rows,
        batch_size=options.batch_size,
    )
    title = f"{Path(options.model).resolve().name} on {', '.join(Path(source).name for source in sources)}"
    write_report(diagnosis, options.out, title)

    if options.json:
        _print_json(diagnosis)
    else:
        print_findings([*decision(diagnosis), "", *recommendation(diagnosis)], summary(diagnosis))
    log.info("\nWrote %s", options.out)

    if options.save:
        _save(diagnosis, model, options.model)


def _print_json(diagnosis: Diagnosis) -> None:
    found = {
        "miss_cost": diagnosis.miss_cost,
        "goal": diagnosis.goal[0],
        "rows": diagnosis.all_rows,
        "seen_rows": diagnosis.seen_rows,
        "rule": diagnosis.rule,
        "acceptance": asdict(diagnosis.acceptance) if diagnosis.acceptance else None,
        "rules": diagnosis.rules.to_dict("records"),
    }
    print(json.dumps(found, indent=2))


def _save(diagnosis: Diagnosis, model: HierarchicalClassifier, folder: str) -> None:
    model.rule = diagnosis.rule
    if diagnosis.goal[0] == "precision":
        model.acceptance = diagnosis.acceptance
        model.save(folder)
        log.info("With %s, predict now adds accepted and safe_label", folder)
    else:
        model.miss_cost = model.miss_costs["chosen"] = diagnosis.miss_cost
        model.save(folder)
        log.info("The default miss cost of %s is now %.4g", folder, model.miss_cost)

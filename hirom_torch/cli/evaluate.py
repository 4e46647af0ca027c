"""`hirom evaluate`."""

import json
from argparse import Namespace
from typing import Any

from ..errors import some
from ..evaluation.ranking import DISTANCE_RANKS
from ..evaluation.scores import evaluate
from ..model import HierarchicalClassifier
from .shared import decoding_options, labelled_rows, open_model, print_table

SHOWN = {
    "micro_ap": "micro average precision",
    "hmc_loss": "HMC-loss",
    "false_negative_cost": "  from misses",
    "false_positive_cost": "  from false alarms",
    "confusion_cost": "  from confusions",
    "risk": "  as predicted (risk)",
    "balanced_hmc_loss": "HMC-loss at the balanced miss cost",
    "micro_f1": "micro-F1",
    "precision": "  precision",
    "recall": "  recall",
    "macro_f1": "macro-F1",
    "written_f1": "F1 of the labels as written",
    "fmax": "Fmax",
    "exact_match": "rows exactly right",
    "labels_per_row": "labels per row",
    "calibration_error": "calibration error",
}
RANKING = {
    "accuracy": "accuracy of the first",
    "confidence": "  as predicted (confidence)",
    "precision_at_5": "precision at 5",
    "ndcg_at_5": "nDCG at 5",
    "ndcg_at_20": "nDCG at 20",
    "mrr": "mean reciprocal rank",
    "mistake_severity": "mistake severity",
    **{f"distance_at_{k}": f"distance at {k}" for k in DISTANCE_RANKS},
}
BY_LEVEL = {"accuracy": "accuracy", "macro_f1": "macro-F1", "micro_ap": "average precision"}
TITLES = SHOWN | RANKING


def run(options: Namespace) -> None:
    model = open_model(options.model, options.backbone, options.device)
    scores = scores_by_options(model, labelled_rows(options, model), options)

    if options.json:
        print(json.dumps(scores, indent=2))
        return
    miss_cost = "per label" if scores["miss_cost"] is None else f"{scores['miss_cost']:.4g}"
    print(f"{scores['rows']:,} rows, rule {scores['rule']}, miss cost {miss_cost}")
    blind = scores["baseline"] or {}
    for heading, titles in [("", SHOWN), ("The ranked labels", RANKING)]:
        lines = [[title, scores[key], blind.get(key)] for key, title in titles.items() if scores.get(key) is not None]
        if lines:
            print()
            print_table([heading, "model", "feature-blind baseline"], lines)
    _print_levels(scores["by_level"], blind.get("by_level") or [{}] * len(scores["by_level"]))

    if scores["ranked_rows"] < scores["rows"]:
        print(
            f"\nThe ranked labels are scored on {scores['ranked_rows']:,} rows. The others' labels are not all known."
        )
    if scores["seen_rows"]:
        print(f"\nLeft out as rows that the model saw: {scores['seen_rows']:,}")
    if scores["ignored_in_micro_ap"]:
        print(f"\nLeft out of average precision: {some(scores['ignored_in_micro_ap'])}")
    if scores["unknown_labels"]:
        print(
            f"\nLabels unknown to the model: {scores['unknown_labels']:,}, used {scores['unknown_label_uses']:,} "
            "times. Their known ancestors count."
        )


def scores_by_options(model: HierarchicalClassifier, rows: Any, options: Any) -> dict[str, Any]:
    scoring = {"ignore": options.ignore_labels, "include_seen": bool(options.include_seen)}
    batch_size = getattr(options, "batch_size", None)
    return evaluate(model, rows, **decoding_options(options, model), **scoring, batch_size=batch_size)


def _print_levels(levels: list[dict[str, Any]], blind: list[dict[str, Any]]) -> None:
    header = ["", *(part for title in BY_LEVEL.values() for part in (title, "blind"))]
    lines = [
        [f"at level {own['level']}", *(side.get(key) for key in BY_LEVEL for side in (own, other))]
        for own, other in zip(levels, blind)
    ]
    print()
    print_table(header, lines)

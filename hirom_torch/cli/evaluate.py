"""`hirom evaluate`."""

import json
from argparse import Namespace
from typing import Any

from ..errors import some
from ..evaluation.scores import evaluate
from ..model import HierarchicalClassifier
from .shared import decoding_options, labelled_rows, open_model, print_table

SHOWN = {
    "micro_ap": "micro average precision",
    "hmc_loss": "HMC-loss",
    "false_negative_cost": "  from misses",
    "false_positive_cost": "  from false alarms",
    "risk": "  as predicted (risk)",
    "micro_f1": "micro-F1",
    "precision": "  precision",
    "recall": "  recall",
    "macro_f1": "macro-F1",
    "fmax": "Fmax",
    "exact_match": "rows exactly right",
    "labels_per_row": "labels per row",
    "calibration_error": "calibration error",
}
RANKING = {
    "precision_at_5": "precision at 5",
    "ndcg_at_5": "nDCG at 5",
    "ndcg_at_20": "nDCG at 20",
    "mrr": "mean reciprocal rank",
}


def run(options: Namespace) -> None:
    model = open_model(options.model, options.backbone, options.device)
    scores = scores_by_options(model, labelled_rows(options, model), options)

    if options.json:
        print(json.dumps(scores, indent=2))
        return
    miss_cost = "per label" if scores["miss_cost"] is None else f"{scores['miss_cost']:.4g}"
    print(f"{scores['rows']:,} rows, rule {scores['rule']}, miss cost {miss_cost}\n")
    baseline = scores["baseline"] or {}
    print_table(["", "model", "feature-blind baseline"], [[t, scores[k], baseline.get(k)] for k, t in SHOWN.items()])
    _print_ranking(scores, baseline)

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


def _print_ranking(scores: dict[str, Any], baseline: dict[str, Any]) -> None:
    rows = [["accuracy of the first", scores["accuracy"], baseline.get("accuracy")]]
    rows.append(["  as predicted (confidence)", scores["confidence"], None])
    blind = {level["level"]: level["accuracy"] for level in baseline.get("by_level", [])}
    rows += [
        [f"  at level {level['level']}", level["accuracy"], blind.get(level["level"])] for level in scores["by_level"]
    ]

    rows += [[title, scores[key], baseline.get(key)] for key, title in RANKING.items()]
    print()
    print_table(["The ranked labels", "model", "feature-blind baseline"], rows)

"""`hirom fit`."""

import pickle
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace

from .. import storage
from .._util.processes import is_first_process
from .._util.progress import log
from ..errors import InputError, three_digits
from ..fit_sequence import fit_own_data, fit_rows
from ..fitting.arguments import read_arguments
from ..inputs.fit_rows import FEWEST_UNSEEN, TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import NETWORK_OPTIONS, Recipe, Run
from ..storage.folder import LAST, find_checkpoint, locked_for_fit
from .fit_options import Parsed, parse
from .shared import as_option, importing_from_here, print_table

NOTABLE_GAP = 0.03  # of accuracy


@importing_from_here()
def run(arguments: list[str]) -> None:
    parsed = parse("fit", arguments[1:])
    options = parsed.options
    if parsed.has_own_data and options.init_from:
        raise InputError("init_from takes rows from files; with a DataModule, go on from a checkpoint by ckpt_path")

    with locked_for_fit(options.out):
        out = None if parsed.trainer.get("fast_dev_run") else storage.check_writable(options.out)
        if checkpoint := checkpoint_of(options):
            log.info("Resuming from %s", checkpoint)

        steering = (options.get("optimizer"), options.get("lr_scheduler"), checkpoint, options.checkpoint_seconds)
        fit_run = Run(out, parsed.trainer, *steering, on_trainer=partial(_save_config, parsed) if out else None)
        if parsed.has_own_data:
            recipe = Recipe(**options.model.as_dict())
            model = fit_own_data(options.data, options.hierarchy, recipe, fit_run, int(options.seed_everything))
        else:
            rows, recipe, earlier = read_rows(options)
            model = fit_rows(rows, recipe, fit_run, earlier)

    if out is None:
        log.info("That was a fast_dev_run, so nothing was written.")
    elif is_first_process():
        _print_result(model, out, parsed.config.model.backbone)


def read_rows(options: Namespace) -> tuple[TrainingRows, Recipe, HierarchicalClassifier | None]:
    given = options.data.as_dict() | options.model.as_dict() | {"init_from": options.get("init_from")}
    rows, recipe, earlier = read_arguments(given.pop("train"), None, given)
    return replace(rows, seed=int(options.seed_everything)), recipe, earlier


def checkpoint_of(options: Namespace) -> Path | None:
    out = Path(options.out)
    if not (options.ckpt_path or options.resume):
        return None

    path = Path(options.ckpt_path or "last")
    if path in (Path("last"), out / LAST):
        found = find_checkpoint(out)
        is_finished = (out / storage.MANIFEST).exists()  # a finished fit has removed its checkpoint
        if found is None and (not options.ckpt_path or (is_finished and not (out / LAST).exists())):
            return None
        path = found or out / LAST

    try:
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
    except (OSError, RuntimeError, KeyError, TypeError, pickle.UnpicklingError):
        raise InputError(f"the checkpoint {path} is missing or damaged") from None
    return path


def _save_config(parsed: Parsed, trainer: Any, recipe: Recipe) -> None:
    """With the settings that the fit chose, where none were given."""
    from lightning.pytorch.cli import SaveConfigCallback

    config = parsed.config.clone()
    for name in (*NETWORK_OPTIONS, "backbone_lr"):
        config.model[name] = getattr(recipe, name)
    if trainer.logger:
        trainer.callbacks.append(SaveConfigCallback(parsed.parser, config, overwrite=True))


def _print_result(model: HierarchicalClassifier, out: Path, backbone: Any) -> None:
    scores = model.settings.get("validation")
    if scores and (alone := model.settings.get("scorer_accuracy")):
        kept = model.settings["scorers"]
        table = [[name, f"{accuracy:.3f}", "kept" if name in kept else "dropped"] for name, accuracy in alone.items()]
        accuracies = [scores["precision_at_1"], scores.get("twin_precision_at_1", 0)]
        together = np.average(accuracies, weights=[scores["rows"], scores.get("twin_rows", 0)])
        print_table(["Scorer", "Held-out accuracy", ""], [*table, ["together", f"{together:.3f}", ""]])
        print()

    costs = ", ".join(f"{name} {three_digits(value)}" for name, value in model.miss_costs.items())
    print(f"Saved the model in {out}. Its miss cost is {three_digits(model.miss_cost)} ({costs}).")
    own = ["--backbone", as_option(backbone.as_dict())] if isinstance(backbone, Namespace) else []
    print("Next:", shlex.join(["hirom", "predict", str(out), "FILE", "--out", "predictions.csv", *own]))
    if scores is None:
        print("No rows were held out, so there is no validation score.")
        return

    has_twins = scores.get("twin_rows", 0) >= FEWEST_UNSEEN
    if has_twins and abs(scores["twin_precision_at_1"] - scores["precision_at_1"]) > NOTABLE_GAP:
        print(
            f"On {scores['twin_rows']:,} held-out rows that have a near copy in training, the accuracy is "
            f"{scores['twin_precision_at_1']:.3f}. The next line is for rows that have none."
        )
    print(
        f"Accuracy on {scores['rows']:,} held-out rows: {scores['precision_at_1']:.3f} "
        f"(feature-blind baseline: {scores['blind_precision_at_1']:.3f}). "
        f"Micro average precision: {scores['micro_ap']:.3f} ({scores['blind_micro_ap']:.3f})."
    )

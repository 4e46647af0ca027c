"""`hirom fit`."""

import pickle
import shlex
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
from ..fit_sequence import fit_rows, once_among_processes
from ..model import HierarchicalClassifier
from ..recipe import NETWORK_OPTIONS, Run
from ..storage.folder import LAST, find_checkpoint, locked_for_fit
from .fit_options import BESIDE_A_DATA_MODULE, Parsed, parse
from .shared import as_option, importing_from_here, print_table


@importing_from_here()
def run(arguments: list[str]) -> None:
    parsed = parse("fit", arguments[1:])
    options = parsed.options
    with locked_for_fit(options.out):
        out = None if parsed.trainer.get("fast_dev_run") else storage.check_writable(options.out)
        if checkpoint := checkpoint_of(options):
            log.info("Resuming from %s", checkpoint)
        elif options.resume or options.ckpt_path:
            log.info("There is no checkpoint, so the fit starts from the beginning.")

        fit_run = Run(
            out=out,
            trainer=parsed.trainer,
            optimizer=options.get("optimizer"),
            lr_scheduler=options.get("lr_scheduler"),
            checkpoint=checkpoint,
            checkpoint_seconds=options.checkpoint_seconds,
            on_trainer=partial(_save_config, parsed) if out else None,
        )
        model = once_among_processes(fit_rows, *arguments_of(options), fit_run, options.seed_everything)

    if out is None:
        log.info("That was a fast_dev_run, so nothing was written.")
    elif is_first_process():
        _print_result(model, out, _next_command(parsed, arguments[1:]))


def arguments_of(options: Namespace) -> tuple[Any, None, dict[str, Any]]:
    """Those of `hr.fit`: files or the DataModule that the options have built, no labels beside them, and the rest."""
    given = options.model.as_dict() | {name: options.get(name) for name in ("init_from", *BESIDE_A_DATA_MODULE)}
    given |= options.data.as_dict() if isinstance(options.data, Namespace) else {"train": options.data}
    return given.pop("train"), None, given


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


def _save_config(parsed: Parsed, trainer: Any, used: dict[str, Any]) -> None:
    """With the settings that the fit chose, where none were given."""
    from lightning.pytorch.cli import SaveConfigCallback

    config = parsed.config.clone()
    left_to_trainer = {"epochs"} if "max_epochs" in parsed.trainer else set()  # so that a later run can raise it
    for name in used.keys() & {*NETWORK_OPTIONS, "backbone_lr"} - left_to_trainer:
        config.model[name] = used[name]
    if trainer.logger:
        trainer.callbacks.append(SaveConfigCallback(parsed.parser, config, overwrite=True))


def _next_command(parsed: Parsed, arguments: list[str]) -> list[str]:
    """A DataModule gives the rows to label too, so `predict` then takes the options of the fit."""
    if parsed.has_own_data:
        finished_model = ["--ckpt_path", "null"] if parsed.options.ckpt_path else []
        return ["hirom", "predict", *arguments, *finished_model, "--predictions", "predictions.csv"]

    backbone = parsed.config.model.backbone
    own = ["--backbone", as_option(backbone.as_dict())] if isinstance(backbone, Namespace) else []
    return ["hirom", "predict", parsed.options.out, "FILE", "--out", "predictions.csv", *own]


def _print_result(model: HierarchicalClassifier, out: Path, next_command: list[str]) -> None:
    scores = model.settings.get("validation") or {}
    twin_rows, twin_accuracy = scores.get("twin_rows", 0), scores.get("twin_precision_at_1", 0)
    if "precision_at_1" in scores and (alone := model.settings.get("scorer_accuracy")):
        kept = model.settings["scorers"]
        table = [[name, f"{accuracy:.3f}", "kept" if name in kept else "dropped"] for name, accuracy in alone.items()]
        together = np.average([scores["precision_at_1"], twin_accuracy], weights=[scores["rows"], twin_rows])
        heading = f"Accuracy on all {scores['rows'] + twin_rows:,} held-out rows"
        print_table(["Scorer", heading, ""], [*table, ["together", f"{together:.3f}", ""]])
        print()
    if twin_rows:
        print(
            f"On the {twin_rows:,} held-out rows that have a near copy in training, the accuracy is "
            f"{twin_accuracy:.3f}. The last line leaves them out, and is what to expect on new rows."
        )

    costs = ", ".join(f"{name} {three_digits(value)}" for name, value in model.miss_costs.items())
    print(f"Saved the model in {out}. Its miss cost is {three_digits(model.miss_cost)} ({costs}).")
    print("Next:", shlex.join(next_command))
    if not scores:
        print("No rows were held out, so there is no validation score.")
        return

    ranking = f"Micro average precision: {scores['micro_ap']:.3f} ({scores['blind_micro_ap']:.3f})."
    if "precision_at_1" not in scores:
        print(f"All held-out rows are coarse, so there is no accuracy. {ranking}")
        return
    print(
        f"Accuracy on {scores['rows']:,} held-out rows: {scores['precision_at_1']:.3f} "
        f"(feature-blind baseline: {scores['blind_precision_at_1']:.3f}). {ranking}"
    )

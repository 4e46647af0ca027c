"""`fit`, `validate` and `test` on LightningCLI."""

import os
import pickle
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import (
    LightningArgumentParser,
    LightningCLI,
    LRSchedulerCallable,
    OptimizerCallable,
    SaveConfigCallback,
)

from .. import storage
from .._util.processes import is_first_process
from .._util.progress import log
from ..data.targets import encode_targets
from ..errors import InputError, usage_error
from ..evaluation.seen import without_seen
from ..fitting.arguments import read_arguments
from ..fitting.choosing import device_of
from ..fitting.steps import fit_rows
from ..inputs.reading.training_rows import read_training_rows
from ..inputs.training_rows import TrainingRows
from ..model import HierarchicalClassifier, load
from ..recipe import CHECKPOINT_SECONDS, Recipe, Run
from ..scorers import Scorers
from ..storage.claiming import LAST, claimed, find_checkpoint
from ..training import DataModule, Task, checkpoints
from ..training.running import make_trainer
from ..training.splits import Splits
from ..training.trainer import given_options, placement, quiet_lightning
from .shared import print_table


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise usage_error(message, self._option_string_actions)


class TrainingCLI(LightningCLI):
    """Parses as Lightning does. The fit then decides whether it needs a Trainer."""

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        offered = LightningCLI.subcommands()
        return {name: offered[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.add_class_arguments(Recipe, "model", instantiate=False)
        parser.add_function_arguments(read_training_rows, "data")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--out", type=str, required=True, help="The model folder. Logs and a checkpoint go below it."
        )
        parser.add_argument(
            "--resume",
            type=bool,
            default=False,
            nargs="?",
            const=True,
            help="Go on from the checkpoint under --out, if there is one.",
        )
        parser.add_argument(
            "--checkpoint_seconds", type=float, default=CHECKPOINT_SECONDS, help="The least time between checkpoints."
        )
        parser.add_argument("--init_from", type=str | None, help="An earlier model to start from.")
        parser.add_argument("--optimizer", type=OptimizerCallable | None, help="In place of AdamW and its schedule.")
        parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None, help="It takes a step each epoch.")
        parser.set_defaults({"trainer.check_val_every_n_epoch": None})

    def instantiate_classes(self) -> None:
        self.options = self.parser.instantiate_classes(self.config)[self.subcommand]
        self.out = Path(self.options.out)

    def fit(self, **_: Any) -> None:
        with claimed(self.out):
            run = self._run()
            if run.checkpoint:
                log.info("Resuming from %s", run.checkpoint)

            rows, recipe, earlier = self._read()
            model = fit_rows(rows, recipe, run, earlier)

        if run.out is None:
            log.info("That was a fast_dev_run, so nothing was written.")
        elif is_first_process():
            _print_result(model, self.out)

    def validate(self, verbose: bool = True, **_: Any) -> None:
        rows, recipe, _earlier = self._read()
        model = self._model(rows, recipe)
        if rows.val:
            val: Any = without_seen(model, rows.val, counts_calibration=False)[0]
            rows = replace(rows, val=val, val_target=encode_targets(val, rows.hierarchy, strict=False).closed)
        if rows.val or not isinstance(model.backbone, Scorers):
            self._score("validate", model, rows, verbose)
            return

        # Scorers go on to learn from the rows that they held out, so only the fit's own scores are honest.
        scores = model.settings.get("validation")
        if scores is None:
            raise InputError("this model's fit held out no rows; name some with --data.val FILE")
        print_table(["Out of fold", ""], [[f"val_{name}", value] for name, value in scores.items()])

    def test(self, verbose: bool = True, **_: Any) -> None:
        rows, recipe, _earlier = self._read()
        self._score("test", self._model(rows, recipe), rows, verbose)

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, subcommand)(verbose=self.options.get("verbose", True))

    def _read(self) -> tuple[TrainingRows, Recipe, HierarchicalClassifier | None]:
        given = self.options.data.as_dict() | self.options.model.as_dict() | {"init_from": self.options.init_from}
        rows, recipe, earlier = read_arguments(given.pop("train"), None, None, given)
        return replace(rows, seed=int(os.environ.get("PL_GLOBAL_SEED", 0))), recipe, earlier

    def _run(self) -> Run:
        options = self.options
        trainer = given_options(dict(vars(options.trainer)))
        out = None if trainer.get("fast_dev_run") else storage.check_writable(self.out)

        steering = (options.optimizer, options.lr_scheduler, self._find_checkpoint(), options.checkpoint_seconds)
        return Run(out, trainer, *steering, on_trainer=self._save_config if out else None)

    def _save_config(self, trainer: Any) -> None:
        if trainer.logger:
            config = self.config[self.subcommand]
            trainer.callbacks.append(SaveConfigCallback(self._parser(self.subcommand), config, overwrite=True))

    def _model(self, rows: TrainingRows, recipe: Recipe) -> HierarchicalClassifier:
        """That of the checkpoint, or else the finished one in --out."""
        own = recipe.backbone if isinstance(recipe.backbone, torch.nn.Module) else None
        checkpoint = self._find_checkpoint()
        model = checkpoints.model_in(checkpoints.read(checkpoint, True), own) if checkpoint else load(self.out, own)
        if not model.hierarchy.has_same_labels(rows.hierarchy):
            raise InputError(f"the model in {checkpoint or self.out} has other labels than this data")

        if checkpoint:
            log.info("A checkpoint is not calibrated, and is scored at the miss cost %.3g.", model.miss_cost)
        return model

    def _score(self, stage: str, model: HierarchicalClassifier, rows: TrainingRows, verbose: bool) -> None:
        given = given_options(dict(vars(self.options.trainer)))
        rows = replace(rows, seed=rows.seed if model.provenance.seed is None else model.provenance.seed)
        data = DataModule(_splits=Splits(rows, model, device_of(Run(trainer=given))))

        usual = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(given.get("callbacks"))}
        trainer = make_trainer(usual | given | placement(False, given))
        getattr(trainer, stage)(Task(model), data, verbose=verbose)

    def _find_checkpoint(self) -> Path | None:
        given = self.options.get("ckpt_path")
        if given is None and not self.options.resume:
            return None

        path = Path(given or "last")
        if path in (Path("last"), self.out / LAST):
            found = find_checkpoint(self.out)
            is_finished = (self.out / storage.MANIFEST).exists()  # a finished fit has removed its checkpoint
            if found is None and (given is None or (is_finished and not (self.out / LAST).exists())):
                return None
            path = found or self.out / LAST

        try:
            torch.load(path, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
        except (OSError, RuntimeError, KeyError, TypeError, pickle.UnpicklingError):
            raise InputError(f"the checkpoint {path} is missing or damaged") from None
        return path

    def _parse_ckpt_path(self) -> None:
        """Lightning would take options from the checkpoint here. Ours hold none."""


def run(arguments: list[str]) -> None:
    with quiet_lightning():
        TrainingCLI(
            Task,
            args=arguments,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "hirom"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )


def _print_result(model: HierarchicalClassifier, out: Path) -> None:
    scores = model.settings.get("validation")
    if scores and (alone := model.settings.get("scorer_accuracy")):
        kept = model.settings["scorers"]
        table = [[name, f"{accuracy:.3f}", "kept" if name in kept else "dropped"] for name, accuracy in alone.items()]
        print_table(["Scorer", "Held-out accuracy", ""], [*table, ["together", f"{scores['precision_at_1']:.3f}", ""]])
        print()

    costs = ", ".join(f"{name} {value:.3g}" for name, value in model.miss_costs.items())
    print(f"Saved the model in {out}. Its miss cost is {model.miss_cost:.3g} ({costs}).")
    print(f"Next: hirom predict {shlex.quote(str(out))} FILE --out predictions.csv")
    if scores is None:
        print("No rows were held out, so there is no validation score.")
        return

    print(
        f"Accuracy on {scores['rows']:,} held-out rows: {scores['precision_at_1']:.3f} "
        f"(feature-blind baseline: {scores['blind_precision_at_1']:.3f}). "
        f"Micro average precision: {scores['micro_ap']:.3f} ({scores['blind_micro_ap']:.3f})."
    )

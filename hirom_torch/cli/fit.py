"""`fit`, `validate`, `test` and `predict` on LightningCLI."""

import argparse
import os
import pickle
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import (
    LightningArgumentParser,
    LightningCLI,
    LRSchedulerCallable,
    OptimizerCallable,
    SaveConfigCallback,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from .. import storage
from .._util.processes import is_first_process
from .._util.progress import log
from ..data.targets import encode_targets
from ..data.writers import check_output, write_records
from ..errors import InputError
from ..evaluation.seen import without_seen
from ..fitting.arguments import read_arguments
from ..fitting.choosing import device_of
from ..fitting.steps import fit_own_data, fit_rows
from ..inference.files import predict_file
from ..inputs.reading.training_rows import read_training_rows
from ..inputs.training_rows import FEWEST_UNSEEN, TrainingRows
from ..model import HierarchicalClassifier
from ..recipe import CHECKPOINT_SECONDS, Recipe, Run
from ..scorers import Scorers
from ..storage import load
from ..storage.claiming import LAST, claimed, find_checkpoint
from ..training import DataModule, Task, checkpoints
from ..training.own_data import OwnData
from ..training.running import make_trainer
from ..training.splits import Splits
from ..training.trainer import given_options, placement, quiet_lightning
from .own_code import as_option, importing_from_here
from .parser import PlainParser
from .shared import print_table

PREDICTIONS = "logs/predictions.csv"
NOTABLE_GAP = 0.03  # of accuracy


class Parser(PlainParser, LightningArgumentParser):  # type: ignore[misc]
    """Lightning's options, with our errors."""


class TrainingCLI(LightningCLI):
    """Parses as Lightning does. The fit then decides whether it needs a Trainer."""

    def __init__(self, arguments: list[str]) -> None:
        self.has_own_data = _names_a_data_module(arguments)
        super().__init__(
            Task,
            args=arguments,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": "hirom"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        offered = LightningCLI.subcommands()
        return {name: offered[name] | {"weights_only"} for name in ("fit", "validate", "test", "predict")}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.add_class_arguments(Recipe, "model", instantiate=False)
        if self.has_own_data:
            parser.add_subclass_arguments(pl.LightningDataModule, "data", required=True)
            parser.add_argument("--hierarchy", type=str | None, help="A file. Default: the DataModule's hierarchy.")
        else:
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
        parser.add_argument("--predictions", type=str | None, help=f"What predict writes. Default: OUT/{PREDICTIONS}.")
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

            if self.has_own_data:
                model = fit_own_data(self.options.data, self.options.hierarchy, self._recipe(), run, _seed())
            else:
                rows, recipe, earlier = self._read()
                model = fit_rows(rows, recipe, run, earlier)

        if run.out is None:
            log.info("That was a fast_dev_run, so nothing was written.")
        elif is_first_process():
            _print_result(model, self.out, self.config["fit"].model.backbone)

    def validate(self, verbose: bool = True, **_: Any) -> None:
        if self.has_own_data:
            self._trainer().validate(Task(self._model()), self.options.data, verbose=verbose)
            return

        rows = self._read()[0]
        model = self._model(rows)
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
        if self.has_own_data:
            self._trainer().test(Task(self._model()), self.options.data, verbose=verbose)
        else:
            rows = self._read()[0]
            self._score("test", self._model(rows), rows, verbose)

    def predict(self, **_: Any) -> None:
        """In one process. `torchrun -m hirom_torch predict MODEL FILE` shares a file among several."""
        model = self._model()
        out = Path(self.options.predictions or self.out / PREDICTIONS)
        check_output(out)
        out.parent.mkdir(parents=True, exist_ok=True)

        if self.has_own_data:
            OwnData(self.options.data).require("predict_dataloader", "to predict")
            batches: Any = self._trainer(devices=1).predict(Task(model), self.options.data)
            count = _write_sets(out, batches, model)
        elif source := self.options.data.predict or self.options.data.test:
            count = predict_file(model.to(self._device()), source, out)
        else:
            raise InputError("name the rows to label with --data.predict FILE")
        print(f"Wrote {count:,} rows to {out}")

    def _run_subcommand(self, subcommand: str) -> None:
        getattr(self, subcommand)(verbose=self.options.get("verbose", True))

    def _read(self) -> tuple[TrainingRows, Recipe, HierarchicalClassifier | None]:
        given = self.options.data.as_dict() | self.options.model.as_dict() | {"init_from": self.options.init_from}
        rows, recipe, earlier = read_arguments(given.pop("train"), None, given)
        return replace(rows, seed=_seed()), recipe, earlier

    def _recipe(self) -> Recipe:
        if self.options.init_from:
            raise InputError("init_from takes rows from files; with a DataModule, go on from a checkpoint by ckpt_path")
        return Recipe(**self.options.model.as_dict())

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

    def _model(self, rows: TrainingRows | None = None) -> HierarchicalClassifier:
        """That of the checkpoint, or else the finished one in --out."""
        backbone = self.options.model.backbone
        own = backbone if isinstance(backbone, torch.nn.Module) else None
        checkpoint = self._find_checkpoint()
        model = checkpoints.model_in(checkpoints.read(checkpoint, True), own) if checkpoint else load(self.out, own)
        if rows and not model.hierarchy.has_same_labels(rows.hierarchy):
            raise InputError(f"the model in {checkpoint or self.out} has other labels than this data")

        if checkpoint:
            log.info(
                "A checkpoint decodes at the miss cost %.3g, uncalibrated. The finished model in --out is calibrated "
                "and has a miss cost of its own, so its scores differ.",
                model.miss_cost,
            )
        return model.eval()

    def _score(self, stage: str, model: HierarchicalClassifier, rows: TrainingRows, verbose: bool) -> None:
        rows = replace(rows, seed=rows.seed if model.provenance.seed is None else model.provenance.seed)
        data = DataModule(_splits=Splits(rows, model, self._device()))
        getattr(self._trainer(), stage)(Task(model), data, verbose=verbose)

    def _device(self) -> torch.device:
        return device_of(Run(trainer=given_options(dict(vars(self.options.trainer)))))

    def _trainer(self, **fixed: Any) -> pl.Trainer:
        given = given_options(dict(vars(self.options.trainer))) | fixed
        usual = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(given.get("callbacks"))}
        return make_trainer(usual | given | placement(False, given))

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
    with quiet_lightning(), importing_from_here():
        try:
            TrainingCLI(arguments)
        except MisconfigurationException as error:
            raise InputError(str(error)) from None


def _names_a_data_module(arguments: list[str]) -> bool:
    """The parser has other options then, so this must be known before it is built."""
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    scout.add_argument("-c", "--config", action="append", default=[])
    scout.add_argument("--data", "--data.class_path")
    try:
        found = scout.parse_known_args(arguments)[0]
        sections = [yaml.safe_load(Path(path).read_bytes()).get("data") for path in found.config]
        if found.data:
            sections.append(yaml.safe_load(Path(found.data).read_bytes() if os.path.isfile(found.data) else found.data))
    except (argparse.ArgumentError, OSError, yaml.YAMLError, AttributeError):  # the real parser will say what is wrong
        return False
    return any(isinstance(section, str) or "class_path" in (section or ()) for section in sections)


def _seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _write_sets(out: Path, batches: list[Any], model: HierarchicalClassifier) -> int:
    """Several loaders give a list of batches each."""
    sets = torch.cat([batch for part in batches for batch in (part if isinstance(part, list) else [part])]).cpu()
    answers = model.hierarchy.names_of(sets, most_specific=True)

    records = ({"id": str(number), "labels": labels} for number, labels in enumerate(answers, 1))
    write_records(out, records, {"id": str, "labels": list[str]}, "|")
    return len(answers)


def _print_result(model: HierarchicalClassifier, out: Path, backbone: Any) -> None:
    scores = model.settings.get("validation")
    if scores and (alone := model.settings.get("scorer_accuracy")):
        kept = model.settings["scorers"]
        table = [[name, f"{accuracy:.3f}", "kept" if name in kept else "dropped"] for name, accuracy in alone.items()]
        print_table(["Scorer", "Held-out accuracy", ""], [*table, ["together", f"{scores['precision_at_1']:.3f}", ""]])
        print()

    costs = ", ".join(f"{name} {value:.3g}" for name, value in model.miss_costs.items())
    print(f"Saved the model in {out}. Its miss cost is {model.miss_cost:.3g} ({costs}).")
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

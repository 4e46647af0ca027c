"""LightningCLI, for commands that name a Trainer's options, an optimizer or a DataModule."""

import argparse
import os
from pathlib import Path

import lightning.pytorch as pl
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ..errors import InputError
from ..inputs.reading.training_rows import read_training_rows
from ..training import Task
from ..training.running import quiet_lightning
from .fit_options import Parsed, add_options
from .parser import PlainParser

UNSAID = {"devices": "auto", "max_steps": -1, "num_nodes": 1}  # the Trainer's defaults that are not None


class Parser(PlainParser, LightningArgumentParser):  # type: ignore[misc]
    """With our errors."""


class TrainingCLI(LightningCLI):
    """It builds what the options name. The fit builds the model from the rows, and a Trainer if it needs one."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        self.has_own_data = _names_a_data_module(arguments)
        super().__init__(
            Task,
            args=arguments,
            run=False,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": f"hirom {command}"},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(pl.Trainer, "trainer")
        parser.set_defaults({"trainer.check_val_every_n_epoch": None})
        if self.has_own_data:
            parser.add_subclass_arguments(pl.LightningDataModule, "data", required=True)
            parser.add_argument("--hierarchy", type=str | None, help="A file. Default: the DataModule's hierarchy.")
        else:
            parser.add_function_arguments(read_training_rows, "data")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_options(parser, self.command)
        parser.add_argument("--optimizer", type=OptimizerCallable | None, help="In place of AdamW and its schedule.")
        parser.add_argument("--lr_scheduler", type=LRSchedulerCallable | None, help="It takes a step each epoch.")

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate(self.config)


def parse_with_lightning(command: str, arguments: list[str]) -> Parsed:
    try:
        with quiet_lightning():
            cli = TrainingCLI(command, arguments)
    except MisconfigurationException as error:
        raise InputError(str(error)) from None

    options = vars(cli.config_init.trainer).items()
    given = {name: value for name, value in options if value is not None and value != UNSAID.get(name)}
    return Parsed(cli.parser, cli.config, cli.config_init, given, cli.has_own_data)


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

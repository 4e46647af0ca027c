"""LightningCLI, for commands that name a Trainer's options, an optimizer or a DataModule."""

import inspect
from collections.abc import Callable

import lightning.pytorch as pl
from lightning.pytorch.cli import (
    LightningArgumentParser,
    LightningCLI,
    LRSchedulerCallable,
    OptimizerCallable,
    ReduceLROnPlateau,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.optim import Optimizer

from ..errors import InputError
from ..inputs.reading.training_rows import read_training_rows
from ..training import Task
from ..training.running import quiet_lightning
from .fit_options import Parsed, add_options
from .parser import PlainParser

Plateau = Callable[[Optimizer], ReduceLROnPlateau]  # first, since PyTorch's class has the same name
UNSAID = {name: argument.default for name, argument in inspect.signature(pl.Trainer).parameters.items()}
UNSAID["check_val_every_n_epoch"] = None  # the fit chooses it, so Lightning's 1 counts as said


class Parser(PlainParser, LightningArgumentParser):  # type: ignore[misc]
    """With our errors."""


class TrainingCLI(LightningCLI):
    """It builds what the options name. The fit builds the model from the rows, and a Trainer if it needs one."""

    def __init__(self, command: str, arguments: list[str], has_own_data: bool) -> None:
        self.command = command
        self.has_own_data = has_own_data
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
            parser.add_argument("--unknown_below", type=bool | None, help="Whether inner labels are coarse ones.")
            parser.add_argument("--label_map", type=str | None, help="With init_from, a table of old and new labels.")
        else:
            parser.add_function_arguments(read_training_rows, "data")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add_options(parser, self.command)
        parser.add_argument("--optimizer", type=OptimizerCallable | None, help="In place of AdamW and its schedule.")
        parser.add_argument(
            "--lr_scheduler",
            type=Plateau | LRSchedulerCallable | None,
            help="In place of the warm-up and decay. See model.lr_interval.",
        )

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate(self.config)


def parse_with_lightning(command: str, arguments: list[str], has_own_data: bool) -> Parsed:
    try:
        with quiet_lightning():
            cli = TrainingCLI(command, arguments, has_own_data)
    except MisconfigurationException as error:
        raise InputError(str(error)) from None

    options = vars(cli.config_init.trainer).items()
    given = {name: value for name, value in options if value is not None and value != UNSAID.get(name)}
    return Parsed(cli.parser, cli.config, cli.config_init, given, cli.has_own_data)

"""The options of `fit`, `validate`, `test`, `predict` and `audit`. Lightning is loaded only where they need it."""

import argparse
from typing import Any, NamedTuple

import torch
from jsonargparse import ArgumentParser, Namespace

from ..errors import InputError
from ..inputs.reading.training_rows import read_training_rows
from ..recipe import CHECKPOINT_SECONDS, Recipe
from .parser import PlainParser, add_scoring

PREDICTIONS = "logs/predictions.csv"


class Parser(PlainParser, ArgumentParser):  # type: ignore[misc]
    """With our errors."""


class Parsed(NamedTuple):
    """`config` is as it was given, and `options` has its classes built. `trainer` has what was said of the Trainer."""

    parser: Any
    config: Namespace
    options: Namespace
    trainer: dict[str, Any]
    has_own_data: bool = False


def parse(command: str, arguments: list[str]) -> Parsed:
    parser = plain_parser(command, add_help=False, print_config=None)
    add_options(parser, command)
    try:
        config = parser.parse_args(arguments)
    except (InputError, argparse.ArgumentError):
        from .lightning_cli import parse_with_lightning

        return parse_with_lightning(command, arguments)

    torch.manual_seed(config.seed_everything)
    return Parsed(parser, config, parser.instantiate(config), {})


def plain_parser(command: str, **options: Any) -> Parser:
    parser = Parser(prog=f"hirom {command}", **options)
    parser.add_argument("-c", "--config", action="config", help="A YAML file with these options.")
    parser.add_argument("--seed_everything", type=int, default=0, help="For every random choice.")
    parser.add_function_arguments(read_training_rows, "data")
    return parser


def add_options(parser: Any, command: str) -> None:
    """All but the data, the Trainer and its optimizer."""
    parser.add_class_arguments(Recipe, "model", instantiate=False)
    parser.add_argument("--out", type=str, required=True, help="The model folder. Logs and a checkpoint go below it.")
    parser.add_argument("--init_from", type=str | None, help="An earlier model to start from.")
    parser.add_argument("--predictions", type=str | None, help=f"What predict writes. Default: OUT/{PREDICTIONS}.")

    resume = "Go on from the checkpoint under --out, if there is one."
    parser.add_argument("--resume", type=bool, default=False, nargs="?", const=True, help=resume)
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to go on from or to use, or last.")
    parser.add_argument("--checkpoint_seconds", type=float, default=CHECKPOINT_SECONDS, help="The least between two.")

    if command in ("validate", "test"):
        parser.add_argument("--verbose", type=bool, default=True, help="Whether to print the scores.")
        add_scoring(parser)

"""The options of `fit`, `validate`, `test`, `predict` and `audit`. Lightning is loaded only where they need it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace

from ..fitting.settings import ARCHITECTURE, INHERITED
from ..inputs.reading.training_rows import read_training_rows
from ..recipe import CHECKPOINT_SECONDS, Recipe
from .parser import PlainParser, add_goals, add_scoring
from .shared import built_module

CLASS_PATH = re.compile(r"(\w+\.)+[A-Z][a-zA-Z\d]*")  # as Lightning takes for --data; no encoder is named so
PREDICTIONS = "logs/predictions.csv"
REPORT = "logs/report.html"
OF_LIGHTNING = ("trainer", "optimizer", "lr_scheduler", "help", "print_config")
BESIDE_A_DATA_MODULE = ("hierarchy", "unknown_below", "label_map")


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
    parsed = _parse(command, arguments)
    name = parsed.options.model.backbone
    if isinstance(name, str) and CLASS_PATH.fullmatch(name) and not os.path.isdir(name):
        parsed.options.model.backbone = built_module(name)
        parsed.config.model.backbone = Namespace(class_path=name)
    return parsed


def _parse(command: str, arguments: list[str]) -> Parsed:
    """The parser is chosen here, by the options that the arguments and their configs name."""
    named = _named_options(arguments)
    data = named.get("data")
    has_own_data = "data.class_path" in named or isinstance(data, str) or "class_path" in (data or ())
    draws_seed = str(named.get("seed_everything")).lower() in ("true", "false")

    if has_own_data or draws_seed or any(name.partition(".")[0] in OF_LIGHTNING for name in named):
        from .lightning_cli import parse_with_lightning

        return parse_with_lightning(command, arguments, has_own_data)

    parser = plain_parser(command, add_help=False, print_config=None)
    add_options(parser, command)
    config = parser.parse_args(arguments)
    torch.manual_seed(config.seed_everything)
    return Parsed(parser, config, parser.instantiate(config), {})


def _named_options(arguments: list[str]) -> dict[str, Any]:
    """Those of the command line, and the top entries of its configs. What cannot be read is left to the parser."""
    named: dict[str, Any] = {}
    for argument, following in zip(arguments, [*arguments[1:], ""]):
        name, has_value, value = argument.partition("=")
        value = value if has_value else following
        if name in ("-c", "--config"):
            named |= config if isinstance(config := _as_yaml(value), dict) else {}
        elif name.startswith("--"):
            named[name[2:]] = _as_yaml(value) if name == "--data" else value
    return {str(name): value for name, value in named.items()}


def _as_yaml(text: str) -> Any:
    with suppress(OSError, yaml.YAMLError):
        return yaml.safe_load(Path(text).read_bytes() if os.path.isfile(text) else text)
    return None


def plain_parser(command: str, **options: Any) -> Parser:
    parser = Parser(prog=f"hirom {command}", **options)
    parser.add_argument("-c", "--config", action="config", help="A YAML file with these options.")
    parser.add_argument("--seed_everything", type=int, default=0, help="For every random choice.")
    parser.add_function_arguments(read_training_rows, "data")
    return parser


def add_options(parser: Any, command: str) -> None:
    """All but the data, the Trainer and its optimizer."""
    parser.add_class_arguments(Recipe, "model", instantiate=False, fail_untyped=False)

    # Only what is said can take the place of an earlier model's settings, so nothing is said by default.
    options = {action.dest for action in parser._actions}
    inherited = {f"{group}.{name}" for group in ("data", "model") for name in (*INHERITED, *ARCHITECTURE)}
    parser.set_defaults(dict.fromkeys(options & inherited))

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
    elif command == "diagnose":
        parser.add_argument("--report", type=str | None, help=f"The page to write. Default: OUT/{REPORT}.")
        add_goals(parser)

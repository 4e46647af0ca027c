"""The `hirom` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import InputError, InputWarning, TimeLimitWarning
from .parser import TRAINING_COMMANDS, build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one message and a non-zero exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a label must not crash a terminal that cannot show it
            stream.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("hirom_torch"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO if _is_first_process() else logging.ERROR)
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if arguments and arguments[0] in TRAINING_COMMANDS:
                importlib.import_module("..training.cli", __name__).run(arguments)
            else:
                options = build_parser().parse_args(arguments)
                importlib.import_module(f".{options.command}", __name__).run(options)
    except BrokenPipeError:
        return 1
    except (InputError, OSError) as error:
        # An error from a loader's worker arrives wrapped in that worker's traceback.
        message = str(error).rpartition("hirom_torch.errors.InputError: ")[2].strip()
        print(f"hirom: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
    return 0


def _is_first_process() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK"))


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if _is_first_process() or category is TimeLimitWarning:
        kind = "warning" if issubclass(category, InputWarning | TimeLimitWarning) else category.__name__
        print(f"hirom: {kind}: {message}", file=sys.stderr)

"""The `hirom` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import atexit
import gc
import importlib
import logging
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NoReturn

from .._util.processes import is_first_process
from .._util.progress import log
from ..errors import InputError, InputWarning, Terminated, TimeLimitWarning
from .help import TRAINING_COMMANDS
from .parser import build_parser

RESEND_SECONDS = 0.05


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives one message and a non-zero exit status."""
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a label must not crash a terminal that cannot show it
            stream.reconfigure(errors="backslashreplace")

    try:
        with _notices_shown(), _stopped_by_signals():
            _run(arguments, owns_process)
    except BrokenPipeError:
        return 1
    except (InputError, OSError) as error:
        # An error from a loader's worker arrives wrapped in that worker's traceback.
        message = str(error).rpartition("hirom_torch.errors.InputError: ")[2].strip()
        print(f"hirom: error: {message}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, Terminated) as stop:
        if arguments[:1] == ["fit"] and is_first_process():
            print("\nhirom: stopped. The same command with --resume goes on from the last checkpoint.", file=sys.stderr)
        return 143 if isinstance(stop, Terminated) else 130

    return 0


def _run(arguments: list[str], owns_process: bool) -> None:
    command = arguments[0] if arguments else None
    wants_short_help = not {"-h", "--help"}.isdisjoint(arguments)
    arguments = ["--help" if argument == "--help_all" else argument for argument in arguments]
    for index in reversed(range(len(arguments) - 1)):  # a separator such as -> would be taken for an option
        if re.fullmatch(r"--[\w.]*separator", arguments[index]):
            arguments[index : index + 2] = ["=".join(arguments[index : index + 2])]

    has_config = any(re.match(r"(-c|--config|--ckpt_path|--data)($|[=.])", argument) for argument in arguments)
    if (command in TRAINING_COMMANDS or (command in ("predict", "diagnose") and has_config)) and not wants_short_help:
        _imported(f".{command}" if command in ("fit", "audit") else ".after_fit", owns_process).run(arguments)
    else:
        arguments = [arguments[0], "--help"] if command in TRAINING_COMMANDS else arguments
        options = build_parser(wants_short_help).parse_args(arguments)
        _imported(f".{options.command}", owns_process).run(options)


def _imported(name: str, owns_process: bool) -> ModuleType:
    """Looking for garbage among the libraries' objects, at the start and at the end, would take a second."""
    if not owns_process:
        return importlib.import_module(name, __name__)

    gc.disable()
    module = importlib.import_module(name, __name__)
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    atexit.register(gc.freeze)
    return module


@contextmanager
def _notices_shown() -> Iterator[None]:
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    log.propagate = False

    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """SIGTERM raises as Ctrl-C does, so that a command removes its scratch files.

    Compiled code turns what a signal raises into a SystemError, or swallows it. Either way the stop must come out.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    stops: list[BaseException] = []

    def stop(number: int, _: Any) -> NoReturn:
        stops.append(Terminated() if number == signal.SIGTERM else KeyboardInterrupt())
        raise stops[-1]

    def send_again(lost: Any) -> None:
        if lost.exc_value in stops:
            number = signal.SIGTERM if isinstance(lost.exc_value, Terminated) else signal.SIGINT
            threading.Timer(RESEND_SECONDS, signal.raise_signal, [number]).start()
        else:
            report_lost(lost)

    heeded = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, stop) for number in heeded}
    report_lost, sys.unraisablehook = sys.unraisablehook, send_again
    try:
        yield
    except Exception:
        if stops:
            raise stops[-1] from None
        raise
    finally:
        sys.unraisablehook = report_lost
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if is_first_process() or category is TimeLimitWarning:
        kind = "warning" if issubclass(category, InputWarning | TimeLimitWarning) else category.__name__
        print(f"hirom: {kind}: {message}", file=sys.stderr)

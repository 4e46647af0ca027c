"""What the package raises and warns when the input, not the program, is at fault."""

import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """A mistake in a file or an argument. The message names the location and, if known, the remedy.

    >>> h.index("plnat")
    Traceback (most recent call last):
    hirom_torch.errors.InputError: the label 'plnat' is not in the hierarchy; the nearest is 'plant'
    """


class InputWarning(UserWarning):
    """Input that could be used, though perhaps not as its owner meant.

    >>> import warnings
    >>> warnings.simplefilter("error", hr.InputWarning)  # to refuse such input
    """


class TimeLimitWarning(UserWarning):
    """Some rows got the best label set found in time, which may not be the best there is.

    Args:
        message: What happened.
        rows: The numbers of those rows, which it keeps as `rows`.

    >>> import warnings
    >>> warnings.simplefilter("error", hr.TimeLimitWarning)  # to insist on exact answers
    """

    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)


class Terminated(SystemExit):
    """SIGTERM arrived. If nothing catches this, the process ends with the status that shells give that signal."""

    def __init__(self) -> None:
        super().__init__(143)


@contextmanager
def at(location: object) -> Iterator[None]:
    """Put `location` in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A clause that names the known word nearest to `word`."""
    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=0.0)
    return f"; the nearest is {nearest[0]!r}" if nearest else ""


def usage_error(message: str, options: Iterable[str]) -> InputError:
    """From a parser's message. A mistyped option gets the nearest of `options`."""
    mistyped = re.search(r"(?:nrecognized (?:arguments|option)|ambiguous option):.*?(--[\w.-]+)", message)
    if not mistyped:
        return InputError(f"{' '.join(message.split())} (--help_all lists the options)")

    def last_word(option: str) -> str:
        return option.lstrip("-").rpartition(".")[2]

    # The group is often left out or mixed up, as in --epochs for --model.epochs.
    known = [option for option in options if not option.endswith(("+", ".help"))]
    words = difflib.get_close_matches(last_word(mistyped[1]), map(last_word, known), n=1, cutoff=0.75)
    likely = [option for option in known if last_word(option) in words]
    return InputError(f"there is no option {mistyped[1]}{suggest(mistyped[1], likely or known)}")


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message."""
    listed = list(items)
    return ", ".join(map(repr, listed[:most])) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f'this needs {module}, which is not installed: run pip install ".[{extra}]" in your clone of hirom_torch'
        ) from None


def decimals(value: float, digits: int) -> str:
    """With so many decimals, or two digits where those would hide it, as they do the HMC-loss over many labels."""
    return f"{value:.2g}" if 0 < abs(value) < 10 ** (1 - digits) else f"{value:.{digits}f}"


def three_digits(value: float) -> str:
    """As 2.54 or 1290, where Python's own format would write 1.29e+03."""
    return f"{float(f'{value:.3g}'):g}"

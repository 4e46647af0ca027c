"""Progress and notices, which go to standard error so that results can be piped."""

import logging
import sys
import time
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("hirom_torch")

TIMED_SECONDS = 4.0
LONG_SECONDS = 45.0


def progress(what: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears once a step has taken two seconds, and is redrawn rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(items, desc=what, delay=2, mininterval=interval, maxinterval=60, leave=False, **options)


class Forecast:
    """Says once, after its first seconds, how long a long piece of work will take."""

    def __init__(self, what: str, total: float) -> None:
        self.what = what
        self.left = total
        self.timed = 0.0
        self.started: float | None = None
        self.is_told = False

    def advance(self, work: float, was_free: bool = False) -> None:
        """The first step is not timed, since it also warms up."""
        self.left -= work
        if self.is_told or was_free:
            return
        if self.started is None:
            self.started = time.monotonic()
            return

        self.timed += work
        elapsed = time.monotonic() - self.started
        self.is_told = elapsed > TIMED_SECONDS
        if self.is_told and (seconds := elapsed * self.left / self.timed) > LONG_SECONDS:
            length = f"{seconds / 3_600:.1f} hours" if seconds > 7_200 else f"{max(1, seconds / 60):.0f} min"
            log.info("%s will take about %s.", self.what, length)

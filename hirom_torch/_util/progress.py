"""Progress and notices, which go to standard error so that results can be piped."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("hirom_torch")


def progress(what: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears once a step has taken two seconds, and is redrawn rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(items, desc=what, delay=2, mininterval=interval, maxinterval=60, leave=False, **options)

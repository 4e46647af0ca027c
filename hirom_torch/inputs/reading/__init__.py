"""From files, and from data in memory, to rows of whichever kind of input claims them."""

from .files import Paths, read_chunks, read_data
from .memory import make_rows

__all__ = ["Paths", "make_rows", "read_chunks", "read_data"]

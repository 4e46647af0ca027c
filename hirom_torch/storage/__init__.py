"""Model folders: describe a model, write and read the files, migrate older ones, and rebuild the model."""

from .description import describe, load, save
from .folder import FORMAT, MANIFEST, check_writable, read, write
from .migrations import FORMAT_VERSION

__all__ = ["FORMAT", "FORMAT_VERSION", "MANIFEST", "check_writable", "describe", "load", "read", "save", "write"]

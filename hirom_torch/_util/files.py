"""Opening users' files, and writing ours so that a failure leaves nothing half written."""

import glob
import gzip
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from ..errors import InputError
from . import limits

PathLike = str | os.PathLike[str]

USUAL_ENCODINGS = "cp1252 (which Windows calls ANSI), utf-16, latin-1 or shift_jis"
OPENING_CHARACTERS = 4_000


def extension(path: PathLike) -> str:
    """The lower-case extension that says what a file holds: `.csv` for `DATA.CSV.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: PathLike, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    """Open a text file, gzipped or not."""
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"there is no text encoding {encoding!r}; the usual ones are {USUAL_ENCODINGS}") from None

    opener = gzip.open if str(path).lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding=encoding) as stream:
            yield stream
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text: save it as UTF-8, or set encoding to what it is, "
            f"such as {USUAL_ENCODINGS}"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None


def text_lines(path: PathLike, encoding: str) -> Iterator[str]:
    """A line is never read past the limit, since a small gzip file can hold one of many gigabytes."""
    with open_text(path, encoding) as stream:
        while line := stream.readline(limits.LINE + 1):
            if len(line) > limits.LINE:
                raise InputError(f"{path} has a line that is longer than the limit of {limits.LINE:,} characters")
            yield line


def whole_text(path: PathLike, encoding: str) -> str:
    """For formats that are parsed whole."""
    parts = []
    size = 0
    with open_text(path, encoding) as stream:
        while part := stream.read(1 << 22):
            size += len(part) * (1 if part.isascii() else 2)
            limits.check(f"the size of {path} so far, which is read whole,", size, limits.WHOLE_FILE)
            parts.append(part)

    return "".join(parts)


def opening_text(path: PathLike, encoding: str) -> str:
    """Enough of its start to tell what a file is."""
    with open_text(path, encoding) as stream:
        return stream.read(OPENING_CHARACTERS)


def refuse_overwriting(out: PathLike, sources: Iterable[PathLike | None]) -> None:
    for source in sources:
        if source and os.path.exists(out) and os.path.exists(source) and os.path.samefile(source, out):
            raise InputError(f"{out} is the input file; writing to it would lose the data")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds.

    A symbolic link is followed, and a file that was there keeps its permissions. The scratch files of earlier
    writers that were killed are removed.
    """
    name = Path(path).name
    path = Path(os.path.realpath(path) if os.path.islink(path) else path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; expected the name of a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)

    # A scratch file's token ends in 0, and that of the lock which its writer holds in 1.
    for lock in list(path.parent.glob(f".partial-{'[0-9a-f]' * 8}1-{glob.escape(name)}")):
        with suppress(InputError, OSError), locked(lock, "it is still being written"):
            lock.with_name(lock.name.replace("1-", "0-", 1)).unlink()

    token = secrets.token_hex(4)
    scratch, lock = (path.with_name(f".partial-{token}{end}-{name}") for end in "01")
    try:
        with locked(lock):
            if path.exists():
                scratch.touch(mode=0o600)

            yield scratch
            with open(scratch, "rb+") as stream:
                os.fsync(stream.fileno())
            if path.exists():
                shutil.copymode(path, scratch)
            os.replace(scratch, path)
    except OSError as error:
        if error.errno is None or str(error.filename or scratch) not in (str(scratch), str(lock)):  # it is another's
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with the process. If it is taken, wait; or with `busy_message`, refuse."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=0 if busy_message else -1)
    try:
        lock.acquire()
        while not path.exists():  # its last holder has just removed the file
            lock.release()
            lock.acquire()
    except Timeout:
        raise InputError(busy_message) from None

    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()

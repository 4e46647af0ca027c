"""What a fit keeps in its folder while it runs: a lock, and a checkpoint to resume from."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .._util.files import PathLike, locked
from .._util.processes import is_first_process
from .folder import check_writable

LOCK = ".fit.lock"
LAST = Path("checkpoints/last.ckpt")
BESIDE_LAST = Path("checkpoints/hirom-last.ckpt")  # where the user has a last.ckpt of their own
MARK = "hirom_resume"


@contextmanager
def claimed(folder: PathLike | None) -> Iterator[None]:
    """Keep other fits out of the folder. One that is made for this and stays empty is removed again."""
    if folder is None or not is_first_process():
        yield
        return

    folder = Path(folder)
    made = [path for path in [folder, *folder.parents] if not path.exists()]
    check_writable(folder)
    try:
        with locked(folder / LOCK, f"another fit is writing to {folder}; wait for it, or choose another --out"):
            yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def find_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that an unfinished fit left. One that cannot be read is returned too, to be reported."""
    for path in (folder / BESIDE_LAST, folder / LAST):
        content = _read(path)
        if path.exists() and (content is None or "training rows" in content.get("hirom", {})):
            return path
    return None


def remove_checkpoints(folder: Path) -> None:
    for path in (folder / LAST, folder / BESIDE_LAST):
        scratch_for(path).unlink(missing_ok=True)
        if is_ours(path):
            path.unlink()

    with suppress(OSError):  # it is not empty, or was never made
        (folder / LAST).parent.rmdir()


def scratch_for(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


def is_ours(path: Path) -> bool:
    return MARK in (_read(path) or {})


def _read(path: Path) -> dict[str, Any] | None:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:  # it holds objects, as ours never do
        return {}
    except (OSError, RuntimeError):
        return None
    return content if isinstance(content, dict) else {}

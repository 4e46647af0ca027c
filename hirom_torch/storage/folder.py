"""The model folder on disk: `model.json`, and the safetensors file that it names.

The weights are written first, under a name made from their hash. Replacing `model.json` then switches to
the new model in one step, so a save that is cut short at any point leaves the earlier model whole.
While a fit runs, the folder also holds a lock and a checkpoint to resume from.
"""

import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .. import __version__
from .._util.checks import plain
from .._util.files import PathLike, locked, replacing
from .._util.processes import is_first_process
from ..errors import InputError, at
from .migrations import FORMAT_VERSION, Description, migrate

FORMAT = "hirom_torch"
MANIFEST = "model.json"
SAVE_LOCK = ".save.lock"
READ_ATTEMPTS = 100
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
LOCK = ".fit.lock"
LAST = Path("checkpoints/last.ckpt")
BESIDE_LAST = Path("checkpoints/hirom-last.ckpt")  # where the user has a last.ckpt of their own
MARK = "hirom_resume"


def write(folder: PathLike, description: Description, tensors: Mapping[str, Tensor]) -> None:
    folder = check_writable(folder)
    content = safetensors.torch.save({name: _packed(tensor) for name, tensor in tensors.items()})
    digest = hashlib.sha256(content).hexdigest()
    weights = folder / f"weights-{digest[:16]}.safetensors"

    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "weights": {"file": weights.name, "sha256": digest},
        **plain(description),
    }
    checksum = _checksum(json.loads(json.dumps(manifest)))
    text = json.dumps({**manifest, "checksum": checksum}, indent=1)

    # Without the lock, two saves could each remove the other's weights as leftovers.
    with locked(folder / SAVE_LOCK):
        _switch_to(weights, content, text)
        _remove_leftovers(weights)


def _packed(tensor: Tensor) -> Tensor:
    """A copy, because safetensors refuses tensors that share memory or are laid out channels last."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _switch_to(weights: Path, content: bytes, manifest: str) -> None:
    was_there = weights.exists()
    with replacing(weights) as scratch:
        scratch.write_bytes(content)

    try:
        with replacing(weights.with_name(MANIFEST)) as scratch:
            scratch.write_text(manifest, encoding="ascii")
    except OSError:
        if not was_there:
            weights.unlink()
        raise


def _remove_leftovers(weights: Path) -> None:
    for file in weights.parent.iterdir():
        final_name = re.sub(r"^\.partial-[0-9a-f]+-", "", file.name)
        is_ours = _WEIGHTS.fullmatch(final_name) or final_name == MANIFEST
        if is_ours and file.name not in (weights.name, MANIFEST):
            file.unlink(missing_ok=True)


def check_writable(folder: PathLike, make: bool = True) -> Path:
    """Refuse a folder that cannot be written, or whose `model.json` belongs to another program."""
    folder = Path(folder)
    nearest = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if nearest.is_file():
        raise InputError(f"{nearest} is a file; a model needs a folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"there is no permission to write in {nearest}")

    if make:
        folder.mkdir(parents=True, exist_ok=True)

    if (folder / MANIFEST).is_file():
        with open(folder / MANIFEST, "rb") as stream:
            start = stream.read(200)
        if start.strip() and FORMAT.encode() not in start:
            raise InputError(f"{folder / MANIFEST} is not a hirom_torch model, and would be lost; move it first")
    return folder


@contextmanager
def opening(folder: PathLike) -> Iterator[None]:
    """Whatever goes wrong inside becomes one message that names the folder."""
    with at(f"cannot open the model in {folder}"):
        try:
            yield
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"its parts do not fit together: {' '.join(str(error).split())[:300]}") from None


def read(folder: PathLike) -> tuple[Description, dict[str, Tensor]]:
    """The description, in today's format, and the tensors."""
    with opening(folder):
        manifest, content = _read_both(Path(folder))
        name = manifest["weights"]["file"]
        if hashlib.sha256(content).hexdigest() != manifest["weights"].get("sha256"):
            raise InputError(f"{name} is damaged or was altered: its hash does not match")

        try:
            tensors = safetensors.torch.load(content)
        except safetensors.SafetensorError as error:
            raise InputError(f"{name} is damaged: {error}") from None

        return migrate(manifest, tensors), tensors


def _read_both(folder: Path) -> tuple[Description, bytes]:
    """Another process may save between the two reads, and remove the weights. Its model is then read."""
    for _ in range(READ_ATTEMPTS):
        before = _file_identity(folder / MANIFEST)
        manifest = _read_manifest(folder)
        name = str(manifest["weights"].get("file"))
        if not _WEIGHTS.fullmatch(name):
            break

        try:
            return manifest, (folder / name).read_bytes()
        except FileNotFoundError:
            if _file_identity(folder / MANIFEST) == before:
                break

    raise InputError(f"{name} is missing")


def _file_identity(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.is_file() else None
    return status and (status.st_ino, status.st_mtime_ns)


def _read_manifest(folder: Path) -> Description:
    if not (folder / MANIFEST).is_file() and (folder / "model.safetensors").is_file():
        raise InputError(
            "it holds only a state dict, as Trainer.save_model writes. Call model.save in its place, or build the "
            "model again and give it these weights with load_state_dict"
        )
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{MANIFEST} is missing" if folder.is_dir() else "there is no such folder")

    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{MANIFEST} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{MANIFEST} does not describe a hirom_torch model")

    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, which is newer than this release reads ({FORMAT_VERSION}); "
            "upgrade hirom_torch"
        )

    if manifest.pop("checksum", None) != _checksum(manifest) or not isinstance(manifest.get("weights"), dict):
        raise InputError(f"{MANIFEST} is damaged or was altered: its checksum does not match")
    return manifest


def _checksum(manifest: dict[str, Any]) -> str:
    """Of the content, not the bytes, so that changed line terminals or indentation do no harm."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


@contextmanager
def locked_for_fit(folder: PathLike | None) -> Iterator[None]:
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

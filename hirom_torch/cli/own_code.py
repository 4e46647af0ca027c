"""Code that the command line names. A model folder never causes an import."""

import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from torch import nn

from ..errors import InputError
from ..inputs.own import FunctionPreprocessor
from ..model import HierarchicalClassifier
from ..storage import load


def open_model(folder: str, backbone: str | None, device: str = "cpu") -> HierarchicalClassifier:
    """`backbone` names a function or a class that gives the user's module, or their whole model."""
    own = None if backbone is None else _built(backbone)
    if not isinstance(own, HierarchicalClassifier):
        return load(folder, own, device)

    prepare = own.preprocessor.function if isinstance(own.preprocessor, FunctionPreprocessor) else None
    return load(folder, own.backbone, device, head=type(own.head), prepare=prepare)


def as_option(config: Any) -> str:
    """What `--backbone` takes, for a config's `class_path` and `init_args`."""
    return json.dumps(config) if config.get("init_args") else config["class_path"]


@contextmanager
def importing_from_here() -> Iterator[None]:
    """As `python -m` does, but only for the names that the user gave."""
    before = list(sys.path)
    sys.path.append(os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = before


def _built(name: str) -> nn.Module:
    with importing_from_here():
        try:
            own = _from_config(yaml.safe_load(name)) if name.lstrip().startswith("{") else pkgutil.resolve_name(name)
            own = own if isinstance(own, nn.Module) else own()
        except (ImportError, AttributeError, ValueError, TypeError, yaml.YAMLError) as error:
            raise InputError(
                f"--backbone must name a function or a class that takes no arguments, as my_package.make_model: {error}"
            ) from None

    if not isinstance(own, nn.Module):
        raise InputError(f"--backbone {name} must give a torch module; found {type(own).__name__}")
    return own


def _from_config(config: dict[str, Any]) -> nn.Module:
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--backbone", type=nn.Module)
    try:
        return parser.instantiate_classes(parser.parse_object({"backbone": config})).backbone
    except ArgumentError as error:
        raise ValueError(error) from None

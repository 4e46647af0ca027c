"""List the names, arguments and flags that the manual at hand shows.

python -m tests.released_models.surface NAME    # NAME is the release's commit
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

from hirom_torch.cli import main

PACKAGES = ["", ".backbones", ".decoding", ".diagnostics", ".estimators", ".hierarchy", ".serving", ".training"]
COMMANDS = [
    "demo",
    "fit",
    "validate",
    "test",
    "evaluate",
    "predict",
    "diagnose",
    "tree",
    "inspect",
    "export",
    "download",
    "audit",
    "serve",
]


def arguments(function):
    """Each argument's name, kind and default; None for something that cannot be called."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, _shown(each.default)] for each in parameters]


def _shown(default):
    return None if default is inspect.Parameter.empty else re.sub(r" at 0x\w+", "", repr(default))


def own_members(kind):
    """The public members that this package defines, leaving out those inherited from other libraries."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("hirom_torch")]
    return sorted({name for base in bases for name in vars(base) if not name.startswith("_") and hasattr(kind, name)})


def names():
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"hirom_torch{package}")
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = arguments(value)
            for member in own_members(value) if inspect.isclass(value) else []:
                found[f"{module.__name__}:{name}.{member}"] = arguments(getattr(value, member))
    return {name: value for name, value in found.items() if is_documented(name)}


def is_documented(name):
    """Every top-level name is, and the metrics. A member is where a page for users has it in code."""
    module, _, path = name.partition(":")
    owner, _, member = path.partition(".")
    pages = [Path("README.md"), *(page for page in Path("docs").glob("*.md") if page.stem != "development")]
    text = "".join(page.read_text("utf-8") for page in pages)

    if module != "hirom_torch" and not re.search(rf"[`.]{owner}(?![\w.])", text):
        return False
    if not member:
        return module == "hirom_torch" or owner[0].isupper()
    return bool(re.search(rf"\w\.{member}[(`]|members: .*\b{member}\b", text)) or (
        owner == "Hierarchy" and member[0] != "_"
    )


def flags(command, option="--help_all"):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([command, option])
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--[\w.]+)", out.getvalue())))


if __name__ == "__main__":
    lines = {**names(), **{f"hirom {command}": flags(command) for command in COMMANDS}}
    text = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in lines.items())
    (Path(__file__).parent / sys.argv[1] / "surface.json").write_text(f"{{\n{text}\n}}\n")

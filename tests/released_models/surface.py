"""List the names, arguments and flags that the manual at hand shows.

python -m tests.released_models.surface NAME    # NAME is the release's commit
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import sys
from pathlib import Path

from hirom_torch.cli import main

ROOT = Path(__file__).parents[2]
COMMANDS = [
    *("demo", "fit", "validate", "test", "evaluate", "compare", "predict"),
    *("diagnose", "tree", "inspect", "export", "download", "audit", "serve"),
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


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main([command, "--help_all"])
    return sorted(set(re.findall(r"(?m)(?:^  |, )(--[\w.]+)", out.getvalue())))


def described_members(kind):
    """The reference shows the public members that have a docstring. Other libraries' hooks are not ours to keep."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("hirom_torch")]
    members = {name: value for base in reversed(bases) for name, value in vars(base).items()}
    members = {name: value for name, value in members.items() if not re.match(r"_|on_|set_\w+_request", name)}
    functions = {name: getattr(value, "__func__", value) for name, value in members.items()}
    return [name for name, value in functions.items() if hasattr(value, "__get__") and value.__doc__]


def shown_names(manual):
    """The reference's public names with their members, and what a page imports or calls by its full path."""
    for name, listed in re.findall(r"::: hirom_torch\.(\w+)\n(?: +options:\n +members: \[(.*)\])?", manual):
        value = pkgutil.resolve_name(f"hirom_torch:{name}")
        members = listed.split(", ") if listed else described_members(value) if inspect.isclass(value) else []
        yield f"hirom_torch:{name}"
        yield from (f"hirom_torch:{name}.{member}" for member in members if member in dir(value))

    for module, name in re.findall(r"(?<!::: )\b(hirom_torch(?:\.\w+)+)\.(\w+)", manual):
        yield f"{module}:{name}"
    for module, names in re.findall(r"from (hirom_torch[\w.]*) import (.*)", manual):
        yield from (f"{module}:{name}" for name in names.split(", "))
    for module, sentence in re.findall(r"`(hirom_torch\.\w+)` has ([^.]*)", manual):
        yield from (f"{module}:{name}" for name in re.findall(r"`(\w+)`", sentence))


def shown_flags(command, manual):
    """Those that a page spells out, the options of reading that it names, and the reference's options of fit."""
    spelled = set(re.findall(r"--[\w.*]*[\w*]", manual))
    reading = [name for name, *_ in arguments(pkgutil.resolve_name("hirom_torch:ReadOptions"))]
    spelled |= {f"--{name}" for name in reading if re.search(rf"[`.]{name}\b", manual)}

    groups = ("--model.", "--data.") if command == "fit" else ()
    return [flag for flag in flags(command) if flag in spelled or (flag.startswith(groups) and ".help" not in flag)]


def surface():
    pages = [ROOT / "README.md", *(page for page in sorted(ROOT.glob("docs/*.md")) if page.stem != "development")]
    manual = "".join(page.read_text("utf-8") for page in pages)
    found = {name: arguments(pkgutil.resolve_name(name)) for name in sorted(set(shown_names(manual)))}
    return found | {f"hirom {command}": shown_flags(command, manual) for command in COMMANDS}


if __name__ == "__main__":
    text = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in surface().items())
    (Path(__file__).parent / sys.argv[1] / "surface.json").write_text(f"{{\n{text}\n}}\n")

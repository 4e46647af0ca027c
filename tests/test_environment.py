"""The lock, and the guard against deprecated calls."""

import tomllib
import warnings
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOCK = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def test_the_lock_has_a_version_that_suits_each_requirement():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    extras = [own for name, own in project["project"]["optional-dependencies"].items() if name != "peers"]
    wanted = sum(extras, project["project"]["dependencies"] + project["build-system"]["requires"])
    locked = dict(line.partition(" ;")[0].split("==") for line in LOCK)

    for requirement in map(Requirement, wanted):
        version = locked.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is locked at {version}; run make lock"


def test_the_lock_names_no_registry_and_no_build_of_torch():
    assert [line for line in LOCK if line.startswith(("-", "nvidia", "cuda", "triton")) or {"/", "+"} & set(line)] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "category, message", [(DeprecationWarning, "old"), (FutureWarning, "old"), (UserWarning, "It is\ndeprecated")]
)
def test_a_deprecated_call_fails_only_where_the_caller_is_ours(category, message):
    warnings.warn_explicit(message, category, "cli.py", 1, "lightning.pytorch.cli")
    with pytest.raises(category):
        warnings.warn_explicit(message, category, "fit.py", 1, "hirom_torch.cli.fit")

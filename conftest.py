import copy
import os
import warnings
from functools import cache
from pathlib import Path

import pytest

# No test reaches a hub, or depends on what this machine has downloaded. Their client reads these when it is imported.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).parent / ".pytest_cache/no_models")}

OUR_MODULES = r"(hirom_torch|tests|examples|benchmarks|train|conftest)\b|<string>"  # the last is a page's example


def refuse_deprecated_calls():
    """Only ours: what one library calls in another is not ours to mend."""
    for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module=OUR_MODULES)
    warnings.filterwarnings("error", message=r"(?s).*deprecat", module=OUR_MODULES)


def pytest_collectstart():
    refuse_deprecated_calls()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """It comes after a test's marks, so a test that ignores warnings still fails on these."""
    refuse_deprecated_calls()


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests that take a device, on this one: cuda, cpu or pretend")


@pytest.fixture(autouse=True, scope="session")
def features_are_cached_elsewhere(tmp_path_factory):
    os.environ["HIROM_FEATURES"] = str(tmp_path_factory.mktemp("features"))


@pytest.fixture(autouse=True)
def names_for_docstring_examples(request):
    """Examples start from the names that the reference defines, and write to a scratch folder."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        names = _reference_names()
        request.node.dtest.globs.update(names, model=copy.deepcopy(names["model"]))


@cache
def _reference_names():
    page = (Path(__file__).parent / "docs/reference.md").read_text("utf-8")
    names = {}
    exec(page.partition("```python\n")[2].partition("```")[0], names)
    return {name: value for name, value in names.items() if not name.startswith("__")}

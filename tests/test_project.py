"""The import order, and the examples in the manual."""

import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import hirom_torch as hr

from . import samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_OWN_TESTS = ("recipes.md", "image-project.md")
LAYOUT = (ROOT / "docs/development.md").read_text("utf-8").partition("```text\nhirom_torch/\n")[2].partition("```")[0]
ORDER = ["__init__", *re.findall(r"(?m)^  (\w+)(?:/|\.py)", LAYOUT), "__main__"]


def imports(path, within_functions=True):
    package = path.relative_to(ROOT).parts[:-1]
    tree = ast.parse(path.read_text("utf-8"))
    for node in ast.walk(tree) if within_functions else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_the_manuals_picture_of_the_layout_is_whole():
    assert {
        path.stem for path in ROOT.glob("hirom_torch/*") if path.suffix == ".py" or (path / "__init__.py").exists()
    } == set(ORDER)


def test_imports_run_one_way():
    for path in ROOT.glob("hirom_torch/**/*.py"):
        layer = Path(path.relative_to(ROOT).parts[1]).stem
        for top, *inside in imports(path, within_functions=layer != "model"):
            if top == "hirom_torch" and inside[0] != "__version__":
                assert ORDER.index(inside[0]) <= ORDER.index(layer), f"{path} imports {inside[0]}"
            assert top != "lightning" or layer in ("training", "cli"), path
            assert top != "torchmetrics" or layer == "training" or path.name == "classes.py", path
            assert top != "numba" or path.name == "jit.py", path


def test_only_the_sequence_imports_the_automatic_learner():
    paths = [path.relative_to(ROOT / "hirom_torch") for path in ROOT.glob("hirom_torch/**/*.py")]
    importing = {
        path.as_posix()
        for path in paths
        for parts in imports(ROOT / "hirom_torch" / path)
        if parts[:2] == ["hirom_torch", "scorers"]
    }
    assert {path for path in importing if not path.startswith("scorers/")} == {"fit_sequence.py"}


def modules_loaded_by(program):
    program += "; import sys; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    return set(result.stdout.split())


def test_the_core_stands_alone():
    loaded = modules_loaded_by(
        "import torch, hirom_torch as hr; h = hr.Hierarchy.from_paths(['a > b', 'c']); target = h.encode([['c']]);"
        "model = hr.HierarchicalClassifier(torch.nn.Linear(3, 4), h); x = torch.ones(1, 3);"
        "model.loss(x, target).backward(); hr.hierarchical_f1(model.decode(model(x)), target)"
    )
    layers = {name.split(".")[1] for name in loaded if name.startswith("hirom_torch.")}

    assert layers <= set(ORDER[: ORDER.index("model") + 1])
    assert loaded.isdisjoint({"pandas", "pyarrow", "PIL", "lightning", "sklearn"})


def test_a_task_loads_the_core_alone():
    loaded = modules_loaded_by("import hirom_torch as hr; hr.Task")
    layers = {name.split(".")[1] for name in loaded if name.startswith("hirom_torch.")}
    assert layers <= {*ORDER[: ORDER.index("model") + 1], "recipe", "training"}


def test_a_fit_that_makes_no_trainer_loads_no_lightning(tmp_path):
    samples.texts(60).to_csv(tmp_path / "a.csv", index=False)
    command = ["fit", "--data.train", str(tmp_path / "a.csv"), "--out", str(tmp_path / "model")]
    assert "lightning" not in modules_loaded_by(f"from hirom_torch.cli import main; assert not main({command})")


def test_no_private_method_of_lightnings_command_line_is_overridden():
    from hirom_torch.cli.lightning_cli import TrainingCLI

    assert [name for name in vars(TrainingCLI) if re.match("_[a-z]", name)] == []


def test_every_public_name_exists():
    assert "HierarchicalLoss" in hr.__all__ and all(getattr(hr, name) for name in hr.__all__)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", "" if page.name in WITH_OWN_TESTS else text, re.DOTALL):
        exec(block, names)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in re.sub(
            "[.,'?]", "", target.read_text("utf-8").lower().replace("-", " ")
        )


def test_the_manuals_navigation_has_every_page():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebooks_run(path, tmp_path, monkeypatch):
    if "HIROM_DATA" in path.read_text("utf-8") and "HIROM_DATA" not in os.environ:
        pytest.skip("needs HIROM_DATA")

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path), timeout=300)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_show_their_results_and_stay_small(path):
    text = path.read_text("utf-8")
    assert '"image/png"' in text and '"execution_count": null' not in text and len(text) < 300_000
    assert not re.search(r"site-packages|/tmp/|/home/", text)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_benchmarks_import(path):
    assert importlib.import_module(f"benchmarks.{path.stem}").__doc__


@pytest.mark.parametrize("name", hr.__all__)
def test_every_public_name_has_its_arguments_its_result_and_an_example_in_the_reference(name):
    thing = getattr(hr, name)
    text = inspect.getdoc(thing)
    arguments = [] if name in ("InputError", "InputWarning") else inspect.signature(thing).parameters

    assert [argument for argument in arguments if not re.search(rf"(?m)^    {argument}: ", text)] == []
    assert ">>>" in text
    assert inspect.isclass(thing) or "\nReturns:\n" in text
    assert f"::: hirom_torch.{name}\n" in (ROOT / "docs/reference.md").read_text("utf-8")

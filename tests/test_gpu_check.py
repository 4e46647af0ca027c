"""`make gpu`, without one."""

import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OPTIONAL = r"\w*transformers|peft|tokenizers|datasets|accelerate|fastapi|rdflib|mlflow|nbclient|onnx\w*|xdist"


def python_without_optional_packages(folder):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.match(rf"({OPTIONAL}|pytest_xdist)\b", entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu_without_data_or_optional_packages(tmp_path):
    """One device test is made to fail. The other parts must still run, and the table must say so."""
    hook = "def pytest_runtest_call(item):\n    assert 'sent_once[complete' not in item.name"
    (tmp_path / "failing.py").write_text(hook)
    variables = {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": "-p failing -k 'sent_once or never_wait'"}

    python = python_without_optional_packages(tmp_path / "libraries")
    command = ["make", "gpu", "DEVICE=cpu", f"VENV={tmp_path / 'absent'}", f"PYTHON={python}"]
    environment = {name: value for name, value in os.environ.items() if name not in ("HIROM_DATA", "MAKEFLAGS")}
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, stdout=subprocess.PIPE, text=True)

    tests, *others = [line for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    assert done.returncode and re.search(r"FAILED: 1 failed, \d+ passed", tests) and "error" not in tests
    assert "FAILED" not in str(others)
    assert all(part in str(others) for part in ("JPEG", "n-grams", "default rule", "softmax loss"))

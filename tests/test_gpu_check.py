"""`make gpu`, without one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu_without_data_or_optional_packages(tmp_path):
    """One device test is made to fail. The other parts must still run, and the table must say so."""
    absent = "transformers sentence_transformers peft tokenizers datasets accelerate fastapi rdflib onnx onnxruntime"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))")
    (tmp_path / "failing.py").write_text(
        "def pytest_runtest_call(item):\n    assert 'sent_once[complete' not in item.name"
    )
    variables = {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": "-p failing -k 'sent_once or never_wait'"}

    command = ["make", "gpu", "DEVICE=cpu", f"VENV={tmp_path}", f"PYTHON={sys.executable}"]
    environment = {name: value for name, value in os.environ.items() if name not in ("HIROM_DATA", "MAKEFLAGS")}
    done = subprocess.run(command, cwd=ROOT, env=environment | variables, stdout=subprocess.PIPE, text=True)

    tests, *others = [line for line in done.stdout.splitlines() if line.startswith("| ")][1:]
    assert done.returncode and re.search(r"FAILED: 1 failed, \d+ passed", tests) and "error" not in tests
    assert "FAILED" not in str(others)
    assert all(part in str(others) for part in ("JPEG", "n-grams", "default rule", "softmax loss"))

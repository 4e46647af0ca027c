"""Timing, running the real command, and keeping finished rows."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
RUNS = Path(os.environ.get("HIROM_RUNS", "runs"))
THREADS = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))
os.environ.setdefault("HIROM_FEATURES", "off")  # cached features would flatter a fit's time


class Run(NamedTuple):
    seconds: float
    gigabytes: float
    output: str
    cpu_seconds: float  # other work on the machine hardly changes these


def data_folder():
    if "HIROM_DATA" not in os.environ:
        sys.exit("Set HIROM_DATA to the folder of data sets; docs/accuracy.md describes it.")
    return Path(os.environ["HIROM_DATA"])


def unpacked(name):
    """A set's folder. One whose images are zipped is copied under runs/, with them unzipped beside its tables."""
    folder = data_folder() / name
    if not (folder / "images.zip").exists():
        return folder

    if not (RUNS / name / "test.csv.gz").exists():
        shutil.unpack_archive(folder / "images.zip", RUNS / name)
        for table in ("train.csv.gz", "test.csv.gz"):
            shutil.copyfile(folder / table, RUNS / name / table)
    return RUNS / name


def python(*arguments):
    """Run a new process, and measure its time and peak memory."""
    # A child inherits its parent's peak, so a small process stands between them and reports.
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_maxrss, used.ru_utime + used.ru_stime)"
    )
    start = time.perf_counter()
    command = [sys.executable, "-c", watcher, sys.executable, *map(str, arguments)]
    *lines, used = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    peak, cpu_seconds = map(float, used.split())
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - start, peak * unit / 1e9, "\n".join(lines), cpu_seconds)


def hirom(*arguments):
    return python("-m", "hirom_torch", *arguments)


def wait_for(device):
    if device.type != "cpu":
        sys.modules["torch"].accelerator.synchronize()  # some benchmarks weigh a process without torch


def median_seconds(work, seconds=0.7):
    """After one call to warm up, the median of as many calls as fit, and at least three."""
    work()
    times = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


@cache
def code_digest(*files):
    """By default of all that decides a result: the package, the benchmarks and the configs."""
    files = files or [*ROOT.glob("hirom_torch/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("configs/*.yaml")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:12]


def kept(name, compute, code=None):
    """`compute()`, unless an earlier run of the same code left its result. Delete the file to measure again."""
    path = RUNS / f"{name}-{code_digest(*code or ())}.json"
    if not path.exists():
        result = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(result)
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def print_table(header, rows):
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        cells = ["" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row]
        print("| " + " | ".join(cells) + " |", flush=True)
    print()

"""All that should be seen on a GPU: the device tests, two fine-tunes, and the decoding and loss benchmarks.

It needs no network and no data. Each part runs in a process of its own, so that a failure does not stop the others.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys

import torch

from .common import ROOT, print_table

SECONDS = {"tests": 210, "images": 120, "texts": 90, "decoding": 80, "loss": 80}  # at most, on a GPU
HEADER = ["Work", "Ours", "Compared with", "Ratio"]


def tests(device):
    if missing := [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]:
        return [["The device tests", f"not run, for want of {' and '.join(missing)}", None, None]]

    can_share = importlib.util.find_spec("xdist") and device.type != "cpu"
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "worksteal"] if can_share else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--device", device.type, *workers, "tests"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) as run:
        for line in run.stdout:
            print(line, end="", file=sys.stderr, flush=True)
    return [["The device tests", "FAILED: " * bool(run.returncode) + line.strip(), None, None]]


def fine_tune(make, device):
    from . import fine_tuning

    title, ours, bare, ratio, accuracy = fine_tuning.measure(getattr(fine_tuning, make), device)
    rate = f"{ours} rows a second; accuracy {accuracy}"
    return [[f"`hirom fit`: {title}", rate, bare and f"A bare PyTorch loop: {bare}", ratio]]


def decoding(device):
    from .decoding import generated, timings

    return [
        timed(f"Decoding, {shape}: {title}", *times)
        for shape, (h, probs) in generated(4096 if device.type != "cpu" else 16).items()
        for title, *times in timings(h, probs.to(device), ["default rule", "`one_path`", "`complete`"])
    ]


def loss(device):
    from .loss import SIZES, contests, seconds

    rows = []
    for head, name in [("softmax", "cross_entropy"), ("sigmoid", "binary_cross_entropy_with_logits")]:
        for size in SIZES if device.type != "cpu" else ["images"]:
            _, *steps, tensors = next(contests(*SIZES[size], head, device))
            plain, ours = seconds(steps, tensors, 1)
            rows.append(timed(f"A layer and its {head} loss, {size}", ours, name, plain))
    return rows


def timed(title, ours, reference, plain):
    return [title, f"{1e3 * ours:.2f} ms", f"`{reference}`: {1e3 * plain:.2f} ms", f"{ours / plain:.1f}"]


def rows_of(part, device):
    """From a process of its own, whose last line holds them."""
    print(f"Running: {part}", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", device.type, "--part", part]
    limit = None if device.type == "cpu" else SECONDS[part]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            process.kill()
            return [[part, f"FAILED: it took over {limit} s", None, None]]
    if process.returncode:
        return [[part, f"FAILED with status {process.returncode}, as shown above", None, None]]
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--part", choices=SECONDS, help="only this one, as JSON")
    options = parser.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device. DEVICE=cpu runs the same work at a small size.")

    if part := options.part:
        measure = {"tests": tests, "decoding": decoding, "loss": loss}.get(part)
        return print(json.dumps(measure(device) if measure else fine_tune(part, device)))

    rows = [row for part in SECONDS for row in rows_of(part, device)]
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"\n{name}, {os.cpu_count()} cores, torch {torch.__version__}\n")
    print_table(HEADER, rows)
    return sys.exit(any("FAILED" in row[1] for row in rows))


if __name__ == "__main__":
    main()

"""The server under load, with the MWPD model, on Linux. `--earlier FOLDER` runs another checkout's beside it."""

import argparse
import http.client
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from .common import ROOT, RUNS, data_folder, print_table

COLUMNS = ["name", "category_text", "description"]
CLIENTS = 16
REQUESTS = 150  # for each client
PATIENCE = 25  # seconds


@contextmanager
def server_of(checkout, name):
    """Each checkout fits its own model."""
    command = [sys.executable, "-m", "hirom_torch"]
    place = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": str(checkout)}}
    model = (RUNS / f"models/served-{name}").resolve()
    files = (data_folder() / "mwpd").resolve()

    options = ["--data.hierarchy", files / "hierarchy.tsv", "--data.text_columns", json.dumps(COLUMNS)]
    fit = [*command, "fit", "--data.train", files / "train.csv.gz", *options, "--model.encoder", "none", "--out", model]
    if not model.exists():
        subprocess.run(fit, check=True, stdout=subprocess.DEVNULL, **place)

    with subprocess.Popen([*command, "serve", model, "--port", "0"], stderr=subprocess.PIPE, text=True, **place) as run:
        try:
            yield run.pid, int(next(line for line in run.stderr if "Listening" in line).rpartition(":")[2])
        finally:
            run.kill()


def client(port, bodies):
    """Each request's seconds."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    seconds = []
    for body in bodies:
        started = time.perf_counter()
        connection.request("POST", "/predict", json.dumps(body).encode())
        response = connection.getresponse()
        assert response.status == 200, response.read()
        response.read()
        seconds.append(time.perf_counter() - started)
    return seconds


def rows_a_second(port, records, size):
    bodies = [{"rows": records[start : start + size], "top_k": 3} for start in range(0, len(records) - size, size)]
    count = REQUESTS if size == 1 else REQUESTS // 20
    shares = [[bodies[(own + CLIENTS * turn) % len(bodies)] for turn in range(count)] for own in range(CLIENTS)]

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, [port] * CLIENTS, shares))
    return size * count * CLIENTS / (time.perf_counter() - started)


def wait_behind_large(port, records):
    """The longest of ten small requests, while 2,000 rows of 4 KB are being explained."""
    long_rows = [
        row | {"description": (f"{row['description']} {row['name']} " * 200)[:4_000]} for row in records[:2_000]
    ]

    def send_large():
        with suppress(OSError):
            client(port, [{"rows": long_rows, "explain": True}])

    threading.Thread(target=send_large, daemon=True).start()
    time.sleep(1)
    try:
        return f"{max(client(port, [{'rows': records[:1]}] * 10)):.2f}"
    except TimeoutError:
        return f"over {PATIENCE}"


def megabytes(process):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(checkout, name, records, minutes):
    with server_of(checkout, name) as (process, port):
        first, *later = client(port, [{"rows": [row], "top_k": 3} for row in records[:20]])
        rates = [np.median([rows_a_second(port, records, size) for _ in range(3)]) for size in (1, 50)]

        memory = [megabytes(process)]
        for _ in range(minutes):
            deadline = time.perf_counter() + 60
            while time.perf_counter() < deadline:
                rows_a_second(port, records, 1)
            memory.append(megabytes(process))

        waits = [f"{1_000 * seconds:.0f}" for seconds in (first, np.median(later))]
        sizes = ", ".join(f"{size:,.0f}" for size in memory)
        return [name, *waits, *(f"{rate:,.0f}" for rate in rates), sizes, wait_behind_large(port, records)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--minutes", type=int, default=4, help="of load, under which its memory is watched")
    options = parser.parse_args()
    checkouts = {"earlier": options.earlier, "this": ROOT}

    records = pd.read_csv(data_folder() / "mwpd/test.csv.gz", keep_default_na=False)[COLUMNS].to_dict("records")
    table = [
        measure(checkout.resolve(), name, records, options.minutes) for name, checkout in checkouts.items() if checkout
    ]
    rates = ["Single rows a second", "Rows a second, 50 a request"]
    print_table(["Server", "First request, ms", "Later, ms", *rates, "MB by minute", "Behind a large one, s"], table)


if __name__ == "__main__":
    main()

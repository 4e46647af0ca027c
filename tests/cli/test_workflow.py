"""The commands of the manual's workflow, on a part of the real data."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest

from ..samples import hirom

PAGE = Path(__file__).parents[2] / "docs/workflow.md"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_from_the_raw_file_to_a_running_server(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(real_data / "mwpd/hierarchy.tsv", tmp_path)
    train, test = (pd.read_csv(real_data / f"mwpd/{part}.csv.gz", dtype=str) for part in ("train", "test"))
    commonest = train["labels"].value_counts().index[:3]
    for name, table in [("train", train), ("test", test)]:
        part = table[table["labels"].isin(commonest)].head(250)
        part.assign(description=part["description"].str[:40]).to_csv(f"{name}.csv.gz", index=False)

    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)).replace("\\\n", "").splitlines()
    *commands, serve, curl = (shlex.split(line)[1:] for line in lines)
    for command in commands:
        hirom(*command)

    review = pd.read_excel("review.xlsx", engine="openpyxl", dtype={"labels": str, "input_labels": str})
    accepted = review[review["accepted"]]
    assert len(accepted) > 75 and (accepted["labels"] == accepted["input_labels"]).mean() >= 0.95
    assert (
        pd.read_excel("suspects.xlsx", engine="openpyxl")["score"].is_monotonic_decreasing
        and Path("model2/model.json").exists()
    )

    command = [sys.executable, "-m", "hirom_torch", *serve, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Listening" in line).split()[-1]
            response = httpx.post(f"{address}/predict", json=json.loads(curl[-1]), trust_env=False, timeout=60)
        finally:
            server.terminate()

    [row] = response.json()["rows"]
    assert len(row["ranked"]) == 3 and {"accepted", "safe_label"} <= row.keys()

"""The real server, on loopback."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch.serving.requests import BadField, parse

from ..samples import hirom


@contextmanager
def serving(model, *options):
    command = [sys.executable, "-m", "hirom_torch", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Listening" in line).split()[-1]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def client(fitted):
    with serving(fitted("table")[0], "--max_bytes", "200000") as client:
        yield client


def records(path):
    return json.loads(pd.read_csv(path).to_json(orient="records"))


def written(model, source, out, *options):
    hirom("predict", model, source, "--out", out, *options)
    return [json.loads(line) for line in out.read_text("utf-8").splitlines()]


def test_it_answers_as_predict_does_also_to_several_clients(client, fitted, tmp_path):
    model, new = fitted("table")
    expected = written(model, new, tmp_path / "out.jsonl", "--top_k", 3)
    body = {"rows": records(new), "top_k": 3}

    with ThreadPoolExecutor(4) as pool:
        for response in pool.map(lambda _: client.post("/predict", json=body), range(8)):
            for found, row in zip(response.json()["rows"], expected, strict=True):
                close = {name: pytest.approx(row[name], rel=1e-4) for name in ("probabilities", "ranked_probabilities")}
                assert found == row | close


def test_it_listens_on_loopback_and_describes_the_model(client, fitted):
    assert client.base_url.host == "127.0.0.1"
    assert client.get("/health").json()["fields"]["shop"] == "category"

    labels = {entry["label"]: entry["parents"] for entry in client.get("/labels").json()["labels"]}
    assert tuple(labels) == hr.load(fitted("table")[0]).hierarchy.names and labels["Home > Knives"] == ["Home"]


def test_a_bad_request_names_its_field_and_the_server_goes_on(client, fitted):
    row = records(fitted("table")[1])[1]
    cases = {
        "rows[1].jack": {"rows": [row, row | {"jack": "many"}]},
        "rows[0].oolong": {"rows": [row | {"oolong": [1]}]},
        "rows[0].first": {"rows": [row | {"first": 10**400}]},
        "rows[0].kitchen": {"rows": [{}]},
        "rows[0]": {"rows": ["a text"]},
        "rows": {"rows": row},
        "top_k": {"rows": [row], "top_k": -1},
        "topk": {"rows": [row], "topk": 1},
        "only": {"rows": [row], "only": ["Nothing"]},
    }
    for field, body in cases.items():
        response = client.post("/predict", json=body)
        assert response.status_code == 422 and response.json()["detail"][0]["msg"].startswith(f"{field}:")

    for content in (b"{", b"\xff", b"[" * 100_000):
        assert client.post("/predict", content=content).status_code == 422
    assert client.post("/predict", content=b" " * 200_001).status_code == 413
    assert client.post("/predict", content=iter([b" " * 70_000] * 3)).status_code == 413

    assert client.post("/predict", json={"rows": []}).json() == {"rows": []}
    assert client.post("/predict", json={"rows": [row | {"jack": "0.5"}]}).status_code == 200


def test_images_come_as_bytes_and_never_as_paths(fitted):
    model, folder = fitted("frozen_cnn")
    path = next(folder.glob("blue/*.png"))
    with serving(model) as client:
        answer = client.post("/predict", json={"rows": [{"image": base64.b64encode(path.read_bytes()).decode()}]})
        assert answer.json()["rows"][0]["labels"] == hr.load(model).predict(path)[0]

        for image in (str(path), path.as_uri(), {"path": str(path)}, base64.b64encode(bytes(path)).decode()):
            refusal = client.post("/predict", json={"rows": [{"image": image}]})
            assert refusal.status_code == 422 and refusal.json()["detail"][0]["loc"] == ["body", "rows", 0, "image"]


def test_sparse_features_are_numbered_as_in_the_files(fitted):
    folder, new = fitted("sparse")
    model = hr.load(folder)
    pairs = [pair.split(":") for pair in new.read_text().splitlines()[0].split()[1:]]
    body = json.dumps({"rows": [{"features": {number: float(value) for number, value in pairs}}]}).encode()

    from_file = hr.read_data(new, schema=model.schema).inputs[[0]]
    assert model.predict_probs(parse(body, model, model.schema).inputs).equal(model.predict_probs(from_file))
    with pytest.raises(BadField, match=r"rows\[0\].features"):
        parse(b'{"rows": [{"features": {"x": 1}}]}', model, model.schema)

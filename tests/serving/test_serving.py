"""The real server, on loopback."""

import base64
import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import hirom_torch as hr
from hirom_torch.serving import app, batching, make_app
from hirom_torch.serving.requests import BadField, Reader

from .. import samples
from ..samples import hirom


@contextmanager
def serving(model, *options):
    command = [sys.executable, "-m", "hirom_torch", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Listening" in line).split()[-1]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                client.server = server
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
        "miss_cost": {"rows": [row], "miss_cost": 10**400},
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
    with TestClient(make_app(hr.load(model))) as client:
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
    reader = Reader(model)
    assert model.predict_probs(reader.inputs(reader.read(body).rows)).equal(model.predict_probs(from_file))
    with pytest.raises(BadField, match=r"rows\[0\].features"):
        reader.read(b'{"rows": [{"features": {"x": 1}}]}')


def test_the_schema_has_the_models_own_fields(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert {"jack", "shop"} <= set(schemas["Row"]["required"]) and "top_k" in schemas["Request"]["properties"]
    assert {"labels", "familiarity", "ranked"} <= schemas["Answer"]["properties"].keys()


def test_a_list_of_texts_is_joined_and_limits_are_refusals(fitted, monkeypatch):
    client = TestClient(make_app(hr.load(fitted("text")[0])))
    joined, listed = (client.post("/predict", json={"rows": [{"Text": text}]}) for text in ("a jack", ["a", "jack"]))
    assert joined.json() == listed.json() and joined.json()["rows"][0]["labels"]

    too_long = [{"rows": [{"text": "a" * 200_001}]}, {"rows": [{"text": "a" * 20_001}], "explain": True}]
    for body in [*too_long, {"rows": [{"text": "a"}] * 10_001}]:
        assert client.post("/predict", json=body).status_code == 422

    monkeypatch.setattr(app, "LARGEST_WAITING", 0)
    assert client.post("/predict", json={"rows": [{"text": "a" * 30_000}]}).status_code == 503
    assert client.post("/predict", json={"rows": [{"text": "a"}]}).status_code == 200


@pytest.fixture
def held(fitted, monkeypatch):
    """A batcher that takes a turn only when it is let, with room for five rows, and the texts of each turn."""
    reader = Reader(hr.load(fitted("text")[0]))
    inputs, turns, go = reader.inputs, [], threading.Event()

    def watched(rows):
        go.wait()
        turns.append([row["text"] for row in rows])
        if "evil" in turns[-1]:
            raise hr.InputError("a bad row")
        return inputs(rows)

    def submit(*texts):
        return batcher.submit(reader.read(json.dumps({"rows": [{"text": text} for text in texts]}).encode()))

    monkeypatch.setattr(reader, "inputs", watched)
    monkeypatch.setattr(batching.Lane, "learn", lambda lane, *_: setattr(lane, "allowance", 5 * 54))
    monkeypatch.setattr(batching, "TURN_SECONDS", 60)
    batcher = batching.Batcher(reader)
    yield submit, go, turns
    go.set()


def test_small_requests_share_a_batch_and_overtake_a_large_one(held):
    submit, go, turns = held
    large = submit(*["long"] * 50)
    small = [submit("jack") for _ in range(4)]
    go.set()

    assert len(json.loads(large.result())["rows"]) == 50 and all(reply.done() for reply in small)
    assert ["jack"] * 4 in turns[:4] and max(map(len, turns)) == 5


def test_work_is_dropped_when_its_client_leaves_and_a_bad_row_spoils_only_its_request(held):
    submit, go, turns = held
    left = submit(*["long"] * 50)
    good, bad = submit("jack"), submit("jack", "evil")
    left.cancel()
    go.set()

    assert json.loads(good.result())["rows"][0]["labels"] and str(bad.exception()) == "rows[1]: a bad row"
    assert sum(turn.count("long") for turn in turns) <= 1


def test_a_client_that_leaves_is_forgotten_and_sigterm_ends_the_server(client, fitted):
    """The last test of this server."""
    body = json.dumps({"rows": records(fitted("table")[1]) * 5, "explain": True}).encode()
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as leaving:
        leaving.request("POST", "/predict", body[:-1], {"Content-Length": str(len(body))})
        while not client.get("/health").json()["waiting"]:  # it cannot be answered before its last byte
            time.sleep(0.05)
        leaving.send(body[-1:])

    while client.get("/health").json()["waiting"]:
        time.sleep(0.05)

    client.server.send_signal(signal.SIGTERM)
    assert client.server.wait(60) == 143 and "Traceback" not in client.server.stderr.read()


@pytest.mark.parametrize("bad_text", ["\ud83d", "breaks the model"])
def test_no_request_can_fail_another(bad_text, monkeypatch):
    rows = samples.texts(40).assign(price=range(40), shop=["north", "south"] * 20)
    reader = Reader(hr.fit(rows, feature_columns=["price", "shop"]))
    inputs = reader.inputs
    monkeypatch.setattr(reader, "inputs", lambda rows: 1 / 0 if "breaks" in repr(rows) else inputs(rows))

    batcher = batching.Batcher(reader)
    bodies = [{"rows": [{"text": text, "price": 1, "shop": text}]} for text in [*["oolong"] * 9, bad_text]]
    jobs = [batching.Job(reader.read(json.dumps(body).encode()), 1) for body in bodies]
    batcher._lane(jobs[0].request.options).allowance = 1e9
    monkeypatch.setattr(batching, "TURN_SECONDS", 60)
    batcher._take_turn(jobs)

    assert [json.loads(job.reply.result(0))["rows"][0]["labels"] for job in jobs[:9]] == [["Tea"]] * 9
    assert (jobs[9].reply.exception(0) is None) == (bad_text == "\ud83d")


def test_a_slow_explanation_holds_up_no_other_answer(fitted, monkeypatch):
    model, rows = hr.load(fitted("table")[0]), records(fitted("table")[1])[:1]
    began, answered = threading.Event(), threading.Event()

    def explanation(*_):
        began.set()
        return ["it waited"] if answered.wait(30) else []

    monkeypatch.setattr("hirom_torch.inference.answers.explanation", explanation)
    with TestClient(make_app(model)) as client, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.post, "/predict", json={"rows": rows, "explain": True})
        assert began.wait(30) and client.post("/predict", json={"rows": rows}).json()["rows"][0]["labels"]
        answered.set()
        assert slow.result().json()["rows"][0]["explanation"] == ["it waited"]

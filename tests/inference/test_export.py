import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hirom_torch as hr
from examples import exported_input
from hirom_torch.scorers import trials

from .. import oracles, samples
from ..samples import hirom


def run_exported(path, inputs):
    if path.suffix == ".pt2":
        return [output.detach().numpy() for output in torch.export.load(path).module()(*inputs)]
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names = json.loads(path.with_name(f"{path.name}.json").read_text())["inputs"]
    return session.run(
        ["probs", "marginals", "labels"], {name: x.contiguous().numpy() for name, x in zip(names, inputs)}
    )


@pytest.mark.parametrize(
    "kind, suffix",
    [
        ("table", "onnx"),
        ("frozen_cnn", "onnx"),
        ("transformer", "onnx"),
        ("text", "onnx"),
        ("cnn", "pt2"),
        ("sparse", "pt2"),
        ("transformer", "pt2"),
    ],
)
def test_exported_graphs_match_the_model(kind, suffix, fitted, tmp_path):
    folder, test = fitted(kind)
    model, path = hr.load(folder), tmp_path / f"model.{suffix}"
    hirom("export", folder, "--out", path)
    assert json.loads((tmp_path / f"model.{suffix}.json").read_text())["names"] == list(model.hierarchy.names)
    for rows in (1, 9):
        raw = hr.read_data(test, schema=model.schema).inputs[:rows]
        x, probs = model.preprocessor(raw), model.predict_probs(raw)
        outputs = run_exported(path, x if isinstance(x, tuple) else [x])
        for found, expected in zip(outputs, [probs, model.marginals(probs), model.decode(probs)]):
            np.testing.assert_allclose(found, expected, atol=1e-4)

    check_own_examples(path)
    assert str(Path(hr.__file__).parent).encode() not in path.read_bytes()
    if suffix == "onnx":
        onnx = pytest.importorskip("onnx")
        graph = onnx.load(path)
        types = {value.type.tensor_type.elem_type for value in graph.graph.value_info}
        assert onnx.TensorProto.DOUBLE not in types and graph.opset_import[0].version == 20
        np.testing.assert_allclose(probs_without_us(path, plain_rows(test, raw)), probs, atol=1e-4)


def check_own_examples(path):
    """As a port would, from the exported files alone."""
    description = json.loads(Path(f"{path}.json").read_text())
    examples = description["examples"]
    if "rows" in examples:
        rows = [
            row | {"image": Image.open(io.BytesIO(base64.b64decode(row["image"])))} if "image" in row else row
            for row in examples["rows"]
        ]
        inputs = exported_input.build(description, rows, f"{path}.tokenizer.json")
    else:
        inputs = examples["inputs"]

    _, marginals, labels = run_exported(path, [torch.tensor(inputs[name]) for name in description["inputs"]])
    names = np.array(description["names"])
    assert [names[row].tolist() for row in labels] == examples["labels"] and len(labels) == 3
    for found, expected in zip(marginals, examples["marginals"]):
        assert {name: found[names == name][0] for name in expected} == pytest.approx(expected, abs=1e-4)


def plain_rows(test, raw):
    if test.is_dir():
        return [{"image": Image.open(file)} for file in raw]
    return json.loads(pd.read_csv(test).head(len(raw)).to_json(orient="records"))


def probs_without_us(path, rows):
    description = json.loads(Path(f"{path}.json").read_text())
    inputs = exported_input.build(description, rows, f"{path}.tokenizer.json")
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(["probs"], inputs)[0]


def test_the_specification_covers_records_with_several_columns(tmp_path):
    table = samples.texts(60).assign(price=np.arange(60.0), labels=lambda own: own["labels"].str.split("|").str[0])
    table["about"] = (table["text"] + ", Crème brûlée: 3½ 綠茶! ") * 9 + "end"
    model = hr.fit(table, text_columns=["text", "about"], feature_columns="price")
    hr.export(model, tmp_path / "m.onnx")

    check_own_examples(tmp_path / "m.onnx")
    found = probs_without_us(tmp_path / "m.onnx", table.head(5).to_dict("records"))
    np.testing.assert_allclose(found, model.predict_probs(table.head(5)), atol=1e-4)


@pytest.mark.parametrize("scorers", [["linear", "neighbours", "names", "coverage"], ["label_tree", "centroids"]])
def test_odd_texts_get_the_same_answers(scorers, tmp_path, monkeypatch):
    select = trials.select_scorers
    monkeypatch.setattr(trials, "select_scorers", lambda *given: select(*given)._replace(kept=scorers))
    model = hr.fit(samples.texts(80), scorers=scorers)
    hr.export(model, tmp_path / "m.onnx")

    for texts in [["tv"], [""], ["tv", "", "?!", "綠茶", "oolong " * 500, "oolong"]]:
        x = model.prepare(texts)
        probs, _, labels = run_exported(tmp_path / "m.onnx", x)
        np.testing.assert_allclose(model.marginals(torch.tensor(probs)), model.marginals(model(x)).detach(), atol=1e-4)
        assert model.hierarchy.names_of(labels, most_specific=True) == model.predict(texts)


def test_a_dag_with_your_own_backbone(tmp_path):
    h = oracles.random_hierarchy(np.random.default_rng(0), 30, dag=True)
    model, x = hr.HierarchicalClassifier(torch.nn.Linear(4, 8), h), 30 * torch.randn(50, 4)
    hr.export(model, tmp_path / "model.onnx", miss_cost=20, example=x)
    _, marginals, labels = run_exported(tmp_path / "model.onnx", [x])
    np.testing.assert_allclose(marginals, hr.marginals(model(x), h).detach(), atol=1e-5)
    assert (labels == model.decode(model(x), 20).numpy()).all()


def test_examples_hold_nothing_of_the_batch_that_was_given(tmp_path):
    secret = torch.full((2, 4), 0.123456)
    model = hr.HierarchicalClassifier(torch.nn.Linear(4, 3), hr.Hierarchy.from_paths(samples.PATHS))

    assert "0.12345" not in hr.export(model, tmp_path / "m.pt2", example=secret).read_text()
    check_own_examples(tmp_path / "m.pt2")

import json

import numpy as np
import onnxruntime
import pytest
import torch

import hirom_torch as hr

from . import oracles
from .samples import hirom


def run_exported(path, inputs):
    if path.suffix == ".pt2":
        return [output.detach().numpy() for output in torch.export.load(path).module()(*inputs)]
    session = onnxruntime.InferenceSession(path)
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


def test_a_dag_with_your_own_backbone(tmp_path):
    h = oracles.random_hierarchy(np.random.default_rng(0), 30, dag=True)
    model, x = hr.HierarchicalClassifier(torch.nn.Linear(4, 8), h), 30 * torch.randn(50, 4)
    hr.export(model, tmp_path / "model.onnx", miss_cost=20, example=x)
    _, marginals, labels = run_exported(tmp_path / "model.onnx", [x])
    np.testing.assert_allclose(marginals, hr.marginals(model(x), h).detach(), atol=1e-5)
    assert (labels == model.decode(model(x), 20).numpy()).all()

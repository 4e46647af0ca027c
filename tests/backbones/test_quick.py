"""A frozen encoder's quick form: close to the original, the same in any batch, and never in the way."""

import copy
import json
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch._util import workers
from hirom_torch.backbones import ImageEncoder, quick
from hirom_torch.backbones.quick import quick_form
from hirom_torch.inputs.encoding import encode_once

from .. import samples
from .test_batching import mixed_texts

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = mixed_texts(60)
CPU = torch.device("cpu")
MEASURED = quick.is_faster_in


@pytest.fixture(scope="module", autouse=True)
def on_any_processor_and_for_small_networks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quick, "is_faster_in", lambda dtype: True)
        patch.setattr(quick, "LEAST_WEIGHTS", 0)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A fitted model whose encoder has a few channels far larger than the others, as published ones have."""
    source = samples.write_transformer(tmp_path_factory.mktemp("bert"))
    config = transformers.AutoConfig.from_pretrained(source, hidden_size=128, intermediate_size=256)
    config.num_hidden_layers, config.initializer_range = 2, 0.05
    network = transformers.BertModel(config)
    network.embeddings.LayerNorm.weight.data[:2] = 100
    for layer in network.encoder.layer[0].attention.self.children():
        getattr(layer, "weight", torch.zeros(1, 2)).data[:, :2] /= 100
    network.encoder.layer[0].attention.output.LayerNorm.weight.data[:2] = 0.1
    network.save_pretrained(source)

    hr.fit(
        samples.texts(),
        backbone=str(source),
        scorers=["regression"],
        trainer={"accelerator": "cpu"},
        out=source / "model",
    )
    return source / "model"


@pytest.fixture
def model(folder):
    return hr.load(folder)


def vectors(model, texts=TEXTS):
    with torch.no_grad():
        return model.backbone.embedded(model.preprocessor(texts))


def original(model, texts=TEXTS):
    with torch.no_grad():
        return model.backbone.encoder(model.preprocessor(texts))


def error(found, expected):
    return float((found - expected).norm() / (expected - expected.mean(0)).norm())


def test_it_is_used_and_stays_close_to_the_original(model):
    assert 1e-3 < error(vectors(model), original(model)) < 0.04


def test_a_row_does_not_depend_on_its_batch(model):
    together = vectors(model)
    assert torch.equal(torch.cat([vectors(model, [text]) for text in TEXTS]), together)
    assert torch.equal(vectors(model, TEXTS[::-1] * 9)[: len(TEXTS)].flip(0), together)

    alone = torch.cat([model.predict_probs([text]) for text in TEXTS[:10]])
    torch.testing.assert_close(alone, model.predict_probs(TEXTS)[:10], atol=1e-5, rtol=0)


def test_a_fit_learns_from_the_vectors_that_it_will_predict_from(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", str(tmp_path))
    tokens = model.preprocessor
    features = encode_once(model.backbone.encoder, tokens, tokens.accept(TEXTS), CPU)
    np.testing.assert_array_equal(features, vectors(model))

    monkeypatch.setattr(quick, "is_faster_in", lambda dtype: False)  # another machine, with the same cache
    features = encode_once(copy.deepcopy(model.backbone.encoder), tokens, tokens.accept(TEXTS), CPU)
    np.testing.assert_allclose(features, original(model), atol=1e-4)


def test_images_are_close_to_the_original_in_any_batch():
    torch.manual_seed(0)
    encoder = ImageEncoder("timm/test_resnet", 32).requires_grad_(False).eval()
    pixels, shares = torch.randn(5, 3, 1, 1).expand(-1, -1, 32, 32), torch.eye(2, 5)
    if (form := quick_form(encoder)) is None:
        pytest.skip("this processor's bfloat16 depends on the batch")

    assert form(pixels).dtype == torch.float32 and 1e-4 < error(form(pixels), encoder(pixels)) < 0.1
    assert torch.equal(torch.cat([form(one) for one in pixels.split(1)]), form(pixels))
    assert torch.equal(form([pixels, shares]), form(pixels)[:2])


def drifting(self, x, call=quick._Int8Linear.__call__):
    return call(self, x) * 1.5


def with_one_scale_a_batch(self, x, call=quick._Int8Linear.__call__):
    step = x.abs().max() / 10_000
    return call(self, (x / step).round() * step)


def lacking(self, x):
    raise RuntimeError("not implemented for this type")


@pytest.mark.parametrize("fault", [drifting, with_one_scale_a_batch, lacking])
def test_a_form_that_answers_otherwise_is_dropped(fault, model, monkeypatch):
    monkeypatch.setattr(quick._Int8Linear, "__call__", fault)
    assert torch.equal(vectors(model), original(model))


def test_on_a_processor_where_it_is_slower_the_model_gives_the_same_labels_without_it(folder, monkeypatch):
    texts = samples.texts(seed=1)["text"].tolist()
    expected = hr.load(folder).predict(texts)

    threads = torch.get_num_threads()
    monkeypatch.setattr(quick, "is_faster_in", MEASURED.__wrapped__)
    monkeypatch.setattr(torch, "_int_mm", lambda *_: time.sleep(0.02))
    model = hr.load(folder)
    assert torch.equal(vectors(model), original(model)) and torch.get_num_threads() == threads
    assert model.predict(texts) == expected


@pytest.mark.slow
def test_the_export_has_the_original_and_the_same_labels(model, tmp_path):
    texts = samples.texts(seed=1)["text"].tolist()
    model.predict(texts[:1])
    examples = json.loads(hr.export(model, tmp_path / "model.onnx").read_text())["examples"]
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")

    def exported(raw):
        return session.run(None, {own.name: x.numpy() for own, x in zip(session.get_inputs(), model.prepare(raw))})

    assert model.hierarchy.names_of(torch.from_numpy(exported(texts)[2])) == model.predict(texts, most_specific=False)
    for marginals, shown in zip(exported(examples["rows"])[1], examples["marginals"]):
        np.testing.assert_allclose(marginals[list(map(model.hierarchy.index, shown))], list(shown.values()), atol=1e-5)
    assert quick_form(model.backbone.encoder)


def test_copies_pickles_and_folders_hold_nothing_of_it(folder, model, tmp_path):
    size, expected = len(pickle.dumps(model.backbone.encoder)), vectors(model)
    assert len(pickle.dumps(model.backbone.encoder)) == size

    model.save(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*")) == sorted(path.name for path in folder.glob("*"))
    with torch.inference_mode():
        opened = hr.load(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), opened):
        assert torch.equal(vectors(other), expected)


def fused_step(weight):
    weight.grad = weight.sign()
    torch.optim.AdamW([weight], 0.1, fused=True).step()


@pytest.mark.parametrize("change", [lambda own: own[1:].neg_(), lambda own: own.data.neg_(), fused_step])
def test_it_follows_the_weights_and_leaves_the_seed_alone(change, model):
    state = torch.get_rng_state()
    before = vectors(model)
    assert torch.equal(torch.get_rng_state(), state)

    change(model.backbone.encoder.network.encoder.layer[1].output.dense.weight)
    assert error(vectors(model), original(model)) < 0.04 < error(before, original(model))

    model.backbone.encoder.requires_grad_(True)
    assert model.backbone.embedded(model.preprocessor(TEXTS)).requires_grad


def test_a_device_runs_the_original(model, device):
    on_host, expected = vectors(model), original(model)
    found = vectors(model.to(device))
    torch.testing.assert_close(found, on_host if device == CPU else expected, atol=1e-3, rtol=0)
    assert torch.equal(vectors(model.to(CPU)), on_host)


def test_threads_and_mixed_precision_change_nothing(folder, model):
    expected, fresh = vectors(model), hr.load(folder)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(own, expected) for own in pool.map(vectors, [fresh] * 8))
    with torch.autocast("cpu"):
        assert torch.equal(vectors(hr.load(folder)), expected)


@pytest.mark.skipif(not workers.CAN_FORK, reason="workers fork")
def test_a_forked_worker_uses_it(model):
    expected = vectors(model)
    assert torch.equal(next(workers.in_workers(lambda texts: vectors(model, texts), [TEXTS], workers=1)), expected)


def test_the_encoders_of_released_models_stay_as_they_were(tmp_path):
    releases = Path(__file__).parents[1] / "released_models"
    for name in ("v1/frozen_transformer", "0547e6e/svm_encoder", "c12ea56/text_encoder", "c12ea56/image"):
        hr.load(releases / name).save(tmp_path)
        encoder = hr.load(tmp_path).backbone.encoder
        assert not encoder.config["may_round"] and quick_form(encoder) is None

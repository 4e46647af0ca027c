"""Pretrained encoders, as tiny local copies of each architecture, and the cache of their features."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.models._hub import save_for_hf

import hirom_torch as hr
from hirom_torch.backbones import TextEncoder
from hirom_torch.backbones.image import load_image_encoder

from .. import samples
from ..inference.test_export import run_exported

pytestmark = pytest.mark.filterwarnings("ignore")

TEXTS = ["kitchen big", "oolong", "hunting new red", "jack"] * 3
LABELS = ["a > x", "a > y", "b", "c"] * 3
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**SIZES, "image_size": 24, "patch_size": 8}


@pytest.fixture
def bert(tmp_path):
    return samples.write_transformer(tmp_path / "bert")


def fit(folder, **options):
    return hr.fit(TEXTS, LABELS, backbone=str(folder), freeze=True, trainer={"accelerator": "cpu"}, **options)


def test_a_folder_without_a_tokenizer_is_refused(bert):
    for file in bert.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(hr.InputError, match="tokenizer"):
        fit(bert)


@pytest.mark.parametrize("mode", ["cls", "lasttoken", "weightedmean", ("mean", "max")])
def test_a_sentence_model_gives_the_vectors_of_its_own_library(mode, bert, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pooling = modules.Pooling(32, mode)
    parts = [
        modules.Transformer(str(bert), max_seq_length=6),
        pooling,
        modules.Dense(32 * np.size(mode), 8),
        modules.Normalize(),
    ]
    theirs = SentenceTransformer(modules=parts, prompts={"query": "first "}, default_prompt_name="query", device="cpu")
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)

    fit(tmp_path / "theirs", out=tmp_path / "m", scorers=["regression"])
    model = hr.load(tmp_path / "m")
    texts = ["oolong", "hunting new red big jack kitchen"]
    np.testing.assert_allclose(model.backbone.encoder(model.preprocessor(texts)), theirs.encode(texts), atol=1e-5)


def test_offline_a_file_that_the_cache_lacks_is_an_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(hr.InputError, match="the cache lacks modules.json"):
        fit("nobody/nothing")


def test_image_models_get_their_own_size_and_mean(tmp_path):
    encoder = load_image_encoder("torchvision/efficientnet_b1", None, pretrained=False)
    assert encoder.config["size"] == 240

    transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION)).save_pretrained(tmp_path)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    processor |= {"image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor}))

    encoder = load_image_encoder(str(tmp_path), None, pretrained=True).eval()
    assert (encoder.config["size"], encoder.normalization) == (16, {"mean": [0.1] * 3, "std": [0.2] * 3})

    pixels = torch.randn(2, 3, 16, 16)
    assert torch.equal(encoder(pixels), encoder(pixels))


OTHERS = {
    "t5": lambda: transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=20, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    ),
    "xlnet": lambda: transformers.XLNetModel(
        transformers.XLNetConfig(vocab_size=20, d_model=16, n_layer=1, n_head=2, d_inner=16)
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(text_config={**SIZES, "vocab_size": 20}, vision_config=VISION)
    ),
    "dpr": lambda: transformers.DPRQuestionEncoder(transformers.DPRConfig(vocab_size=20, **SIZES)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_work_or_get_one_refusal(name, bert, tmp_path):
    OTHERS[name]().save_pretrained(bert)
    if name == "dpr":
        with pytest.raises(hr.InputError, match="no token vectors"):
            fit(bert)
        return

    model = fit(bert, out=tmp_path / "m")
    assert model.predict(TEXTS[:4]) == hr.load(tmp_path / "m").predict(TEXTS[:4]) == [[label] for label in LABELS[:4]]


def save_vision(name, folder):
    if name == "timm":
        save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)
        return f"local-dir:{folder}", 160

    config = transformers.AutoConfig.for_model(name, **VISION)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    return str(folder), 24


@pytest.mark.parametrize("name", ["vit", "dinov2", "timm"])
def test_vision_models_work_at_their_own_size_and_need_their_folder_no_more(name, tmp_path):
    backbone, size = save_vision(name, tmp_path / "source")
    images = samples.write_images(tmp_path / "images", each=4)
    first, second = (load_image_encoder(backbone, None, pretrained=True) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict())

    model = hr.fit(images, backbone=backbone, freeze=True, out=tmp_path / "m", trainer={"accelerator": "cpu"})
    shutil.rmtree(tmp_path / "source")

    files = sorted(images.rglob("*.png"))
    assert model.preprocessor.size == size
    torch.testing.assert_close(hr.load(tmp_path / "m").predict_probs(files), model.predict_probs(files))


def test_a_bare_auto_model_trains_and_exports_with_a_dictionary(bert, tmp_path):
    h = hr.Hierarchy.from_paths(LABELS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    model = hr.HierarchicalClassifier(transformers.AutoModel.from_pretrained(bert), h)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model.loss(batch, h.encode(LABELS)).backward()

    hr.export(model.eval(), tmp_path / "m.onnx", example=batch)

    other = tokenizer(["jack " * 9], return_tensors="pt")
    np.testing.assert_allclose(run_exported(tmp_path / "m.onnx", other.values())[0], model(other).detach(), atol=1e-5)


@pytest.mark.slow
def test_a_second_fit_encodes_only_what_is_new(bert, tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", str(tmp_path / "features"))
    forward = TextEncoder.forward
    encoded = []
    monkeypatch.setattr(TextEncoder, "forward", lambda self, x: encoded.append(len(x[0])) or forward(self, x))

    def rows_encoded(texts, **options):
        encoded.clear()
        model = hr.fit(texts, ["1", "2", "3", "4"] * 3, backbone=str(bert), freeze=True, **options)
        return sum(encoded[1:]), model.predict_probs(TEXTS)  # the first call finds the width

    first, second = rows_encoded(TEXTS), rows_encoded(TEXTS)
    assert (first[0], second[0]) == (4, 0) and torch.equal(first[1], second[1])
    assert rows_encoded(["insulin", *TEXTS[1:]])[0] == 1
    assert rows_encoded(TEXTS, pooling="cls")[0] == 4

    transformers.BertModel(transformers.AutoConfig.from_pretrained(bert)).save_pretrained(bert)
    assert rows_encoded(TEXTS)[0] == 4

    for file in (tmp_path / "features").rglob("*.db"):
        file.write_text("damaged " * 100)
    assert rows_encoded(TEXTS)[0] >= 4

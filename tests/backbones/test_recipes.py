"""Changes to a backbone, LoRA's adapters, and what Hugging Face's image models do to their pixels."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch import Trainer
from PIL import Image
from torch.utils.data import DataLoader

import hirom_torch as hr
from hirom_torch.backbones import ImageEncoder, SparseMLP
from hirom_torch.backbones.hub import add_lora

from .. import samples

pytestmark = pytest.mark.filterwarnings("ignore")

H = hr.Hierarchy.from_paths(["a > x", "a > y", "b"])
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}
PHOTOS = [Image.fromarray(own) for own in np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)]


def fresh(name, **options):
    return hr.HierarchicalClassifier.from_pretrained(name, H, pretrained=False, image_size=32, **options)


@pytest.fixture
def bert(tmp_path):
    return str(samples.write_transformer(tmp_path / "bert"))


@pytest.mark.parametrize(
    "name, options",
    [
        ("torchvision/swin_v2_t", {}),
        ("torchvision/squeezenet1_1", {}),
        ("timm/swinv2_tiny_window8_256", {"depths": [1], "num_heads": [3]}),
        ("timm/beit_base_patch16_224", {"depth": 1, "embed_dim": 24}),
        ("timm/eva02_tiny_patch14_224", {"depth": 1}),
    ],
)
def test_every_adapter_learns_and_is_merged_as_it_acted(name, options, tmp_path):
    model = fresh(name, lora_rank=2, backbone_options=options).eval()
    adapters = [weight for key, weight in model.named_parameters() if "lora_" in key]
    for weight in adapters:
        torch.nn.init.normal_(weight, std=0.05)

    model.backbone(model.prepare(PHOTOS)).square().sum().backward()
    assert adapters and all(weight.grad is not None for weight in adapters)

    model.save(tmp_path)
    for other in (hr.load(tmp_path), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(
            *(own.backbone(model.prepare(PHOTOS)) for own in (model, other)), atol=1e-3, rtol=1e-3
        )


def test_a_layer_that_no_input_reaches_gets_no_adapter_to_wait_for():
    encoder = fresh("timm/test_vit").backbone
    encoder.network.spare = torch.nn.Linear(2, 2).requires_grad_(False)
    add_lora(encoder, 2)
    encoder(torch.randn(1, 3, 32, 32)).sum().backward()
    assert all(weight.grad is not None for weight in encoder.parameters() if weight.requires_grad)


@pytest.mark.parametrize("make", [lambda: hr.MLP(4, [3, 3]), lambda: SparseMLP(9, [3, 3], dense_features=2)])
def test_our_networks_can_be_built_on_the_meta_device(make):
    with torch.device("meta"):
        late = make()
    torch.manual_seed(0)
    for part in late.to_empty(device="cpu").modules():
        getattr(part, "reset_parameters", lambda: None)()

    torch.manual_seed(0)
    torch.testing.assert_close(late.state_dict(), make().state_dict())


@pytest.mark.parametrize("options", [{"exclusive": True}, {"head": "flat", "lora_rank": 2}])
def test_before_training_a_text_that_is_a_name_gets_that_label(options, bert):
    names = ["kitchen", "oolong", "hunting", "jack"]
    model = hr.HierarchicalClassifier.from_pretrained(bert, hr.Hierarchy.from_paths(names), **options)
    assert model.training and [ranked[0][0] for ranked in model.rank(names, k=1)] == names

    of_codes = hr.HierarchicalClassifier.from_pretrained(bert, hr.Hierarchy.from_paths(["1", "2"]), **options)
    assert of_codes.head.weight.abs().max() < 0.1 < model.head.weight.abs().max()


def test_raw_texts_in_a_loader_are_refused(bert):
    loader = DataLoader([("oolong", 1)] * 4, 4)
    with pytest.raises(hr.InputError, match="tokenizer"):
        hr.fit(loader, val=loader, hierarchy=H, backbone=bert)


SQUARE = {"height": 32, "width": 32}
PUBLISHED = {
    "Beit": (VISION | {"use_mean_pooling": True}, {"size": SQUARE, "do_center_crop": False}),
    "MobileViT": ({"hidden_sizes": [8] * 3, "image_size": 32}, {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    "EfficientNet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        {"size": SQUARE, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.478, 0.473, 0.474]},
    ),
    "ViT": (VISION, {"size": SQUARE, "do_normalize": False}),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_features_are_those_that_the_published_classifier_reads(name, tmp_path, capfd):
    config, preparation = PUBLISHED[name]
    theirs = getattr(transformers, f"{name}ForImageClassification")(getattr(transformers, f"{name}Config")(**config))
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    processor = getattr(transformers, f"{name}ImageProcessor")(**preparation)
    for part in (theirs, processor):
        part.save_pretrained(tmp_path / "source")
    theirs.classifier = torch.nn.Identity()
    pixels = processor(PHOTOS, return_tensors="pt")["pixel_values"]

    capfd.readouterr()
    hr.HierarchicalClassifier.from_pretrained(str(tmp_path / "source"), H).save(tmp_path / "m")
    assert "Loading weights" not in capfd.readouterr().err and transformers.logging.is_progress_bar_enabled()

    model = hr.load(tmp_path / "m")
    torch.testing.assert_close(model.prepare(PHOTOS), pixels, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.backbone(pixels), theirs.eval()(pixels).logits, atol=1e-4, rtol=1e-4)


def test_a_beit_of_an_earlier_release_still_reads_its_first_token():
    architecture = json.loads(transformers.BeitConfig(**VISION).to_json_string(use_diff=False))
    encoder = ImageEncoder("beit", 32, architecture=architecture, projects=True).eval()
    pixels = torch.randn(2, 3, 32, 32)
    assert torch.equal(encoder(pixels), encoder.network.model(pixels).last_hidden_state[:, 0])


def as_sentence_model(bert):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(bert, device="cpu").save(f"{bert}_pooled", create_model_card=False)
    return f"{bert}_pooled"


@pytest.mark.parametrize(
    "name, options, rate",
    [
        ("timm/test_vit", {"drop_path_rate": 0.3}, "drop_prob"),
        ("torchvision/convnext_tiny", {"stochastic_depth_prob": 0.3}, "p"),
        (str, {"hidden_dropout_prob": 0.3}, "p"),
        (as_sentence_model, {"hidden_dropout_prob": 0.3}, "p"),
    ],
)
def test_options_reach_the_network_and_come_back_from_its_folder(name, options, rate, bert, tmp_path):
    load = (
        fresh
        if isinstance(name, str)
        else lambda own, **more: hr.HierarchicalClassifier.from_pretrained(own(bert), H, **more)
    )
    model = load(name, backbone_options=options)
    model.save(tmp_path / "m")
    for own in (model, hr.load(tmp_path / "m")):
        assert max(getattr(part, rate, 0) for part in own.backbone.modules()) == pytest.approx(0.3)


@pytest.mark.parametrize(
    "name", ["timm/test_vit", "timm/swin_tiny_patch4_window7_224", "torchvision/mobilenet_v3_small", None]
)
def test_an_option_that_the_network_lacks_is_refused(name, bert):
    with pytest.raises(hr.InputError, match="drop_paht_rate"):
        fresh(name or bert, backbone_options={"drop_paht_rate": 0.1})


class Trap:
    """Unpickling it leaves a file."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


@pytest.fixture
def traps(tmp_path, monkeypatch):
    """Options that would load a pickle or import a module, either of which leaves a mark."""
    mark, weights = tmp_path / "mark", str(tmp_path / "trap.pth")
    torch.save(Trap(mark), weights)
    (tmp_path / "trap.py").write_text(f"open({str(mark)!r}, 'w')\nclass Model: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    opened = []
    monkeypatch.setattr(torch.serialization, "_open_file_like", _noting(torch.serialization._open_file_like, opened))

    yield {
        "checkpoint_path": weights,
        "pretrained_cfg": {"file": weights},
        "pretrained_cfg_overlay": {"file": weights},
        "weights": weights,
        "trust_remote_code": True,
        "auto_map": {"AutoModel": "trap.Model", "AutoConfig": "trap.Model"},
        "attn_implementation": f"{tmp_path}:trap",
        "act_layer": {"class_path": "trap.Model"},
        "norm_layer": "trap.Model",
    }
    assert not mark.exists() and weights not in opened


def _noting(function, calls):
    return lambda name, mode: (calls.append(name), function(name, mode))[1]


@pytest.mark.parametrize("name", ["timm/test_vit", "torchvision/resnet18", None])
def test_options_that_name_code_or_files_are_refused(name, traps, bert):
    for key, value in (traps | {"norm": torch.nn.LayerNorm}).items():
        with pytest.raises(hr.InputError):
            fresh(name or bert, backbone_options={key: value})


def planted(description, key, value):
    """In each place from which a backbone or its preparation is built."""
    config = description["backbone"]["config"]
    for place in ("timm_arguments", "torchvision_arguments", "architecture"):
        if place in config:
            config[place] = (config[place] or {}) | {key: value}
    description["settings"] |= {"backbone_options": {key: value}, "augment": {"class_path": "trap.Model"}}
    if "augment" in description["preprocessor"]["config"]:
        description["preprocessor"]["config"]["augment"] = {"class_path": "trap.Model"}
    return json.dumps(description)


@pytest.mark.parametrize("name", ["timm/test_vit", "torchvision/squeezenet1_1", None])
def test_planted_in_a_folder_or_a_checkpoint_they_run_nothing(name, traps, bert, tmp_path):
    model = fresh(name or bert)
    rows = PHOTOS if name else ["oolong"] * 3
    model.save(tmp_path / "m")
    trainer = Trainer(max_steps=1, accelerator="cpu", barebones=True)
    trainer.fit(hr.Task(model, mixup=0.2 * bool(name)), DataLoader([(model.prepare(rows), H.encode(["b"] * 3))], None))
    trainer.save_checkpoint(tmp_path / "a.ckpt")

    manifest = next((tmp_path / "m").glob("*.json"))
    saved, checkpoint = manifest.read_text(), torch.load(tmp_path / "a.ckpt")
    block = checkpoint["hirom"]
    opened = 0
    for key, value in traps.items():
        manifest.write_text(planted(json.loads(saved), key, value))
        torch.save(
            checkpoint | {"hirom": block | {"model": planted(json.loads(block["model"]), key, value)}},
            tmp_path / "a.ckpt",
        )
        for load in (lambda: hr.load(tmp_path / "m"), lambda: hr.Task.load_from_checkpoint(tmp_path / "a.ckpt").model):
            try:
                load().prepare(rows, augment=True)
                opened += 1
            except hr.InputError:
                continue
    assert opened or "torchvision" in name


@pytest.mark.parametrize("hidden", [[100_000_000], [60_000, 60_000]])
def test_layers_that_no_memory_holds_are_refused(hidden):
    with pytest.raises(hr.InputError, match="above the limit"):
        hr.MLP(8, hidden=hidden)

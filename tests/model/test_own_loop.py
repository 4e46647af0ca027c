"""From a user's own loop, or the Trainer of transformers, to every command."""

import pandas as pd
import pytest
import torch
from PIL import Image

import hirom_torch as hr

from .. import own_code, samples
from ..samples import hirom

FRAME = samples.texts(120)
LABELS = [cell.split("|") for cell in FRAME["labels"]]
peft, transformers = map(pytest.importorskip, ["peft", "transformers"])
HIERARCHY = hr.Hierarchy.from_paths(samples.PATHS)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(samples.write_transformer(tmp_path_factory.mktemp("bert")))


def train(model, texts, target, steps=100):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    x = model.prepare(texts)
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(x, target).backward()
        optimizer.step()
    return model.eval()


def built(how, bert):
    if how in ("from_pretrained", "lora_rank"):
        return hr.HierarchicalClassifier.from_pretrained(bert, HIERARCHY, lora_rank=4 if how == "lora_rank" else None)

    backbone = transformers.AutoModel.from_pretrained(bert)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    return hr.HierarchicalClassifier(peft.get_peft_model(backbone, config) if how == "peft" else backbone, HIERARCHY)


@pytest.mark.parametrize("how", ["from_pretrained", "lora_rank", "auto_model", "peft"])
def test_a_transformer_reopens_by_itself_and_serves_the_commands(how, bert, tmp_path, device):
    torch.manual_seed(0)
    model = train(built(how, bert).to(device), list(FRAME["text"]), HIERARCHY.encode(LABELS))
    model.save(tmp_path / "model")
    assert torch.allclose(
        hr.load(tmp_path / "model").predict_probs(["oolong"]), model.predict_probs(["oolong"]).cpu(), atol=0.02
    )

    samples.texts(seed=1).to_csv(tmp_path / "new.csv", index=False)
    assert hirom("evaluate", tmp_path / "model", tmp_path / "new.csv", "--json").json()["micro_ap"] > 0.7


def test_lora_as_an_option_changes_the_encoder_and_saves_no_adapters(bert, tmp_path):
    model = hr.fit(FRAME, backbone=bert, lora_rank=4, epochs=20, backbone_lr=0.02, lr=0.02, out=tmp_path)
    assert not any("lora" in name for name in hr.load(tmp_path).state_dict())
    assert model.settings["validation"]["micro_ap"] > model.settings["validation"]["blind_micro_ap"] + 0.2


def test_the_trainer_of_transformers_needs_no_wrapper(bert, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    target = HIERARCHY.encode(LABELS)
    rows = [{**tokenizer(text), "labels": labels.tolist()} for text, labels in zip(FRAME["text"], target)]

    model = built("auto_model", bert)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=60, learning_rate=0.01, report_to=[], use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()

    assert trainer.evaluate(rows)["eval_loss"] < 0.8 * before
    assert trainer.predict(rows).predictions.shape == target.shape


def test_a_module_of_ones_own_is_named_on_the_command_line(tmp_path):
    target = own_code.HIERARCHY.encode([[name] for name in own_code.CLASSES])
    train(own_code.make_model(), own_code.WORDS, target).save(tmp_path / "model")
    texts = [f"{word} {number}" for number in range(10) for word in own_code.WORDS]
    pd.DataFrame({"text": texts, "labels": own_code.CLASSES * 10}).to_csv(tmp_path / "new.csv", index=False)
    files = [tmp_path / "model", tmp_path / "new.csv"]
    named = ["--backbone", "tests.own_code.make_model"]

    hirom("predict", *files, "--out", tmp_path / "out.csv", *named)
    assert pd.read_csv(tmp_path / "out.csv")["labels"].tolist() == own_code.CLASSES * 10
    assert hirom("evaluate", *files, "--json", *named).json()["exact_match"] == 1

    assert "--backbone" in hirom("evaluate", *files, fails=True).error
    assert "prepare" in hirom("evaluate", *files, "--backbone", "tests.own_code.Network", fails=True).error
    assert "no attribute" in hirom("evaluate", *files, "--backbone", "tests.own_code.nothing", fails=True).error


def test_a_model_of_plain_tensors_is_served():
    model = hr.HierarchicalClassifier(own_code.Network(), own_code.HIERARCHY).eval()
    client = samples.client(model)
    reply = client.post("/predict", json={"rows": [{"features": [1, 2, 3, 4]}]})

    assert sorted(reply.json()["rows"][0]["labels"]) == model.predict([[1, 2, 3, 4]])[0]
    for row in ({"features": [1, 2]}, {"text": "woof"}, {}):
        assert client.post("/predict", json={"rows": [row]}).status_code == 422


@pytest.mark.parametrize("how", ["from_pretrained", "auto_model"])
def test_tokens_that_were_added_are_saved_or_asked_for(how, bert, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    tokenizer.add_tokens(["sencha", "machete"])
    model = built(how, bert).eval()
    getattr(model.backbone, "network", model.backbone).resize_token_embeddings(len(tokenizer))
    texts = ["sencha", "machete"]
    expected = model(dict(tokenizer(texts, return_tensors="pt")))

    with pytest.warns(hr.InputWarning, match="model.preprocessor = tokenizer"):
        model.save(tmp_path)
    with pytest.raises(hr.InputError, match="prepare="):
        hr.load(tmp_path).predict(texts)
    torch.testing.assert_close(hr.load(tmp_path, prepare=tokenizer).predict_probs(texts), expected)

    model.preprocessor = tokenizer
    model.save(tmp_path)
    torch.testing.assert_close(hr.load(tmp_path).predict_probs(texts), expected)


def test_a_pair_of_sentences_is_read_as_transformers_reads_it(bert):
    pair = dict(transformers.AutoTokenizer.from_pretrained(bert)(["big jack"], ["red oolong"], return_tensors="pt"))
    expected = transformers.AutoModel.from_pretrained(bert)(**pair).last_hidden_state.mean(1)
    torch.testing.assert_close(built("from_pretrained", bert).eval().features(pair), expected)


@pytest.mark.parametrize("stated, expected", [(32, 32), (20, 20), (int(1e30), 30)])
def test_a_text_is_read_as_far_as_its_tokenizer_says(stated, expected, tmp_path):
    folder = samples.write_transformer(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder, model_max_length=stated).save_pretrained(folder)
    ids, _ = built("from_pretrained", str(folder)).prepare(["jack " * 99])
    assert ids.shape == (1, expected)


def test_an_encoder_that_cannot_read_the_script_is_refused(bert):
    with pytest.raises(hr.InputError, match="cannot read these texts.*multilingual"):
        hr.fit(["ชาเขียวร้อน", "มีดทำครัว"] * 5, ["Tea", "Knives"] * 5, backbone=bert)


def test_a_set_of_paths_has_one_order():
    assert hr.Hierarchy.from_paths(set(samples.PATHS)) == hr.Hierarchy.from_paths(sorted(samples.PATHS, key=repr))


def test_augmentation_keeps_left_and_right():
    model = hr.HierarchicalClassifier.from_pretrained("timm/test_resnet", HIERARCHY, pretrained=False, image_size=32)
    bright_on_the_right = Image.linear_gradient("L").rotate(90).convert("RGB")
    pixels = model.prepare([bright_on_the_right] * 30, augment=True)
    assert (pixels[..., -1].mean((1, 2)) > pixels[..., 0].mean((1, 2))).all()

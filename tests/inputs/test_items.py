"""Images with the labels' names, and items that have photos beside texts. All rows and models here are constructed."""

import base64

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from PIL import Image

import hirom_torch as hr
from examples.exported_input import build
from hirom_torch.serving import make_app

from .. import samples
from ..backbones.test_encoders import SIZES, VISION
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

CNN = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32}
COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def items(folder, rows, seed):
    """The photo shows the colour and the title names the thing, so that neither alone is enough."""
    rng = np.random.default_rng(seed)
    found = []
    for row, word in enumerate(samples.made_up_words(rng, rows)):
        colour, thing = rng.choice(list(COLOURS)), rng.choice(["kitchen", "hunting"])
        names = [f"{seed}-{row}-{number}.png" for number in range(1 + row % 2)]
        for name in names:
            Image.fromarray(rng.normal(COLOURS[colour], 25, (16, 16, 3)).clip(0, 255).astype(np.uint8)).save(
                folder / name
            )
        found.append({"text": f"{thing} {word}", "image": "|".join(names), "labels": f"{thing} > {colour}"})
    return pd.DataFrame(found)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    train = items(folder, 100, seed=0)
    train.loc[:3, "image"] = ""
    train.loc[4:7, "text"] = ""
    train.to_csv(folder / "train.csv", index=False)
    items(folder, 40, seed=1).to_csv(folder / "test.csv", index=False)

    hr.fit(folder / "train.csv", **CNN, freeze=True, scorers=["linear", "regression"], out=folder / "model")
    return folder


def test_photos_and_titles_together_tell_what_neither_does(shop):
    assert hirom("evaluate", shop / "model", shop / "test.csv", "--json").json()["accuracy"] > 0.9


def test_such_items_can_be_fine_tuned(shop):
    model = hr.fit(shop / "train.csv", **CNN, epochs=40, backbone_lr=3e-3, augment=False)
    assert hr.evaluate(model, hr.read_data(shop / "test.csv"))["accuracy"] > 0.7


def test_a_missing_part_is_fine_and_an_empty_item_is_not(shop):
    model = hr.load(shop / "model")
    [by_title], [by_photo] = model.predict(
        [{"text": "kitchen", "image": None}, {"text": None, "image": shop / "1-0-0.png"}], miss_cost=9
    )
    colour = pd.read_csv(shop / "test.csv")["labels"][0].split()[-1]
    assert by_title.startswith("kitchen") and by_photo.endswith(colour)

    (shop / "empty.csv").write_text("id,text,image\n1,kitchen,\n2,,")
    assert (
        "line 3 has no image, and no other input"
        in hirom("predict", shop / "model", shop / "empty.csv", "--out", shop / "o.csv", fails=True).error
    )


def test_items_are_served_and_exported(shop, tmp_path):
    model = hr.load(shop / "model")
    photos = [shop / "1-1-0.png", shop / "1-1-1.png"]
    rows = [{"text": "hunting", "image": photos}, {"text": "kitchen", "image": []}]

    sent = [row | {"image": [base64.b64encode(photo.read_bytes()).decode() for photo in row["image"]]} for row in rows]
    reply = TestClient(make_app(model)).post("/predict", json={"rows": sent, "explain": True}).json()
    assert [row["labels"] for row in reply["rows"]] == model.predict(rows)
    assert {"hunting", "image"} <= set(reply["rows"][0]["explanation"])

    description = pd.read_json(hr.export(model, tmp_path / "m.pt2"), typ="series", precise_float=True)
    inputs = build(description, [row | {"image": [Image.open(photo) for photo in row["image"]]} for row in rows])
    probs, *_ = torch.export.load(tmp_path / "m.pt2").module()(*map(torch.from_numpy, inputs.values()))
    torch.testing.assert_close(probs, model.predict_probs(rows), atol=1e-3, rtol=0)


def test_reports_show_the_images(shop):
    test = pd.read_csv(shop / "test.csv")
    test.loc[:5, "labels"] = "kitchen > red"
    test.to_csv(shop / "wrong.csv", index=False)
    hirom("diagnose", shop / "model", shop / "wrong.csv", "--out", shop / "report.html")

    options = [*samples.TINY_CNN, "--model.freeze", True, "--model.scorers", "[linear, regression]", "--folds", 2]
    hirom("audit", "--data.train", shop / "wrong.csv", *options, "--out", shop / "audit.html")
    for name, caption in [("report", "taken for"), ("audit", "Remove: kitchen &gt; red")]:
        gallery = (shop / f"{name}.html").read_text().partition('<div class="gallery">')[2]
        assert caption in gallery and "data:image/jpeg" in gallery


@pytest.fixture
def clip(tmp_path):
    """A tiny untrained one."""
    folder = samples.write_transformer(tmp_path / "clip")
    text = {**SIZES, "vocab_size": 20, "max_position_embeddings": 12, "eos_token_id": 3}
    transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    ).save_pretrained(folder)
    return folder


def test_names_alone_give_the_scores_of_clip_itself(clip, tmp_path):
    h = hr.Hierarchy(["kitchen", "hunting", "oolong"])
    hr.fit(hierarchy=h, backbone=str(clip), image_column="image", out=tmp_path / "m")
    model = hr.load(tmp_path / "m")
    photos = sorted(samples.write_images(tmp_path / "photos", each=2).rglob("*.png"))

    prompts = [f"a photo of {name}." for name in h.names]
    tokens = transformers.AutoTokenizer.from_pretrained(clip)(
        prompts, padding="max_length", max_length=12, return_tensors="pt"
    )
    theirs = transformers.AutoModel.from_pretrained(clip)(tokens["input_ids"], model.preprocessor(photos))
    assert model.predict_probs(photos).argsort(1).equal(theirs.logits_per_image.argsort(1))


def test_names_need_a_text_side():
    with pytest.raises(hr.InputError, match="has no text side"):
        hr.fit(hierarchy=hr.Hierarchy(["kitchen", "hunting"]), image_column="image", **CNN)


@pytest.mark.parametrize("exclusive", [True, False])
def test_fine_tuning_starts_from_the_names(exclusive, tmp_path):
    names = ["kitchen", "hunting", "oolong", "insulin"]
    options = {
        "freeze": False,
        "lr": 1e-9,
        "backbone_lr": 1e-9,
        "epochs": 1,
        "calibrate": False,
        "exclusive": exclusive,
    }
    model = hr.fit(names * 5, names * 5, backbone=str(samples.write_transformer(tmp_path)), **options)
    assert [row[0][0] for row in model.rank(names)] == names

"""A text encoder computes little padding, and its vectors are those of each row alone."""

import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch.inputs.encoding import encode_once

from .. import samples

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", "off")
    source = str(samples.write_transformer(tmp_path / "bert"))
    return hr.HierarchicalClassifier.from_pretrained(source, hr.Hierarchy.from_paths(["1 > 2", "3"])).eval()


def mixed_texts(count=400):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(list(samples.WORDS), random.choice([1, 2, 3, 28]))) for _ in range(count)]


def passes_of(encoder):
    masks = []
    encoder.network.register_forward_pre_hook(
        lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True
    )
    return masks


@pytest.mark.parametrize("work", ["predict", "features"])
def test_little_padding_is_computed(work, model, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    texts, masks = mixed_texts(), passes_of(model.backbone)
    if work == "predict":
        model.predict(texts)
    else:
        encode_once(model.backbone, model.preprocessor, model.preprocessor.accept(texts), torch.device("cpu"))

    assert sum(mask.numel() for mask in masks) < 1.15 * sum(mask.sum() for mask in masks)
    assert len(masks) < 20


@pytest.mark.parametrize("side", ["right", "left"])
def test_rows_come_back_in_their_order_as_one_pass_gives_them(side, model, device):
    ids, mask = (part.flip(1) if side == "left" else part for part in model.prepare(mixed_texts(700)))
    x = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    expected = model.backbone(x).detach()

    masks = passes_of(model.backbone.to(device))
    with torch.no_grad():
        found = model.backbone({name: part.to(device) for name, part in x.items()})
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)
    assert device.type == "cpu" or 1 < len(masks) < 5

"""Mixup, CutMix, label smoothing, dropout and transforms: each changes training as it should, or is refused."""

import json

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

import hirom_torch as hr

from .. import samples
from ..own_code import Network, Points

pytestmark = pytest.mark.filterwarnings("ignore")

FLAT = hr.Hierarchy.from_paths(list("abcd"))
TREE = hr.Hierarchy.from_paths(["a > x", "a > y", "b > z", "c"])
LEAVES = TREE.encode([["a > x"], ["a > y"], ["b > z"], ["c"]])
CPU = {"accelerator": "cpu"}
TINY = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32, "epochs": 2, "trainer": CPU}


def step(model, batch, number=0, **options):
    """The loss, and what the backbone was given."""
    seen = []
    hook = model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss = hr.Task(model, **options).training_step(batch, number)
    hook.remove()
    return loss, seen[0]


def model_on(hierarchy, width, **options):
    torch.manual_seed(0)
    model = hr.HierarchicalClassifier(nn.Sequential(nn.Flatten(), nn.Linear(width, 6)), hierarchy, **options)
    nn.init.normal_(model.head.weight)
    return model


def own_images(rows=4):
    """Each is 1 in a channel of its own, so that a blend's channels show its shares."""
    return torch.eye(rows)[:, :, None, None].expand(-1, -1, 8, 8)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("head", ["softmax", "flat_softmax"])
def test_on_a_flat_hierarchy_the_loss_is_that_of_cross_entropy(number, head):
    model = model_on(FLAT, 256, head=head)
    loss, seen = step(model, (own_images(), torch.eye(4).bool()), number, mixup=2.0, label_smoothing=0.1)

    shares = seen.mean((2, 3))
    is_cut = ((seen == 0) | (seen == 1)).all()
    assert 0 < shares[0, 0] < 1 and is_cut == (number == 1)
    torch.testing.assert_close(loss, F.cross_entropy(model.outputs(seen), shares, label_smoothing=0.1))


@pytest.mark.parametrize("head", ["sigmoid", "softmax", "flat"])
def test_on_a_tree_the_loss_is_that_of_the_mean_target(head):
    model = model_on(TREE, 4, head=head)
    loss, shares = step(model, (torch.eye(4), LEAVES), mixup=2.0, label_smoothing=0.2)
    soft = 0.8 * shares @ LEAVES.float() + 0.2 * LEAVES.float().mean(0)
    torch.testing.assert_close(loss, model.loss(shares, soft))


@pytest.mark.parametrize("head", ["sigmoid", "softmax"])
def test_coarse_labels_masks_and_weights_stay_with_their_rows(head):
    model = model_on(TREE, 4, head=head, unknown_below=True)
    target = TREE.encode([["a"], ["a > y"], ["b > z"], ["c"]])
    weights = torch.tensor([1.0, 5.0, 0.0, 2.0])
    known = torch.ones_like(target)
    known[3, TREE.names.index("a")] = False
    loss, shares = step(model, hr.Batch(torch.eye(4), target, weights, known=known), mixup=2.0)

    pairs = [(blend, [row]) for blend in shares for row in range(4)]
    terms = [blend[row] * weights[row] * model.loss(blend[None], target[row], known=known[row]) for blend, row in pairs]
    torch.testing.assert_close(loss, sum(terms)[0] / weights.sum())


@pytest.mark.parametrize("shape", [(4,), (4, 3, 2)])
def test_indices_train_and_score_as_their_label_sets_do(shape):
    torch.manual_seed(0)
    x, indices = torch.randn(*shape, 4), torch.randint(len(TREE), shape)
    indices.view(-1)[1] = -100
    sets = TREE.encode([[name] for name in TREE.names])[indices.clamp(min=0)]

    found = []
    for batch in ((x, indices), hr.Batch(x, sets, (indices >= 0).float())):
        torch.manual_seed(0)
        task = hr.Task(hr.HierarchicalClassifier(Network(), TREE, exclusive=True), mixup=1.0, label_smoothing=0.1)
        loader = torch.utils.data.DataLoader([batch] * 2, None, collate_fn=lambda own: own)
        trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **CPU)
        trainer.fit(task, loader, loader)
        found.append(trainer.callback_metrics)
    torch.testing.assert_close(*found)


def test_no_member_sees_its_own_fold_in_a_blend():
    model = hr.HierarchicalClassifier(hr.MLP(4, [8], dropout=0, members=2), TREE)
    batch = hr.Batch(torch.eye(4), LEAVES, fold=torch.tensor([0, 1, 1, 1]))
    step(model, batch, mixup=2.0, label_smoothing=0.1)[0].backward()

    reached = model.backbone.layers[0].weight.grad.abs().sum(2) > 0
    assert reached.tolist() == [[False, True, True, True], [False] * 4]


def test_smoothing_lets_no_path_end_above_a_leaf():
    hierarchy = hr.Hierarchy.from_paths([f"{top} > {leaf}" for top in "abc" for leaf in range(997)])
    model = model_on(hierarchy, 4, exclusive=True)
    step(model, (torch.eye(4), hierarchy.encode([["a > 1"]] * 4)), label_smoothing=0.1)
    assert model.head.can_end.sum() == 3 * 997


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return samples.write_images(tmp_path_factory.mktemp("photos"), each=6)


class Inputs(pl.Callback):
    """What the head and the backbone get in training."""

    def on_train_start(self, trainer, task):
        self.features, self.pixels = [], []
        outputs = task.model.head.member_outputs
        task.model.head.member_outputs = lambda x: (task.training and self.features.append(x), outputs(x))[1]
        task.model.backbone.register_forward_pre_hook(lambda own, x: self.pixels.extend(x[:1] * own.training))


@pytest.mark.parametrize("backbone", ["timm/test_vit", "torchvision/swin_t", "own"])
def test_dropout_reaches_any_backbone(backbone, photos):
    seen = Inputs()
    options = {"dropout": 0.5, "epochs": 1, "trainer": CPU | {"callbacks": [seen]}}
    if backbone == "own":
        hr.fit(Points(), backbone=Network(), **options)
    else:
        hr.fit(photos, **TINY | options | {"backbone": backbone})
    assert 0.4 < (torch.cat(seen.features) == 0).float().mean() < 0.6


WHITE = {
    "v2": v2.Compose([v2.RandomResizedCrop(20), v2.RandomErasing(1, scale=(0.3, 0.31), ratio=(1, 1), value=255)]),
    "v1": transforms.Compose([transforms.ToTensor(), transforms.RandomErasing(1, (0.3, 0.31), (1, 1), value=1)]),
    "function": lambda image: Image.new("L", (5, 7), 255),
}


@pytest.mark.parametrize("name", WHITE)
def test_a_transform_changes_training_images_and_is_not_saved(name, photos, tmp_path):
    seen = Inputs()
    trainer = CPU | {"callbacks": [seen], "default_root_dir": tmp_path}
    hr.fit(photos, **TINY | {"trainer": trainer}, augment=WHITE[name], out=tmp_path / "m")
    model = hr.load(tmp_path / "m")

    white = model.prepare([Image.new("RGB", (9, 9), "white")])
    assert (torch.cat(seen.pixels) == white).all(1).float().mean((1, 2)).min() > 0.1
    assert not (model.prepare(sorted(photos.rglob("*.png")), augment=True) == white).all(1).any()
    assert model.settings["augmentation"] and model.preprocessor.transform is None


def test_a_transform_also_serves_an_update_and_a_loop_of_your_own(photos):
    seen = Inputs()
    earlier = hr.fit(photos, **TINY)
    hr.fit(photos, init_from=earlier, epochs=1, augment=WHITE["function"], trainer=CPU | {"callbacks": [seen]})
    assert torch.cat(seen.pixels).std((0, 2, 3)).max() < 1e-5

    options = {"pretrained": False, "image_size": 32, "augment": WHITE["function"]}
    model = hr.HierarchicalClassifier.from_pretrained("timm/test_resnet", TREE, **options)
    black = [np.zeros((9, 9, 3), np.uint8)]
    assert model.prepare(black).max() < 0 < model.prepare(black, augment=True).min()


@pytest.mark.parametrize(
    "augment, message",
    [
        (v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.0] * 3, [1.0] * 3)]), "Normalize"),
        (v2.ToDtype(torch.float32), "from 0 to 1"),
        (v2.FiveCrop(8), "must return"),
        (v2.MixUp(), "augment fails"),
        ("randaugment", "true, false or a torchvision transform"),
    ],
)
def test_a_transform_that_gives_no_image_is_refused(augment, message, photos):
    with pytest.raises(hr.InputError, match=message):
        hr.fit(photos, **TINY, augment=augment)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_rank": 2, "layer_decay": 0.7, "backbone": "timm/test_vit"},
        {"freeze": True, "head": "sigmoid", "members": 3},
    ],
)
@pytest.mark.parametrize("name, value", [("mixup", 1.0), ("label_smoothing", 0.3)])
def test_each_changes_a_fit_with_lora_or_a_frozen_encoder(name, value, options, photos):
    plain, changed = (hr.fit(photos, **TINY | options | own).head.weight for own in ({}, {name: value}))
    assert changed.isfinite().all() and not torch.allclose(plain, changed)


@pytest.mark.parametrize("name, value", [("augment", v2.RandAugment()), ("layer_decay", 0.8)])
def test_a_frozen_encoder_refuses_what_it_cannot_use(name, value, photos):
    with pytest.raises(hr.InputError, match=name):
        hr.fit(photos, **TINY, freeze=True, head="sigmoid", **{name: value})


def test_tokens_and_bags_refuse_mixup_and_loaders_a_transform(tmp_path):
    for backbone in ("ngram", str(samples.write_transformer(tmp_path))):
        with pytest.raises(hr.InputError, match="mixup"):
            hr.fit(
                samples.texts(),
                backbone=backbone,
                head="sigmoid",
                lora_rank=None if backbone == "ngram" else 2,
                mixup=0.2,
                trainer=CPU,
            )
    with pytest.raises(hr.InputError, match="augment"):
        hr.fit(Points(), augment=v2.RandAugment(), trainer=CPU)


def test_the_command_takes_a_transform_by_its_class_path(photos, tmp_path):
    parts = [{"class_path": "torchvision.transforms.v2.RandAugment", "init_args": {"num_ops": 3}}]
    augment = {"class_path": "torchvision.transforms.v2.Compose", "init_args": {"transforms": parts}}
    flags = ["--model.augment", json.dumps(augment), "--model.mixup", 0.2, "--model.epochs", 2, *samples.TINY_CNN]
    samples.hirom("fit", "--data.train", photos, "--out", tmp_path, *flags)
    assert "num_ops=3" in hr.load(tmp_path).settings["augmentation"]

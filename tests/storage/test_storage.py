import errno
import os
import shutil

import pytest
import torch
from torch import nn

import hirom_torch as hr
from hirom_torch import storage
from hirom_torch.storage import FORMAT_VERSION

from .. import oracles, samples

H = hr.Hierarchy.from_edges(oracles.PETS, titles={"dog": "Canis"})


def fresh(seed):
    torch.manual_seed(seed)
    return hr.HierarchicalClassifier(hr.MLP(3, [4]), H, miss_cost=seed + 1).eval()


def assert_holds(folder, model):
    loaded, x = hr.load(folder), torch.ones(1, 3)
    assert torch.equal(loaded(x), model(x)) and loaded.miss_cost == model.miss_cost
    assert loaded.hierarchy == H and loaded.hierarchy.titles == H.titles


def test_saving_again_replaces_the_model_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for seed in (0, 1, 1):
        fresh(seed).save(tmp_path)
    assert_holds(tmp_path, fresh(1))
    assert len(list(tmp_path.iterdir())) == 3
    (tmp_path / "model.json").write_text('{"another": "program"}')
    with pytest.raises(hr.InputError, match="would be lost"):
        fresh(0).save(tmp_path)


@pytest.mark.parametrize("step", [0, 1])
def test_a_full_disk_leaves_the_earlier_model(tmp_path, monkeypatch, step):
    fresh(0).save(tmp_path)
    before, calls = set(tmp_path.iterdir()), iter(range(2))

    def fsync(descriptor):
        if next(calls) == step:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        fresh(1).save(tmp_path)
    assert_holds(tmp_path, fresh(0))
    assert set(tmp_path.iterdir()) == before


def test_a_kill_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch):
    folder, replace, moments = tmp_path / "model", os.replace, []
    fresh(0).save(folder)

    def photographed(source, target):
        moments.append(shutil.copytree(folder, tmp_path / f"before{len(moments)}"))
        replace(source, target)
        moments.append(shutil.copytree(folder, tmp_path / f"after{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", photographed)
        fresh(1).save(folder)
    for moment, seed in zip(moments, [0, 0, 0, 1], strict=True):
        assert_holds(moment, fresh(seed))
        fresh(2).save(moment)
        assert len(list(moment.iterdir())) == 2


def edit(folder, old, new):
    (folder / "model.json").write_text((folder / "model.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage, message",
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "model.json").unlink(), "model.json is missing"),
        (lambda folder: next(folder.glob("weights*")).unlink(), "safetensors is missing"),
        (lambda folder: os.truncate(next(folder.glob("weights*")), 100), "safetensors is damaged"),
        (lambda folder: os.truncate(folder / "model.json", 100), "model.json is damaged"),
        (lambda folder: edit(folder, "beagle", "poodle"), "was altered"),
        (
            lambda folder: edit(folder, f'"format_version": {FORMAT_VERSION}', '"format_version": 99'),
            "version 99.*upgrade",
        ),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    fresh(0).save(tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(hr.InputError, match=f"model: .*{message}"):
        hr.load(tmp_path / "model")
    assert samples.hirom("predict", tmp_path / "model", "a.csv", "--out", "b.csv", fails=True).err.count("\n") == 1


@pytest.mark.parametrize(
    "backbone, message",
    [
        ({"type": "os.system", "config": {}}, "unknown type"),
        ({"type": "image", "config": {"name": "hf-hub:someone/model"}}, "timm/NAME"),
        ({"type": "transformer", "config": {"architecture": {"model_type": "own", "auto_map": {}}}}, "do not fit"),
    ],
)
def test_a_folder_can_name_only_known_backbones(tmp_path, backbone, message):
    fresh(0).save(tmp_path)
    saved, tensors = storage.read(tmp_path)
    saved.pop("weights")
    storage.write(tmp_path, saved | {"backbone": backbone}, tensors)
    with pytest.raises(hr.InputError, match=message):
        hr.load(tmp_path)


def test_your_own_backbone_with_tied_weights(tmp_path):
    def tied():
        layer = nn.Linear(3, 3)
        return nn.Sequential(layer, nn.ReLU(), layer)

    model = hr.HierarchicalClassifier(tied(), H)
    model.save(tmp_path)
    with pytest.raises(hr.InputError, match="your own Sequential.*backbone="):
        hr.load(tmp_path)
    assert torch.equal(hr.load(tmp_path, backbone=tied())(torch.ones(1, 3)), model(torch.ones(1, 3)))

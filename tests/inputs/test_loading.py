"""Images reach a device through workers and as bytes, and a device that runs out of memory gets smaller batches."""

import os
import shutil
from collections import Counter
from unittest.mock import Mock

import lightning.pytorch as pl
import numpy as np
import pytest
import timm
import torch
from timm.models._hub import save_for_hf

import hirom_torch as hr
from hirom_torch._util import workers
from hirom_torch._util.workers import using_workers, workers_for
from hirom_torch.backbones import ImageEncoder
from hirom_torch.data import images
from hirom_torch.inputs import kept_pixels
from hirom_torch.inputs.encoding import encode_once
from hirom_torch.training import DataModule

from .. import samples

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.skipif(not workers.CAN_FORK, reason="workers fork")]

CPU = torch.device("cpu")
TINY = {"backbone": "timm/test_vit", "pretrained": False, "image_size": 32, "epochs": 2, "augment": False}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return samples.write_images(tmp_path_factory.mktemp("photos"), each=14)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("HIROM_FEATURES", "off")
    hierarchy = hr.Hierarchy.from_paths([path.replace("/", " > ") for path in samples.COLOURS])
    return hr.HierarchicalClassifier.from_pretrained("timm/test_vit", hierarchy, pretrained=False, image_size=32)


def readings(model, files, device=CPU):
    preprocessor, inputs = model.preprocessor, model.preprocessor.accept(files)
    return [preprocessor.signatures(inputs), encode_once(model.backbone, preprocessor, inputs, device)]


def test_workers_read_each_image_once_and_give_the_same(model, photos, monkeypatch, tmp_path, device):
    files = sorted(photos.rglob("*.png"))
    files[3] = files[3:5]
    alone = readings(model, files)

    def noted(*arguments, load=images.load_image):
        with open(tmp_path / "readers", "a") as readers:
            print(os.getpid(), file=readers)
        return load(*arguments)

    monkeypatch.setattr(images, "load_image", noted)
    with using_workers(2):
        for ours, expected in zip(readings(model, files, device), alone):
            np.testing.assert_allclose(ours, expected, atol=1e-4 if device == CPU else 0.02)

    readers = (tmp_path / "readers").read_text().split()
    assert len(readers) == 2 * (len(files) + 1) and str(os.getpid()) not in readers


@pytest.mark.parametrize("workers, has_room", [(0, True), (2, True), (0, False)])
def test_a_fit_decodes_each_photo_once_besides_its_epochs(workers, has_room, photos, monkeypatch, tmp_path):
    def noted(source, *arguments, load=images.load_image):
        with open(tmp_path / "decoded", "a") as decoded:
            print(source, file=decoded)
        return load(source, *arguments)

    monkeypatch.setenv("HIROM_FEATURES", "off")
    monkeypatch.setattr(images, "load_image", noted)
    monkeypatch.setattr(kept_pixels, "MOST_BYTES", 10**9 if has_room else 5_000)
    save_for_hf(timm.create_model("test_resnet"), tmp_path / "source", safe_serialization=True)

    options = {"image_size": 32, "epochs": 2, "workers": workers, "trainer": {"accelerator": "cpu"}}
    hr.fit(photos, backbone=f"local-dir:{tmp_path / 'source'}", scorers=["fine_tuned", "regression"], **options)

    times = Counter((tmp_path / "decoded").read_text().splitlines())
    assert times.keys() == {str(file) for file in photos.rglob("*.png")}
    assert set(times.values()) == {1, 1 + 2} if has_room else max(times.values()) > 1 + 2  # held out, or learned


def test_kept_pixels_equal_the_files_and_end_with_the_fit(model, photos, tmp_path):
    files = [shutil.copy(file, tmp_path / f"{number}.png") for number, file in enumerate(photos.rglob("*.png"))]
    files[3], files[4] = files[3:5], files[4].read_bytes()
    decoded = readings(model, files)
    with kept_pixels.keeping_pixels():
        np.testing.assert_array_equal(readings(model, files)[1], decoded[1])

    shutil.copy(files[1], files[0])
    np.testing.assert_allclose(readings(model, files)[1][0], decoded[1][1], atol=1e-4)


def test_a_worker_names_a_damaged_file_in_one_line(model, photos, tmp_path):
    (tmp_path / "cut.png").write_bytes(next(photos.rglob("*.png")).read_bytes()[:200])
    with using_workers(1), pytest.raises(hr.InputError, match=r"^cannot read the image .*cut.png[^\n]*$"):
        readings(model, [tmp_path / "cut.png"])


@pytest.mark.parametrize(
    "environment, processes, expected",
    [
        ({}, 1, 8),
        ({}, 4, 3),
        ({"LOCAL_WORLD_SIZE": "6", "WORLD_SIZE": "6"}, 1, 2),
        ({"SLURM_NTASKS": "4", "SLURM_CPUS_PER_TASK": "12"}, 4, 8),
    ],
)
def test_cores_are_shared_only_among_the_processes_that_run(environment, processes, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert workers_for(10_000, False, processes) == expected
    assert workers_for(100, False, processes) == workers_for(10_000, True, processes) == 0


class Sent(hr.Task):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.sent = batch.inputs
        return batch


def test_a_trainer_is_sent_bytes_and_any_other_reader_floats(model, photos):
    data, task = DataModule(photos, hierarchy=model.hierarchy, workers=1), Sent(model)
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(task, data)

    assert task.sent.pixels.dtype == torch.uint8
    assert hr.evaluate(model, data.val_dataloader())["micro_ap"] == pytest.approx(
        float(trainer.callback_metrics["val_micro_ap"]), abs=0.01
    )
    with pytest.raises(hr.InputError, match="other labels"):
        trainer.validate(task, DataModule(photos))


def test_training_with_workers_gives_the_same_model(photos):
    options = TINY | {"augment": True, "trainer": {"accelerator": "cpu"}}
    torch.testing.assert_close(*(hr.fit(photos, workers=count, **options).state_dict() for count in (0, 1)))


def holding(most_rows, monkeypatch, after=0):
    """A device that has room for so many images, once some calls have gone by."""
    calls = []

    def forward(self, x, forward=ImageEncoder.forward):
        calls.append(len(x))
        if len(x) > most_rows and len(calls) > after:
            raise torch.OutOfMemoryError
        return forward(self, x)

    monkeypatch.setattr(ImageEncoder, "forward", forward)


def test_encoding_halves_a_batch_that_does_not_fit(model, photos, monkeypatch):
    files = sorted(photos.rglob("*.png"))
    expected = readings(model, files)[1]
    holding(3, monkeypatch)
    np.testing.assert_allclose(readings(model, files)[1], expected, atol=1e-4)


def test_fine_tuning_starts_again_with_smaller_batches_that_add_up(photos, monkeypatch):
    options = TINY | {"val": samples.write_images(photos.parent / "val", each=3, seed=1)}
    expected = hr.fit(photos, batch_size=4, trainer={"accelerator": "cpu", "accumulate_grad_batches": 4}, **options)

    holding(5, monkeypatch, after=4)
    model = hr.fit(photos, batch_size=16, trainer={"accelerator": "cpu"}, **options)
    assert model.settings["batch_size"] == 4
    torch.testing.assert_close(model.head.weight, expected.head.weight)

    holding(0, monkeypatch, after=2)
    with pytest.raises(hr.InputError, match="out of memory with a batch of 1.*lora_rank"):
        hr.fit(photos, batch_size=2, trainer={"accelerator": "cpu"}, **options)


def test_a_fit_among_scorers_goes_on_without_the_network_that_does_not_fit(photos, monkeypatch):
    monkeypatch.setattr("hirom_torch.training.task._member_outputs", Mock(side_effect=torch.OutOfMemoryError))
    source = photos.parent / "source"
    save_for_hf(timm.create_model("test_resnet"), source, safe_serialization=True)

    options = {"image_size": 32, "batch_size": 2, "trainer": {"accelerator": "cpu"}}
    model = hr.fit(photos, backbone=f"local-dir:{source}", scorers=["fine_tuned", "regression"], **options)
    assert model.settings["scorers"] == ["regression"]

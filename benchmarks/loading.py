"""Photos a second from JPEG files to training batches, beside a bare torchvision DataLoader on the same files."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from torch import float32
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import hirom_torch as hr
from hirom_torch.inputs import ImagePreprocessor
from hirom_torch.inputs.loading import sending_bytes
from hirom_torch.training.batches import Split

from .common import print_table

SIZE = 224
BATCH = 32
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def write_photos(folder, count, size):
    """Smooth shapes with some grain, which take about as many bytes as a photo."""
    rng = np.random.default_rng(0)
    shapes = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grainy = (np.asarray(shapes) + rng.normal(0, 8, (*size[::-1], 3))).clip(0, 255).astype(np.uint8)

    (folder / "a").mkdir()
    Image.fromarray(grainy).save(folder / "a/0.jpg", quality=90)
    for number in range(1, count):
        os.link(folder / "a/0.jpg", folder / f"a/{number}.jpg")


def ours(folder, workers):
    preprocessor = sending_bytes(ImagePreprocessor(SIZE, MEAN, STD))
    files = preprocessor.accept(sorted(folder.rglob("*.jpg")))
    target = hr.Hierarchy.from_paths(["a"]).close([[0]] * len(files))
    return Split(files, preprocessor.batch, target, np.arange(len(files))).loader(BATCH, workers, shuffle=(0, 0))


def bare(folder, workers):
    """With the same crop and tint."""
    crop = v2.RandomResizedCrop(SIZE, scale=(0.6, 1.0), ratio=(0.6, 1 / 0.6))
    steps = [crop, v2.ColorJitter(0.2, 0.2), v2.ToImage(), v2.ToDtype(float32, scale=True), v2.Normalize(MEAN, STD)]
    return DataLoader(ImageFolder(folder, v2.Compose(steps)), BATCH, shuffle=True, num_workers=workers)


def rates(make, folder, workers, count):
    """By the clock, and by the processor time of all processes, which a busy machine does not change."""
    start, before = time.perf_counter(), sum(os.times()[:4])
    for _ in make(folder, workers):
        pass
    return count / (time.perf_counter() - start), count / (sum(os.times()[:4]) - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=640)
    count = parser.parse_args().photos

    rows = []
    for size in [(500, 375), (1600, 1200)]:
        with tempfile.TemporaryDirectory() as folder:
            write_photos(Path(folder), count, size)
            for workers in (1, 2):
                found = [rate for make in (ours, bare) for rate in rates(make, Path(folder), workers, count)]
                rows.append([f"{size[0]} by {size[1]}", workers, *(f"{rate:.0f}" for rate in found)])

    print_table(["Photos", "Workers", "Ours", "a CPU second", "torchvision", "a CPU second"], rows)


if __name__ == "__main__":
    main()

"""Rows a second when `hirom fit` fine-tunes an image and a text encoder, beside a bare PyTorch loop on the same files.

The encoders are untrained and the rows generated, so nothing is downloaded. The first epoch only warms up.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from hirom_torch import cli
from hirom_torch._util.devices import choose_device

from .common import print_table, wait_for

BATCH = 32
EPOCHS = 3
LEAVES = [(f"top{top}", f"leaf{leaf}") for top in range(10) for leaf in range(10)]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
HEADER = ["Fine-tuning", "`hirom fit`, rows a second", "A bare loop", "Ratio", "Accuracy (blind)"]


class Clock(pl.Callback):
    """Writes down each epoch's rate."""

    def __init__(self, path: str):
        self.path = Path(path)
        self.rates = []

    def on_train_epoch_start(self, trainer, task):
        wait_for(task.device)
        self.started, self.rows = time.perf_counter(), 0

    def on_train_batch_end(self, trainer, task, outputs, batch, number):
        self.rows += len(batch.target)
        if trainer.is_last_batch:
            wait_for(task.device)
            self.rates.append(self.rows / (time.perf_counter() - self.started))
            self.path.write_text(json.dumps(self.rates))


def bare_rates(network, loader, device):
    """With the precision and the clipping that `fit` uses."""
    optimizer = torch.optim.AdamW(network.to(device).parameters(), lr=1e-4, fused=True)
    for _ in range(EPOCHS):
        started = time.perf_counter()
        for x, target in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                logits = network(x.to(device, non_blocking=True))
                loss = F.cross_entropy(logits, target.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        wait_for(device)
        yield len(loader.dataset) / (time.perf_counter() - started)


def images(folder, rows, device):
    """Photos of 500 by 375 pixels, whose colour gives their label. Most files are links, since writing is slow."""
    rng = np.random.default_rng(0)
    colours = rng.integers(40, 216, (len(LEAVES), 3))
    grain = rng.normal(0, 8, (375, 500, 3))
    for split, count in [("train", rows), ("val", len(LEAVES)), ("test", len(LEAVES))]:
        for number in range(count):
            leaf = number % len(LEAVES)
            path = folder.joinpath(split, *LEAVES[leaf], f"{number}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            if number >= len(LEAVES):
                os.link(path.with_stem(str(leaf)), path)
                continue
            shapes = Image.fromarray(rng.normal(colours[leaf], 15, (24, 32, 3)).clip(0, 255).astype(np.uint8))
            pixels = np.asarray(shapes.resize((500, 375), Image.Resampling.BICUBIC)) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)

    name, size = ("resnet50", 224) if device.type != "cpu" else ("resnet18", 32)
    options = ["--data.train", folder / "train", "--data.val", folder / "val", "--model.backbone", f"timm/{name}"]

    crop = v2.RandomResizedCrop(size, scale=(0.6, 1.0), ratio=(0.6, 1 / 0.6))
    steps = [crop, v2.ColorJitter(0.2, 0.2), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    photos = ImageFolder(folder / "train", v2.Compose([*steps, v2.Normalize(MEAN, STD)]))
    workers = min(8, os.cpu_count()) * (device.type != "cpu")
    loading = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": device.type == "cuda"}
    bare = timm.create_model(name, num_classes=len(LEAVES)), DataLoader(photos, BATCH, shuffle=True, **loading)
    return f"{name} on JPEG files, at {size} pixels", [*options, "--model.image_size", size], bare


def texts(folder, rows, device):
    """Texts of 62 words, a tenth of which give their label. Without transformers, a network learns their n-grams."""
    rng = np.random.default_rng(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(30_000))]
    tables = {}
    for split, count in [("train", rows), ("val", len(LEAVES)), ("test", len(LEAVES))]:
        leaves = np.arange(count) % len(LEAVES)
        drawn = np.where(rng.random((count, 62)) < 0.1, 5 + leaves[:, None], rng.integers(200, 30_000, (count, 62)))
        columns = {"text": [" ".join(words[word] for word in row) for row in drawn]}
        tables[split] = pd.DataFrame(columns | {"labels": [" > ".join(LEAVES[leaf]) for leaf in leaves]})
        tables[split].to_csv(folder / f"{split}.csv", index=False)

    options = ["--data.train", folder / "train.csv", "--data.val", folder / "val.csv", "--model.backbone"]
    if not importlib.util.find_spec("transformers"):
        return "A network on n-grams", [*options, "ngram"], None
    import transformers

    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    layers = 6 if device.type != "cpu" else 1
    sizes = {"hidden_size": 384, "num_hidden_layers": layers, "intermediate_size": 1536}  # those of MiniLM
    config = transformers.BertConfig(vocab_size=len(words), num_labels=len(LEAVES), **sizes)
    for part in (tokenizer, config):
        part.save_pretrained(folder / "encoder")

    tokens = tokenizer(tables["train"]["text"].tolist(), return_tensors="pt")["input_ids"]
    rows = torch.utils.data.TensorDataset(tokens, torch.arange(len(tokens)) % len(LEAVES))
    network = Logits(transformers.BertForSequenceClassification(config))
    bare = network, DataLoader(rows, BATCH, shuffle=True, pin_memory=device.type == "cuda")
    return f"BERT of depth {layers} and width 384, on 64 tokens", [*options, folder / "encoder"], bare


class Logits(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, tokens):
        return self.classifier(tokens).logits


def hirom(*arguments):
    """In this process, which has the libraries loaded."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.main([*map(str, arguments)]):
            raise SystemExit(1)
    return output.getvalue()


def measure(make, device, steps=None):
    """A row under `HEADER`."""
    steps = steps or (4 if device.type == "cpu" else 100)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        title, options, bare = make(folder, steps * BATCH, device)
        options += ["--model.pretrained", "false", "--model.freeze", "false"] * bool(bare)
        clock = {"class_path": "benchmarks.fine_tuning.Clock", "init_args": {"path": str(folder / "rates.json")}}
        trainer = {"accelerator": device.type, "devices": 1, "callbacks": [clock]}
        options += ["--data.batch_size", BATCH, "--model.epochs", EPOCHS, "--trainer", json.dumps(trainer)]
        hirom("fit", *options, "--out", folder / "model")

        ours = np.mean(json.loads((folder / "rates.json").read_text())[1:])
        scoring = hirom("evaluate", folder / "model", next(folder.glob("test*")), "--device", device.type, "--json")
        scores = json.loads(scoring)
        theirs = np.mean([*bare_rates(*bare, device)][1:]) if bare else None

    compared = [f"{theirs:,.0f}", f"{ours / theirs:.2f}"] if bare else [None, None]
    accuracy = f"{scores['precision_at_1']:.2f} ({1 / len(LEAVES):.2f})"
    return [title, f"{ours:,.0f}", *compared, accuracy]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, help="an epoch")
    options = parser.parse_args()
    print_table(HEADER, [measure(make, choose_device(options.device), options.steps) for make in (images, texts)])


if __name__ == "__main__":
    main()

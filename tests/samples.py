"""Small generated data of each kind, and a way to run the command in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from hirom_torch.cli import main

PATHS = ["Home > Knives", "Sport > Knives", "Tea", "Audio > 3.5mm Cables", "β-cell café", "01", "1"]
WORDS = ["kitchen", "hunting", "oolong", "jack", "insulin", "first", "second"]
COLOURS = {"warm/red": (220, 30, 30), "warm/yellow": (230, 220, 30), "blue": (30, 30, 220)}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The one message, which is the last line. What was understood may stand above it."""
        [message] = self.err.partition("hirom: error: ")[2].splitlines()
        return message

    def json(self):
        return json.loads(self.out)


def hirom(*arguments, fails=False):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    assert bool(status) == fails, err.getvalue()
    return Result(status, out.getvalue(), err.getvalue())


def picks(rows, seed):
    rng = np.random.default_rng(seed)
    return rng, [sorted(rng.choice(len(PATHS), rng.integers(1, 3), replace=False)) for _ in range(rows)]


def table(rows=200, seed=0):
    rng, chosen = picks(rows, seed)
    values = rng.normal(0, 0.15, (rows, len(PATHS)))
    for row, columns in enumerate(chosen):
        values[row, columns] += 1
    frame = pd.DataFrame(values.round(3), columns=WORDS).assign(shop=rng.choice(["north", "south", None], rows))
    frame.loc[::17, "jack"] = np.nan
    return frame.assign(id=[f"r{row}" for row in range(rows)], labels=["|".join(PATHS[i] for i in c) for c in chosen])


def made_up_words(rng, count):
    """With a few of these, no two rows are near copies."""
    return ["".join(letters) for letters in rng.choice(list("abdeiklmnoprstu"), (count, 7))]


def texts(rows=200, seed=0):
    rng, chosen = picks(rows, seed)
    words = [
        [*(WORDS[i] for i in c), *rng.choice(["new", "big", "red"], rng.integers(3)), *made_up_words(rng, 2)]
        for c in chosen
    ]
    return pd.DataFrame({"text": map(" ".join, words), "labels": ["|".join(PATHS[i] for i in c) for c in chosen]})


def write_libsvm(folder, rows=200, seed=0):
    rng, chosen = picks(rows, seed)
    (folder / "labels.txt").write_text("\n".join(PATHS), "utf-8")
    features = [sorted({*(1 + i * 1_000_000 for i in c), *rng.integers(2, 60, 3).tolist()}) for c in chosen]
    lines = [f"{','.join(map(str, c))} {' '.join(f'{i}:1' for i in f)}" for c, f in zip(chosen, features)]
    (folder / f"{seed}.svm").write_text("\n".join(lines))
    return folder / f"{seed}.svm"


def write_images(folder, each=10, seed=0):
    rng = np.random.default_rng(seed)
    for path, colour in COLOURS.items():
        (folder / path).mkdir(parents=True)
        for number in range(each):
            pixels = rng.normal(colour, 25, (20 + number, 24, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / path / f"{number}.png")
    return folder


def client(model):
    from fastapi.testclient import TestClient

    from hirom_torch.serving import make_app

    return TestClient(make_app(model))


def write_transformer(folder):
    import pytest
    import torch

    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "new", "big", "red"]
    transformers.BertTokenizer({word: i for i, word in enumerate(vocabulary)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


TINY_CNN = ["--model.backbone", "timm/test_resnet", "--model.pretrained", "false", "--model.image_size", 32]

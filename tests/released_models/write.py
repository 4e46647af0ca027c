"""Write a tiny model of each kind in the current format, with the answers that it must keep giving."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import hirom_torch as hr
from hirom_torch.storage import FORMAT_VERSION

from .. import oracles, samples


def cases(scratch):
    table, texts, small = samples.table(60), samples.texts(60), {"hidden": [4], "members": 2}
    rows = table.drop(columns="labels")
    records = json.loads(rows[:4].to_json(orient="records"))
    pets, dag = [["beagle"], ["bird"], ["pet"]] * 20, hr.Hierarchy.from_edges(oracles.PETS, {"dog": "Canis"})
    words, bert = texts["text"].tolist(), str(samples.write_transformer(scratch / "bert"))
    images = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 3), dtype=np.uint8)
    cnn = {"backbone": "timm/test_efficientnet", "pretrained": False, "image_size": 32}
    sparse = hr.read_data(samples.write_libsvm(scratch)).inputs[:60, :40]
    yield "table", (rows, table["labels"]), small, records
    yield "linear_dag", (rows, pets), {"backbone": "linear", "hierarchy": dag}, records
    yield "sparse", (sparse, table["labels"]), small, sparse[:4].toarray().tolist()
    yield "ngram", (words, texts["labels"]), small, words[:4]
    yield "transformer", (words, texts["labels"]), {"backbone": bert, "freeze": False}, words[:4]
    yield ("frozen_transformer", (words, texts["labels"]), {"backbone": bert, "freeze": True, **small}, words[:4])
    yield "image", (images, pets), cnn, images[:2].tolist()


def as_input(name, raw):
    return np.array(raw, np.uint8) if name == "image" else raw


if __name__ == "__main__":
    folder = Path(__file__).parent / f"v{FORMAT_VERSION}"
    if folder.exists():
        sys.exit(f"{folder} exists, and a released format's models must stay as they are")
    with tempfile.TemporaryDirectory() as scratch:
        for name, data, options, raw in cases(Path(scratch)):
            model = hr.fit(*data, epochs=10, **options)
            model.settings = {}
            model.save(folder / name)
            answers = {
                "probs": model.predict_probs(as_input(name, raw)).tolist(),
                "labels": model.predict(as_input(name, raw)),
            }
            (folder / name / "expected.json").write_text(
                json.dumps({"raw": raw, "miss_costs": model.miss_costs, **answers})
            )

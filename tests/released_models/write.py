"""Write a tiny model of each kind with the code at hand, and the answers that it must keep giving.

python -m tests.released_models.write NAME    # NAME is the release's commit
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import conftest  # noqa: F401 (it hides the hub, so that no model takes in a real encoder)
import hirom_torch as hr
from hirom_torch.heads import HEADS

from .. import oracles, samples

SMALL = {"hidden": [4], "members": 2, "epochs": 10}
CNN = {"backbone": "timm/test_efficientnet", "pretrained": False, "image_size": 32}
DECODINGS = [{}, {"miss_cost": 20}, {"max_labels": 2}, {"rule": "leaf"}, {"rule": "f1"}]


def cases(scratch):
    """Each model's name, training inputs and labels, options, and some new inputs as plain data."""
    table = samples.table(60)
    features = table.drop(columns="labels")
    records = json.loads(features[:4].to_json(orient="records"))
    one_path = [labels.split("|")[0] for labels in table["labels"]]
    pets = [["beagle"], ["bird"], ["pet"]] * 20
    dag = hr.Hierarchy.from_edges(oracles.PETS, {"dog": "Canis"})

    yield "table", features, table["labels"], SMALL, records
    yield "forest", features[:30], one_path[:30], {"scorers": ["forest"]}, records
    for head in HEADS:
        yield f"head_{head}", features, one_path, {"head": head, **SMALL}, records
    yield "network", features, pets, {"hierarchy": dag, "scorers": ["network"], **SMALL}, records
    yield "mlp", features, one_path, {"backbone": "mlp", **SMALL}, records
    linear = {"hierarchy": dag, "backbone": "linear", "unknown_below": True, "epochs": 10}
    yield "linear", features, pets, linear, records

    sparse = hr.read_data(samples.write_libsvm(scratch)).inputs[:60, :40]
    yield "sparse", sparse, table["labels"], {}, sparse[:4].toarray().tolist()

    texts = samples.texts(60)
    words = texts["text"].tolist()
    yield "text", words, texts["labels"], {}, words[:4]
    yield "exclusive_text", words, one_path, {}, words[:4]
    yield "ngram", words, texts["labels"], {"backbone": "ngram", **SMALL}, words[:4]
    yield "text_network", words, one_path, {"scorers": ["network"], **SMALL}, words[:4]
    yield "neighbours", words, texts["labels"], {"scorers": ["neighbours"]}, words[:4]
    yield "tree", words, pets, {"hierarchy": dag, "backbone": "tree"}, words[:4]
    yield "exclusive_tree", words, one_path, {"backbone": "tree"}, words[:4]
    yield "centroids", words, texts["labels"], {"scorers": ["centroids"]}, words[:4]

    prices = {"label": ["Tea", "01"], "cost": [3, 0.5], "miss_cost": [9, 0.2]}
    pd.DataFrame(prices).to_csv(scratch / "prices.csv", index=False)
    priced = {"backbone": "tree", "label_costs": str(scratch / "prices.csv")}
    new = [*samples.texts(4, seed=2)["text"], "new big", "red oolong hunting", "first"]
    yield "priced", words, texts["labels"], priced, new

    names = {"hierarchy": hr.Hierarchy.from_paths(samples.PATHS)}
    yield "names", None, None, names, ["tea", "knives for sport"]
    yield "coverage", None, None, {**names, "scorers": ["coverage"]}, ["tea", "knives for sport"]

    bert = str(samples.write_transformer(scratch / "bert"))
    yield "transformer", words, texts["labels"], {"backbone": bert, "freeze": False, "epochs": 10}, words[:4]
    yield "text_encoder", words, one_path, {"encoder": bert, **SMALL}, words[:4]
    tuned = {"encoder": bert, "scorers": ["fine_tuned"], "epochs": 10, "backbone_lr": 5e-3}
    yield "fine_tuned", words, one_path, tuned, words[:4]
    for scorer in ("regression", "embedded_neighbours", "embedded_names"):
        yield scorer, words, one_path, {"backbone": bert, "freeze": True, "scorers": [scorer]}, words[:4]

    offers = texts[["text"]].assign(price=table["kitchen"])
    yield "combined", offers, one_path, {"feature_columns": ["price"]}, offers[:4].to_dict("records")

    proteins = ["".join(np.random.default_rng(row % 6).choice(list("ACDEFGHIKL"), 30)) for row in range(60)]
    yield "sequence", proteins, pets, {"hierarchy": dag}, proteins[:4]

    images = np.random.default_rng(0).integers(0, 256, (60, 4, 4, 3), dtype=np.uint8)
    yield "image", images, pets, {**CNN, "freeze": True, **SMALL}, images[:4].tolist()
    yield "image_network", images, pets, {**CNN, "freeze": False, "epochs": 2}, images[:4].tolist()

    scores = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(3), 60), columns=["p_beagle", "p_bird", "p_pet"])
    for kind in ("softmax", "sigmoid"):
        given = {"hierarchy": dag, "score_columns": "p_*", "score_kind": kind}
        yield f"given_{kind}", scores, [["bird"], ["pet"]] * 30, given, scores[:4].to_dict("records")


def with_every_decision(model):
    """Beside its candidates and label costs, it gets confusion costs, a rule and acceptance thresholds."""
    model.confusion_costs = {("Sport > Knives", "Tea"): 500}
    rows = hr.make_rows(samples.texts(400, seed=1), schema=model.schema)
    model.acceptance = replace(hr.diagnose(model, rows, precision=0.9).acceptance, rule="complete", threshold=0.5)
    model.rule = "complete"


def as_input(name, raw):
    return np.array(raw, np.uint8) if name.startswith("image") else raw


def answers(model, raw):
    probs, records = model.predict_probs(raw), hr.answer(model, raw)
    # Within a budget, complete promises no particular answer.
    decodings = [options for options in DECODINGS if not ("complete" in model.rule and "max_labels" in options)]
    return {
        "rule": model.rule,
        "costs": model.costs.tolist(),
        "accepted": [[record.get("accepted"), record.get("safe_label")] for record in records],
        "miss_costs": model.miss_costs,
        "probs": probs.tolist(),
        "labels": model.predict(raw),
        "marginals": model.marginals(probs).tolist(),
        "decoded": [model.predict(raw, **options) for options in decodings],
        "excess": model.excess.tolist(),
        "ranked": [[label for label, _ in row] for row in model.rank(raw, k=1)],
        "familiarity": [record.get("familiarity", -1) for record in records],
    }


def main(release):
    folder = Path(__file__).parent / release
    if folder.exists():
        sys.exit(f"{folder} exists, and a release's models must stay as they are")

    with tempfile.TemporaryDirectory() as scratch:
        for name, inputs, labels, options, raw in cases(Path(scratch)):
            model = hr.fit(inputs, labels, **options)
            if name == "priced":
                with_every_decision(model)
            for setting in ("backbone", "encoder"):
                model.settings.pop(setting, None)  # it can be a path on this machine
            model.save(folder / name)
            expected = {"raw": raw, **answers(model, as_input(name, raw))}
            (folder / name / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(sys.argv[1])

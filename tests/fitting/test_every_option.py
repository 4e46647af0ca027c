"""Every option on every route: it changes the model or the run, or it is refused by name."""

import hashlib
import json
import re
from dataclasses import fields, replace
from functools import cache, partial

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr
from hirom_torch import storage
from hirom_torch.cli.fit_options import add_options, plain_parser
from hirom_torch.fit_sequence import fit_rows
from hirom_torch.fitting.arguments import read_arguments
from hirom_torch.recipe import Run
from hirom_torch.scorers.model import ScorerModel
from hirom_torch.scorers.network import Network

from .. import samples

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = ["kitchen", "hunting", "oolong"]
EDGES = [("jack", "kitchen"), ("jack", "hunting"), ("jack", "first"), ("oolong", "first"), ("oolong", "second")]
HIERARCHY = hr.Hierarchy.from_edges(EDGES)
ROWS = 48

NETWORKS = "mlp ngram tuned_text tuned_image own own_text loader loader_own loader_image"
OF_ROWS = "mlp ngram tuned_text tuned_image own own_text"
SCORERS = "table text"
UPDATES = "update_scorers update_head"
ROUTES = f"{NETWORKS} {SCORERS} {UPDATES} names scores".split()
LEARNING = f"{NETWORKS} {SCORERS} {UPDATES}"
EVERY = " ".join(ROUTES)
TRAINED = f"{NETWORKS} {SCORERS}"  # a network's option adds that scorer, and one that steers steps asks for a network
WITHOUT_A_BACKBONE = dict.fromkeys(["members", "freeze", "pretrained"])

# For each option: a value, and the routes on which it has an effect. All others must refuse it.
# Further entries are options that it needs beside it, and routes on which the value holds anyway.
OF_THE_MODEL = {
    "backbone": (
        "linear",
        "mlp ngram tuned_text own own_text loader loader_own table text",
        WITHOUT_A_BACKBONE,
        "names",
    ),
    "pretrained": (False, "tuned_text", {}, "tuned_image loader_image"),
    "freeze": (True, "tuned_text tuned_image own own_text loader_own loader_image"),
    "hidden": ([5], "mlp ngram loader table text"),
    "members": (3, "mlp ngram loader table text"),
    "dropout": (0.45, TRAINED),
    "input_dropout": (0.45, "mlp ngram loader table text"),
    "input_noise": (0.9, "mlp loader table"),
    "epochs": (3, f"{TRAINED} update_head"),
    "patience": (1, NETWORKS),
    "lr": (0.033, TRAINED),
    "backbone_lr": (0.033, "tuned_text tuned_image own own_text loader_own loader_image"),
    "weight_decay": (7.0, TRAINED),
    "embedding_eps": (3.0, "ngram text"),
    "marginal_weight": (0.9, TRAINED),
    "brier_weight": (9.0, TRAINED, {"marginal_weight": 0.5}),
    "calibrate": (False, f"{TRAINED} scores", {}, f"{UPDATES} names"),
    "miss_cost": (17, EVERY),
    "image_size": (16, "tuned_image"),
    "augment": (False, "tuned_image"),
    "max_tokens": (3, "tuned_text own_text"),
    "marginals": ("product", f"{TRAINED} update_head", {"exclusive": False}),
    "head": ("flat", f"{TRAINED} update_head"),
    "exclusive": (False, f"{LEARNING} names"),
    "encoder": ("BERT", "ngram text names"),
    "pooling": ("cls", "tuned_text"),
    "prefix": ("new ", "tuned_text own_text"),
    "scorers": (["names", "network"], f"{SCORERS} names"),
    "lora_rank": (2, "tuned_text tuned_image loader_image"),
    "tokenizer": ("OTHER_TOKENS", "own_text"),
    "width": (7, ""),
    "label_costs": ("COSTS", EVERY),
    "mixup": (2.0, "mlp tuned_image own loader loader_own loader_image table"),
    "label_smoothing": (0.4, TRAINED),
    "layer_decay": (0.1, "mlp tuned_text tuned_image own own_text loader loader_own loader_image table"),
    "backbone_options": ({"drop_path_rate": 0.5}, "tuned_image loader_image"),
    "monitor": ("val_recall", TRAINED),
    "lr_interval": ("step", TRAINED, {"lr_scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)}),
    "unknown_below": (True, EVERY),
    "val_fraction": (0.4, OF_ROWS),
    "batch_size": (5, f"{OF_ROWS} table"),
    "workers": (1, OF_ROWS),
    "stream": (True, f"{OF_ROWS} {SCORERS}"),
    "label_map": ({"kitchen": "hunting", "hunting": "kitchen"}, UPDATES),
    "seed_everything": (5, f"{EVERY}"),
    "optimizer": (partial(torch.optim.SGD, lr=0.3), TRAINED),
    "lr_scheduler": (partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5), TRAINED),
    "checkpoint_seconds": (0.5, NETWORKS),
    "trainer.max_epochs": (1, f"{NETWORKS} table update_head", {}, "text update_scorers names scores"),
    "trainer.max_steps": (1, f"{TRAINED} update_head"),
    "trainer.accumulate_grad_batches": (2, NETWORKS),
    "trainer.precision": ("bf16-mixed", NETWORKS),
    "trainer.callbacks": (lambda: [EarlyStopping("val_loss")], TRAINED),
}

# For each option of reading: a value, and a table that is read differently with it.
PLAIN = "id,text,labels\n1,green tea,A > x\n2,wood saw,B\n"
NUMBERS = "id,size,zip,labels\n1,2.5,10,A\n2,3.5,20,B\n"
OF_READING = {
    "label_column": ("kind", PLAIN.replace("labels", "kind")),
    "level_columns": (["top", "leaf"], "text,top,leaf\ntea,A,x\nsaw,B,y\n"),
    "label_columns": (["A", "B"], "text,A,B\ntea,1,0\nsaw,0,1\n"),
    "text_columns": ("title", "title,text,labels\ntea,a,A\nsaw,b,B\n"),
    "image_column": ("photo", "photo,text,labels\nIMAGE,a,A\nIMAGE,b,B\n"),
    "id_column": ("zip", NUMBERS.replace("id,", "age,")),
    "ignore_columns": (["zip"], NUMBERS),
    "categorical": (["zip"], NUMBERS),
    "feature_columns": (["size"], NUMBERS),
    "group_column": ("zip", NUMBERS),
    "weight_column": ("size", NUMBERS),
    "label_separator": ("+", PLAIN.replace(",B", ",B+C")),
    "path_separator": ("~", PLAIN.replace(">", "~")),
    "lists_are_paths": (True, 'text,labels\ntea,"[""A"", ""x""]"\nsaw,"[""B""]"\n'),
    "literal_labels": (True, PLAIN + "3,iron saw,b\n"),
    "empty_labels": ("unlabelled", PLAIN + "3,iron saw,\n"),
    "score_columns": ("p_*", "p_A,p_B,labels\n0.9,0.1,A\n0.2,0.8,B\n"),
    "score_kind": ("logits", "p_A,p_B,labels\n9,1,A\n2,8,B\n", {"score_columns": "p_*"}),
    "labels": ("LABELS", "id,text\n1,tea\n2,saw\n3,iron\n"),
    "unlisted_rows": ("none", "id,text\n1,tea\n2,saw\n3,iron\n", {"labels": "LABELS", "id_column": "id"}),
    "decimal": (",", 'size,labels\n"1,234",A\n"2,345",B\n'),
    "hierarchy": ("TREE", PLAIN),
    "hierarchy_options": ({"separator": "/"}, PLAIN, {"hierarchy": "SLASHES"}),
    "val": ("VAL", PLAIN),
    "test": ("VAL", PLAIN),
}
OF_FILES_ALONE = {
    "format": ("libsvm", "0 1:1\n1 2:1\n", {"label_names": ["A", "B"]}),
    "delimiter": ("^", PLAIN.replace(",", "^")),
    "quotes": (False, 'text,labels\n"tea,A\nsaw",B\niron,B\n'),
    "encoding": ("utf-16", PLAIN.encode("utf-16-le"), {}, "utf-16-le"),
    "skip_unreadable": (True, "image,labels\n" + 20 * "IMAGE,A\n" + "LABELS,B\n"),
    "sheet": ("second", None),
    "label_names": (["A", "B"], "0 1:1\n1 2:1\n", {"format": "libsvm"}),
    "first_feature": (0, "0 1:1\n1 2:1\n", {"format": "libsvm", "label_names": ["A", "B"]}),
}
# These name the fit's rows or folders, or serve other commands. The tests of the command line and of resuming use them.
ELSEWHERE = {"config", "train", "dataset", "predict", "predictions", "out", "init_from", "resume", "ckpt_path"}


def test_every_option_has_a_row():
    parser = plain_parser("fit", add_help=False, print_config=None)
    add_options(parser, "fit")
    options = {action.dest.split(".")[1 if "." in action.dest else 0] for action in parser._actions}
    options -= {"data", "model"}

    of_run = {field.name for field in fields(Run)} - {"out", "trainer", "checkpoint", "on_trainer"}
    assert options | of_run <= {*OF_THE_MODEL, *OF_READING, *OF_FILES_ALONE, *ELSEWHERE}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    found = {"BERT": samples.write_transformer(folder / "bert"), "OTHER_TOKENS": folder / "tokens"}
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *reversed(samples.WORDS)]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(found["OTHER_TOKENS"])

    texts = {"COSTS": "label,miss_cost\nkitchen,9\n", "LABELS": "id,labels\n1,A\n2,B\n", "VAL": PLAIN}
    for name, text in (texts | {"TREE": "A > x\nA > y\nB\n", "SLASHES": "A/x\nA/y\nB\n"}).items():
        found[name] = folder / (f"{name}.csv" if name in texts else f"{name}.txt")
        found[name].write_text(text)
    found["IMAGE"] = samples.write_images(folder / "images", each=1) / "blue/0.png"
    return {name: str(path) for name, path in found.items()} | {"FOLDER": folder}


def rows(seed, count=ROWS):
    """Each kind of input for the same classes. They overlap, so that no two models answer alike."""
    rng = np.random.default_rng(seed)
    classes = np.arange(count) % 3
    shown = np.where(rng.random(count) < 0.25, rng.integers(3, size=count), classes)
    x = (np.eye(3)[shown] + rng.normal(0, 0.3, (count, 3))).astype(np.float32)
    texts = [" ".join([CLASSES[own], "big", "red", *samples.made_up_words(rng, 2)]) for own in shown]
    images = (100 * x[:, None, None] + rng.uniform(50, 100, (count, 8, 8, 3))).clip(0, 255).astype(np.uint8)
    return {"x": x, "texts": texts, "images": images, "labels": [CLASSES[own] for own in classes]}


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6))


def loaders(part):
    def of(seed):
        own = rows(seed)
        x = torch.from_numpy(own[part])
        x = x if part == "x" else x.permute(0, 3, 1, 2).repeat(1, 1, 4, 4) / 255
        return DataLoader(TensorDataset(x, HIERARCHY.encode([[label] for label in own["labels"]])), 16)

    return of(0), None, {"val": of(1)}


@cache
def earlier(route):
    options = {"backbone": "ngram", "epochs": 4, "members": 2} if route == "update_head" else {"scorers": ["linear"]}
    return hr.fit(rows(0)["texts"], rows(0)["labels"], hierarchy=HIERARCHY, **options)


def arguments(route, files):
    own = rows(0)
    x, texts, images = ((own[part], own["labels"], {}) for part in ("x", "texts", "images"))
    short = {"epochs": 2}
    cnn = {"backbone": "timm/test_resnet", "pretrained": False, **short}
    if route == "own_text":
        import transformers

        return texts, {"backbone": transformers.AutoModel.from_pretrained(files["BERT"]), **short}
    if route in UPDATES.split():
        return (rows(2, 12)["texts"], rows(2, 12)["labels"], {}), {"init_from": earlier(route)}

    scores = pd.DataFrame(torch.from_numpy(3 * own["x"]).softmax(1).numpy(), columns=[f"p_{c}" for c in CLASSES])
    return {
        "mlp": (x, {"backbone": "mlp", "members": 2, **short}),
        "ngram": (texts, {"backbone": "ngram", "members": 2, **short}),
        "tuned_text": (texts, {"backbone": files["BERT"], "freeze": False, **short}),
        "tuned_image": (images, {**cnn, "freeze": False, "image_size": 32}),
        "own": (x, {"backbone": module(), **short}),
        "loader": (loaders("x"), {"members": 2, **short}),
        "loader_own": (loaders("x"), {"backbone": module(), **short}),
        "loader_image": (loaders("images"), cnn),
        "table": (x, {"members": 2, **short}),
        "text": (texts, {"encoder": "none"}),
        "names": ((None, None, {}), {"encoder": "none"}),
        "scores": ((scores, own["labels"], {}), {"score_columns": "p_*"}),
    }[route]


def outcome(route, files, options):
    """All that the model holds but its settings, which only record, and all that was asked of a Trainer."""
    (train, labels, more), usual = arguments(route, files)
    given = {"hierarchy": HIERARCHY, **more, **usual}
    given |= {name: files.get(value, value) if isinstance(value, str) else value for name, value in options.items()}

    of_trainer = {name: given.pop(name) for name in list(given) if name.startswith("trainer.")}
    trainer = {name[8:]: value() if callable(value) else value for name, value in of_trainer.items()}
    run = Run(files["FOLDER"] / "out" if "checkpoint_seconds" in options else None, {"devices": 1, **trainer})
    run = replace(run, **{field.name: given.pop(field.name) for field in fields(Run) if field.name in given})

    asked = []
    fit, train_scorer = pl.Trainer.fit, Network._train

    def watched(trainer, *args, **keywords):
        fit(trainer, *args, **keywords)
        numbers = [{k: v for k, v in vars(own).items() if type(v) in (int, str)} for own in trainer.callbacks]
        asked.extend([numbers, trainer.train_dataloader.num_workers, trainer.precision])

    def watched_scorer(scorer, *args):  # held-out rows may drop it afterwards
        train_scorer(scorer, *args)
        asked.append(scorer.head.weight.tolist())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pl.Trainer, "fit", watched)
        patch.setattr(Network, "_train", watched_scorer)
        patch.setattr(ScorerModel, "finish_calibration", lambda *_: asked.append("calibrated"))
        model = fit_rows(*read_arguments(train, labels, given, run, given.pop("seed_everything", 0)), run)

    description, tensors = storage.describe(model)
    digest = hashlib.sha256(b"".join(own.double().numpy().tobytes() for own in tensors.values()))
    return json.dumps([description | {"settings": None}, asked], default=str), digest.hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_an_option_of_the_model_has_an_effect_or_is_refused(route, files):
    plain = outcome(route, files, {})
    assert outcome(route, files, {}) == plain, "only a fit that repeats can show an effect"

    wrong = {}
    for option, (value, routes, *rest) in OF_THE_MODEL.items():
        beside, holds_anyway = (*rest, *[{}, ""][len(rest) :])
        try:
            changed = outcome(route, files, {**beside, option: value})
            found = "effect" if changed != (outcome(route, files, beside) if beside else plain) else "ignored"
        except hr.InputError as error:
            is_named = any(re.search(name.rpartition(".")[2], str(error)) for name in (option, *beside))
            found = "refused" if is_named else f"refused without its name: {error}"

        wanted = "effect" if route in routes.split() else "ignored" if route in holds_anyway.split() else "refused"
        wrong |= {option: f"{found}, not {wanted}"} if found != wanted else {}
    assert not wrong, "\n".join(f"{option}: {what}" for option, what in wrong.items())


def read(train, options):
    try:
        found, _ = read_arguments(train, None, options, Run())
    except hr.InputError as error:
        return str(error)

    own = found.train
    columns = (own.inputs, own.labels, own.ids, own.groups, own.weights, own.schema.columns, own.schema.kind)
    columns += (own.schema.options.score_kind,)  # which the model's preprocessor takes
    return repr([*columns, found.hierarchy.names, found.val and found.val.labels, found.test]), own.inputs.shape


@pytest.mark.parametrize("option", OF_READING | OF_FILES_ALONE)
def test_an_option_of_reading_has_an_effect_or_is_refused(option, files, tmp_path):
    value, text, beside, *spelling = (*(OF_READING | OF_FILES_ALONE)[option], {})
    value = spelling[0] if spelling and spelling[0] else value
    beside = {name: files.get(own, own) if isinstance(own, str) else own for name, own in beside.items()}
    given = {**beside, option: files.get(value, value) if isinstance(value, str) else value}

    path = tmp_path / ("rows.csv" if text else "rows.xlsx")
    if text is None:
        with pd.ExcelWriter(path) as book:
            for sheet in ("first", "second"):
                pd.DataFrame({"text": [sheet, "saw"], "labels": ["A", "B"]}).to_excel(book, sheet_name=sheet)
    elif isinstance(text, str):
        path.write_text(re.sub("IMAGE|LABELS", lambda name: files[name[0]], text))
    else:
        path.write_bytes(text)

    found = read(str(path), given)
    assert not isinstance(found, str) and found != read(str(path), beside)

    frame = (
        pd.read_csv(path, dtype=object)
        if option in OF_READING
        else pd.DataFrame({"text": ["a", "b"]}).assign(labels=["A", "B"])
    )
    found = read(frame, given)
    assert any(name in found for name in given) if isinstance(found, str) else found != read(frame, beside)

    if option not in ("hierarchy", "hierarchy_options", "val"):
        train, _, more = loaders("x")
        assert any(f"apply {name}" in read(train, {"hierarchy": HIERARCHY, **more, **given}) for name in given)

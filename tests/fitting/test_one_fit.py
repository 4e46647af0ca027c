"""Files, arrays, loaders and DataModules go through one fit."""

import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import hirom_torch as hr

from .. import oracles, samples
from ..own_code import CLASSES, HIERARCHY, Network, Points, points
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

ROUTES = ("file", "arrays", "loader", "data_module")
DAG = hr.Hierarchy.from_edges(oracles.PETS)
PROBLEMS = {
    "one path": (HIERARCHY, [[name] for name in CLASSES]),
    "stray paths": (HIERARCHY, [[name] for name in CLASSES] * 50 + [CLASSES[1:3]]),
    "rows that stop": (HIERARCHY, [["animal"], CLASSES[:1], CLASSES[2:3], []]),
    "several paths": (HIERARCHY, [CLASSES[:1], CLASSES[1:3], CLASSES[2:]]),
    "DAG": (DAG, [["beagle"], ["bird"], ["bird"], ["animal"]]),
}


class Module(lightning.LightningDataModule):
    def __init__(self, train, val, hierarchy):
        super().__init__()
        self.loaders, self.hierarchy = (train, val), hierarchy

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]


def loader(x, target, **options):
    return DataLoader(TensorDataset(torch.as_tensor(x), target), 32, **options)


def fit_by(route, hierarchy, parts, batches, folder, **options):
    """`parts` has the inputs and labels to train and to validate on, and `batches` the same rows as loaders."""
    if route == "loader":
        return hr.fit(batches[0], val=batches[1], hierarchy=hierarchy, **options)
    if route == "data_module":
        return hr.fit(Module(*batches, hierarchy), **options)
    if route == "arrays":
        return hr.fit(*parts[0], val=parts[1], hierarchy=hierarchy, **options)

    for name, (x, labels) in zip(("train.csv", "val.csv"), parts):
        table = pd.DataFrame({"text": x} if isinstance(x[0], str) else x).rename(columns=str)
        table.assign(labels=list(map("|".join, labels))).to_csv(folder / name, index=False)
    return hr.fit(
        folder / "train.csv", val=str(folder / "val.csv"), hierarchy=hierarchy, empty_labels="none", **options
    )


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_same_rows_give_the_same_kind_of_model(problem, tmp_path):
    hierarchy, answers = PROBLEMS[problem]
    labels = (answers * 210)[:210]
    target = hierarchy.encode(labels)
    noise = [torch.randn(target.shape, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]
    parts = [((2 * target + 0.4 * own).numpy(), labels) for own in noise]
    batches = [loader(x, target) for x, _ in parts]

    options = {"backbone": "mlp", "epochs": 4, "miss_cost": "balanced"}
    models = [fit_by(route, hierarchy, parts, batches, tmp_path, **options) for route in ROUTES]

    first = models[0]
    assert first.exclusive == (problem in ("one path", "stray paths", "rows that stop"))
    assert first.rule == ("one_path" if first.exclusive else "non_empty")
    assert problem != "DAG" or first.hierarchy.conditioning == {"dog": "pet"}
    for model in models[1:]:
        assert (type(model.head), type(model.backbone), model.rule) == (type(first.head), hr.MLP, first.rule)
        assert model.hierarchy.to_dict() == first.hierarchy.to_dict()
        assert model.miss_cost == first.miss_cost and model.label_counts.equal(first.label_counts)
        assert model.settings.keys() ^ first.settings.keys() <= {"batch_size"}
        assert model.head.members == first.head.members and model.familiarity


def test_every_route_starts_from_the_labels_names(tmp_path):
    bert = str(samples.write_transformer(tmp_path / "bert"))
    hierarchy = hr.Hierarchy.from_paths(samples.WORDS[:4])
    rng = np.random.default_rng(0)
    labels = [[word] for word in samples.WORDS[:4]] * 10
    parts = [
        (
            [
                f"{word} {rng.choice(['new', 'big', 'red'])} {' '.join(samples.made_up_words(rng, 2))}"
                for [word] in labels
            ],
            labels,
        )
        for _ in range(2)
    ]

    prepare = hr.HierarchicalClassifier.from_pretrained(bert, hierarchy).prepare
    batches = [[(prepare(texts), hierarchy.encode(labels))] for texts, _ in parts]
    batches = [DataLoader(own, batch_size=None) for own in batches]

    options = {"backbone": bert, "freeze": False, "epochs": 1, "lr": 1e-12, "backbone_lr": 0.0}
    first, *others = (fit_by(route, hierarchy, parts, batches, tmp_path, **options).head.weight for route in ROUTES)
    assert first.abs().max() > 0.3  # a random start stays under 0.02
    for weight in others:
        torch.testing.assert_close(weight, first, atol=0.04, rtol=0)


def six_points(rows, seed, classes):
    generator = torch.Generator().manual_seed(seed)
    picks = torch.tensor(classes)[torch.randint(len(classes), (rows,), generator=generator)]
    return 3 * torch.eye(6)[picks] + 0.4 * torch.randn(rows, 6, generator=generator), picks


@pytest.mark.parametrize("new_rows", [(4,), (0, 1, 2, 3, 4)], ids=["new label alone", "all labels"])
@pytest.mark.parametrize("backbone", ["mlp", "own"])
def test_a_network_gains_a_label_from_loaders_and_keeps_the_old(backbone, new_rows, tmp_path):
    names = [*CLASSES, "plant > moss"]
    grown = hr.Hierarchy.from_paths(names)

    def batches(hierarchy, rows, seed, classes):
        x, picks = six_points(rows, seed, classes)
        return loader(x, hierarchy.encode([[names[pick]] for pick in picks]), shuffle=True)

    def options():
        return {"backbone": Network(32, 6), "lr": 0.02} if backbone == "own" else {"backbone": "mlp", "members": 2}

    old = [batches(HIERARCHY, 400, seed, range(4)) for seed in range(2)]
    hr.fit(old[0], val=old[1], hierarchy=HIERARCHY, epochs=8, miss_cost=7, out=tmp_path, **options())

    new = [batches(grown, 120 * len(new_rows), seed, new_rows) for seed in (2, 3)]
    model = hr.fit(new[0], val=new[1], hierarchy=grown, init_from=tmp_path, **options())
    assert model.miss_cost == 7 and model.exclusive
    for classes in (range(4), [4]):
        assert hr.evaluate(model, batches(grown, 200, 4, classes))["precision_at_1"] > 0.85


def test_a_config_starts_from_an_earlier_model(tmp_path):
    config = {
        "data": {"class_path": "tests.own_code.Points"},
        "model": {"backbone": {"class_path": "tests.own_code.Network"}},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    given = ["fit", "--config", tmp_path / "config.yaml", "--trainer.max_epochs", 1]

    hirom(*given, "--out", tmp_path / "old", "--model.miss_cost", 9, "--unknown_below", "true")
    said = hirom(*given, "--out", tmp_path / "new", "--init_from", tmp_path / "old", "--model.lr", 1e-12).err
    old, new = (hr.load(tmp_path / name, Network()) for name in ("old", "new"))

    assert "Kept from the earlier model: miss_cost 9, unknown_below True" in said and "lr from the default to" in said
    assert new.miss_cost == 9 and new.unknown_below
    torch.testing.assert_close(new.head.weight, old.head.weight)

    wider = ["--out", tmp_path / "other", "--init_from", tmp_path / "old", "--model.backbone.width", 9]
    assert "needs your own module, built as it was then" in hirom(*given, *wider, fails=True).error


def test_an_update_on_loaders_drops_the_scaling_of_files_and_a_class_goes_by_its_name(tmp_path):
    x, target = points(60, 0)
    hr.fit(x, HIERARCHY.names_of(target, most_specific=True), backbone=Network(), epochs=1, out=tmp_path / "old")
    given = ["--data", "tests.own_code.Points", "--model.backbone", "tests.own_code.Network", "--model.epochs", 1]
    assert (
        "--model.backbone tests.own_code.Network"
        in hirom("fit", *given, "--init_from", tmp_path / "old", "--out", tmp_path / "new").out
    )

    model = hr.load(tmp_path / "new", Network())
    assert model.preprocessor is None and model.predict_probs(x.numpy()).equal(model(x))


def test_a_data_module_with_the_labels_in_another_order_is_refused(tmp_path):
    other = hr.Hierarchy.from_paths(CLASSES[::-1])
    with pytest.raises(hr.InputError, match="another order"):
        hr.fit(Points(), hierarchy=other)

    hr.HierarchicalClassifier(hr.Linear(4), other).save(tmp_path)
    for command in ("test", "validate"):
        assert "another order" in hirom(command, "--data", "tests.own_code.Points", "--out", tmp_path, fails=True).error


def test_a_loader_of_raw_texts_is_refused():
    texts = DataLoader([("a cat", HIERARCHY.index(CLASSES[0]))] * 4, 2)
    with pytest.raises(hr.InputError, match="must give tensors"):
        hr.fit(texts, val=texts, hierarchy=HIERARCHY, backbone="some/encoder")


def test_a_model_of_scorers_refuses_loaders():
    with pytest.raises(hr.InputError, match="init_from names a model of scorers"):
        hr.fit(Points(), init_from=hr.fit(points(40, 0)[0].numpy(), CLASSES * 10, scorers=["forest"]))


@pytest.mark.parametrize(
    "image_size, is_normalised, reads_files", [(None, True, False), (32, False, False), (32, True, True)]
)
def test_a_model_claims_no_preparation_that_training_did_not_use(image_size, is_normalised, reads_files, tmp_path):
    from PIL import Image

    paths = sorted(samples.write_images(tmp_path / "photos").rglob("*.png"))
    labels = [[" > ".join(path.relative_to(tmp_path / "photos").parts[:-1])] for path in paths]
    hierarchy = hr.Hierarchy.from_paths([label for [label] in labels])

    x = torch.tensor(np.array([Image.open(path).resize((32, 32)) for path in paths])).permute(0, 3, 1, 2) / 255
    batches = loader(2 * x - 1 if is_normalised else x, hierarchy.encode(labels))
    options = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": image_size, "epochs": 1}
    hr.fit(batches, val=batches, hierarchy=hierarchy, out=tmp_path / "model", **options)

    model = hr.load(tmp_path / "model")
    result = hirom("evaluate", tmp_path / "model", tmp_path / "photos", fails=not reads_files)
    if reads_files:
        hirom("predict", tmp_path / "model", tmp_path / "photos", "--out", tmp_path / "labels.csv")
        torch.testing.assert_close(model.prepare(paths), 2 * x - 1, atol=0.02, rtol=0)
    else:
        assert "prepare" in result.error and len(model.predict(x)) == len(x)

    with pytest.raises(hr.InputError, match="image_size is 64, and the loader's images have 32"):
        hr.fit(batches, val=batches, hierarchy=hierarchy, **options | {"image_size": 64})


def test_soft_targets_and_indices_show_one_path():
    x, target = points(64, 0)
    mixed = 0.7 * target + 0.3 * target.roll(1, 0)
    leaves = (target & HIERARCHY.leaves).long().argmax(1)
    for own in (mixed, leaves):
        model = hr.fit(loader(x, own), val=loader(x, target), hierarchy=HIERARCHY, backbone=Network(), epochs=1)
        assert model.exclusive and model.label_counts[0].equal(target.sum(0))


def test_a_loader_without_a_length_shows_its_first_batches():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield from zip(*points(500, 0))

    class Once(IterableDataset):
        rows = zip(*points(50, 0))

        def __iter__(self):
            return self.rows

    options = {
        "val": loader(*points(50, 1)),
        "hierarchy": HIERARCHY,
        "backbone": Network(),
        "trainer": {"max_steps": 2},
    }
    assert hr.fit(DataLoader(Endless(), 500), **options).exclusive
    with pytest.raises(hr.InputError, match="gave its rows once"):
        hr.fit(DataLoader(Once(), 10), **options)


def test_a_data_module_that_needs_its_trainer_still_fits():
    class Shared(Points):
        def train_dataloader(self):
            sampler = DistributedSampler(self.parts[0], self.trainer.world_size, self.trainer.global_rank)
            return DataLoader(self.parts[0], 25, sampler=sampler)

    model = hr.fit(Shared(), backbone=Network(), exclusive=True, lr=0.05)
    assert model.training_rows == 200 and hr.evaluate(model, [points(200, 5)])["precision_at_1"] > 0.8


def test_only_a_lacking_trainer_or_process_group_makes_a_data_module_wait():
    from hirom_torch.training.data import OwnData

    class Grouped(Points):
        def train_dataloader(self):
            return DataLoader(self.parts[0], 25, sampler=DistributedSampler(self.parts[0]))

    class Faulty(Points):
        def train_dataloader(self):
            raise ValueError("no file for this process group")

    assert not OwnData(Grouped()).can_be_read_now()
    with pytest.raises(ValueError, match="no file"):
        OwnData(Faulty()).can_be_read_now()


def test_deterministic_holds_for_the_whole_fit_and_no_longer(monkeypatch):
    seen = []
    step = torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW,
        "step",
        lambda *args, **options: (seen.append(torch.are_deterministic_algorithms_enabled()), step(*args, **options))[1],
    )
    for options in ({"scorers": ["network"]}, {"backbone": "mlp"}):
        hr.fit(samples.table(40), epochs=1, trainer={"deterministic": True}, **options)
        assert seen and all(seen) and not torch.are_deterministic_algorithms_enabled()
        seen.clear()


WITHOUT_SCORERS = """
import sys
sys.modules["hirom_torch.scorers"] = None
from hirom_torch.cli import main

for command in sys.argv[1:]:
    assert main(command.split()) == 0
"""


def test_networks_need_no_scorers(tmp_path):
    samples.table(60).to_csv(tmp_path / "rows.csv", index=False)
    config = f"--config configs/own_data.yaml --out {tmp_path}/digits --trainer.logger false --trainer.callbacks []"
    commands = [
        f"fit {config} --trainer.max_epochs 1",
        f"test {config}",
        f"fit --data.train {tmp_path}/rows.csv --model.backbone mlp --model.epochs 1 --out {tmp_path}/old",
        f"fit --data.train {tmp_path}/rows.csv --init_from {tmp_path}/old --out {tmp_path}/new",
        f"predict {tmp_path}/new {tmp_path}/rows.csv --out {tmp_path}/labels.csv",
        f"evaluate {tmp_path}/new {tmp_path}/rows.csv --include_seen",
    ]
    subprocess.run([sys.executable, "-c", WITHOUT_SCORERS, *commands], cwd=Path(__file__).parents[2], check=True)
    assert len(pd.read_csv(tmp_path / "labels.csv")) == 60


def test_a_row_does_not_end_above_a_label_that_is_not_known():
    x, target = points(64, 0)
    known = torch.ones_like(target)
    known[::4] = ~HIERARCHY.leaves
    known[1] = False
    labels = HIERARCHY.names_of(target & known, most_specific=True)
    batches = DataLoader([hr.Batch(*row, known=mask) for *row, mask in zip(x, target & known, known)], 32)

    options = {"hierarchy": HIERARCHY, "backbone": "linear", "epochs": 1}
    calibrated = hr.calibrate(hr.HierarchicalClassifier(Network(), HIERARCHY), batches)
    for model in (hr.fit(x, labels, known=known, **options), hr.fit(batches, val=batches, **options), calibrated):
        assert not model.hierarchy.row_terminals

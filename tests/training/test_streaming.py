"""Training on rows that wait on disk."""

import numpy as np
import pytest
from torch.utils.data import IterableDataset

import hirom_torch as hr
from hirom_torch.data import stream
from hirom_torch.training.batches import SharedBatches

from .. import samples
from ..samples import hirom


class Records(IterableDataset):
    def __init__(self, frame):
        self.frame = frame

    def __iter__(self):
        return iter(self.frame.to_dict("records"))


def test_any_row_comes_back_as_it_was():
    rows = hr.make_rows(samples.table(50).assign(w=np.arange(50) + 1), options=hr.ReadOptions(weight_column="w"))
    picks = np.array([49, 0, 17])
    found, expected = stream.Stream([rows.take(slice(20)), rows.take(slice(20, 50))]).take(picks), rows.take(picks)

    assert found.inputs.equals(expected.inputs.reset_index(drop=True))
    assert (found.labels, found.weights.tolist()) == (expected.labels, [50, 1, 18])


@pytest.mark.parametrize(("processes", "batch_size"), [(1, 8), (2, 1), (3, 4), (4, 25)])
def test_each_row_comes_once_an_epoch_and_all_processes_take_as_many_steps(processes, batch_size):
    on_disk = stream.Stream([hr.make_rows(samples.texts(101))])
    held = on_disk.hold_out(0.1)

    orders = []
    for epoch in range(2):
        shares = [list(SharedBatches(on_disk, batch_size, rank, processes, 0, epoch)) for rank in range(processes)]
        assert len(set(map(len, shares))) == 1 and all(len(numbers) for share in shares for _, numbers in share)
        orders.append(np.concatenate([numbers for share in shares for _, numbers in share]))
        assert sorted([*on_disk.take(orders[-1]).ids, *held.ids], key=int) == list(map(str, range(1, 102)))

    assert orders[0].tolist() not in (orders[1].tolist(), sorted(orders[0]))


def test_sorted_shards_train_a_model_that_knows_every_label(tmp_path, monkeypatch, device):
    monkeypatch.setattr(stream, "SAMPLED_ROWS", 100)
    rows = samples.table(600).sort_values("labels")
    rows.iloc[-1, -1] = "Rare"
    (tmp_path / "shards").mkdir()
    for number in range(3):
        rows[200 * number : 200 * number + 200].to_parquet(tmp_path / f"shards/{number}.parquet", index=False)

    options = ["--data.stream", "true", "--model.epochs", 6, "--model.members", 1, "--data.batch_size", 32]
    options += ["--trainer.accelerator", "gpu" if device.type == "cuda" else "cpu"]
    hirom("fit", "--data.train", tmp_path / "shards", *options, "--out", tmp_path / "model")

    model = hr.load(tmp_path / "model")
    assert "Rare" in model.hierarchy and 520 < model.training_rows <= 600 - model.settings["validation"]["rows"]
    assert hr.evaluate(model, hr.make_rows(samples.table(seed=1), schema=model.schema))["micro_ap"] > 0.95
    assert "too few are left" in hirom("evaluate", tmp_path / "model", tmp_path / "shards", fails=True).error


@pytest.mark.parametrize("form", ["torch", "iterable", "dataset", "splits"])
def test_fit_and_predict_take_datasets(form):
    frame = samples.texts(300)
    frame = frame[~frame["labels"].str.contains("|", regex=False)].reset_index(drop=True)
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_pandas(frame).class_encode_column("labels")
    splits = datasets.DatasetDict(train=dataset.select(range(100)), validation=dataset.select(range(100, len(frame))))
    train = {"torch": Records(frame), "iterable": dataset.to_iterable_dataset(), "dataset": dataset, "splits": splits}

    model = hr.fit(train[form], backbone="ngram", members=1, epochs=10)
    assert model.predict(datasets.Dataset.from_dict({"text": ["oolong"]})) == [["Tea"]]

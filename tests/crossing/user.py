"""What a user does in each case: writes files or builds loaders, fits, and perhaps updates."""

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

import hirom_torch as hr

TRAINING_ROWS = 2_400
HELD_OUT_ROWS = 800  # of those, for a network
EARLIER_ROWS = 1_200


class User:
    def __init__(self, world, folder):
        self.world = world
        self.case = world.case
        self.folder = folder
        self.earlier = None
        self.hierarchy = self._hierarchy(np.ones(len(world.names), bool))

    def fit(self):
        """An update repeats no option, so the model must remember them."""
        options = self._options()
        if "update" in self.case:
            rows = self.world.draw(EARLIER_ROWS, only_old=True)
            self.earlier = self._fit(rows, self._hierarchy(self.world.is_old), "earlier", options)
            options = {"init_from": self.folder / "earlier"}

        self.training = self.world.draw(TRAINING_ROWS)
        return self._fit(self.training, self.hierarchy, "model", options)

    def raw(self, sample):
        """What `predict` takes."""
        return torch.tensor(sample.inputs.to_numpy(), dtype=torch.float32) if self.has_loaders else sample.inputs

    def labelled(self, sample, model):
        """What `evaluate` takes."""
        if self.has_loaders:
            return self._loader(sample, self.hierarchy)
        if "unknown_cells" in self.case and not self.case.has_label_columns:
            return [self._batch(part, model.prepare(part.inputs), self.hierarchy) for part in sample.in_parts(500)]
        return hr.read_data(self.file(sample), schema=model.schema)

    def file(self, sample, hierarchy=None):
        frame = sample.inputs.assign(weight=sample.weights) if "weights" in self.case else sample.inputs
        names = np.array(self.world.names)
        if self.case.has_label_columns:
            cells = np.where(sample.is_checked, np.where(sample.written, "1", "0"), "?")
            tags = pd.DataFrame(cells, frame.index, names)[list((hierarchy or self.hierarchy).names)]
            frame = frame.join(tags)
        else:
            frame = frame.assign(labels=["|".join(names[row]) for row in self.world.most_specific(sample.written)])

        path = self.folder / f"rows{len(list(self.folder.glob('rows*')))}.csv"
        frame.to_csv(path, index=False)
        return path

    @property
    def has_loaders(self):
        return self.case.learner == "loaders"

    def _fit(self, sample, hierarchy, name, options):
        options = options | {"hierarchy": hierarchy, "out": self.folder / name}
        if self.has_loaders:
            held = len(sample) * HELD_OUT_ROWS // TRAINING_ROWS
            return hr.fit(self._loader(sample[held:], hierarchy), val=self._loader(sample[:held], hierarchy), **options)

        if "unknown_cells" in self.case and not self.case.has_label_columns:
            options["known"] = self._batch(sample, None, hierarchy).known
        if self.case.learner == "network":
            options["val_fraction"] = HELD_OUT_ROWS / TRAINING_ROWS
        return hr.fit(self.file(sample, hierarchy), **options)

    def _options(self):
        case = self.case
        options = {"unknown_below": True} if "coarse" in case else {}
        if "dag" in case and "several_paths" not in case:
            options["exclusive"] = True
        if "label_costs" in case or "confusions" in case:
            options["label_costs"] = str(self._costs_file())

        if not self.has_loaders:
            options |= {"weight_column": "weight"} if "weights" in case else {}
            options |= {"label_columns": "n*"} if self.case.has_label_columns else {}
            options |= {"encoder": "none"} if "texts" in case else {}

        if case.learner == "label_tree":
            return options | {"backbone": "tree"}
        if "many_labels" in case and (case.learner != "scorers" or "texts" not in case):
            options["epochs"] = 8
        if case.learner == "scorers":
            return options
        return options | ({"backbone": "ngram"} if "texts" in case else {"backbone": "mlp", "hidden": [64]})

    def _costs_file(self):
        world, names = self.world, self.world.names
        rows = [{"label": names[label], "miss_cost": cost} for label, cost in world.miss_costs.items()]
        rows += [{"label": names[label], "cost": cost} for label, cost in world.own_costs.items()]
        rows += [{"true": names[a], "answered": names[b], "cost": cost} for (a, b), cost in world.confusions.items()]
        pd.DataFrame(rows).to_csv(self.folder / "costs.csv", index=False)
        return self.folder / "costs.csv"

    def _hierarchy(self, kept):
        names = self.world.names
        edges = [(names[parent], names[child]) for parent, child in self.world.edges if kept[child]]
        return hr.Hierarchy(np.array(names)[kept].tolist(), edges)

    def _batch(self, sample, x, hierarchy):
        columns = np.isin(self.world.names, hierarchy.names)
        target, known = (torch.from_numpy(sets[:, columns]) for sets in (sample.written, sample.is_checked))
        weights = torch.tensor(sample.weights, dtype=torch.float32) if "weights" in self.case else None
        return hr.Batch(x, target, weights, known=known if "unknown_cells" in self.case else None)

    def _loader(self, sample, hierarchy):
        whole = self._batch(sample, self.raw(sample), hierarchy)
        rows = [whole._make(part if part is None else part[row] for part in whole) for row in range(len(sample))]
        return DataLoader(rows, batch_size=64)

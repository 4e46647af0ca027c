"""What a user's own package might hold."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr

CLASSES = ["animal > cat", "animal > dog", "plant > fern", "plant > oak"]
HIERARCHY = hr.Hierarchy.from_paths(CLASSES)
WORDS = ["miaow", "woof", "frond", "acorn"]


def points(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    classes = torch.randint(4, (rows,), generator=generator)
    x = 2 * torch.eye(4)[classes] + 0.5 * torch.randn(rows, 4, generator=generator)
    return x, HIERARCHY.encode([[CLASSES[number]] for number in classes])


class Points(lightning.LightningDataModule):
    def __init__(self, rows: int = 200):
        super().__init__()
        self.rows = rows

    def setup(self, stage):
        self.hierarchy = HIERARCHY
        self.parts = [TensorDataset(*points(self.rows, seed)) for seed in range(3)]

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=25, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], batch_size=100)

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=100)

    predict_dataloader = test_dataloader


class Network(nn.Sequential):
    def __init__(self, width: int = 8, features: int = 4):
        super().__init__(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width))


def count_words(texts):
    return torch.tensor([[float(word in text) for word in WORDS] for text in texts])


def make_model():
    return hr.HierarchicalClassifier(Network(), HIERARCHY, prepare=count_words)

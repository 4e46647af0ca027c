"""A DataModule and a backbone as a user would write them, for configs/own_data.yaml."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import hirom_torch as hr

SHAPES = ["round", "straight", "curved", "curved", "straight", "curved", "round", "straight", "round", "round"]
PATHS = [f"{shape} > {digit}" for digit, shape in enumerate(SHAPES)]


class Digits(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__()
        self.batch_size = batch_size
        self.hierarchy = hr.Hierarchy.from_paths(PATHS)

    def setup(self, stage):
        pixels, digits = load_digits(return_X_y=True)
        target = self.hierarchy.encode([[PATHS[digit]] for digit in digits])
        rows = TensorDataset(torch.tensor(pixels, dtype=torch.float32), target)
        self.train, self.val, self.test = random_split(rows, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=self.batch_size)

    def predict_dataloader(self):
        return self.test_dataloader()


class SmallCNN(nn.Sequential):
    def __init__(self, channels: int = 16):
        convolution = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, channels, 3), nn.BatchNorm2d(channels), nn.GELU()]
        super().__init__(*convolution, nn.Flatten(), nn.Linear(36 * channels, 64), nn.GELU())

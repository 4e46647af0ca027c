"""Which head a network gets from `fit`."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hirom_torch as hr
from hirom_torch.heads import HEADS

H = hr.Hierarchy.from_paths(["a > x", "a > y", "b > z", "b > w"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("from_loader", [False, True])
@pytest.mark.parametrize(("coarse_rows", "head"), [(8, "softmax"), (48, "flat_softmax")])
def test_mostly_coarse_rows_get_a_softmax_without_shared_weights(from_loader, coarse_rows, head):
    indices = torch.cat([torch.arange(coarse_rows) % 2, 2 + torch.arange(24) % 4])
    x = torch.randn(len(indices), 3, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(x, indices), 24)

    rows = (
        {"train": loader, "val": loader} if from_loader else {"train": x, "labels": [H.names[own] for own in indices]}
    )
    model = hr.fit(**rows, hierarchy=H, unknown_below=True, backbone="linear", epochs=1)
    assert type(model.head) is HEADS[head]

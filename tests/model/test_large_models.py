"""Building on the meta device, and sharding."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hirom_torch as hr
from hirom_torch.heads import HEADS

H = hr.Hierarchy.from_edges([("a", "x"), ("a", "y"), ("b", "y"), ("b", "z"), ("b", "w")])
X = torch.linspace(-1, 1, 12).reshape(3, 4)
TARGET = torch.tensor([2, 3, 4])


def built(head):
    parts = {"model": hr.HierarchicalClassifier(hr.MLP(4, [8]), H, head=head), "loss": hr.HierarchicalLoss(H, head)}
    return nn.ModuleDict(parts).eval()


def materialised(module):
    """With garbage wherever `to_empty` might leave some."""
    module.to_empty(device="cpu")
    for tensor in [*module.state_dict().values(), *module.buffers()]:
        tensor.fill_(77)

    torch.manual_seed(0)
    return module.apply(lambda part: getattr(part, "reset_parameters", lambda: None)())


@pytest.mark.parametrize("head", HEADS)
def test_a_model_from_the_meta_device_starts_as_any_other(head):
    with torch.device("meta"):
        module = built(head)
    found, expected = materialised(module).state_dict(), built(head).state_dict()

    for name, values in expected.items():
        if name.endswith("weight") or ".layers." in name:
            assert found[name].abs().max() < 2 * values.abs().max() + 0.5
        else:
            torch.testing.assert_close(found[name], values, msg=name)
    assert module.model(X, TARGET)["loss"] < 10 and module.loss(torch.zeros(3, len(H)), TARGET) < 10


@pytest.mark.parametrize("head", HEADS)
def test_a_model_on_the_meta_device_takes_assigned_weights(head):
    trained = built(head).model
    with torch.device("meta"):
        model = built(head).model
    model.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(model(X), trained(X))


@pytest.fixture
def one_process(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_sharded_model_trains_and_is_saved_as_its_message_says(one_process, tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = built("softmax").model
    materialised(fully_shard(model, mesh=one_process))

    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        model(X, TARGET)["loss"].backward()
        optimizer.step()

    with pytest.raises(hr.InputError, match="get_model_state_dict"):
        model.save(tmp_path / "model")
    whole = built("softmax").model
    whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    whole.save(tmp_path / "model")

    assert hr.load(tmp_path / "model").predict(X) == [["x"], ["y"], ["z"]]

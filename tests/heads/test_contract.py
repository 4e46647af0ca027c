"""What every head must do under PyTorch's own tools, with a text and an image backbone."""

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import BackboneFinetuning, EMAWeightAveraging
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
from torch.utils.data import DataLoader

import hirom_torch as hr

from .. import samples
from ..training.test_processes import torchrun
from .training import CASES, HIERARCHY, PATHS, ROWS, batch, built, some_rows, train

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return samples.write_transformer(tmp_path_factory.mktemp("heads") / "bert")


@pytest.fixture(params=CASES, ids="-".join)
def case(request, bert):
    return (*request.param, bert)


@pytest.fixture
def model(case):
    return built(*case)


@pytest.fixture
def rows(model, case):
    return batch(model, case[1])


def gradients(model, loss):
    return torch.cat([own.flatten() for own in torch.autograd.grad(loss, list(model.parameters()))])


def lightning_fit(task, rows, epochs, callbacks):
    loader = DataLoader([rows], batch_size=None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **quiet)
    trainer.fit(task, loader, loader)
    return trainer


def test_it_learns_and_its_folder_opens(model, rows, tmp_path):
    x, target = rows
    train(model, x, target, 30)
    model.save(tmp_path)

    assert torch.equal(model.decode(hr.load(tmp_path)(x)), target)


def test_forward_takes_weights_and_masks(model, rows):
    x, target = rows
    is_first = torch.arange(ROWS) < 5
    expected = model(some_rows(x, is_first), target[is_first])["loss"]

    torch.testing.assert_close(model(x, target, weights=is_first.float())["loss"], expected)
    masked = model(x, target & is_first[:, None], known=is_first[:, None].expand_as(target))["loss"]
    torch.testing.assert_close(masked * ROWS / 5, expected)


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one(bert):
    torchrun("-m", "tests.heads.training", bert.parent)
    first, second = (torch.load(bert.parent / f"{rank}.pt") for rank in (0, 1))
    assert 'model(x, target)["loss"]' in first["refusal"]

    shared_out = torch.arange(ROWS) % (ROWS // 2) < ROWS // 2 - 1
    for head, kind in CASES:
        model = built(head, kind, bert)
        x, target = batch(model, kind)
        train(model, some_rows(x, shared_out), target[shared_out], 3, torch.optim.SGD)

        torch.testing.assert_close(first[head, kind], second[head, kind], atol=0, rtol=0)
        torch.testing.assert_close(first[head, kind], model.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_the_loss_compiles_as_one_graph(model, rows):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    found, expected = (gradients(model, own(*rows)["loss"]) for own in (compiled, model))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_under_autocast_the_head_stays_in_float32(model, rows):
    with torch.autocast("cpu", torch.bfloat16):
        found = model(*rows)

    assert found["loss"].dtype == found["probs"].dtype == torch.float32
    torch.testing.assert_close(found["probs"], model(*rows)["probs"], atol=0.02, rtol=0)
    assert gradients(model, found["loss"]).isfinite().all()


@pytest.mark.parametrize("rule", [None, get_ema_avg_fn(0.7), get_ema_avg_fn(0.9)], ids=["mean", "0.7", "0.9"])
def test_averaging_the_same_weights_changes_no_answer(model, rows, rule):
    model.label_counts += torch.arange(len(HIERARCHY)) + 100
    averaged = AveragedModel(model, avg_fn=rule, use_buffers=True)
    for _ in range(20):
        averaged.update_parameters(model)

    torch.testing.assert_close(averaged(rows[0]), model(rows[0]))
    assert torch.equal(averaged.module.label_counts, model.label_counts)
    assert all(buffer.is_floating_point() for buffer in hr.Task(model, marginal_weight=0.5).objective.buffers())


def test_lightning_averages_its_weights_and_thaws_its_backbone(model, rows):
    before = [weight.clone() for weight in model.backbone.parameters()]
    callbacks = [EMAWeightAveraging(decay=0.3), BackboneFinetuning(2, backbone_initial_ratio_lr=1)]
    trainer = lightning_fit(hr.Task(model, lr=0.02), rows, 60, callbacks)

    assert trainer.callback_metrics["val_micro_ap"] > 0.95
    assert not any(map(torch.equal, before[-2:], list(model.backbone.parameters())[-2:]))


def test_a_state_dict_loads_only_under_its_own_order_of_labels(model, rows, case, tmp_path):
    train(model, *rows, 2)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    state = safetensors.torch.load_file(tmp_path / "weights")

    fresh = built(*case)
    fresh.load_state_dict(state)
    assert torch.equal(fresh(rows[0]), model(rows[0]))
    with pytest.raises(hr.InputError, match="another order"):
        built(*case, hierarchy=hr.Hierarchy.from_paths(PATHS[::-1])).load_state_dict(state, strict=False)


def test_the_loss_is_linear_in_the_target(model, rows, case):
    x, target = rows
    model.double()  # a start from the names of a random encoder has large weights, which cancel
    other = target.roll(1, 0)
    mixed = model(x, 0.3 * target.double() + 0.7 * other.double())["loss"]
    expected = 0.3 * model(x, target)["loss"] + 0.7 * model(x, other)["loss"]

    if case[0] == "max_constraint":  # where two rows share a label, its maximum runs over the descendants of both
        assert 0.9 * expected < mixed <= expected + 1e-5
    else:
        torch.testing.assert_close(gradients(model, mixed), gradients(model, expected), atol=1e-5, rtol=1e-4)


def test_smoothed_targets_train_it_under_lightning(model, rows):
    x, target = rows
    trainer = pl.Trainer(accelerator="cpu", max_epochs=80, barebones=True)
    trainer.fit(
        hr.Task(model, lr=0.02, backbone_lr=0.005), DataLoader([(x, 0.9 * target + 0.1 / len(PATHS))], batch_size=None)
    )

    assert torch.equal(model.decode(model(x)), target)
    with pytest.raises(hr.InputError, match="without its parents"):
        model(x, 0.5 * (target & HIERARCHY.leaves))


def test_checkpointing_saves_fewer_activations_for_the_same_gradients(model, rows):
    def step():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.numel()) or own, lambda own: own):
            loss = model(*rows)["loss"]
        return sum(saved), gradients(model, loss)

    size, expected = step()
    model.gradient_checkpointing_enable()
    smaller, found = step()

    assert smaller < 0.8 * size
    torch.testing.assert_close(found, expected)


def test_every_adapter_of_lora_learns(case, rows):
    model = built(*case, lora_rank=2)
    train(model, *rows, 3)
    adapters = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert adapters and all(weight.any() for weight in adapters)


@pytest.mark.parametrize(
    "name", ["swinv2_tiny_window8_256", "beit_base_patch16_224", "eva02_tiny_patch14_224", "vit_tiny_patch16_224"]
)
@pytest.mark.slow
def test_no_attention_reads_past_its_adapter(name):
    size = 64 if name.startswith("swin") else 112
    model = hr.HierarchicalClassifier.from_pretrained(name, HIERARCHY, lora_rank=2, pretrained=False, image_size=size)
    model(torch.randn(2, 3, size, size), HIERARCHY.encode(PATHS[:2]))["loss"].backward()
    assert [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []


def test_the_trainer_of_transformers_trains_saves_and_resumes(model, rows, case, tmp_path):
    x, target = rows
    named = x if isinstance(x, dict) else {"pixel_values": x}
    examples = [some_rows(named | {"labels": target}, row) for row in range(ROWS)]

    def trainer_of(model, **options):
        options |= {"learning_rate": 0.01, "save_steps": 10, "report_to": [], "use_cpu": True}
        return transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=examples)

    before = model(x, target)["loss"]
    trainer_of(model, max_steps=10, gradient_checkpointing=True).train()
    resumed = trainer_of(built(*case), max_steps=11)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.model(x, target)["loss"] < 0.9 * before

    resumed.save_model(tmp_path / "saved")
    with pytest.raises(hr.InputError, match="Call model.save"):
        hr.load(tmp_path / "saved")
    with pytest.raises(hr.InputError, match="another order"):
        trainer_of(built(*case, hierarchy=hr.Hierarchy.from_paths(PATHS[::-1])), max_steps=12).train(True)
    with pytest.raises(AttributeError, match="smooth the labels"):
        trainer_of(model, label_smoothing_factor=0.1)

"""`HierarchicalLoss` against enumeration, against PyTorch's own losses, and against the heads of a model."""

# ruff: noqa: B023  (each closure is used within its turn of the loop)

import networkx as nx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hirom_torch as hr
from hirom_torch.heads import HEADS

from .. import oracles, pretend_device

PATHS = ["a > x > 1", "a > x > 2", "a > y", "b > z", "c"]
H = hr.Hierarchy.from_paths(PATHS)
SETS = torch.from_numpy(oracles.lineages(H))  # of each label, and last the empty one
every_head = pytest.mark.parametrize("head", HEADS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def value_and_gradient(loss_of, logits):
    logits = logits.detach().requires_grad_()
    loss = loss_of(logits)
    return loss.detach().cpu(), torch.autograd.grad(loss.sum(), logits)[0].cpu()


def assert_same(one, other, logits, **tolerances):
    torch.testing.assert_close(value_and_gradient(one, logits), value_and_gradient(other, logits), **tolerances)


@pytest.mark.parametrize("head", ["softmax", "flat_softmax"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(7, 4), (2, 4, 3, 5)])
def test_on_a_flat_hierarchy_it_is_cross_entropy(head, reduction, shape, device):
    options = {"ignore_index": 255, "reduction": reduction}
    criterion = hr.HierarchicalLoss(hr.Hierarchy("pqrs"), head, dim=1, **options)
    logits = 3 * torch.randn(shape)
    target = torch.randint(4, (shape[0], *shape[2:]))
    target[0] = 255

    def ours(own):
        return criterion(own.to(device), target.byte().to(device))

    assert_same(ours, lambda own: F.cross_entropy(own, target, **options), logits)
    torch.testing.assert_close(criterion.probs(logits.to(device)).cpu(), logits.softmax(1).movedim(1, -1))


def test_soft_targets_and_weights_are_those_of_cross_entropy():
    criterion = hr.HierarchicalLoss(hr.Hierarchy("pqrs"), "softmax")
    logits, soft, target, of_class = torch.randn(9, 4), torch.randn(9, 4).softmax(1), torch.arange(9) % 4, torch.rand(4)

    assert_same(lambda own: criterion(own, soft), lambda own: F.cross_entropy(own, soft), logits)
    assert_same(
        lambda own: criterion(own, target, weights=of_class[target]),
        lambda own: F.cross_entropy(own, target, of_class),
        logits,
    )


@pytest.mark.parametrize("dag", [False, True])
@pytest.mark.parametrize("unknown_below", [False, True])
def test_the_softmax_matches_enumeration(dag, unknown_below):
    for rng, h in oracles.cases(25, dag):
        criterion = hr.HierarchicalLoss(h, "softmax", unknown_below=unknown_below, reduction="none")
        scores = rng.normal(0, 2, len(h))
        logits = torch.tensor(scores).expand(len(h), -1)
        lineages = oracles.lineages(h)

        can_end = np.append(h.leaves.numpy() | (not unknown_below), False)
        chance = oracles.softmax_over_terminals(scores, can_end, h)
        expected = -np.log(chance @ lineages if unknown_below else chance[:-1])

        np.testing.assert_allclose(criterion(logits, torch.arange(len(h))), expected, atol=1e-9)
        for known in (None, np.ones(logits.shape, bool)):
            np.testing.assert_allclose(criterion(logits, lineages[:-1], known=known), expected, atol=1e-9)
        np.testing.assert_allclose(hr.marginals(criterion.probs(logits[0]), criterion.hierarchy), chance @ lineages)


@pytest.mark.parametrize("dag", [False, True])
def test_the_sigmoids_match_enumeration(dag):
    for rng, h in oracles.cases(25, dag):
        logits = torch.tensor(rng.normal(0, 2, len(h)))
        sets, chance = oracles.distribution(logits.sigmoid().numpy(), h)
        lineages = oracles.lineages(h)[:-1]
        plain, coarse = (hr.HierarchicalLoss(h, unknown_below=own, reduction="none") for own in (False, True))
        np.testing.assert_allclose(plain(logits.expand(len(sets), -1), sets), -np.log(chance), atol=1e-8)

        for label, lineage in enumerate(lineages):
            is_free = np.isin(np.arange(len(h)), list(nx.descendants(oracles.graph(h), label)))
            exactly, at_least = (((sets == lineage) | free).all(1) @ chance for free in (False, is_free))
            assert float(plain(logits, label)) == pytest.approx(-np.log(exactly))
            assert float(coarse(logits, label)) == pytest.approx(-np.log(at_least), abs=1e-9)


@every_head
@pytest.mark.parametrize("unknown_below", [False, True])
@pytest.mark.parametrize("rows", [(3,), (2, 20)])
def test_it_is_the_loss_of_a_model_with_that_head(head, unknown_below, rows, device):
    model = hr.HierarchicalClassifier(torch.nn.Identity(), H, len(H), head=head, unknown_below=unknown_below)
    model.head.weight.data = torch.eye(len(H))[None]
    model.head.bias.data.zero_()
    model.to(device)
    criterion = hr.HierarchicalLoss(H, head, unknown_below=unknown_below)

    logits, indices = torch.randn(*rows, len(H)).to(device), torch.randint(len(H), rows)
    for extras in [{}, {"weights": torch.rand(rows), "known": torch.rand(logits.shape) < 0.8}]:
        for target in (indices, SETS[indices]):
            assert_same(
                lambda own: criterion(own, indices, **extras), lambda own: model(own, target, **extras)["loss"], logits
            )

    torch.testing.assert_close(criterion.probs(logits).cpu(), model(logits).cpu())
    assert criterion.hierarchy == model.hierarchy and not list(criterion.parameters())


@every_head
@pytest.mark.parametrize("dim", [0, 1, -2, -1])
def test_a_map_in_pieces_is_its_rows_that_are_not_ignored(head, dim, monkeypatch):
    logits, indices = torch.randn(3, 11, 4, len(H)), torch.randint(len(H), (3, 11, 4))
    weights, known, counts = torch.rand(3), torch.rand(logits.shape) < 0.8, torch.rand(indices.shape) < 0.7
    of_rows = weights[:, None, None].expand_as(indices)[counts]

    for mask in (None, known):
        whole = hr.HierarchicalLoss(H, head, unknown_below=True)
        rows = (indices[counts], of_rows, None if mask is None else mask[counts])
        expected = value_and_gradient(lambda own: whole(own[counts], *rows), logits)

        with monkeypatch.context() as patch:
            patch.setattr("hirom_torch.heads.base.CHUNK_ENTRIES", 200)
            patch.setattr("hirom_torch.heads.base.CHUNK_ROWS", 1)
            criterion = hr.HierarchicalLoss(H, head, dim=dim, ignore_index=-1, unknown_below=True)
            mask = None if mask is None else mask.movedim(-1, dim)

            for given in [
                (indices.where(counts, -1), weights),
                (SETS[indices].movedim(-1, dim), weights[:, None, None] * counts),
            ]:
                found = value_and_gradient(lambda own: criterion(own.movedim(-1, dim), *given, mask), logits)
                torch.testing.assert_close(found, expected)


@every_head
def test_with_every_row_ignored_it_is_zero(head):
    criterion = hr.HierarchicalLoss(H, head)
    for rows in (0, 3):
        loss, gradient = value_and_gradient(
            lambda own: criterion(own, torch.full((len(own),), -100)), torch.randn(rows, len(H))
        )
        assert loss == 0 and not gradient.any()


def test_logits_far_off_still_teach_a_coarse_row():
    h = hr.Hierarchy.from_paths(["a > x", "a > y", "b"])
    criterion = hr.HierarchicalLoss(h, "softmax", unknown_below=True)
    loss, gradient = value_and_gradient(lambda own: criterion(own, [0]), torch.tensor([[0.0, 5000, 0, 0]]))
    assert float(loss) == pytest.approx(5000 - np.log(2))
    torch.testing.assert_close(gradient, torch.tensor([[-1, 1, -0.5, -0.5]]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("unknown_below", [False, True])
def test_its_first_and_second_derivatives_are_right(unknown_below):
    criterion = hr.HierarchicalLoss(H, "softmax", unknown_below=unknown_below).eval()
    logits = torch.randn(len(SETS), len(H), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda own: criterion(own, SETS), logits, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda own: criterion(own, SETS), logits, fast_mode=True)


@pytest.mark.parametrize("form", ["indices", "sets", "soft", "masked"])
def test_only_training_rows_that_count_open_an_ending(form, device):
    model = hr.HierarchicalClassifier(hr.Linear(3), H, exclusive=True).to(device)
    criterion = hr.HierarchicalLoss(H, "softmax")
    x, logits = torch.randn(2, 3).to(device), torch.randn(2, len(H)).to(device)

    indices = torch.tensor([H.index("a"), H.index("c")])
    sets = SETS[indices]
    target = {"indices": indices, "soft": 0.5 * sets + 0.5 * sets[1]}.get(form, sets)
    known = torch.ones_like(sets) if form == "masked" else None

    for module, loss, probs in [
        (model, lambda **given: model(x, target, known=known, **given)["loss"], lambda: model(x)),
        (criterion, lambda **given: criterion(logits, target, known=known, **given), lambda: criterion.probs(logits)),
    ]:
        before = probs().cpu()
        assert loss(weights=torch.tensor([0.0, 1])).isfinite()
        with torch.no_grad():
            assert loss().isfinite()
        module.eval()
        assert loss().isfinite() and torch.equal(probs().cpu(), before)

        module.train()
        loss()
        assert module.head.can_end[H.index("a")] and not torch.equal(probs().cpu(), before)

    fresh = hr.HierarchicalLoss(H, "softmax")
    fresh.load_state_dict(criterion.cpu().state_dict())
    torch.testing.assert_close(fresh.probs(logits).cpu(), criterion.probs(logits).cpu())


def test_smoothing_every_label_alike_opens_no_ending():
    criterion = hr.HierarchicalLoss(H, "softmax")
    logits, smoothed = torch.randn(2, len(H)), 0.9 * SETS[-3:-1] + 0.1 / len(H)
    before = criterion.probs(logits)
    criterion(logits, smoothed)
    assert torch.equal(criterion.probs(logits), before)

    with pytest.raises(hr.InputError, match="unknown_below; with those, blend"):
        hr.HierarchicalLoss(H, unknown_below=True)(logits, smoothed)


def test_its_state_dict_loads_only_under_its_own_order_of_labels():
    state = hr.HierarchicalLoss(H, "softmax").state_dict()
    with pytest.raises(hr.InputError, match="another order"):
        hr.HierarchicalLoss(hr.Hierarchy.from_paths(PATHS[::-1]), "softmax").load_state_dict(state)


@every_head
def test_it_computes_in_float32_under_autocast(head):
    criterion = hr.HierarchicalLoss(H, head, dim=1)
    layer, target = torch.nn.Conv1d(3, len(H), 1), torch.randint(len(H), (2, 9))
    with torch.autocast("cpu", torch.bfloat16):
        logits = layer(torch.randn(2, 3, 9))
        loss, probs = criterion(logits, target), criterion.probs(logits)

    assert logits.dtype == torch.bfloat16
    assert torch.equal(loss, criterion(logits.float(), target)) and torch.equal(probs, criterion.probs(logits.float()))
    loss.backward()
    assert layer.weight.grad.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("head", "unknown_below"), [*((head, True) for head in HEADS), ("softmax", False)])
def test_it_compiles_as_one_graph(head, unknown_below):
    torch.compiler.reset()
    eager, own = (hr.HierarchicalLoss(H, head, dim=1, ignore_index=255, unknown_below=unknown_below) for _ in range(2))
    compiled = torch.compile(own, backend="aot_eager", fullgraph=True)
    logits, target = torch.randn(2, len(H), 6), torch.tensor([[0, 2, 5, 255, 7, 6]] * 2)

    assert_same(lambda own: compiled(own, target), lambda own: eager(own, target), logits)
    torch.testing.assert_close(own.state_dict(), eager.state_dict())


@every_head
def test_after_its_first_batch_the_host_never_waits(head, device):
    if device.type != pretend_device.NAME:
        pytest.skip("only the pretend device counts the waits")

    criterion = hr.HierarchicalLoss(H, head, dim=1, ignore_index=255, unknown_below=True)
    logits = torch.randn(2, len(H), 6).to(device).requires_grad_()
    target, weights = torch.tensor([[0, 2, 5, 255, 7, 6]] * 2).to(device), torch.rand(2).to(device)
    with pytest.raises(hr.InputError, match="indices must be"):
        criterion(logits, target + 1)
    criterion(logits, target)

    pretend_device.waits.clear()
    criterion(logits, target, weights).backward()
    criterion.probs(logits)
    assert not pretend_device.waits
    with pytest.raises((IndexError, RuntimeError)):  # as `cross_entropy` does
        criterion(logits, torch.full_like(target, len(H)))


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize("unknown_below", [False, True])
def test_on_a_deep_dag_the_exclusive_loss_takes_few_operations(device, unknown_below, rows):
    if device.type != pretend_device.NAME:
        pytest.skip("only the pretend device counts them")

    edges = [(f"{level}.{up}", f"{level + 1}.{own}") for level in range(14) for own in range(3) for up in (own, 2)]
    h = hr.Hierarchy.from_edges(edges)
    model = hr.HierarchicalClassifier(torch.nn.Identity(), h, 8, exclusive=True, unknown_below=unknown_below).to(device)
    x, indices = torch.randn(rows, 8).to(device), torch.arange(-5, rows - 5) % len(h)

    for target in (indices.to(device), torch.from_numpy(oracles.lineages(h))[indices].to(device)):
        model(x, target)["loss"].backward()
        with pretend_device.counting() as counts:
            model(x, target)["loss"].backward()
        assert len(counts.operations) <= 100 and not counts.waits and not counts.uploads


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [
        ((2, 8), [1, 8], r"from 0 to 7, or -100 to be ignored; found 8 at \[1\]"),
        ((2, 8), [-1, 2], r"found -1 at \[0\]"),
        ((2, 5), [0, 1], "8 values along dim=-1, one for each label, inner ones included"),
        ((2, 8, 3), [0, 1], "Set dim=1"),
        ((2, 8), [0.0, 1.0], r"whole-number indices of shape \(2,\); found torch.float64"),
        ((2, 8), [[0], [1]], r"indices of shape \(2,\); found torch.int64 of shape \(2, 1\)"),
        ((2, 8), np.eye(8)[6:], "without its parents"),
        ((1, 8), H.encode([["a", "b"]]), "two paths"),
    ],
)
def test_mistakes_get_a_message(shape, target, message):
    with pytest.raises(hr.InputError, match=message):
        hr.HierarchicalLoss(H, "softmax")(torch.zeros(shape), target)


def test_options_are_checked_at_once():
    for name, value in [("head", "sofmax"), ("head", None), ("reduction", "avg"), ("ignore_index", None)]:
        with pytest.raises(hr.InputError, match=name):
            hr.HierarchicalLoss(H, **{name: value})


def test_masked_loss_gives_each_labels_term():
    logits, indices = torch.randn(5, len(H)), torch.tensor([0, 7, -100, 4, 2])
    sets = SETS[indices.clamp(min=0)]
    counted = torch.from_numpy(oracles.eligible(sets.numpy(), H)) & (indices >= 0)[:, None]
    expected = F.binary_cross_entropy_with_logits(logits, sets.float(), reduction="none") * counted

    torch.testing.assert_close(hr.masked_loss(logits, indices, H, "labels"), expected)
    torch.testing.assert_close(hr.masked_loss(logits, indices, H), expected.sum() / 4)
    mixed = hr.masked_loss(logits[:2], 0.25 * sets[:2] + 0.75 * sets[3:], H, "labels")
    torch.testing.assert_close(mixed, 0.25 * expected[:2] + 0.75 * hr.masked_loss(logits[:2], sets[3:], H, "labels"))

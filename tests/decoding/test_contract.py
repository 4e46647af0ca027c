"""What every rule promises, whatever it optimises."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hirom_torch as hr
from hirom_torch.decoding import RULES

from .. import oracles

DECODERS = {
    **{rule: partial(hr.decode, miss_cost=3, rule=rule) for rule in RULES},
    **{f"{rule}-budget": partial(hr.decode, miss_cost=3, rule=rule, max_labels=3) for rule in RULES},
    "per-label": lambda probs, h: hr.decode(probs, h, torch.linspace(0.5, 9, len(h))),
    "own-costs": lambda probs, h: hr.decode(probs, h, costs=torch.linspace(0, 2, len(h))),
    "flat": hr.decode_marginals,
    "best_set": lambda probs, h: hr.best_set(probs.double() - 0.5, h),
    "cssa-size-budget": partial(hr.cssa, size=3),
}


@pytest.fixture(params=DECODERS)
def name(request):
    return request.param


def hierarchy_for(name, seed, size):
    dag = seed % 2 == 1 and not name.startswith("h_loss")
    return oracles.random_hierarchy(np.random.default_rng(seed), size, dag)


def checked(name, probs, h):
    before = probs.clone()
    pred = DECODERS[name](probs, h)
    assert pred.shape == probs.shape and pred.dtype == torch.bool and pred.device == probs.device
    assert oracles.is_closed(pred.cpu(), h) and torch.equal(before, probs)
    assert not name.endswith("budget") or (pred.sum(-1) <= 3).all()
    return pred


@settings(max_examples=20)
@given(seed=st.integers(0, 999), values=st.lists(st.sampled_from([0, 0.1, 0.25, 0.5, 1]), min_size=1, max_size=14))
def test_ties_zeros_and_ones(name, backend, seed, values):
    h = hierarchy_for(name, seed, len(values))
    rows = [values, values[::-1], *([value] * len(h) for value in (0, 0.1, 0.25, 0.5, 1))]
    checked(name, torch.tensor(rows, device=backend), h)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_form_of_the_input_changes_nothing(name, backend, seed):
    h = hierarchy_for(name, seed, 20)
    probs = (torch.randint(0, 65, (6, 20), generator=torch.Generator().manual_seed(seed)) / 64).to(backend)
    pred = checked(name, probs, h)
    assert checked(name, probs[:0], h).shape == (0, 20)
    assert torch.equal(checked(name, probs.reshape(2, 3, 20), h), pred.reshape(2, 3, 20))
    assert torch.equal(checked(name, probs[4], h), pred[4])
    assert torch.equal(checked(name, probs.flip(0), h), pred.flip(0))
    assert torch.equal(checked(name, probs.T.contiguous().T, h), pred)
    assert torch.equal(checked(name, probs.repeat_interleave(2, 1)[:, ::2], h), pred)
    assert torch.equal(checked(name, probs.clone().requires_grad_(), h), pred)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        assert torch.equal(checked(name, probs.to(dtype), h), pred)
    with torch.autocast(backend.type, torch.bfloat16):
        assert torch.equal(checked(name, probs, h), pred)


@cache
def extreme(shape):
    if shape == "chain":
        return hr.Hierarchy.from_edges((i, i + 1) for i in range(4_999))
    return hr.Hierarchy.from_edges(("hub", i) for i in range(100_000))


@pytest.mark.parametrize("shape", ["chain", "star"])
def test_a_deep_chain_and_a_wide_star(name, backend, shape):
    h = extreme(shape)
    probs = torch.rand(2, len(h), generator=torch.Generator().manual_seed(0)).to(backend)
    probs[0] = 1
    if name == "f1" or (name, shape) == ("f1-budget", "star"):
        with pytest.raises(hr.InputError, match="above the limit"):
            DECODERS[name](probs, h)
    else:
        has_no_answer = (
            name.startswith("complete") and name.endswith("budget") and shape == "chain"
        )  # its leaf is too deep
        assert checked(name, probs, h)[0].any() != has_no_answer


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value, shown", [(torch.nan, "NaN"), (1.5, "1.5"), (-0.25, "-0.25"), (torch.inf, "inf")])
def test_bad_probabilities_are_named(rule, value, shown, backend):
    h = hr.Hierarchy.from_paths(["a > b > c"])
    probs = torch.zeros(2, 3, device=backend)
    probs[1, 2] = value
    if backend.type == "cuda":
        pytest.skip("a failed assertion on the device ends the process's use of CUDA")

    error, found = (hr.InputError, rf"; found {shown} at \[1, 2\]") if probs.is_cpu else (RuntimeError, "")
    with pytest.raises(error, match=rf"probs must lie in \[0, 1\]{found}"):
        hr.decode(probs, h, rule=rule)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda p, h: hr.decode(p[:, :4], h), r"probs must have shape \(\.\.\., 5\).*\(2, 4\)"),
        (lambda p, h: hr.decode(p, h, rule="best"), "rule must be one of"),
        (lambda p, h: hr.decode(p, h, rule="h_loss"), "trees only.*'dog'"),
        (lambda p, h: hr.decode(p, h, 0), "miss_cost must be positive"),
        (lambda p, h: hr.decode(p, h, "balanced"), "fitted model"),
        (lambda p, h: hr.decode(p, h, [1, 2]), "one per label"),
        (lambda p, h: hr.decode(p, h, {"dgo": 2}), "nearest is 'dog'"),
        (lambda p, h: hr.decode(p, h, costs={"dog": -1}), "costs must be finite and not negative"),
        (lambda p, h: hr.decode(p, h, max_labels=1.5), "max_labels must be a whole number"),
        (lambda p, h: hr.cssa(p, h, size=[1, 2, 3]), "one per row"),
        (lambda p, h: hr.cssa(p, h, size=-1), "size must be a whole number"),
        (lambda p, h: hr.best_set(p / 0, h), "gains must be finite"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(hr.InputError, match=message):
        call(torch.full((2, 5), 0.5), hr.Hierarchy.from_edges(oracles.PETS))

"""The kernels of a prediction, at sizes where they work in several pieces."""

import numpy as np
import pytest
import scipy.sparse
import torch

import hirom_torch as hr
from hirom_torch.inputs.bags import as_bags
from hirom_torch.scorers.nodes import Scores
from hirom_torch.scorers.shared_head.head import ExclusiveSharedHead, SharedHead
from hirom_torch.scorers.sparse_weights import SparseWeights


def test_a_product_mixes_full_and_sparse_features_and_follows_loaded_weights():
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((50, 200), density=0.1, format="csr", dtype=np.float32, rng=0)
    scores = SparseWeights()

    for _ in range(2):
        weights = rng.normal(size=(200, 90)) * (rng.random((200, 90)) < rng.random((200, 1)) ** 4)
        bias = rng.normal(size=90)
        scores.load_state_dict(SparseWeights(weights, bias).state_dict())

        found = scores.product(as_bags(x))
        np.testing.assert_allclose(found, x @ weights + bias, atol=1e-5)
        assert torch.equal(scores.product(as_bags(x[7:8])), found[7:8])


@pytest.mark.parametrize("kind, parents", [(ExclusiveSharedHead, 1), (SharedHead, 1), (SharedHead, 2)])
def test_the_compiled_head_gives_what_its_tensor_operations_do(kind, parents):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    edges = {(None, f"0.{n}") for n in range(20)} | {(f"0.{n % 20}", f"1.{n}") for n in range(60)}
    edges |= {(f"1.{above}", f"2.{n}") for n in range(1_000) for above in {n % 60, *rng.integers(60, size=parents - 1)}}
    hierarchy = hr.Hierarchy.from_edges(sorted(edges, key=str)).replace(exclusive=kind.is_exclusive)

    head = kind(hierarchy, 1, members=3, sources=2, lifts=True).requires_grad_(False)
    for weight in head.parameters():
        weight.normal_(0, 0.5)
    scores = Scores(torch.randn(4, 3, len(head.nodes)))
    expected = head.marginals(head.member_outputs(scores).mean(0) - 5)

    with torch.no_grad():
        found = head.predictions(scores, None, torch.ones(len(head.nodes)), torch.full([len(head.nodes)], -5.0))
    np.testing.assert_allclose(found.marginals, expected, rtol=2e-3, atol=1e-6)

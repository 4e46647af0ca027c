"""The default rule's Triton kernel, without a GPU: it compiles for one, and its interpreter agrees with the oracle."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import hirom_torch as hr
from hirom_torch.hierarchy.passes import graph_of

from .. import oracles

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("is_product", [False, True])
def test_it_compiles_for_a_gpu(is_product):
    from triton.backends.compiler import GPUTarget

    from hirom_torch.decoding.kernels.threshold_cuda import BLOCK, _rows

    types = ["*fp32", "*u1", "*fp64", "*u1", *["*i64"] * 4, "fp64", "i32", "i32", "constexpr", "constexpr"]
    constants = {"is_product": is_product, "block": BLOCK}
    source = triton.compiler.ASTSource(_rows, dict(zip(_rows.arg_names, types, strict=True)), constants)
    assert "bar.sync" in triton.compile(source, GPUTarget("cuda", 80, 32)).asm["ptx"]


def test_it_agrees_with_the_definition():
    command = [sys.executable, "-c", f"from {__name__} import interpreted; interpreted()"]
    subprocess.run(command, check=True, env=os.environ | {"TRITON_INTERPRET": "1"})


def interpreted():
    from hirom_torch.decoding.kernels import threshold_cuda

    threshold_cuda.BLOCK = 2
    for dag in (False, True):
        for rng, plain in oracles.cases(12, dag):
            conditioned = oracles.randomly_conditioned(rng, plain)
            q = rng.random((2, len(plain))) ** 0.3
            products = np.where(oracles.lineages(plain)[:-1], q[:, None], 1).prod(-1)
            chains = np.array([oracles.conditioned_marginals(row, conditioned) for row in q])

            for h, marginals in [(plain, products), *[(conditioned, chains)] * (not plain.is_tree)]:
                pred = threshold_cuda.threshold_on_gpu(torch.tensor(q), graph_of(h, torch.device("cpu")), 0.5)
                assert (pred.numpy() == (marginals > 0.5)).all()

    h = hr.Hierarchy.from_edges(oracles.PETS)
    for bad in (torch.nan, -0.1, 1.1):
        probs = torch.zeros(2, len(h))
        probs[1, -1] = bad
        with pytest.raises(RuntimeError, match=r"probs must lie in \[0, 1\]"):
            threshold_cuda.threshold_on_gpu(probs, graph_of(h, probs.device), 0.5)

"""Each torchmetrics class, fed in batches, against scikit-learn or a count by hand."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torchmetrics import Metric

from hirom_torch import training
from hirom_torch.metrics import classes

from .. import oracles

RNG = np.random.default_rng(0)
H = oracles.random_hierarchy(RNG, 15, dag=False)
PRED, TARGET = (H.close([RNG.choice(len(H), 2) for _ in range(50)]).toarray() for _ in range(2))
MARGINALS = RNG.random(PRED.shape).astype(np.float32)
MISS_COST = 3


def priced(missed, wrong):
    return ((MISS_COST * missed + wrong) @ oracles.costs(H)).mean() * 2 / (1 + MISS_COST)


FIRST = oracles.eligible(PRED & TARGET, H)
CASES = {
    "HMCLoss": (PRED, TARGET, priced(TARGET & ~PRED, PRED & ~TARGET)),
    "HLoss": (PRED, TARGET, priced(FIRST & TARGET & ~PRED, FIRST & PRED & ~TARGET)),
    "Risk": (PRED, MARGINALS, priced(MARGINALS * ~PRED, (1 - MARGINALS) * PRED)),
    "HierarchicalPrecision": (PRED, TARGET, sk.precision_score(TARGET, PRED, average="micro")),
    "HierarchicalRecall": (PRED, TARGET, sk.recall_score(TARGET, PRED, average="micro")),
    "HierarchicalF1": (PRED, TARGET, sk.f1_score(TARGET, PRED, average="micro")),
    "MacroF1": (PRED, TARGET, sk.f1_score(TARGET, PRED, average="macro", zero_division=0)),
    "MicroAP": (MARGINALS, TARGET, sk.average_precision_score(TARGET, MARGINALS, average="micro")),
}
NAMES = [name for name, kind in vars(classes).items() if isinstance(kind, type) and Metric in kind.__mro__[1:]]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("_")])
def test_a_metric_adds_up_over_uneven_batches_and_starts_anew(name, device):
    first, second, expected = CASES[name]
    prices = [MISS_COST] if name in ("HMCLoss", "HLoss", "Risk") else []
    metric = getattr(training, name)(H, *prices).to(device)

    metric.update(*(torch.as_tensor(part[:5], device=device) for part in (first, second)))
    metric.reset()
    for rows in (slice(1), slice(1, 40), slice(40, None)):
        metric.update(*(torch.as_tensor(part[rows], device=device) for part in (first, second)))

    assert float(metric.compute()) == pytest.approx(expected, abs=1e-5)

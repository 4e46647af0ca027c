"""The guaranteed miss rate on GoEmotions, over repeated splits of test rows that fitting never saw."""

import numpy as np

import hirom_torch as hr
from hirom_torch.metrics.miss_costs import miss_cost_for_miss_rate

from .accuracy import measure
from .common import RUNS, kept, print_table
from .sets import files_of

SPLITS, CHOOSING_ROWS = 500, 1_000


def main():
    kept("accuracy/goemotions-0", lambda: measure("goemotions", 0))
    model, test = hr.load(RUNS / "models/goemotions-0"), hr.read_data(files_of("goemotions").test)
    probs, target = model.predict_probs(test.inputs), model.hierarchy.encode(test.labels)
    marginals, rng, rows = model.marginals(probs), np.random.default_rng(0), []
    blind = (model.label_counts[0] / model.training_rows).expand_as(probs)
    for goal in (0.02, 0.05, 0.1, 0.2, 0.3):
        found = []
        for _ in range(SPLITS):
            choose, new = np.split(rng.permutation(len(test)), [CHOOSING_ROWS])
            ours, theirs = (miss_cost_for_miss_rate([(p[choose], target[choose])], goal) for p in (marginals, blind))
            pred = model.decode(probs[new], ours)
            missed = (target[new] & ~pred).sum(1) / target[new].sum(1).clamp(min=1)
            found.append([missed.mean(), pred.sum() / len(new), (blind[0] > 1 / (1 + theirs)).sum()])
        (rate, size, blind_size), spread = np.mean(found, axis=0), np.std(found, axis=0)[0]
        rows.append(
            [str(goal), f"{rate:.4f} ± {spread / SPLITS**0.5:.4f}", f"{spread:.4f}", f"{size:.1f}", f"{blind_size:.1f}"]
        )
    print_table(
        ["Goal", "Mean miss rate ± s.e.", "Deviation over splits", "Labels per row", "Blind, labels per row"], rows
    )


if __name__ == "__main__":
    main()

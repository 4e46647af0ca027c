"""`hirom demo`."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from .._util.files import replacing
from ..data.rows import Rows
from ..demo import digit_pairs, digits_hierarchy, draw_examples
from ..evaluation.scores import evaluate
from ..fit_sequence import fit
from ..inputs.reading.memory import make_rows
from ..model import HierarchicalClassifier
from .shared import print_table

SCORED_MISS_COSTS = (0.2, 1, 3, 10, 50)
DRAWN_MISS_COSTS = (0.2, 1, 10)
DRAWN_IMAGES = 3


def run(options: Namespace) -> None:
    print("Two noisy handwritten digits side by side. A digit has several parents: 3 is odd and prime.", flush=True)
    model = fit(
        *digit_pairs(6_000), hierarchy=digits_hierarchy(), out=options.out, backbone="mlp", members=3, epochs=12
    )

    pixels, labels = digit_pairs(1_000, held_out=True)
    _print_scores(model, make_rows(pixels, labels, model.schema))
    unsure = _print_unsure(model, pixels, labels)
    if not options.out:
        return

    out = Path(options.out)
    figure = draw_examples(model, pixels.iloc[unsure], [labels[row] for row in unsure], DRAWN_MISS_COSTS)
    with replacing(out / "demo.png") as scratch:
        figure.savefig(scratch, dpi=100)
    with replacing(out / "test.csv") as scratch:
        pixels.assign(labels=["|".join(row) for row in labels]).to_csv(scratch, index=False)

    print(f"\nWrote the model, demo.png and test.csv to {out}. Next: hirom diagnose {out} {out / 'test.csv'}")


def _print_scores(model: HierarchicalClassifier, rows: Rows) -> None:
    results = {cost: evaluate(model, rows, cost) for cost in SCORED_MISS_COSTS}
    print(
        f"\nOn {len(rows):,} new images, micro average precision is {results[1]['micro_ap']:.3f} "
        f"(ignoring the pixels: {results[1]['baseline']['micro_ap']:.3f})."
        "\nThe more a miss costs, the more labels the same model gives:\n"
    )

    keys = ["labels_per_row", "recall", "precision", "hmc_loss"]
    table = [[f"{cost:g}", *map(scores.get, keys), scores["baseline"]["hmc_loss"]] for cost, scores in results.items()]
    print_table(["miss_cost", "labels per row", "recall", "precision", "HMC-loss", "ignoring the pixels"], table)


def _print_unsure(model: HierarchicalClassifier, pixels: pd.DataFrame, labels: list[list[str]]) -> list[int]:
    """Returns those rows, whose answers differ at each miss cost."""
    answers = list(zip(*(model.predict(pixels, miss_cost=cost) for cost in DRAWN_MISS_COSTS)))
    unsure = [row for row, own in enumerate(answers) if len(set(map(tuple, own))) == len(own)][:DRAWN_IMAGES]

    print("\nWhen unsure, it stops at a parent. The most specific labels of some hard images:\n")
    table = [[", ".join(names) or "(none)" for names in (labels[row], *answers[row])] for row in unsure]
    print_table(["truth", *(f"miss_cost {cost:g}" for cost in DRAWN_MISS_COSTS)], table)
    return unsure

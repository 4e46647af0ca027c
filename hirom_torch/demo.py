"""A small problem that needs no download: two handwritten digits side by side, under a DAG."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

from .hierarchy import Hierarchy
from .model import HierarchicalClassifier
from .pages.figures import BLUE, GREY, ORANGE, RED, new_figure

FAMILIES = {"even": "02468", "odd": "13579", "prime": "2357", "square": "0149"}
NOISE = 5  # in grey levels out of 16, so that the model has something to be unsure about
LOOKS: dict[str, dict[str, Any]] = {
    "hit": {"color": "white", "bbox": {"boxstyle": "round,pad=0.15", "fc": BLUE, "lw": 0}},
    "miss": {"color": RED, "bbox": {"boxstyle": "round,pad=0.15", "fc": "white", "ec": RED, "ls": ":"}},
    "false alarm": {"bbox": {"boxstyle": "square,pad=0.15", "fc": ORANGE, "lw": 0}},
}


def digits_hierarchy() -> Hierarchy:
    """3 is odd and prime; 4 is even and square."""
    return Hierarchy.from_edges((family, digit) for family, digits in FAMILIES.items() for digit in digits)


def digit_pairs(rows: int, held_out: bool = False, seed: int = 0) -> tuple[pd.DataFrame, list[list[str]]]:
    """8 x 16 noisy pixels a row, and the digits in them. Held-out rows share no image with the others.

    The images are scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998).
    """
    digits = load_digits()
    rng = np.random.default_rng([seed, held_out])
    pairs = rng.choice(np.flatnonzero((np.arange(len(digits.target)) % 4 == 0) == held_out), (rows, 2))
    pixels = np.concatenate([digits.images[pairs[:, 0]], digits.images[pairs[:, 1]]], axis=2).reshape(rows, -1)
    pixels = (pixels + rng.normal(0, NOISE, pixels.shape)).clip(0, 16).round().astype(int)
    labels = [sorted({str(digit) for digit in pair}) for pair in digits.target[pairs]]
    return pd.DataFrame(pixels).add_prefix("pixel_"), labels


def draw_examples(
    model: HierarchicalClassifier, pixels: pd.DataFrame, labels: list[list[str]], miss_costs: Sequence[float]
) -> Figure:
    """Each image, over its labels at each miss cost."""
    figure, panels = new_figure(len(pixels), (2.7 * len(pixels) + 1, 4.2))
    probs = model.predict_probs(pixels)
    truths = model.hierarchy.encode(labels)
    heights = [-1.5 - 3.8 * line for line in range(len(miss_costs))]

    for row, axes in enumerate(panels):
        axes.imshow(pixels.iloc[row].to_numpy().reshape(8, 16), cmap="gray_r", extent=(3, 13, 0, 5))
        axes.set(xlim=(0, 16), ylim=(heights[-1] - 5, 5), title=" and ".join(labels[row]))
        axes.set_axis_off()
        for height, miss_cost in zip(heights, miss_costs):
            _draw_labels(axes, height, model.decode(probs[row], miss_cost), truths[row], model.hierarchy)

    for height, miss_cost in zip(heights, miss_costs):
        panels[0].text(
            -0.5, height - 0.8, f"miss cost\n{miss_cost:g}", ha="right", va="center", color=GREY, fontsize=11
        )
    for index, (name, look) in enumerate(LOOKS.items()):
        figure.text(0.42 + 0.08 * index, 0.03, name, fontsize=11, **look)
    return figure


def _draw_labels(axes: Axes, height: float, pred: Tensor, truth: Tensor, hierarchy: Hierarchy) -> None:
    for level, spacing in [(1, 3.9), (2, 1.7)]:
        shown = ((pred | truth) & (hierarchy.depths == level)).nonzero()[:, 0].tolist()
        for index, label in enumerate(shown):
            outcome = "hit" if pred[label] and truth[label] else "miss" if truth[label] else "false alarm"
            x = 8 + (index - (len(shown) - 1) / 2) * spacing
            y = height - 1.6 * (level - 1)
            axes.text(x, y, hierarchy.names[label], ha="center", va="center", fontsize=11, **LOOKS[outcome])

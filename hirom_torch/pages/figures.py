"""The look that all plots share, in Okabe and Ito's colours; and the purity measures of Vasco and Low-Choy, plotted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PINK = "#CC79A7"
GREY = "#666666"
MEASURE_STYLES: dict[str, dict[str, Any]] = {
    "LCP": {"color": PINK, "ls": ":", "label": "leaves that are pure (LCP)"},
    "iLCP": {"color": GREEN, "ls": "--", "label": "right calls in pure leaves (iLCP)"},
    "iLCPT": {"color": "black", "ls": "-", "label": "the class in pure leaves (iLCPT)"},
    "iPrCMT": {"color": ORANGE, "ls": "-.", "label": "calls that are wrong (iPrCMT)"},
}
MEASURES = tuple(MEASURE_STYLES)


def new_figure(panels: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Axes]]:
    """A row of panels. Made without pyplot, so that no window opens and no figure is kept alive."""
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False, **options)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="0.92")
        panel.set_axisbelow(True)
    return figure, axes


def shortened(text: str, most: int) -> str:
    """Cut in the middle: the ends of a path or a rule say the most."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= most else text[: most // 3] + "…" + text[most // 3 - most + 1 :]


def leaf_colour(predicted: int, n0: int, n1: int) -> tuple[str, str]:
    """Fill and outline: blue for absence and red for presence, paler the purer."""
    full = RED if predicted else BLUE
    strength = min(1.0, 1.3 * ((n0 if predicted else n1) / max(n0 + n1, 1)) ** 0.5)
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(full))
    return to_hex((red, green, blue)), full


def class_legend() -> list[Line2D]:
    return [
        Line2D([], [], ls="", marker=marker, color=colour, label=f"leaf called {name} (white if pure)")
        for marker, colour, name in [("o", BLUE, "absent"), ("^", RED, "present")]
    ]


def purity_plot(
    table: pd.DataFrame, leaves: pd.DataFrame, key: str, xlabel: str, chosen: float | None, title: str
) -> Figure:
    """Measures as lines and leaves as points, at evenly spaced penalties; held-out measures in a second panel."""
    prefixes = ["", "cv_"] if "cv_LCP" in table else [""]
    figure, panels = new_figure(len(prefixes), (11, 5.2), sharey=True, width_ratios=[3, 2][: len(prefixes)])
    penalties = table[key].tolist()
    for axes, prefix in zip(panels, prefixes):
        for measure, style in MEASURE_STYLES.items():
            axes.plot(table[prefix + measure].to_numpy(float), lw=2, marker=".", zorder=3, **style)
        shown = slice(None, None, len(penalties) // 25 + 1)
        axes.set_xticks(range(len(penalties))[shown], [f"{penalty:.3g}" for penalty in penalties[shown]], fontsize=8)
        axes.set(xlabel=xlabel, title="Cross-validated" if prefix else title)
        if chosen is not None:
            axes.axvspan(penalties.index(chosen) - 0.45, penalties.index(chosen) + 0.45, color="#FFF3C4", zorder=0)

    for penalty, group in leaves.groupby(key):
        _draw_leaves(panels[0], group, penalties.index(penalty))
    panels[0].set_ylabel("Share (lines) and leaf height (points)")
    handles: Sequence[Any] = [
        *panels[0].get_legend_handles_labels()[0],
        *class_legend()[: 1 + leaves["predicted"].any()],
    ]
    if chosen is not None:
        handles = [*handles, Patch(color="#FFF3C4", label="recommended")]

    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _draw_leaves(axes: Axes, leaves: pd.DataFrame, index: int) -> None:
    # Siblings share a height, so they are set apart sideways.
    offsets = np.where(leaves["node"] % 2, 0.13, -0.13) * (len(leaves) > 1)
    if len(leaves) > 30:
        offsets = (leaves["node"].to_numpy() * 0.618 % 1 - 0.5) * 0.7

    sizes = (14 + 260 * leaves["delta_height"].fillna(0).clip(0, 1).to_numpy()) * (0.3 if len(leaves) > 30 else 1)
    for predicted, marker in enumerate("o^"):
        mine = (leaves["predicted"] == predicted).to_numpy()
        colours = [leaf_colour(predicted, n0, n1) for n0, n1 in leaves[["n0", "n1"]].to_numpy()[mine]]
        if colours:
            fills, outlines = zip(*colours)
            heights = leaves["height"].to_numpy()[mine]
            axes.scatter(index + offsets[mine], heights, sizes[mine], fills, marker=marker, edgecolors=outlines, lw=0.6)


def purity(right: np.ndarray, wrong: np.ndarray, rows_of_class: int) -> dict[str, Any]:
    """The measures and their counts, given the rows that each leaf predicting a class gets right and wrong.

    A leaf is pure if it gets none wrong. An empty denominator gives None.
    """
    pure = (wrong == 0) & (right > 0)
    counts = {
        "leaves": int((right + wrong > 0).sum()),
        "pure_leaves": int(pure.sum()),
        "rows_in_pure": round(right[pure].sum()),
        "rows_correct": round(right.sum()),
        "rows_wrong": round(wrong.sum()),
        "rows_of_class": round(rows_of_class),
    }
    return counts | {
        "LCP": share(counts["pure_leaves"], counts["leaves"]),
        "iLCP": share(counts["rows_in_pure"], counts["rows_correct"]),
        "iLCPT": share(counts["rows_in_pure"], rows_of_class),
        "iPrCMT": share(counts["rows_wrong"], counts["rows_wrong"] + counts["rows_correct"]),
    }


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None

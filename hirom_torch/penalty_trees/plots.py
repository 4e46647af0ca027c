"""Pictures of single trees."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..pages.figures import BLUE, GREY, RED, class_legend, leaf_colour, new_figure, shortened
from .nodes import Node, Predictor
from .splits import LEFT, RIGHT


def dendrograms(trees: Sequence[tuple[Node, str]], predictors: list[Predictor]) -> Figure:
    """Trees lie on their side, and each node has a line of its own, so that no two conditions overlap."""
    most = max(len(root.leaves()) for root, _ in trees)
    figure, panels = new_figure(len(trees), (1 + 5.5 * len(trees), min(1.9 + 0.42 * most, 60)))
    for axes, (root, title) in zip(panels, trees):
        _draw(axes, root, predictors)
        axes.set_title(title)
    figure.legend(handles=class_legend(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw(axes: Axes, root: Node, predictors: list[Predictor]) -> None:
    leaves, nodes = root.leaves(), list(root.walk())
    line_of = {node.number: line for line, node in enumerate(_in_order(root))}
    lowest = min(node.height for node in nodes)
    span = max(1 - lowest, 0.05)
    edge = lowest - 0.45 * span
    for node in nodes:
        for child, side in zip(node.children, (LEFT, RIGHT)):
            line = line_of[child.number]
            axes.plot([node.height, node.height, child.height], [line_of[node.number], line, line], color=GREY, lw=1)
            text = shortened(node.rules[0].condition(predictors, side), 34)
            box = {"facecolor": "white", "alpha": 0.85, "pad": 0.3, "linewidth": 0}
            axes.annotate(
                text, (node.height, line), (2, 3), textcoords="offset points", fontsize=8, parse_math=False, bbox=box
            )
    for leaf in leaves:
        line = line_of[leaf.number]
        axes.plot([leaf.height, edge], [line, line], color="0.8", lw=0.6, ls=":")
        fill, outline = leaf_colour(leaf.predicted, leaf.n0, leaf.n1)
        axes.scatter(edge, line, 60, fill, marker="^" if leaf.predicted else "o", edgecolors=outline, zorder=3)
    axes.set_yticks(
        [line_of[leaf.number] for leaf in leaves], [f"{leaf.n0:,} / {leaf.n1:,}" for leaf in leaves], fontsize=8
    )
    axes.set(xlim=(1 + 0.03 * span, edge - 0.05 * span), ylim=(len(nodes) - 0.3, -1.2))
    axes.set(xlabel="Height: the share of the cost that is left", ylabel="Rows absent / present")
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(False)


def _in_order(node: Node) -> list[Node]:
    return [*_in_order(node.children[0]), node, *_in_order(node.children[1])] if node.children else [node]


def error_by_size(sizes: pd.DataFrame, penalties: Sequence[float]) -> Figure:
    figure, panels = new_figure(len(penalties), (5 * len(penalties), 3.4))
    for axes, penalty in zip(panels, penalties):
        rows = sizes[sizes["penalty"] == penalty]
        axes.plot(rows["n_leaves"], rows["error"], "o-", color=BLUE, label="training rows")
        if "cv_error" in rows:
            style = {"fmt": "s--", "color": RED, "capsize": 3, "label": "cross-validated, ± 1 standard error"}
            axes.errorbar(rows["n_leaves"], rows["cv_error"], rows["cv_se"], **style)  # type: ignore[arg-type]
        axes.set(title=f"Penalty {penalty:g}", xlabel="Leaves", ylabel="Cost, relative to no split")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure

"""Pictures of a hierarchical model's behaviour."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from ..errors import three_digits
from ..hierarchy import PATH_SEPARATOR
from ..pages.figures import BLUE, GREEN, GREY, MEASURE_STYLES, ORANGE, RED, new_figure, shortened

if TYPE_CHECKING:
    from .diagnosis import Diagnosis

RULE_STYLES: dict[str, dict[str, Any]] = {  # a plot shows the model's own, and the first of the others
    "blind": {"label": "ignoring the features", "color": "0.6", "lw": 2},
    "top_down": {"label": "top-down", "color": RED, "marker": "^", "ls": "-."},
    "leaf": {"label": "most probable leaf", "color": "black", "marker": "x", "ls": ":"},
    "cssa_baseline": {"label": "CSSA, blind to costs", "color": GREEN, "marker": "s", "ls": "--"},
    "h_loss": {"label": "least H-loss", "color": ORANGE, "marker": "D", "ls": "--"},
}
OWN_RULES = {"hirom": "HIROM", "non_empty": "HIROM, never empty", "one_path": "HIROM, one path"}
ABSENCE_MEASURES = {
    "LCP": "labels that are never missed (LCP)",
    "iLCP": "right “no”s that are for such labels (iLCP)",
    "iLCPT": "true absences that get such a “no” (iLCPT)",
    "iPrCMT": "“no”s that are wrong (iPrCMT)",
}
MOST_CURVES = 4
OUTCOME_STYLES = {"hit": (BLUE, "o"), "miss": (RED, "X"), "false alarm": (ORANGE, "^")}
DRAWN_LABELS = 70
DOTS = 120  # labels, in the picture of their costs


def against_miss_cost(
    table: pd.DataFrame, titles: Mapping[str, str], chosen: float | None = None, own_rule: str = "hirom"
) -> Figure:
    """A panel for each column in `titles`, with a line per rule. That of `own_rule` is thick."""
    own_style = {"label": OWN_RULES.get(own_rule, own_rule), "color": BLUE, "marker": "o", "lw": 3, "zorder": 5}
    others = [pair for pair in RULE_STYLES.items() if pair[0] in set(table["rule"]) - {own_rule}]

    figure, panels = new_figure(len(titles), (11, 4))
    for axes, (column, title) in zip(panels, titles.items()):
        for rule, style in [(own_rule, own_style), *others][:MOST_CURVES]:
            rows = table[table["rule"] == rule]
            values = rows[column].where(rows["labels_per_row"] > 0) if column == "precision" else rows[column]
            axes.plot(rows["miss_cost"], values, ms=3.5, **style)
        if chosen:
            axes.axvline(chosen, color="#F5D76E", lw=5, alpha=0.6, zorder=0, label="recommended")
        axes.set(title=title, xlabel="Miss cost", xscale="log")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())

    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def costs_by_rule(diagnosis: "Diagnosis") -> Figure:
    titles = {"false_negative_cost": "Cost of misses", "false_positive_cost": "Cost of false alarms"}
    return against_miss_cost(diagnosis.rules, titles | {"hmc_loss": "HMC-loss"}, diagnosis.miss_cost, diagnosis.rule)


def sets_by_rule(diagnosis: "Diagnosis") -> Figure:
    titles = {"recall": "True labels found (recall)", "precision": "Predicted labels right (precision)"}
    titles["labels_per_row"] = "Labels per row"
    return against_miss_cost(diagnosis.rules, titles, diagnosis.miss_cost, diagnosis.rule)


def precision_by_share(diagnosis: "Diagnosis") -> Figure:
    table, precision, accepted = diagnosis.coverage, diagnosis.acceptance.precision, diagnosis.acceptance.share
    figure, (axes,) = new_figure(1, (9, 3.4))
    axes.plot(table["share"], table["precision"], color=BLUE, lw=2.5, label="on these rows")
    axes.axhline(precision, color=GREY, ls="--", lw=1, label="asked for")
    if accepted:
        axes.axvspan(0, accepted, color="#F5D76E", alpha=0.35, lw=0, label="accepted")

    axes.set(xlabel="Rows left to the machine, the surest first", ylabel="Wholly right", xlim=(0, 1))
    axes.set_ylim(max(-0.02, min(precision, table["precision"].min()) - 0.05), 1.01)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def ranked_suggestions(diagnosis: "Diagnosis") -> Figure:
    table, true_labels = diagnosis.suggestions, diagnosis.written["true"]
    figure, (axes,) = new_figure(1, (9, 3.2))
    axes.plot(table["top_k"], table["found"] / true_labels, "o-", color=BLUE, label="true labels found")
    axes.plot(table["top_k"], table["found"] / table["top_k"], "s--", color=GREEN, label="suggestions right")
    axes.set(xlabel="Labels suggested for each row, the likeliest first", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def trust_in_absence(diagnosis: "Diagnosis") -> Figure:
    """The purity measures in words, and each label's cost, at evenly spaced miss costs."""
    purity, table, chosen = diagnosis.purity, diagnosis.labels, diagnosis.miss_cost
    commonest = table["label"][(table["hits"] + table["misses"]).nlargest(DOTS).index]
    leaves = diagnosis.leaves[diagnosis.leaves["node"].isin(map(diagnosis.hierarchy.index, commonest))].dropna()

    figure, (shares, labels) = new_figure(2, (11, 4.8))
    costs = purity["miss_cost"].tolist()
    for measure, style in MEASURE_STYLES.items():
        in_words: dict[str, Any] = style | {"label": ABSENCE_MEASURES[measure]}
        shares.plot(purity[measure].to_numpy(float), lw=2, marker=".", **in_words)
    shares.set(title="How far a “no” can be trusted", ylim=(-0.03, 1.03))
    shares.yaxis.set_major_formatter(PercentFormatter(1))

    places = leaves["miss_cost"].map(costs.index) + (leaves["node"] * 0.618 % 1 - 0.5) * 0.6
    is_pure = leaves["n1"] == 0
    for mask, fill, name in [(~is_pure, BLUE, "a label that is sometimes missed"), (is_pure, "white", "never missed")]:
        labels.scatter(places[mask], leaves["height"][mask].clip(upper=1.5), 14, fill, edgecolors=BLUE, label=name)
    labels.axhline(1, color=GREY, ls="--", lw=1, label="as costly as one answer for all rows")
    labels.set(title="What each label's mistakes cost: lower is better", ylim=(-0.05, 1.55))
    labels.set_yticks([0, 0.5, 1, 1.5], ["0%", "50%", "100%", "150%\nor more"])

    for axes in (shares, labels):
        shown = slice(None, None, len(costs) // 15 + 1)
        axes.set_xticks(range(len(costs))[shown], map(three_digits, costs[shown]), fontsize=8)
        axes.set_xlabel("Miss cost (the recommended one is shaded)")
        axes.axvspan(costs.index(chosen) - 0.45, costs.index(chosen) + 0.45, color="#FFF3C4", zorder=0)
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False, fontsize=9)
    return figure


def reliability_diagram(diagnosis: "Diagnosis") -> Figure:
    table = diagnosis.reliability
    figure, (whole, small) = new_figure(2, (9, 4))
    for axes, rows in [(whole, table), (small, table[(table["observed"] > 0) & (table["predicted"] > 0)])]:
        low = 0 if axes is whole else rows[["predicted", "observed"]].to_numpy().min(initial=0.01) / 2
        # Two standard errors if the model were right, which stays honest in a bin of few cells.
        error = 2 * np.sqrt(rows["predicted"] * (1 - rows["predicted"]) / rows["cells"])
        axes.plot([low, 1], [low, 1], color=GREY, ls="--", lw=1, label="perfect")
        axes.errorbar(
            rows["predicted"], rows["observed"], error, fmt="o-", color=BLUE, ms=4, elinewidth=1, label="model"
        )
        axes.set(xlabel="Probability that the model gave", ylabel="Share that were true")
        if axes is small:
            axes.set(xscale="log", yscale="log", title="Small probabilities, magnified", ylim=(low, 1.3))

    whole.set(title="All probabilities", ylim=(-0.03, 1.03))
    whole.legend(frameon=False)
    return figure


def results_by_level(diagnosis: "Diagnosis") -> Figure:
    table = diagnosis.levels
    figure, (scores, costs) = new_figure(2, (10, 3.4))
    precision = table["precision"].where(table["labels_per_row"] > 0)
    scores.plot(table["level"], table["recall"], "o-", color=BLUE, label="true labels found")
    scores.plot(table["level"], precision, "s--", color=GREEN, label="predicted labels right")
    scores.set(ylim=(-0.03, 1.03), ylabel="Share")
    _cost_bars(costs.bar, "bottom", table["level"], table)
    costs.set_ylabel("HMC-loss")
    for axes in (scores, costs):
        axes.set_xlabel("Level (1 is the top)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def costliest_labels(diagnosis: "Diagnosis", count: int = 15) -> Figure:
    table = diagnosis.labels.head(count)
    names = [textwrap.fill(shortened(name, 180), 62) for name in table["name"]]
    lines = max((name.count("\n") for name in names), default=0)
    figure, (axes,) = new_figure(1, (10, 1.2 + (0.27 + 0.12 * lines) * len(table)))
    _cost_bars(axes.barh, "left", range(len(table)), table)
    axes.set_yticks(range(len(table)), names, parse_math=False)
    axes.set(xlabel="Part of the HMC-loss", ylim=(len(table) - 0.4, -0.6))
    axes.legend(frameon=False, loc="lower right")
    return figure


def _cost_bars(draw: Any, start: str, positions: Any, table: pd.DataFrame) -> None:
    draw(positions, table["false_negative_cost"], color=RED, label="misses")
    options = {start: table["false_negative_cost"], "hatch": "///", "edgecolor": "white", "linewidth": 0}
    draw(positions, table["false_positive_cost"], color=ORANGE, label="false alarms", **options)


def row_on_hierarchy(diagnosis: "Diagnosis", row_id: str) -> Figure:
    """An outline with a line per label, each under its deepest parent; arcs lead to its other parents."""
    table, hierarchy = diagnosis.examples[row_id], diagnosis.hierarchy
    title = table.attrs["caption"]
    rows = table.head(DRAWN_LABELS).set_index("label")  # labels come level by level, so this is closed
    below: dict[str | None, list[str]] = {}
    for name in rows.index:
        below.setdefault(next(reversed(hierarchy.parents(name)), None), []).append(name)

    positions = dict[str, tuple[int, int]]()
    stack = [(name, 0) for name in reversed(below.get(None, []))]
    while stack:
        name, depth = stack.pop()
        positions[name] = depth, len(positions)
        stack += [(child, depth + 1) for child in reversed(below.get(name, []))]

    figure, (axes,) = new_figure(1, (9, 1.1 + 0.23 * max(len(positions), 2)))
    for name, (x, y) in positions.items():
        *others, main = hierarchy.parents(name) or [name]
        axes.plot([positions[main][0], positions[main][0], x], [positions[main][1], y, y], color="0.6", lw=1)
        for other in others:
            bend = 0.35 if positions[other][1] < y else -0.35
            arc = {"arrowstyle": "-", "color": "0.7", "ls": ":", "connectionstyle": f"arc3,rad={bend}"}
            axes.annotate("", (x, y), positions[other], arrowprops=arc, zorder=1)
        colour, marker = OUTCOME_STYLES[rows.at[name, "outcome"]]
        axes.scatter(x, y, 55, colour, marker=marker, zorder=3, linewidths=0)
        shown = hierarchy.titles[hierarchy.index(name)].removeprefix(f"{main} {PATH_SEPARATOR} ")
        marginal = rows.at[name, "marginal"]
        text = f"{shortened(shown, 90)}  " + (f"{marginal:.0%}" if marginal >= 0.005 else "<1%")
        box = {"facecolor": "white", "alpha": 0.8, "pad": 0.5, "linewidth": 0}
        axes.text(x + 0.35, y, text, va="center", fontsize=9, parse_math=False, bbox=box)

    cut = f" (the top {len(rows)} of {len(table)} labels)" if len(table) > len(rows) else ""
    lines = textwrap.wrap(shortened(title, 220) + (cut if positions else " (no label is true or predicted)"), 90)
    axes.set_title("\n".join(lines), loc="left", parse_math=False, fontsize=10)
    axes.set(xlim=(-2, max((x for x, _ in positions.values()), default=0) + 20), ylim=(max(len(positions), 2), -1))
    axes.set_axis_off()
    handles = [Line2D([], [], ls="", color=c, marker=m, label=name) for name, (c, m) in OUTCOME_STYLES.items()]
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    return figure

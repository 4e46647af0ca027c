"""The penalty sweep in words, and as an HTML page."""

from collections.abc import Sequence

import pandas as pd

from .._util.files import PathLike
from ..pages.page import Page, percent
from .sweep import PenaltySweep


def recommendation(sweep: PenaltySweep) -> list[str]:
    """A headline, then what it rests on."""
    kind, other = ("present", "absent") if sweep.presence else ("absent", "present")
    mistake, rival = ("a false alarm", "a miss") if sweep.presence else ("a miss", "a false alarm")
    if sweep.chosen is None:
        return [
            "No penalty can be recommended.",
            f"No tree has a leaf of only {kind} rows while being wrong about at most {percent(sweep.max_error)} of "
            f"the rows that it calls {kind}. Try higher penalties, more predictors or a larger max_error.",
        ]
    row = sweep.table.set_index("penalty").loc[sweep.chosen]
    lines = [
        f"Use a penalty of {sweep.chosen:g}.",
        f"That counts {mistake} {sweep.chosen:g} times as much as {rival}. On the training rows, "
        f"{percent(row['iLCPT'])} of the {kind} rows then lie in leaves with no {other} row, and "
        f"{percent(row['iPrCMT'])} of the rows called {kind} are in fact {other}.",
    ]
    if "cv_leak" not in row:
        return [*lines, "This was not cross-validated. Expect more mistakes on new rows."]
    return [
        *lines,
        f"For new rows, trust the cross-validated figures: {percent(row['cv_iPrCMT'])} of the rows called {kind} were "
        f"{other}, {percent(row['cv_stay_pure'])} of the pure leaves stayed pure, and {percent(row['cv_leak'])} of "
        f"all {other} rows fell into them.",
    ]


def summary(sweep: PenaltySweep) -> pd.DataFrame:
    shown = ["penalty", "n_leaves", *measures(sweep), "cv_iLCPT", "cv_iPrCMT", "cv_stay_pure", "cv_leak"]
    table = sweep.table.filter(shown).rename(columns=lambda name: name.removeprefix("n_").replace("_", " "))
    return table.assign(penalty=[f"{penalty:g}" for penalty in sweep.trees])


def measures(sweep: PenaltySweep) -> dict[str, str]:
    kind = "present" if sweep.presence else "absent"
    return {
        "LCP": f"Of the leaves called {kind}, the share that are pure. Higher is better.",
        "iLCP": f"Of the rows rightly called {kind}, the share that lie in pure leaves. Higher is better.",
        "iLCPT": f"Of all {kind} rows, the share that lie in pure leaves. Higher is better.",
        "iPrCMT": f"Of the rows called {kind}, the share that are not. Lower is better.",
    }


def write_report(
    sweep: PenaltySweep, path: PathLike, title: str = "Which penalty?", compare: Sequence[float] = ()
) -> None:
    """One self-contained page, with the recommendation first."""
    shown = sweep.compared(compare)
    tree, kind = sweep.trees[shown[-1]], "present" if sweep.presence else "absent"
    absent, present = (str(value) for value in tree.absence_and_presence_)
    page = Page(title, *recommendation(sweep))
    page.text(
        f"The data has {tree.root_.n0:,} absent rows ({absent}) and {tree.root_.n1:,} present rows ({present}). "
        "A tree sorts rows into leaves by simple questions, and calls each leaf absent or present. A miss is a present "
        "row called absent; a false alarm is the reverse. A leaf is pure if it makes no mistake."
    )
    page.heading("Every penalty at a glance")
    page.text(
        "Look for the smallest penalty at which the black line has stopped rising and the orange line is near zero. "
        "Each point is a leaf: the lower, the more cost has been saved on the way to it; the larger, the more its last "
        f"question saved; the paler, the purer. The lines are these four measures of the leaves called {kind}."
    )
    page.glossary(measures(sweep))
    page.figure(sweep.plot(), "Purity measures and leaf heights against the penalty")
    page.table(summary(sweep), [penalty == sweep.chosen for penalty in sweep.trees])
    page.glossary(
        {
            "cv": "Cross-validated: measured on rows that the tree did not see.",
            "cv stay pure": "Of the leaves that were pure in training, the share that stayed pure.",
            "cv leak": f"Of the rows that are not {kind}, the share that fell into those leaves.",
            "The rule": f"Among the trees with a pure leaf and an iPrCMT of at most {percent(sweep.max_error)}, the "
            f"smallest penalty whose iLCPT is at least {percent(sweep.coverage)} of the best.",
        }
    )
    page.heading("The trees")
    page.text("Read from the left. At each fork a row takes the branch whose condition it meets.")
    page.figure(sweep.plot_trees(*shown), "The trees side by side")
    for penalty in shown:
        page.details(f"The rules at penalty {penalty:g}", sweep.trees[penalty].rules())
    page.heading("Does a larger tree help?")
    page.text("More leaves always fit the training rows better. They help only while the cross-validated cost falls.")
    page.figure(sweep.plot_sizes(*shown), "Relative error against the number of leaves")
    page.write(path)

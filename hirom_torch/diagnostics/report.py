"""A model's diagnosis in words, and as an HTML page."""

from typing import TYPE_CHECKING

import pandas as pd

from .._util.files import PathLike
from ..costs import BLIND_RULES
from ..errors import decimals, some, three_digits
from ..familiarity import HOW_TO_GET_IT, UNFAMILIAR
from ..pages.page import Page, percent
from .mistakes import FEW_ROWS
from .plots import DOTS

if TYPE_CHECKING:
    from .diagnosis import Diagnosis

NOTABLE_SHARE = 0.1
EFFECTS = {
    "hirom": "A label is then predicted when its probability is",
    "non_empty": "Each row then gets its likeliest top label, and every label whose probability is",
    "one_path": "Each row then gets one path, which goes down as far as its probability is",
    "complete": "A label at which rows end is then predicted, with its ancestors, when its chance to be one of the "
    "row's most specific labels is",
}


def decision(diagnosis: "Diagnosis") -> list[str]:
    """How much can be automated: a headline, then what it rests on."""
    acceptance = diagnosis.acceptance
    precision = percent(acceptance.precision)
    overall = (
        f"Of all {diagnosis.all_rows:,} rows, {percent(diagnosis.coverage['precision'].iloc[-1])} are wholly right."
    )

    if acceptance.threshold:
        lines = [
            f"{acceptance.share:.0%} of rows can be left to the machine, with {precision} of them wholly right.",
            f"These are the rows that it is surest of. With {percent(acceptance.confidence)} confidence, at least "
            f"{precision} of such rows from the same source get exactly the right labels. {overall}",
        ]
    else:
        remedy = "These rows do not show that even its surest answers are. Ask for less, or improve the model."
        if acceptance.rows_needed:
            remedy = f"These rows are too few to prove it; about {acceptance.rows_needed:,} would be needed."
        lines = [
            f"No row can be left to the machine, if {precision} of them must be wholly right.",
            f"{remedy} {overall}",
        ]

    if diagnosis.guarantee_rows < diagnosis.all_rows:
        lines.append(
            f"A guarantee rests on {diagnosis.guarantee_rows:,} of these rows: it takes only rows whose labels are all "
            "known, and one row of each group."
        )
    if diagnosis.seen_rows:
        lines.append(f"{diagnosis.seen_rows:,} more rows are left out: the model saw them.")
    if acceptance.safe_share:
        neither = max(0, 1 - acceptance.share - acceptance.safe_share)
        lines.append(
            f"{acceptance.safe_share:.0%} of rows are not accepted but get one safe label, often a broader one, which "
            f"is true of at least {precision} of them. {neither:.0%} get neither."
        )

    if not (diagnosis.has_several_labels and diagnosis.written):
        return lines
    if acceptance.threshold or diagnosis.goal[0] == "precision":
        return [*lines, " ".join(_review(diagnosis))]
    return [*_review(diagnosis), " ".join(lines[:2]), *lines[2:]]


def _review(diagnosis: "Diagnosis") -> list[str]:
    """A row with many labels is rarely wholly right, so what counts is the work that it leaves."""
    true, given, right, too_broad = (diagnosis.written[name] for name in ("true", "given", "right", "too_broad"))
    work = f"A reviewer would add {true - right:.1f} labels a row and remove {given - right:.1f}, ancestors aside."
    if too_broad > NOTABLE_SHARE * given and diagnosis.rule != "complete":
        work += f" Of those, {too_broad:.1f} are broader than any label that rows end at; the rule complete gives none."
    return [f"The model finds {right:.1f} of a row's {true:.1f} labels, on average.", work]


def recommendation(diagnosis: "Diagnosis") -> list[str]:
    """Which miss cost to use: a headline, then what it rests on."""
    cost = diagnosis.miss_cost
    goal, value = diagnosis.goal
    rules = diagnosis.rules[diagnosis.rules["miss_cost"] == cost].set_index("rule")
    own = rules.loc[diagnosis.rule]
    reason = {
        "best_f1": "It gives the best balance between finding labels and being right (micro-F1)",
        "precision": "It is the model's own, and was measured",
        "mean_labels": f"It gives {value or 0:g} labels a row",
        "miss_rate": f"It guarantees that new rows from the same source lose, on average, at most "
        f"{percent(value or 0)} of their labels, provided that training never saw the rows used here. It was chosen",
    }[goal]
    if diagnosis.rule == "complete" and goal == "best_f1":
        reason = reason.replace("micro-F1", "F1 of the labels as written")
    rows = diagnosis.guarantee_rows if goal == "miss_rate" else diagnosis.all_rows

    lines = [
        f"Use a miss cost of {three_digits(cost)}.",
        f"{reason} on {rows:,} rows. {_effect(diagnosis)}",
        f"The model finds {percent(own['recall'])} of the true labels, {percent(own['precision'])} of its labels are "
        f"right, and a row gets {own['labels_per_row']:.1f} labels, ancestors included.",
    ]
    if "blind" in rules.index:
        ours, blind = (decimals(rules.at[rule, "hmc_loss"], 3) for rule in (diagnosis.rule, "blind"))
        lines[-1] += f" Its HMC-loss is {ours}; ignoring the features gives {blind}."
    if diagnosis.unknown_labels:
        lines.append(
            f"Labels that the model does not know ({diagnosis.unknown_labels:,}) count only by their ancestors."
        )
    return lines


def _effect(diagnosis: "Diagnosis") -> str:
    if diagnosis.rule in BLIND_RULES:
        return f"But the model's rule, {diagnosis.rule}, looks at no costs, so its answers stay the same."
    if diagnosis.rule not in EFFECTS:
        return f"The rule is {diagnosis.rule}."

    effect = f"{EFFECTS[diagnosis.rule]} above {100 / (1 + diagnosis.miss_cost):.3g}%."
    if diagnosis.label_miss_costs:
        effect += f" These labels keep a miss cost of their own: {some(diagnosis.label_miss_costs)}."
    return effect + " The costs of confusions raise that bar for some labels." * bool(
        diagnosis.hierarchy.confusion_costs
    )


def summary(diagnosis: "Diagnosis") -> pd.DataFrame:
    own, blind = (diagnosis.rules[diagnosis.rules["rule"] == rule].reset_index() for rule in (diagnosis.rule, "blind"))
    names = {"labels_per_row": "labels per row", "recall": "recall", "precision": "precision", "micro_f1": "micro-F1"}
    names |= {"written_f1": "written F1"} if diagnosis.has_several_labels or diagnosis.rule == "complete" else {}
    table = own[[*names, "hmc_loss"]].rename(columns={**names, "hmc_loss": "HMC-loss"})
    table.insert(0, "miss cost", [three_digits(cost) for cost in own["miss_cost"]])
    return table.assign(**{"blind micro-F1": blind["micro_f1"], "blind HMC-loss": blind["hmc_loss"]})


def write_report(diagnosis: "Diagnosis", path: PathLike, title: str) -> None:
    """One self-contained page, with the decision first."""
    headline, *reasons = recommendation(diagnosis)
    page = Page(title, *decision(diagnosis), headline)
    if diagnosis.coverage["precision"].any():
        page.figure(diagnosis.plot_coverage(), "The share of right rows against the share that is left to the machine")
    if diagnosis.has_several_labels and diagnosis.written:
        page.heading("How many labels to suggest")
        page.text("A reviewer can pick from each row's likeliest labels, which predict adds with --top_k.")
        page.figure(diagnosis.plot_suggestions(), "True labels found, and suggestions right, by their number")
    _add_mistakes(page, diagnosis)
    _add_familiarity(page, diagnosis)

    page.heading(headline)
    page.text(" ".join(reasons))
    _add_miss_costs(page, diagnosis)
    _add_details(page, diagnosis)
    page.write(path)


def _add_mistakes(page: Page, diagnosis: "Diagnosis") -> None:
    def section(name: str, heading: str, advice: str, if_empty: str = "There are none in these rows.") -> None:
        table = getattr(diagnosis, name)
        page.heading(heading)
        page.text(advice if len(table) else if_empty)
        if len(table):
            page.table(table)
        page.gallery(diagnosis.pictures.get(name, []))

    confused = "Read the examples. Often the given label is the wrong one, or the two labels overlap."
    if diagnosis.has_several_labels:
        section(
            "branches",
            "The weakest branches",
            "Of the most specific labels in each branch: the share of the true ones that were found, and the share of "
            "the given ones that were right. The last column is how often the branch itself was found.",
        )
        section(
            "worst_labels",
            "The labels that go wrong most often",
            "These are the labels that a reviewer would add or remove most. Look at some of their rows: where people "
            "use a label unevenly, a clearer rule for it helps more than more rows do.",
        )
        section(
            "confusions",
            "The most confused labels",
            f"Siblings, or pairs that go wrong together far more often than chance explains. {confused}",
            "In these rows, no label is taken for another more often than chance explains.",
        )
    else:
        weakest = "Rows that belong here get exactly the right labels least often."
        section("branches", "The weakest branches", weakest)
        section("confusions", "The most confused labels", confused)

    few = f"These have fewer than {FEW_ROWS} training rows, and are missed the most."
    section("needing_rows", "Labels that need more rows", few)


def _add_familiarity(page: Page, diagnosis: "Diagnosis") -> None:
    page.heading("Rows that are unlike the training rows")
    if diagnosis.familiarity.empty:
        page.text(f"These rows have no familiarity. {HOW_TO_GET_IT}")
        return

    page.text(
        f"A row is unfamiliar if it looks stranger than {percent(1 - UNFAMILIAR)} of the held-out training rows, and "
        f"it is then never accepted. Among rows from the same source, about {percent(UNFAMILIAR)} are. A row of a "
        "label that the model has never seen should be unfamiliar, or stop above a leaf. The figures are shares."
    )
    page.table(diagnosis.familiarity)
    if len(diagnosis.least_familiar):
        page.text("These are the least familiar.")
        page.table(diagnosis.least_familiar)
        page.gallery(diagnosis.pictures.get("least_familiar", []))


def _add_miss_costs(page: Page, diagnosis: "Diagnosis") -> None:
    page.text(
        "A miss is a true label that was not predicted. A false alarm is a predicted label that is not true. The miss "
        "cost says how many false alarms one miss is worth: the higher it is, the more labels the model gives."
    )
    if diagnosis.rows < diagnosis.all_rows:
        page.text(f"The figures on this page come from a random {diagnosis.rows:,} of the rows.")

    page.heading("What each miss cost gives you")
    page.text("Follow the thick line. The other coloured lines turn the same probabilities into labels in other ways.")
    page.figure(diagnosis.plot_sets(), "Recall, precision and labels per row against the miss cost")
    table = summary(diagnosis)
    page.table(table, (diagnosis.purity["miss_cost"] == diagnosis.miss_cost).tolist())
    page.glossary(
        {
            "recall": "The share of the true labels that were found.",
            "precision": "The share of the predicted labels that are true.",
            "micro-F1": "The two in one figure. Higher is better.",
            **({"written F1": "The same for the most specific labels alone."} if "written F1" in table else {}),
            "HMC-loss": "The cost of a row's mistakes; those near the top count most. Lower is better.",
            "blind": "The same figure for a model that gives every row the same labels, from their frequencies.",
        }
    )

    page.heading("What the mistakes cost")
    page.text(
        "Compare the lines at one miss cost: the lowest is the best rule. Do not pick a miss cost by the height of a "
        "line, because the miss cost also sets the prices."
    )
    page.figure(diagnosis.plot_costs(), "The cost of misses, of false alarms and of both, for each rule")

    page.heading("When can a “no” be trusted?")
    page.text(
        "Each label that the model leaves out of an answer is a “no”. A higher miss cost makes these rarer and safer. "
        "The left picture shows how safe, by Vasco and Low-Choy's four purity measures, which are listed here. "
        "A label that no row has is never missed, so many such labels lift the first three lines."
    )
    page.glossary(
        {
            "Labels never missed (LCP)": "The share of labels whose every “no” was right. Higher is better.",
            "Right “no”s for such labels (iLCP)": "Of all right “no”s, the share that are for those labels. "
            "Higher is better.",
            "Absences with such a “no” (iLCPT)": "Of all cases in which a row lacks a label, the share in which the "
            "model says so and never misses that label. Higher is better.",
            "Wrong “no”s (iPrCMT)": "Of all “no”s, the share in which the row does have the label. Lower is better.",
        }
    )
    page.text(
        f"In the right picture each dot is one of the commonest labels, up to {DOTS}. It shows what the model's "
        "mistakes on that label cost, as a share of the cost of always saying yes or always saying no, whichever is "
        "cheaper. Below the dashed line, the model helps with that label."
    )
    page.figure(diagnosis.plot_purity(), "How safe a label's absence is, and each label's cost, against the miss cost")


def _add_details(page: Page, diagnosis: "Diagnosis") -> None:
    page.heading("Are the probabilities honest?")
    page.text("Points on the dashed line mean yes. Below it the model is too sure; above it, too timid.")
    page.figure(diagnosis.plot_reliability(), "Reliability diagram")

    page.heading("Level by level")
    page.figure(diagnosis.plot_levels(), "Precision, recall and cost at each level of the hierarchy")

    page.heading("The labels that cost the most")
    page.text("Better features or more training rows for these would help the most.")
    page.figure(diagnosis.plot_labels(), "The costliest labels")

    page.heading("Some rows")
    page.text("Each row's true and predicted labels, with the probability that the model gave them.")
    page.gallery(diagnosis.pictures.get("examples", []))
    for row_id in diagnosis.examples:
        page.figure(diagnosis.plot_row(row_id), f"The labels of row {row_id}")

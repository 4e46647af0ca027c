"""From the description that an earlier release saved to today's, a version at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 5

Description = dict[str, Any]


def _from_version_1(saved: Description, tensors: dict[str, Tensor]) -> Description:
    """The head was always masked sigmoids, and the settings held what is now the provenance."""
    settings = dict(saved["settings"])
    provenance = {"seed": settings.get("seed"), "fitted_on": settings.pop("fitted_on", [])}

    return saved | {
        "head": {"type": "sigmoid", "config": {}},
        "rule": "hirom",
        "members": len(tensors["heads.weight"]),
        "settings": settings,
        "provenance": provenance,
    }


def _from_version_2(saved: Description, tensors: dict[str, Tensor]) -> Description:
    """Only the schema knew the decimal mark, and a frozen encoder could have a backbone of its own kind."""
    preprocessor = saved["preprocessor"] or {}
    for part in [preprocessor, *preprocessor.get("parts", {}).values()]:
        if part.get("type") == "table" and saved["schema"]:
            part["config"]["decimal"] = saved["schema"].get("decimal")

    backbone = saved["backbone"]
    if backbone["type"] != "frozen":
        return saved

    _rename(tensors, "backbone.top.", "backbone.network.")
    _rename(tensors, "backbone.deviation", "backbone.std")
    tensors["backbone.table_scale"] = torch.ones(())

    parts = {"encoder": backbone["encoder"], "network": backbone["top"]}
    return saved | {"backbone": {"type": "composite", "config": {}, "parts": parts, "scores": []}}


def _from_version_3(saved: Description, tensors: dict[str, Tensor]) -> Description:
    """It held a signature of each row. Its neighbours had no weights, and looked a feature up by its slot."""
    for name in ("provenance.learned", "provenance.calibrated"):
        tensors.pop(name, None)

    saved["hierarchy"]["row_terminals"] = _row_terminals(saved, tensors)
    head = saved["head"]
    head["config"].pop("lists_labels", None)
    if head["type"] in ("sigmoid", "softmax") and head["config"].get("sources"):  # first saved in format 2
        labels = len(saved["hierarchy"]["names"])
        head["type"] += "_with_scores"
        tensors.pop("heads.is_learned", None)
        tensors.setdefault("heads.weight", torch.zeros(saved["members"], 0, labels))
        tensors.setdefault("heads.bias", torch.zeros(saved["members"], 1, labels))

    for scorer in saved["backbone"].get("scorers", {}).keys() & {"neighbours", "embedded_neighbours"}:
        own = f"backbone.scorers.{scorer}."
        tensors[f"{own}row_weights"] = torch.ones(len(tensors[f"{own}targets.starts"]) - 1)
        if (slots := tensors.pop(f"{own}slots", None)) is not None:
            _take_rows(tensors, f"{own}memory.", slots)
    return saved


def _from_version_4(saved: Description, tensors: dict[str, Tensor]) -> Description:
    """Scorers named their encoder in a way of their own, and every composite had a list of scores."""
    backbone = saved["backbone"]
    if backbone["type"] == "scorers":
        encoder = backbone.pop("encoder")
        backbone["parts"] = {"encoder": encoder} if encoder else {}
    if (encoder := backbone.get("parts", {}).get("encoder")) and encoder["type"] in ("transformer", "image"):
        encoder["config"]["may_round"] = False
    if backbone.get("scores"):
        backbone["type"] = "composite_with_scores"
    for decoding in (saved, saved.get("acceptance") or {}):
        if decoding.get("rule") == "complete":  # which then counted the gains of ancestors too
            decoding["rule"] = "complete_by_risk"
    saved["settings"] = _with_what_it_was_told(saved)

    preprocessor = saved["preprocessor"] or {}
    for part in [preprocessor, *preprocessor.get("parts", {}).values()]:
        if part.get("type") == "ngram":
            _weigh_columns(part["config"])
    return saved


def _weigh_columns(ngrams: Description) -> None:
    """One leading column counted 1.4 times, and the columns' own features had half the squared length of their sum."""
    lead = ngrams.pop("lead", None)
    ngrams["weights"] = [] if lead is None else [1.0] * lead + [1.4]
    own = [1.4 if column == lead else 1.0 for column in ngrams.get("own_columns", [])]
    ngrams["own_weights"] = [weight * (0.5 / sum(other**2 for other in own)) ** 0.5 for weight in own]


def _with_what_it_was_told(saved: Description) -> Description:
    """The settings did not tell the user's choices from the fit's. These few leave their defaults only if told."""
    settings = {name: value for name, value in saved["settings"].items() if value != "as in the earlier model"}
    if not settings:
        return settings

    defaults = {"miss_cost": "best_f1", "calibrate": True, "patience": 5, "augment": True}
    defaults["marginals"] = "conditioning_parent"
    told = {name: settings[name] for name, default in defaults.items() if settings.get(name, default) != default}

    usual_rules = ["one_path"] if saved["hierarchy"].get("exclusive") else ["hirom", "non_empty"]
    is_usual = saved["rule"] in usual_rules and "chosen" not in saved["miss_costs"]
    return settings | {"told": told, "fitted_rule": saved["rule"] if is_usual else None}


def _row_terminals(saved: Description, tensors: dict[str, Tensor]) -> list[str]:
    """Scorers counted the rows that stop at each inner label. Otherwise, those that its children cannot account for."""
    names = saved["hierarchy"]["names"]
    rows_with = dict(zip(names, tensors["label_counts"][0].tolist()))
    unexplained: dict[str, int] = {}
    for parent, child in saved["hierarchy"]["edges"]:
        unexplained[parent] = unexplained.get(parent, rows_with[parent]) - rows_with[child]

    inner = [name for name in names if name in unexplained]
    counted = tensors.get("backbone.row_counts") if saved["backbone"]["type"] == "scorers" else None
    stopping = map(unexplained.__getitem__, inner) if counted is None else counted[len(names) :].tolist()
    found = [name for name, rows in zip(inner, stopping) if rows > 0 and not saved["unknown_below"]]
    return found + [""] * (saved["rule"] == "hirom")


def _take_rows(tensors: dict[str, Tensor], matrix: str, rows: Tensor) -> None:
    starts = tensors[f"{matrix}starts"]
    sizes = starts.diff()[rows.long()]
    new_starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))

    entries = torch.arange(int(new_starts[-1])) + (starts[rows.long()] - new_starts[:-1]).repeat_interleave(sizes)
    tensors[f"{matrix}starts"] = new_starts.int()
    for name in ("entry_columns", "entry_weights"):
        tensors[matrix + name] = tensors[matrix + name][entries]


def _rename(tensors: dict[str, Tensor], old_start: str, new_start: str) -> None:
    for name in [name for name in tensors if name.startswith(old_start)]:
        tensors[new_start + name.removeprefix(old_start)] = tensors.pop(name)


# Each step may also change the tensors, in place.
STEPS: dict[int, Callable[[Description, dict[str, Tensor]], Description]] = {
    1: _from_version_1,
    2: _from_version_2,
    3: _from_version_3,
    4: _from_version_4,
}


def migrate(saved: Description, tensors: dict[str, Tensor]) -> Description:
    for version in range(saved["format_version"], FORMAT_VERSION):
        saved = STEPS[version](saved, tensors) | {"format_version": version + 1}
    return saved

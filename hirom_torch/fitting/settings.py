"""A fit's settings, resolved once: the defaults, then an earlier model's, then what the user gave."""

import inspect
from dataclasses import asdict, dataclass, fields
from typing import Any

from .._util.progress import log
from ..data.options import ReadOptions
from ..decoding import default_rule
from ..errors import InputError, three_digits
from ..inputs.reading.training_rows import read_training_rows
from ..model import HierarchicalClassifier
from ..recipe import OF_THE_OPTIMIZER, Recipe, Run
from .calibration import NAMED_MISS_COSTS, WHOLE_PATH_MISS_COST

RECIPE_DEFAULTS = {field.name: field.default for field in fields(Recipe)}
DATA_DEFAULTS = asdict(ReadOptions()) | {
    name: argument.default
    for name, argument in inspect.signature(read_training_rows).parameters.items()
    if name not in ("train", "options") and not name.startswith("_")
}
DEFAULTS = RECIPE_DEFAULTS | DATA_DEFAULTS

OF_CODE = {"augment": "augmentation", "optimizer": "optimizer", "lr_scheduler": "lr_scheduler"}  # and their settings
ARCHITECTURE = (
    *("backbone", "encoder", "pretrained", "freeze", "hidden", "members", "width", "backbone_options"),
    *("image_size", "max_tokens", "pooling", "prefix", "tokenizer"),
)
"""An update cannot change these, since it goes on with the earlier model's network and its preparation of rows."""

NOTHING = (("members", 1), ("encoder", "none"), ("encoder", "None"))  # which a route without such parts keeps to

# The model itself holds its costs and how it reads files, and lr_interval belongs to one run's scheduler.
INHERITED = (RECIPE_DEFAULTS.keys() - {*ARCHITECTURE, "label_costs", "lr_interval"}) | {
    *("unknown_below", "empty_labels", "batch_size", "val_fraction")
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a fit is to do. Whatever is still None, its route chooses from the rows.

    Attributes:
        data: The options for reading and batching, where they are not the defaults.
        given: The names of the options that the user gave to this fit.
        changes: Those of them that differ from what would hold anyway. Each is applied or refused.
        rule: The earlier model's rule, if the user chose it.
    """

    recipe: Recipe
    data: dict[str, Any]
    given: frozenset[str]
    changes: tuple[str, ...]
    seed: int
    earlier: HierarchicalClassifier | None
    rule: str | None

    def told(self, run: Run) -> dict[str, Any]:
        """What a later update inherits. The rates for an optimizer of the user's own would not suit ours."""
        values = self.recipe.as_settings() | self.data
        values = {name: own for name, own in values.items() if not (run.optimizer and name in OF_THE_OPTIMIZER)}
        return {name: value for name, value in values.items() if name in INHERITED and _differs(value, DEFAULTS[name])}


def resolve(options: dict[str, Any], run: Run, seed: int, earlier: HierarchicalClassifier | None) -> Settings:
    """An option that is None was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    overruled = [*OF_THE_OPTIMIZER * bool(run.optimizer), *["epochs"] * run.has_length]
    inherited = {name: own for name, own in _inherited(earlier).items() if name not in overruled} if earlier else {}
    changes = [name for name, value in given.items() if _differs(value, inherited.get(name, DEFAULTS[name]))]

    if earlier and set(given.get("scorers", ())) == set(earlier.settings.get("scorers", ())):
        changes = [name for name in changes if name != "scorers"]

    for name in changes if earlier else ():
        if name in ARCHITECTURE and not _is_as_before(name, given[name], earlier):
            was = f", which was {inherited[name]!r}" if name in inherited else ""
            raise InputError(f"an update keeps the earlier model's {name}{was}; leave it out, or fit without init_from")

    values = inherited | given
    has_own_rule = earlier and earlier.rule != earlier.settings.get("fitted_rule", default_rule(earlier.hierarchy))
    return Settings(
        recipe=Recipe(**{name: value for name, value in values.items() if name in RECIPE_DEFAULTS}),
        data={name: value for name, value in values.items() if name in DATA_DEFAULTS},
        given=frozenset(given),
        changes=tuple(
            name for name in changes if not (earlier and name in ARCHITECTURE) and (name, given[name]) not in NOTHING
        ),
        seed=int(seed),
        earlier=earlier,
        rule=earlier.rule.removesuffix("_by_risk") if earlier and has_own_rule else None,  # as today's `complete`
    )


def architecture_of(model: HierarchicalClassifier) -> dict[str, Any]:
    return {name: model.settings[name] for name in ARCHITECTURE if name in model.settings}


def report_changes(earlier: HierarchicalClassifier, model: HierarchicalClassifier) -> None:
    """What an update has kept of what the earlier model was told, and all that is different now."""
    before, now = (_decisions(own) for own in (earlier, model))
    told = [name for name in model.settings["told"] if before.get(name) == now[name]]
    if kept := [*told, *["rule"] * (model.settings["fitted_rule"] is None)]:
        log.info("Kept from the earlier model: %s.", ", ".join(f"{name} {now[name]}" for name in kept))

    changed = [name for name in before | now if before.get(name) != now.get(name)]
    pairs = [(name, *(own.get(name, "the default") for own in (before, now))) for name in changed]
    log.info("Changed: %s.", "; ".join("{} from {} to {}".format(*pair) for pair in pairs) or "no setting")

    goals = {"miss_rate": (earlier.settings.get("goal") or {}).get("miss_rate")}
    goals["precision"] = earlier.acceptance.precision if earlier.acceptance else None
    if options := " ".join(f"--{name} {value:g}" for name, value in goals.items() if value):
        log.info(
            "The earlier guarantee was for other weights. To renew it: hirom diagnose MODEL FILE %s --save", options
        )
    if lost := [name for name in OF_CODE if name in before and name not in now and OF_CODE[name] in earlier.settings]:
        log.info("A model folder holds no code. To go on with the earlier %s, give that again.", " and ".join(lost))


def _decisions(model: HierarchicalClassifier) -> dict[str, Any]:
    found = model.settings.get("told", {}) | {"miss_cost": three_digits(model.miss_cost), "rule": model.rule}
    keys = {"scorers": "scorers", **OF_CODE}
    named = {name: model.settings[key] for name, key in keys.items() if key in model.settings}
    return found | {"exclusive": model.exclusive} | named


def _inherited(earlier: HierarchicalClassifier) -> dict[str, Any]:
    told = {name: value for name, value in earlier.settings.get("told", {}).items() if name in INHERITED}
    told["miss_cost"] = _miss_cost_of(earlier, told.get("miss_cost", Recipe.miss_cost))
    return architecture_of(earlier) | told | {"unknown_below": earlier.unknown_below}


def _miss_cost_of(earlier: HierarchicalClassifier, told: float | str) -> float | str:
    """A named one is found anew. A number stays, whether a fit, `diagnose` or a program set it."""
    own = earlier.miss_cost_under("hirom")
    if not isinstance(told, str) and told == own:
        return told

    for name in (told, *NAMED_MISS_COSTS):
        if name in NAMED_MISS_COSTS and earlier.miss_costs.get(str(name)) == own:
            return name if earlier.miss_costs.get("chosen") != own else own

    stood_in = told == "best_f1" and told not in earlier.miss_costs and own in (1, WHOLE_PATH_MISS_COST)
    return told if stood_in else own


def _is_as_before(name: str, value: Any, earlier: Any) -> bool:
    """For a value that the earlier model's settings cannot hold."""
    if name == "backbone":
        return type(value) is type(earlier.backbone)
    return (name, value) in NOTHING and name not in earlier.settings


def _differs(value: Any, usual: Any) -> bool:
    if value is None or usual is None:
        return value is not usual
    return (list(value) if isinstance(value, tuple) else value) != usual

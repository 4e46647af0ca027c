"""What a release offered keeps working: its saved models, and the names, arguments and flags that its docs show."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

import hirom_torch as hr

from .. import samples
from ..released_models import surface
from ..released_models.write import answers, as_input

RELEASES = Path(__file__).parents[1] / "released_models"
MODELS = sorted(path.parent for path in RELEASES.glob("*/*/expected.json"))
SURFACE = [item for path in RELEASES.glob("*/surface.json") for item in json.loads(path.read_text()).items()]
IN_THE_CHANGELOG = set()  # (name, argument), for a break whose upgrade step the changelog gives
NONE_MEANS_THE_SAME = {("hirom_torch:Task", "lr"), ("hirom_torch:Task", "weight_decay")}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.filterwarnings("ignore:the rule .* looks at no costs")
@pytest.mark.parametrize("folder", MODELS, ids=lambda path: "/".join(path.parts[-2:]))
def test_a_released_model_gives_the_same_answers_and_survives_saving_again(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    raw = as_input(folder.name, expected.pop("raw"))
    if folder.parent.name == "c12ea56" and expected["rule"] == "complete":
        expected["rule"] = "complete_by_risk"  # the name under which that rule lives on
    hr.load(folder).save(tmp_path)

    for model in (hr.load(folder), hr.load(tmp_path)):
        found = answers(model, raw)
        for name, value in expected.items():
            if name in ("probs", "marginals", "excess", "familiarity"):
                torch.testing.assert_close(torch.tensor(found[name]), torch.tensor(value), atol=1e-5, rtol=0)
            else:
                assert found[name] == value, name


def test_every_released_name_takes_the_same_arguments():
    for name, released in SURFACE:
        if name.startswith("hirom "):
            continue
        current = surface.arguments(pkgutil.resolve_name(name)) or []
        by_name = {argument[0]: argument for argument in current}

        for place, (argument, kind, default) in enumerate(released or []):
            if kind.startswith("VAR_") or (name, argument) in IN_THE_CHANGELOG:
                continue
            assert argument in by_name, f"{name} lost {argument}"
            assert kind not in POSITIONAL or current[place][:2] == [argument, kind], f"{name} moved {argument}"
            default = "None" if (name, argument) in NONE_MEANS_THE_SAME else default
            assert default in (None, by_name[argument][2]), f"{name} changed {argument}'s default"

        known = {argument[0] for argument in released or current}
        required = {argument for argument, kind, default in current if default is None and not kind.startswith("VAR_")}
        assert required <= known, f"{name} needs more arguments"


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_every_released_flag_is_still_there(command):
    released = {flag for name, flags in SURFACE if name == f"hirom {command}" for flag in flags}
    assert released and released <= set(surface.flags(command))


def test_a_released_model_still_recognises_its_training_rows():
    for release in ("f1b67ae", "0547e6e", "007e403", "c12ea56"):
        for judge in (hr.diagnose, hr.evaluate):
            with pytest.raises(hr.InputError, match="saw 60 of these 60"):
                judge(hr.load(RELEASES / release / "table"), hr.make_rows(samples.table(60)))

"""A newcomer's first minute on the command line."""

import re
import subprocess
import sys

import pytest

import hirom_torch as hr
from hirom_torch.cli.help import EXAMPLES

from .. import samples
from ..released_models.surface import flags
from ..samples import hirom

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from hirom_torch.cli import main
main()
"""


@pytest.mark.parametrize("command", sorted(EXAMPLES.keys() - {"hirom"}))
def test_help_is_short_has_an_example_and_names_only_real_options(command):
    text = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, command, "--help"], text=True)

    assert len(text.splitlines()) <= 100 and f"examples:\n  hirom {command} " in text
    assert set(re.findall(r"--[\w.]*\w", text)) <= {*flags(command), "--help_all"}


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("fit --data.trian a.csv --out m", "--data.train"),
        ("fit --data.train a.csv --out m --epochs 3", "--model.epochs"),
        ("fit --train a.csv --out m", "--data.train"),
        ("audit --data.train a.csv --out s.csv --data.text_colums name", "--data.text_columns"),
        ("predict m a.csv --out b.csv --top-k 3", "--top_k"),
        ("diagnose m a.csv --precission=0.9", "--precision"),
    ],
)
def test_a_mistyped_option_gets_the_nearest(typed, meant):
    assert f"the nearest is '{meant}'" in hirom(*typed.split(), fails=True).err


@pytest.mark.parametrize("options", [[], ["--model.backbone", "ngram", "--model.epochs", 3, "--model.members", 1]])
def test_fit_ends_with_the_next_command_and_its_score_beside_the_baseline(options, tmp_path):
    train, val, out = tmp_path / "train.csv", tmp_path / "val.csv", tmp_path / "my model"
    samples.texts(100).to_csv(train, index=False)
    samples.texts(30, seed=1).to_csv(val, index=False)

    printed = hirom("fit", "--data.train", train, "--data.val", val, "--out", out, *options).out
    *_, next_command, score = printed.splitlines()

    scores = hr.evaluate(hr.load(out), hr.read_data(val), include_seen=True)
    ours, blind = scores["precision_at_1"], scores["baseline"]["precision_at_1"]
    assert score.startswith(f"Accuracy on 30 held-out rows: {ours:.3f} (feature-blind baseline: {blind:.3f}).")
    assert next_command.startswith(f"Next: hirom predict '{out}'")
    assert bool(re.search(r"linear +[01]\.\d+ .*names .*together", printed, re.DOTALL)) == (not options)

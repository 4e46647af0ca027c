"""A damaged file is read or refused with an InputError; it never raises anything else.

Set HIROM_FUZZ to a number of rounds for a longer run.
"""

import os
import random
import re

import pytest

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets, hierarchy_of

from ..data.test_data_evidence import TWO_ROWS, gaf_line
from ..data.test_hierarchy_evidence import SAME_SHOP
from ..data.test_hierarchy_files import OBO, PETS
from ..data.test_readers import ARFF
from ..inputs.test_tables import SAVED

DATA = {
    **{f"{name}.csv": SAVED[name] for name in ("semicolons", "titles", "python-lists", "spelled-out")},
    **{name: text for name, (text, options) in TWO_ROWS.items() if not options},
    "cells.csv": "e,labels\n\"[1, 2]\",\"{a,'b c'}\"\n\"[3 4]\",\"[['a', 'b'], ('c',)]\"\n",
    "annif.tsv": "tea\t<http://x/1> <http://x/2>\nknife\t<http://x/2>\n",
    "a.gaf": gaf_line("P1", "GO:0000001") + gaf_line("P2", "GO:0000002"),
    "a.fasta": ">sp|P1|X\nMKV\nLA\n>P2\nMAA\n",
    "a.arff": ARFF,
    "a.svm": "0,1 1:0.5 7:2\n1 2:1\n",
    "a.jsonl": '{"text": "x", "labels": ["A > p", ["B", "q"]]}\n{"text": "y", "labels": "B"}\n',
    "a.json": '[{"id": 1, "a": 1.5, "b": true, "labels": ["A"]}, {"a": "2", "b": null, "labels": []}]',
}
HIERARCHIES = {
    **PETS,
    **SAME_SHOP,
    "a.obo": OBO,
    "b.arff": ARFF,
    "c.txt": "1 - A\n2 - A > b\n",
    "d.csv": "id,path\n1,A > b\n",
}
PIECES = [*"\"'{}[],;:|>@%#?/\\\t\n\r\0 -.&*!²", "root", "null", "1e999", "9" * 30, "[]", "{}", '""', "id", "labels"]


def mutated(text, rng):
    tokens = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(tokens) + 1)
        tokens[start : start + rng.choice([0, 1, 1, 3, 30])] = rng.choices(PIECES + tokens, k=rng.randint(0, 2))
    return "".join(tokens)


def read_rows(path):
    if path.suffix == ".fasta":
        return len(hr.read_data(path, labelled=False))
    rows = hr.read_data(path)
    return encode_targets(rows, hierarchy_of(rows), strict=True).closed.shape[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*DATA, *HIERARCHIES])
def test_damaged_files(tmp_path, name):
    rng, path = random.Random(name), tmp_path / name
    for _ in range(int(os.environ.get("HIROM_FUZZ", 100))):
        path.write_bytes(mutated((DATA | HIERARCHIES)[name], rng).encode())
        try:
            assert (read_rows(path) if name in DATA else len(hr.read_hierarchy(path))) > 0
        except hr.InputError as error:
            assert str(error)
        except Exception as error:
            pytest.fail(f"{error!r} on {path.read_bytes()!r}")

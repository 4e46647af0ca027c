"""Every kind of hierarchy comes back from a model folder as it went in."""

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr

from .. import oracles, samples

PARTS = (
    "names",
    "edges",
    "titles",
    "synonyms",
    "descriptions",
    "conditioning",
    "is_exclusive",
    "elsewhere",
    "obsolete",
)
TERMS = [
    ("function", "namespace: f"),
    ("binding", "namespace: f\nis_a: X:0\nalt_id: X:9"),
    ("catalysis", "namespace: f\nis_a: X:0"),
    ("nucleus", "namespace: c"),
    ("gone", "namespace: f\nis_obsolete: true"),
]


@pytest.fixture
def ontology(tmp_path):
    terms = [f"[Term]\nid: X:{number}\nname: {name}\n{rest}\n" for number, (name, rest) in enumerate(TERMS)]
    (tmp_path / "x.obo").write_text("\n".join(["format-version: 1.2\n", *terms]))
    return hr.read_hierarchy(tmp_path / "x.obo", namespace="f")


def test_random_hierarchies_keep_every_part(ontology, tmp_path):
    for seed in range(24):
        rng = np.random.default_rng(seed)
        h = ontology if seed % 4 == 0 else oracles.random_hierarchy(rng, int(rng.integers(1, 20)), dag=seed % 2 == 1)
        h = h.replace(titles={name: f"=é {seed}" + name for name in h.names[::2]}, exclusive=seed % 3 == 0)
        if seed % 5 < 3:
            h = h.conditioned_on(h.close([rng.choice(len(h), 1) for _ in range(9)]))

        hr.HierarchicalClassifier(hr.Linear(2), h, exclusive=h.is_exclusive).save(tmp_path / "m")
        loaded = hr.load(tmp_path / "m").hierarchy

        probs = torch.from_numpy(rng.random((20, len(h))))
        assert loaded == h and hash(loaded) == hash(h) and repr(loaded) == repr(h)
        assert [getattr(loaded, part) for part in PARTS] == [getattr(h, part) for part in PARTS]
        assert torch.equal(hr.decode(probs, loaded, 4), hr.decode(probs, h, 4))


@pytest.mark.filterwarnings("ignore")
def test_terms_of_other_namespaces_are_still_passed_over_after_loading(ontology, tmp_path):
    def rows(seed):
        rng = np.random.default_rng(seed)
        texts = [" ".join([word, *samples.made_up_words(rng, 3)]) for word in ["grips", "speeds"] * 20]
        return pd.DataFrame({"text": texts, "labels": ["X:9|X:3", "X:2"] * 20})

    model = hr.fit(rows(0), hierarchy=ontology, out=tmp_path / "m")
    assert ontology.elsewhere and ontology.obsolete
    assert [hr.evaluate(own, hr.make_rows(rows(1)))["accuracy"] for own in (model, hr.load(tmp_path / "m"))] == [1, 1]

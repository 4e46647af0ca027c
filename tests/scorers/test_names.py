"""Labels that have a meaning: read from the hierarchy file, saved, and used for labels with few rows or none."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.svm import LinearSVC

import hirom_torch as hr
from hirom_torch.inputs.bags import as_bags
from hirom_torch.inputs.hashing import BUCKETS, hash_ngrams
from hirom_torch.scorers.sparse_weights import SparseWeights
from hirom_torch.scorers.svm_solver import Block, Settings, fit_svms

from .. import samples
from ..samples import hirom

SHOP = """id,parent,name,Alt names,description
1,,Drinks,,
11,1,Tea,oolong|sencha,Leaves to steep
12,1,Coffee,espresso,Roasted beans
13,1,Lemonade,,
2,,Tools,,
21,2,Knives,cleaver,Blades for cutting
22,2,Hammers,mallet,
23,2,Screwdrivers,,
"""
FILES = {
    "table.csv": "id,parent,name,Synonyms,Note\n1,,Drinks,,\n2,1,Tea,cha | chai,Leaves\n",
    "paths.tsv": "path\talt_names\tdescription\nDrinks > Tea\tcha|chai\tLeaves\n",
    "records.json": '[{"id": 1, "name": "Drinks", "child_ids": [2]}, '
    '{"id": 2, "name": "Tea", "synonyms": ["cha", "chai"], "description": "Leaves"}]',
    "nested.yaml": "name: Drinks\nchildren:\n- {name: Tea, synonyms: [cha, chai], definition: Leaves}\n",
    "terms.obo": "format-version: 1.2\nontology: x\n\n[Term]\nid: X:1\nname: Drinks\n\n[Term]\nid: X:2\nname: Tea\n"
    'def: "Leaves" [ISBN:1]\nsynonym: "cha" EXACT []\nsynonym: "chai" RELATED []\nis_a: X:1\n',
}


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.csv").write_text(SHOP)
    return tmp_path / "shop.csv"


@pytest.mark.parametrize("name", FILES)
def test_meanings_are_read_and_saved(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    hr.HierarchicalClassifier(hr.Linear(1), hr.read_hierarchy(tmp_path / name)).save(tmp_path / "m")

    h = hr.load(tmp_path / "m").hierarchy
    assert (h.synonyms, h.descriptions) == (((), ("cha", "chai")), ("", "Leaves"))


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_model_from_names_alone(shop, tmp_path, exclusive):
    hirom("fit", "--data.hierarchy", shop, "--out", tmp_path / "m", "--model.exclusive", exclusive)
    (tmp_path / "new.csv").write_text("text\nsencha\nespresso\nblades for cutting\nhammers\n")
    hirom("predict", tmp_path / "m", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["names"].tolist() == ["Tea", "Coffee", "Knives", "Hammers"]


def test_codes_are_no_names(tmp_path):
    (tmp_path / "h.csv").write_text("parent,child\nGO:01,GO:02\nGO:01,47e81c7f\n")
    result = hirom("fit", "--data.hierarchy", tmp_path / "h.csv", "--out", tmp_path / "m", fails=True)
    assert "only codes" in result.err.splitlines()[-1] and not (tmp_path / "m").exists()


def offers(seed):
    """Lemonade and screwdrivers have no rows."""
    rng = np.random.default_rng(seed)
    words = {
        "11": ["tea", "matcha"],
        "12": ["coffee", "arabica"],
        "21": ["knives", "santoku"],
        "22": ["hammers", "claw"],
    }
    labels = rng.choice(list(words), 120)
    texts = [" ".join([rng.choice(words[label]), *samples.made_up_words(rng, 2)]) for label in labels]
    return texts, labels.tolist()


@pytest.mark.filterwarnings("ignore:2 of 8")
@pytest.mark.parametrize("options", [{}, {"exclusive": False}], ids=["one path", "several"])
def test_a_label_without_rows_is_found_by_its_name(shop, options):
    model = hr.fit(*offers(0), hierarchy=shop, **options)
    assert hr.evaluate(model, hr.make_rows(*offers(1)))["accuracy"] == 1

    firsts = [ranked[0][0] for ranked in model.rank(["lemonade", "screwdrivers"])]
    assert firsts == ["13", "23"]


def test_one_row_a_label_is_enough():
    texts = ["green leaves", "dark beans", "sharp steel", "heavy iron", "yellow citrus"]
    labels = ["A > 1", "A > 2", "B > 3", "B > 4", "A > 5"]
    assert hr.fit(texts, labels).predict(texts, rule="leaf") == [[label] for label in labels]


def test_rows_may_stop_early_or_have_no_label():
    texts = ["plain drink", "green tea", "black coffee", "nothing at all"] * 15
    labels = [["A"], ["A > x"], ["A > y"], []] * 15
    assert hr.fit(texts, labels).predict(texts[:4]) == labels[:4]


@pytest.mark.parametrize("option", ["encoder", "backbone"])
def test_an_encoder_with_or_without_rows(shop, option, tmp_path):
    bert = str(samples.write_transformer(tmp_path / "bert"))
    texts = ["oolong new", "red kitchen", "jack big", "first second"] * 10
    labels = ["11", "21", "22", "12"] * 10

    with pytest.warns(hr.InputWarning, match="no training row"):
        model = hr.fit(texts, labels, hierarchy=shop, out=tmp_path / "m", **{option: bert})
    assert hr.load(tmp_path / "m").predict(texts[:4]) == [[label] for label in labels[:4]]
    assert ("linear" in model.settings["scorer_accuracy"]) == (option == "encoder")
    assert "embedded_names" in hr.fit(hierarchy=shop, **{option: bert}).backbone.scorers

    again = hr.fit(texts, labels, init_from=tmp_path / "m")
    assert again.predict(texts[:4], rule="leaf") == [[label] for label in labels[:4]]


def test_hashes_are_scikit_learns():
    rng = np.random.default_rng(0)
    alphabet = list("abZ9_ \t\n.-'éßİ茶😀\u2003\x1c")
    texts = ["", *("".join(rng.choice(alphabet, rng.integers(30))) for _ in range(300))]

    buckets, starts = hash_ngrams(texts)
    found = scipy.sparse.csr_array((np.ones(len(buckets)), buckets, starts), (len(texts), 2 * BUCKETS))
    found.sum_duplicates()

    shared = {"n_features": BUCKETS, "alternate_sign": False, "norm": None}
    words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared)
    characters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared)
    assert not abs(found - scipy.sparse.hstack([words.transform(texts), characters.transform(texts)])).sum()


def test_svms_rank_like_scikit_learns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 10)).astype(np.float32) / 3
    target = x @ rng.normal(size=(10, 3)) + 0.3 * rng.normal(size=(600, 3)) > 0.5

    svms = fit_svms(
        scipy.sparse.csr_array(x),
        scipy.sparse.csc_array(target),
        scipy.sparse.csc_array(target.shape, dtype=bool),
        np.full(600, 0.3),
        [Block(None, 0, 3)],
        Settings(passes=30, smallest=0.01, share_of_largest=0.15),
    )
    for column in range(3):
        expected = LinearSVC(C=0.3).fit(x, target[:, column]).decision_function(x)
        np.testing.assert_allclose((x @ svms.weights + svms.bias)[:, column] - 1, expected, atol=0.25)


def test_sparse_scores_are_a_matrix_product(device):
    x = scipy.sparse.random_array((9, 40), density=0.05, format="csr", dtype=np.float32, rng=0)
    weights = scipy.sparse.random_array((40, 6), density=0.3, format="csr", dtype=np.float32, rng=1)
    scores = SparseWeights(weights).to(device)
    bags = [tensor.to(device) for tensor in as_bags(x)]

    np.testing.assert_allclose(scores.product(bags).cpu(), (x @ weights).toarray(), atol=1e-6)

    state = scores.state_dict() | {"entry_columns": scores.entry_columns + 99}
    with pytest.raises(ValueError, match="indices"):
        scores.cpu().load_state_dict(state)

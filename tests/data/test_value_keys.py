"""A value means the same however a program spelled it, and values that training told apart stay apart."""

import hashlib
import random

import numpy as np
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.data.features import level_numbers
from hirom_torch.data.label_tables import continued_hierarchy
from hirom_torch.hierarchy.spellings import value_key
from hirom_torch.inputs import TablePreprocessor
from hirom_torch.inputs.hashing import hash_sequences

from .test_data_evidence import labels_of
from .test_refusals import labels_in, written

pytestmark = pytest.mark.filterwarnings("error::hirom_torch.InputWarning")

TENS = ["10", "10.0", "010", "1.0E+01", "1e1", "+10", "10,0", "１０", 10, 10.0, np.float32(10)]
TRUES = ["True", "TRUE", "true", "1", "1.0", 1, 1.0, True, np.True_]
DATES = ["2024-01-31", pd.Timestamp("2024-01-31"), "2024-01-31T00:00:00.000Z"]
OTHER_STRAND = str.maketrans("ACGT", "TGCA")


def encoder_of(values):
    frame = pd.DataFrame({"kind": pd.Series(values * 3, dtype=object)})
    rows = hr.make_rows(frame, ["a"] * len(frame), options=hr.ReadOptions(categorical="kind"))
    preprocessor = TablePreprocessor.fit(rows.inputs, rows.schema)
    return lambda value: tuple(preprocessor([{"kind": value}])[0].tolist())


@pytest.mark.parametrize(
    "spellings", [TENS, TRUES, DATES, ["0.1", "0.10", "1e-01", float(np.float32(0.1))], ["0", "-0.0", "00", False]]
)
def test_a_category_is_found_in_every_spelling(spellings):
    for fitted in spellings:
        encode = encoder_of([fitted, "20", "x"])
        [found] = set(map(encode, spellings))
        assert found not in map(encode, ["20", "x", "unseen"])


def test_spellings_that_training_had_both_of_stay_apart():
    encode = encoder_of(["10", "010", "1.1", "1.10", "07"])
    assert len(set(map(encode, ["10", "010", "1.1", "1.10", "07", "unseen"]))) == 6
    assert encode("10.0") == encode("10") and encode(7) == encode("07")


def test_long_ids_keep_every_digit():
    assert value_key("12345678901234567890") != value_key("12345678901234567891")
    assert value_key("1,000") not in (value_key("1"), value_key("1000")) and value_key("1e999") == "1e999"


def test_categories_that_a_release_saved_by_their_spelling_still_match():
    saved = ["010", "10.0", "true", "1.10", "1.1", "Aa"]
    digests = [hashlib.sha256(f"salt{level}".encode()).hexdigest()[:12] for level in saved]
    cells = ["010", "10.0", "True", "1.10", "1.1", "Aa"]
    assert level_numbers(cells, digests, "salt").tolist() == level_numbers(cells, saved).tolist() == list(range(6))


def test_a_fitted_model_answers_a_file_that_pandas_saved(tmp_path):
    frame = pd.DataFrame({"shop": ["010", "020"] * 20, "is_new": [True, True, False, False] * 10})
    labels = [f"{shop}{'ab'[is_new]}" for shop, is_new in frame.to_numpy()]
    model = hr.fit(frame, labels, categorical="shop")

    frame.astype(float).to_csv(tmp_path / "new.csv", index=False)
    assert torch.equal(model.preprocessor(pd.read_csv(tmp_path / "new.csv", dtype=str)), model.preprocessor(frame))


def test_true_is_1_in_a_column_of_numbers(tmp_path):
    schema = hr.read_data(written(tmp_path, "is_new,labels\n1,a\n0,b")).schema
    rows = hr.read_data(written(tmp_path, "is_new,labels\nTRUE,a\nFalse,b"), schema=schema)
    assert rows.inputs["is_new"].tolist() == [1, 0]


@pytest.mark.parametrize("spellings", [TENS, TRUES])
def test_a_label_is_found_in_every_spelling(spellings):
    for name in spellings[:4]:
        h = hr.Hierarchy.from_paths([f"7 > {name}", "7 > 20"])
        assert {h.index(text) for own in spellings for text in (own, f"7.0 > {own}")} == {1}


def test_labels_that_a_hierarchy_tells_apart_stay_apart():
    h = hr.Hierarchy(["01", "1", "011", "11", "0110"])
    assert [h.names[h.index(label)] for label in ("01", "1", "1.0", "011.0", "11.0", "110")] == [
        *("01", "1", "1", "011", "11", "0110")
    ]

    outline = hr.Hierarchy.from_edges([("1", "1.1"), ("1", "1.2")])
    assert outline.find("1.10") is outline.find("1.0") is hr.Hierarchy(["1.1", "x"]).find("1.10") is None
    assert hr.Hierarchy.from_edges([("1", "11"), ("11", "111")]).find("0111") is None
    assert hr.Hierarchy(["1.5", "2.0"]).index(2) == 1


def test_training_rows_with_a_whole_number_in_two_forms_have_one_label():
    assert labels_of(["1 > 10", "1.0 > 10.0", "2", "2.0"]) == [["1 > 10"], ["1 > 10"], ["2"], ["2"]]
    assert labels_of(["1.0", "2.0"]) == [["1"], ["2"]] and labels_of(["1.0", "1.5", "x", "y", "z"])[0] == ["1.0"]
    assert labels_of(["01", "1", "011", "11", "2"]) == [["01"], ["1"], ["011"], ["11"], ["2"]]
    assert labels_of(["10", "20", "30", "10.0", "20.0", "30.0"]) == [["10"], ["20"], ["30"]] * 2


@pytest.mark.parametrize("cells", [["10", "20", "010", "020"], ["True", "False", "1", "0"]])
def test_labels_that_all_come_in_two_notations(cells):
    with pytest.raises(hr.InputError, match="notation.*literal_labels"):
        labels_of(cells * 9)
    with pytest.warns(hr.InputWarning, match="spellings taken"):
        labels = labels_of(cells * 9, literal_labels=False)
    assert labels[:2] == labels[2:4] and labels[0] != labels[1]


def test_new_rows_continue_labels_that_were_saved_as_floats():
    rows = hr.make_rows(["a", "b"], ["10.0 > 1", "30.0"])
    assert set(continued_hierarchy(hr.Hierarchy(["10.0"]), rows, []).names) == {"10.0", "10.0 > 1", "30"}


def test_ids_join_however_they_are_written(tmp_path):
    labels = written(tmp_path, "id,labels\n1.0,a\n1.0E+01,b\n0.0,c", "labels.csv")
    assert labels_in(written(tmp_path, "id,text\n001,x\n010,y\n000,z"), labels=str(labels)) == [["a"], ["b"], ["c"]]

    labels.write_text("id,labels\n01,a\n1,b\n3.0,c")
    assert labels_in(written(tmp_path, "id,text\n1,x\n01,y\n3,z"), labels=str(labels)) == [["b"], ["a"], ["c"]]


def test_groups_are_one_however_they_are_written(tmp_path):
    path = written(tmp_path, "text,labels,tape\na,x,7\nb,x,7.0\nc,x,A\nd,x,a\ne,x,1.1\nf,x,1.10")
    assert pd.factorize(hr.read_data(path, hr.ReadOptions(group_column="tape")).groups)[0].tolist() == [
        0,
        0,
        1,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("label", ["Na", "Nan", "NA", "Null", "Metal > Na"])
def test_a_common_label_that_reads_like_a_gap_is_refused(label):
    cells = [label, "K", "Li", "Rb", "Cs"] * 10
    with pytest.raises(hr.InputError, match=f"10 rows have '{label}'.*literal_labels"):
        labels_of(cells)
    assert labels_of(cells, literal_labels=True)[0] == [label]


def test_two_labels_that_read_like_gaps_do_not_excuse_each_other():
    with pytest.raises(hr.InputError, match="10 rows have 'Metal > Na'"):
        labels_of(["Metal > Na", "Salt > Na", "Metal > K", "NA"] * 10)


def with_gaps(sequence):
    return "--" + "-".join(sequence[start : start + 5] for start in range(0, len(sequence), 5)) + ".."


def test_two_runs_share_a_bucket_only_if_one_is_the_other_strand():
    rng = random.Random(0)
    texts = ["", "AC", "ACGTACG", *("".join(rng.choices("ACGT", k=rng.randint(6, 40))) for _ in range(30))]
    buckets, starts = hash_sequences(texts, (4, 5), "nucleotide")

    runs = [
        f" {text} "[at : at + size] for text in texts if text for size in (4, 5) for at in range(len(text) + 3 - size)
    ]
    expected = [min(run, run.translate(OTHER_STRAND)[::-1]) for run in runs]
    found = np.delete(buckets, starts[1:-1])  # each text's first is that of its whole word
    assert pd.factorize(found)[0].tolist() == pd.factorize(np.array(expected))[0].tolist()


def test_a_gene_gets_one_answer_on_either_strand_with_gaps_or_as_rna(tmp_path):
    rng = random.Random(0)
    families = {name: rng.choices("ACGT", k=200) for name in ("a", "b", "c")}
    labels = list(families) * 12
    genes = ["".join(base if rng.random() > 0.05 else rng.choice("ACGT") for base in families[own]) for own in labels]

    hr.fit([with_gaps(gene) for gene in genes[:30]], labels[:30], out=tmp_path / "model")
    model = hr.load(tmp_path / "model")
    plain = model.predict_probs(genes[30:])
    assert model.predict(genes[30:]) == [[label] for label in labels[30:]]

    for spell in (
        lambda gene: gene.translate(OTHER_STRAND)[::-1],
        with_gaps,
        lambda gene: gene.replace("T", "U").lower(),
    ):
        spelled = model.predict_probs([spell(gene) for gene in genes[30:]])
        np.testing.assert_allclose(spelled, plain, atol=1e-5)


def test_a_protein_loses_its_gaps_and_keeps_its_direction():
    protein = "MKVLAAGIVGLLLAQPSWAEDKCTRHYNF"
    plain, gapped, backwards = (
        hash_sequences([own], (3, 4), "protein")[0] for own in (protein, with_gaps(protein), protein[::-1])
    )
    assert plain.tolist() == gapped.tolist() and set(plain) != set(backwards)

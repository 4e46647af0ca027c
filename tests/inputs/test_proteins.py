"""From FASTA, annotations and an ontology to CAFA's file and scores."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import hirom_torch as hr

from .. import oracles
from ..samples import hirom

pytestmark = pytest.mark.filterwarnings("ignore")

ACIDS = "ACDEFGHIKLMNPQRSTVWY"
ROOT = "GO:0003674"
MOTIFS = {"GO:0000001": "HHWWCCHHWW", "GO:0000002": "KRKRDEDEKR", "GO:0000003": "PGPGYYFFPG"}


def write_proteins(folder, name, count, seed):
    rng = np.random.default_rng(seed)
    terms = {f"P{seed}{number:04}": list(MOTIFS)[number % 3] for number in range(count)}
    with open(folder / f"{name}.fasta", "w") as fasta, open(folder / f"{name}.gaf", "w") as gaf:
        print("!gaf-version: 2.2", file=gaf)
        for protein, term in terms.items():
            print(f">sp|{protein}|X_HUMAN", "".join(rng.choice(list(ACIDS), 60)), MOTIFS[term], sep="\n", file=fasta)
            cells = ["UniProtKB", protein, "X", "enables", term, "PMID:1", "IDA", "", "F", "", "", "protein"]
            print(*cells, "taxon:9606", "20200101", "UniProt", "", "", sep="\t", file=gaf)
    return terms


def test_from_fasta_to_cafas_three_columns(tmp_path):
    stanzas = [f"id: {ROOT}\nname: molecular_function", *(f"id: {term}\nis_a: {ROOT}" for term in MOTIFS)]
    (tmp_path / "go.obo").write_text("".join(f"[Term]\n{stanza}\n\n" for stanza in stanzas))
    write_proteins(tmp_path, "train", 90, seed=1)
    truth = write_proteins(tmp_path, "new", 12, seed=2)

    files = ["--data.labels", tmp_path / "train.gaf", "--data.hierarchy", tmp_path / "go.obo"]
    hirom("fit", "--data.train", tmp_path / "train.fasta", *files, "--out", tmp_path / "m")
    hirom("predict", tmp_path / "m", tmp_path / "new.fasta", "--cafa", "--out", tmp_path / "cafa.tsv")

    table = pd.read_csv(tmp_path / "cafa.tsv", sep="\t", names=["protein", "term", "score"])
    best = table[table["term"] != ROOT].sort_values("score").groupby("protein")["term"].last()
    assert best.to_dict() == truth and table["score"].between(0.001, 1).all()

    scores = hirom(
        "evaluate", tmp_path / "m", tmp_path / "new.fasta", "--labels", tmp_path / "new.gaf", "--json"
    ).json()
    assert scores["fmax"] == 1 and scores["baseline"]["fmax"] == pytest.approx(0.5)


def test_a_protein_encoder_reads_a_long_sequence_in_windows(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *ACIDS, "<mask>"]))
    tokenizer = transformers.EsmTokenizer(str(tmp_path / "vocab.txt"))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.EsmConfig(
        vocab_size=25, pad_token_id=1, mask_token_id=24, max_position_embeddings=42, **sizes
    )
    network = transformers.EsmModel(config).eval()
    for part in (tokenizer, network):
        part.save_pretrained(tmp_path / "esm")

    sequences = [ACIDS * 4 + motif * 3 for motif in MOTIFS.values()]  # they differ only past the encoder's length
    hr.fit(sequences * 5, list(MOTIFS) * 5, backbone=str(tmp_path / "esm"), freeze=True, out=tmp_path / "m")
    model = hr.load(tmp_path / "m")
    assert model.predict(sequences) == [[term] for term in MOTIFS]

    expected = network(**tokenizer(ACIDS, return_tensors="pt")).last_hidden_state[0].mean(0)
    found = model.backbone.encoder(model.preprocessor([ACIDS, sequences[0]]))[0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

    with pytest.raises(hr.InputError, match="cannot be exported"):
        hr.export(model, tmp_path / "m.pt2")


@pytest.mark.parametrize("seed", range(5))
def test_fmax_and_smin_follow_their_definitions(seed):
    rng = np.random.default_rng(seed)
    h = oracles.random_hierarchy(rng, 15, dag=True)
    scores = rng.random((8, len(h))) ** 3
    information = rng.random(len(h))
    truths = [{name, *h.ancestors(name)} for name in rng.choice(h.names, 8)]

    def bits(terms):
        return sum(information[h.index(term)] for term in terms)

    f, s = [], []
    for threshold in np.arange(1, 100) / 100:
        reached = [[name for name, score in zip(h.names, row) if score >= threshold] for row in scores]
        pairs = [
            ({up for name in row for up in [name, *h.ancestors(name)]}, true) for row, true in zip(reached, truths)
        ]
        precision = np.mean([len(found & true) / len(found) for found, true in pairs if found] or [0])
        recall = np.mean([len(found & true) / len(true) for found, true in pairs])
        f.append(2 * precision * recall / (precision + recall or 1))
        s.append(np.hypot(*np.mean([(bits(true - found), bits(found - true)) for found, true in pairs], axis=0)))

    given = (torch.from_numpy(scores), h.encode(truths), h)
    assert float(hr.fmax(*given, roots=[])) == pytest.approx(max(f))
    assert float(hr.smin(*given, information, roots=[])) == pytest.approx(min(s))


def test_the_scores_match_cafaeval(real_data):
    h = hr.read_hierarchy(real_data / "cafa/mfo_2013.obo.gz")
    files = [real_data / "cafa/scorer" / name for name in ("truth.tsv", "blast.tsv.gz", "ia.tsv.gz")]
    truth, blast, information = (pd.read_csv(file, sep="\t", header=None) for file in files)

    features_of = truth[truth[1].map(h.__contains__)].groupby(0)[1].agg(list)
    scores = torch.zeros(len(features_of), len(h))
    for protein, term, score in blast.itertuples(index=False):
        if protein in features_of and term in h:
            place = features_of.index.get_loc(protein), h.index(term)
            scores[place] = max(score, scores[place])

    bits = {term: value for term, value in information.itertuples(index=False) if term in h.names}
    assert float(hr.fmax(scores, h.encode(features_of), h)) == pytest.approx(0.451, abs=1e-3)
    assert float(hr.smin(scores, h.encode(features_of), h, bits)) == pytest.approx(7.858, abs=1e-3)

"""Label trees: hidden groups, the best-first descent against dense answers, and ranking against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score

import hirom_torch as hr
from hirom_torch import storage
from hirom_torch.inputs import SparsePreprocessor
from hirom_torch.scorers.label_tree import TreeHead, TreeScores, nodes

from .. import samples
from ..samples import hirom

FEATURES = 12
KINDS = ["tree", "dag"]


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(nodes, "MOST_CHILDREN", 3)
    monkeypatch.setattr(nodes, "HALVINGS_PER_LEVEL", 1)


def random_model(kind, seed):
    """With random weights and groups. Returns it and some rows."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    labels = int(rng.integers(1, 50))
    edges = [(None, "0")]
    for child in range(1, labels):
        parents = np.unique(rng.integers(-2, max(1, child // 3), 2 if kind == "dag" else 1))
        edges += [(str(parent) if parent >= 0 else None, str(child)) for parent in parents]

    h = hr.Hierarchy.from_edges(edges)
    h = h.conditioned_on(torch.rand(9, labels) < 0.5)
    built = nodes.build_nodes(h, lambda: scipy.sparse.csr_array(rng.random((labels, 4), np.float32)))

    head = TreeHead(h, len(built.parent), group_depth=built.group_depth)
    head.set_nodes(built.parent, built.node_of_label)
    head.weight.data.normal_(0, 0.5)
    head.traits.uniform_()

    weights = scipy.sparse.csr_array(rng.normal(size=(FEATURES, head.width)) * (rng.random((FEATURES, 1)) < 0.8))
    preprocessor = SparsePreprocessor(np.arange(FEATURES), np.ones(FEATURES, np.float32))
    model = hr.HierarchicalClassifier(
        TreeScores(weights, rng.normal(size=head.width)), h, head.width, head=head, preprocessor=preprocessor
    )
    return model.eval(), scipy.sparse.random_array((20, FEATURES), density=0.3, rng=rng).tocsr()


def specific_by_definition(marginals, h):
    found = marginals.double().clone()
    for label, name in enumerate(h.names):
        children = marginals[:, [h.index(child) for child in h.children(name)]].double()
        found[:, label] *= (1 - children / marginals[:, [label]].clamp(min=1e-30)).prod(1)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_descent_gives_the_dense_answer(kind, small_groups):
    for seed in range(40):
        model, x = random_model(kind, seed)
        marginals = model.marginals(model.predict_probs(x))
        specific = specific_by_definition(marginals, model.hierarchy)

        for k in (1, 4, 100):
            labels, found_marginals, found = model.head.descend(model.backbone, model.prepare(x), k)
            best = min(k, len(model.hierarchy))
            np.testing.assert_allclose(found.topk(best).values, specific.topk(best).values, atol=2e-5)

            rows, slots = (labels >= 0).nonzero().T
            for listed, dense in [(found_marginals, marginals), (found, specific)]:
                np.testing.assert_allclose(listed[rows, slots], dense[rows, labels[rows, slots]], atol=2e-5)


def subjects(rows, seed, each=2):
    """Texts that hold a word for each of their 300 flat labels."""
    rng = np.random.default_rng(seed)
    words = ["".join(word) for word in np.random.default_rng(0).choice(list("abdeiklmnoprstu"), (600, 7))]
    picks = [np.unique(rng.integers(300, size=each)) for _ in range(rows)]
    texts = [" ".join(words[word] for word in [*own, *rng.integers(300, 600, 3)]) for own in picks]
    return pd.DataFrame({"text": texts, "labels": ["|".join(f"s{label}" for label in own) for own in picks]})


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    subjects(3_000, 0).to_csv(folder / "train.csv", index=False)
    subjects(200, 1).to_csv(folder / "test.csv", index=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hirom_torch.scorers.plan.MOST_WORK", 100_000)
        assert "hidden groups" in hirom("fit", "--data.train", folder / "train.csv", "--out", folder / "model").err
    return folder / "model", folder / "test.csv"


def test_groups_are_never_seen_and_no_command_goes_dense(tree, tmp_path, monkeypatch):
    folder, test = tree
    model = hr.load(folder)
    assert len(model.hierarchy) == 300 < model.backbone.scorers["label_tree"].head.width and set(
        model.hierarchy.costs.tolist()
    ) == {1 / 300}
    monkeypatch.setattr(TreeScores, "forward", None)

    scores = hirom("evaluate", folder, test, "--json").json()
    assert scores["ndcg_at_5"] > 0.9 > 0.1 > scores["baseline"]["ndcg_at_5"]
    assert abs(scores["confidence"] - scores["precision_at_1"]) < 0.1

    hirom("predict", folder, test, "--out", tmp_path / "out.jsonl", "--top_k", 3)
    written = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert written["ranked"].tolist() == [[label for label, _ in row] for row in model.rank(pd.read_csv(test), 3)]

    hirom("diagnose", folder, test, "--out", tmp_path / "report.html")
    before = hr.evaluate(model, hr.read_data(test))["micro_ap"]
    model.slope /= 3
    assert hr.evaluate(hr.calibrate(model, hr.read_data(test)), hr.read_data(test), include_seen=True)[
        "micro_ap"
    ] == pytest.approx(before, abs=0.01)


def test_scores_from_the_descent_match_the_dense_ones(tree, monkeypatch):
    model = hr.load(tree[0])
    model.use_tail(None)
    rows = hr.read_data(tree[1])
    listed = hr.evaluate(model, rows)

    monkeypatch.setattr(model.backbone, "score_candidates", model.backbone.forward)
    dense = hr.evaluate(model, rows)
    for name in ("hmc_loss", "micro_f1", "macro_f1", "exact_match", "precision_at_5", "ndcg_at_20", "confidence"):
        assert listed[name] == pytest.approx(dense[name], abs=1e-4), name
    assert dense["micro_ap"] - 0.02 < listed["micro_ap"] <= dense["micro_ap"] + 1e-6


def test_ranking_scores_are_scikit_learns():
    torch.manual_seed(0)
    h = hr.Hierarchy([f"s{label}" for label in range(30)])
    model = hr.HierarchicalClassifier(hr.Linear(8), h)
    x = torch.randn(100, 8)
    scores = model(x).detach()
    target = torch.rand(100, 30) < 0.1

    found = hr.evaluate(model, [(x, target)])
    for k in (5, 20):
        assert found[f"ndcg_at_{k}"] == pytest.approx(ndcg_score(target, scores, k=k))
    for k in (1, 3, 5):
        assert found[f"precision_at_{k}"] == pytest.approx(target.gather(1, scores.topk(k).indices).double().mean())

    one_each = torch.eye(30)[torch.randint(30, (100,))]
    expected = label_ranking_average_precision_score(one_each, scores)
    assert hr.evaluate(model, [(x, one_each)])["mrr"] == pytest.approx(expected)


def test_one_path_a_row_and_a_label_that_only_has_a_name():
    train = subjects(2_000, 0, each=1)
    train["labels"] = [f"top{int(label[1:]) % 2} > {label}" for label in train["labels"]]
    titles = {label: f"subject {label}" for label in train["labels"]} | {"top0 > new": "marmalade"}
    h = hr.Hierarchy.from_paths(titles).replace(titles=titles)

    model = hr.fit(train, hierarchy=h, backbone="tree")
    assert model.exclusive and hr.evaluate(model, hr.make_rows(train[:200]), include_seen=True)["accuracy"] > 0.9
    assert model.rank(["orange marmalade"], 1)[0][0][0] == "top0 > new"
    assert all(len(row) == 1 for row in model.predict(["", "nothing that it knows"]))

    x = model.preprocessor(train["text"][:5])
    model.loss(x, h.encode(train["labels"][:5])).backward()
    assert model.head.linear_weight.grad.abs().sum() > 0


def test_a_tree_exports(tree, tmp_path):
    model = hr.load(tree[0])
    hr.export(model, tmp_path / "tree.pt2")
    x = model.preprocessor(pd.read_csv(tree[1])["text"][:4])
    torch.testing.assert_close(torch.export.load(tmp_path / "tree.pt2").module()(*x)[0], model(x))


def test_a_tree_without_hidden_groups_exports(tmp_path):
    texts = ["green tea", "wood saw", "black tea", "hand saw"]
    model = hr.fit(texts * 5, ["Drinks > Tea", "Tools > Saws"] * 10, backbone="tree")
    assert model.backbone.scorers["label_tree"].config["group_depth"] == 0

    hr.export(model, tmp_path / "tree.pt2")
    x = model.prepare(texts)
    torch.testing.assert_close(torch.export.load(tmp_path / "tree.pt2").module()(*x)[0], model(x))


def test_what_cannot_fit_in_memory_is_refused_with_the_remedy(tree, tmp_path, monkeypatch):
    folder, test = tree
    monkeypatch.setattr("hirom_torch._util.limits.BYTES_PER_CELL", 10**12)
    monkeypatch.setattr("hirom_torch._util.limits.NPZ_LABELS", 100)

    with pytest.raises(hr.InputError, match="model.rank"):
        hr.load(folder).predict_probs(["text"])
    assert "top_k" in hirom("predict", folder, test, "--out", tmp_path / "out.npz", fails=True).err
    with pytest.raises(hr.InputError, match="cannot apply epochs"):
        hr.fit(str(test), backbone="tree", epochs=3)


@pytest.mark.parametrize("name", ["head.parent", "head.node_of_label", "scores.entry_columns"])
def test_altered_nodes_never_reach_the_kernel(name, tree, tmp_path):
    description, tensors = storage.describe(hr.load(tree[0]))
    tensors[f"backbone.scorers.label_tree.{name}"][5] = 10**8
    storage.write(tmp_path, description, tensors)
    with pytest.raises(hr.InputError, match="do not fit together"):
        hr.load(tmp_path)


@pytest.mark.parametrize("scorers", [["label_tree"], ["linear"]])
def test_a_ranking_goes_on_past_the_candidates(scorers, monkeypatch):
    monkeypatch.setattr("hirom_torch.scorers.trials.ALL_NODES", (10, 10))
    monkeypatch.setattr("hirom_torch.scorers.trials.CANDIDATES", 10)
    rng = np.random.default_rng(0)
    words = np.array(samples.made_up_words(rng, 150))
    labels = np.array([f"{number // 10:02} > {number:03}" for number in range(150)])
    picks = np.arange(150).repeat(8)
    model = hr.fit([f"{words[own]} {rng.integers(10**6)}" for own in picks], labels[picks], scorers=scorers)

    for long, short in zip(model.rank(words[:20], 100), model.rank(words[:20], 3)):
        probabilities = [probability for _, probability in long]
        assert len(dict(long)) == 100 and long[:3] == short and probabilities == sorted(probabilities, reverse=True)

    # The branch's own word is so faint that its label is no candidate.
    texts = [" ".join([*words[:60], words[own][:5]]) for own in range(140, 150)]
    ranked = model.rank(texts, 10, only="14")
    assert all(len(row) == 10 for row in ranked) and np.mean([row[0][0] for row in ranked] == labels[140:]) >= 0.6

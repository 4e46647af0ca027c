"""What every scorer in the table must do."""

import itertools

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import hirom_torch as hr
from hirom_torch.inference.predictor import Predictor, accept
from hirom_torch.scorers import SCORERS

from .. import samples

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = {"kitchen": "home", "hunting": "sport", "oolong": "home", "jack": "sport", "insulin": "home"}
TREE = hr.Hierarchy.from_edges([(parent, word) for word, parent in WORDS.items()])
DAG = hr.Hierarchy.from_edges([*TREE.edges, ("sport", "insulin")])
SHAPES = {
    "one path": (TREE, 1, {}),
    "several paths in a DAG": (DAG, 2, {}),
    "partial labels": (TREE, 1, {"unknown_below": True}),
}


def rows_for(name, count, seed, most_labels=1):
    """Each label is named by the word that shows it."""
    rng = np.random.default_rng(seed)
    words = [rng.choice(list(WORDS), rng.integers(most_labels) + 1, replace=False) for _ in range(count)]
    labels = ["|".join(own) for own in words]
    if name in ("forest", "network"):
        signs = np.array([[word in own for word in WORDS] for own in words])
        return pd.DataFrame(signs + rng.normal(0, 0.2, signs.shape), columns=list(WORDS)).assign(labels=labels)

    texts = [" ".join([*own, *own, *samples.made_up_words(rng, 3)]) for own in words]
    return pd.DataFrame({"text": texts, "labels": labels})


@pytest.fixture(scope="module", params=SCORERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def options(name, tmp_path_factory):
    if name == "network":
        return {"scorers": [name], "epochs": 30, "members": 5, "hidden": [16]}
    if name == "fine_tuned":
        bert = str(samples.write_transformer(tmp_path_factory.mktemp("bert")))
        return {"scorers": [name], "backbone": bert, "epochs": 15, "backbone_lr": 0.01, "lr": 0.02}
    if name == "regression" or name.startswith("embedded"):
        return {"scorers": [name], "backbone": str(samples.write_transformer(tmp_path_factory.mktemp("bert")))}
    return {"scorers": [name]}


@pytest.fixture(scope="module")
def model(name, options):
    return hr.fit(rows_for(name, 120, 0), hierarchy=TREE, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_learns_labels_of_every_shape(name, options, model, shape):
    hierarchy, most_labels, more = SHAPES[shape]
    train = rows_for(name, 120, 0, most_labels)
    if more:
        train.loc[::4, "labels"] = train["labels"][::4].map(WORDS)
    if shape != "one path":
        model = hr.fit(train, hierarchy=hierarchy, **options, **more)

    scores = hr.evaluate(model, hr.make_rows(rows_for(name, 100, 1, most_labels)), include_seen=True)
    assert model.settings["scorers"] == [name]
    assert scores["precision_at_1"] > scores["baseline"]["precision_at_1"] + 0.25


def test_a_rows_scores_are_its_own_and_its_cells_are_its_scores(name, model):
    new = rows_for(name, 9, 1)
    torch.testing.assert_close(model.predict_probs(new[3:4]), model.predict_probs(new)[3:4], atol=1e-4, rtol=0)

    scorer = model.backbone.scorers[name]
    features = model.backbone.features(model.backbone.views(model.preprocessor(accept(model, new))))
    with torch.no_grad():
        scores = scorer(features)
    assert scores.shape == (9, len(scorer.priors), len(scorer.nodes)) and scores.isfinite().all()

    if scorer.gives_entries:
        cells = scorer.entries(features)
        listed = torch.zeros_like(scores)
        listed[cells.rows, :, cells.nodes] = cells.values
        torch.testing.assert_close(listed, scores, atol=1e-4, rtol=0)


def test_it_is_saved(name, model, tmp_path):
    new = rows_for(name, 9, 1)
    model.save(tmp_path)
    assert torch.equal(hr.load(tmp_path).predict_probs(new), model.predict_probs(new))


def test_no_held_out_row_is_scored_by_what_learned_it(name, options):
    rows = rows_for(name, 150, 0)
    rows["labels"] = np.random.default_rng(0).permutation(rows["labels"])
    assert hr.fit(rows, hierarchy=TREE, **options).settings["validation"]["precision_at_1"] < 0.36


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.slow
def test_all_of_them_export_together(is_large, tmp_path, monkeypatch):
    monkeypatch.setattr("hirom_torch.scorers.shared_head.selecting._is_needed", lambda *_: True)
    monkeypatch.setattr("hirom_torch.scorers.fit._is_better", lambda *_: True)
    names = ["label_tree", "neighbours"] if is_large else [name for name in SCORERS if name != "label_tree"]
    more = {
        "encoder": str(samples.write_transformer(tmp_path / "bert")),
        "feature_columns": "price",
        "epochs": 1,
        "hidden": [8],
    }

    rows = rows_for("linear", 60, 0, most_labels=2).assign(price=np.arange(60.0))
    model = hr.fit(rows, hierarchy=DAG, scorers=names, **{} if is_large else more)
    assert model.settings["scorers"] == names

    hr.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = dict(zip(model.preprocessor.example(), model.preprocessor(accept(model, rows[:9]))))
    [probs] = session.run(["probs"], {given.name: inputs[given.name].numpy() for given in session.get_inputs()})
    np.testing.assert_allclose(probs, model.predict_probs(rows[:9]), atol=2e-3)


def test_a_few_new_rows_cost_it_nothing(name, model):
    test = hr.make_rows(rows_for(name, 100, 1))
    updated = hr.fit(rows_for(name, 4, 2), init_from=model)

    before, after = (hr.evaluate(own, test, include_seen=True)["accuracy"] for own in (model, updated))
    assert after >= before - 0.03


@pytest.mark.parametrize("options", [{}, {"backbone": "tree"}])
def test_the_compiled_head_gives_the_outputs_of_the_tensor_one(options):
    model = hr.fit(samples.texts(), **options)
    x = model.prepare(samples.texts(40, seed=1)["text"].tolist())
    for scores in (model.backbone(x), *([model.backbone.score_candidates(x)] if options else [])):
        for weight in (model.head.hidden_weight, model.head.output_weight, model.head.inner_weight):
            weight.data.normal_()

        with torch.no_grad():
            compiled = model.head.member_outputs(scores)
        torch.testing.assert_close(compiled, model.head.member_outputs(scores), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"backbone": "tree"}])
@pytest.mark.parametrize("hierarchy, most_labels", [(TREE, 1), (TREE, 2), (DAG, 2)])
def test_predictions_from_the_kernels_are_those_of_forward(options, hierarchy, most_labels):
    model = hr.fit(rows_for("linear", 120, 0, most_labels), hierarchy=hierarchy, **options)
    texts = ["", "kitchen insulin jack", *rows_for("linear", 30, 1, 2)["text"]]
    probs = model(model.prepare(texts)).detach()

    [found] = Predictor(model).in_batches(accept(model, texts))
    torch.testing.assert_close(found.dense().marginals, model.marginals(probs), atol=1e-4, rtol=0)
    for miss_cost, rule in itertools.product([0.1, 1, 30], [None, "hirom", "non_empty", "leaf"]):
        expected = hierarchy.names_of(model.decode(probs, miss_cost, rule=rule), most_specific=True)
        assert model.predict(texts, miss_cost=miss_cost, rule=rule) == expected

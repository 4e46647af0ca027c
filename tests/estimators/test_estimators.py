import pickle

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import check_estimator

import hirom_torch as hr

from .. import oracles, samples


@pytest.mark.parametrize(
    "estimator, grid",
    [
        (hr.HiromClassifier(epochs=30, backbone="mlp", options={"members": 1}), {"hiromclassifier__lr": [1e-7, 0.02]}),
        (hr.PerLabelClassifier(LogisticRegression()), {"perlabelclassifier__estimator__C": [1e-7, 100]}),
        (hr.PerLabelClassifier(LinearSVC(), n_jobs=2), {"perlabelclassifier__miss_cost": [1e6, 2]}),
    ],
)
@pytest.mark.slow
def test_pipeline_and_grid_search(estimator, grid):
    train, test = samples.texts(), samples.texts(seed=1)
    search = GridSearchCV(
        make_pipeline(TfidfVectorizer(), estimator), grid, scoring=hr.hmc_scorer(2), cv=2, error_score="raise"
    )
    search.fit(train["text"], train["labels"].str.split("|").tolist())
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert search.best_index_ == 1 and best.score(test["text"], test["labels"]) > 0.9
    h = best[-1].hierarchy_
    pred, target = h.encode(best.predict(test["text"])), h.encode(test["labels"].str.split("|"))
    assert search.score(test["text"], test["labels"]) == pytest.approx(-float(hr.hmc_loss(pred, target, h, 2)))
    assert best.predict_proba(["oolong"])[0, list(best.classes_).index("Tea")] > 0.5


def test_the_recipe_takes_frames_and_texts():
    for frame, X in [
        (samples.table(), samples.table().drop(columns="labels")),
        (samples.texts(), list(samples.texts()["text"])),
    ]:
        estimator = hr.HiromClassifier(epochs=20, options={"members": 1}).fit(X, frame["labels"])
        assert estimator.score(X, frame["labels"]) > 0.9
    with pytest.raises(hr.InputError, match="label names or paths"):
        estimator.fit(np.zeros((4, 2)), np.eye(4))


def test_each_label_learns_from_its_eligible_rows():
    rng, h = np.random.default_rng(0), hr.Hierarchy.from_edges(oracles.PETS)
    X = rng.normal(size=(400, 3))
    y = [
        [name for name, on in zip(["animal", "pet", "dog"], row > [0, 0, 1.2]) if on]
        for row in X + rng.normal(size=X.shape)
    ]
    target = h.encode(y).numpy()
    eligible, folds = target[:, 0] & target[:, 1], StratifiedKFold(3, shuffle=True, random_state=0)
    for base, oracle in [
        (LogisticRegression(), LogisticRegression()),
        (LinearSVC(), CalibratedClassifierCV(LinearSVC(), cv=folds, ensemble=False)),
    ]:
        with pytest.warns(hr.InputWarning, match="2 of 5 labels have no training row"):
            probs = hr.PerLabelClassifier(base, h).fit(X, y).predict_probs(X)
        np.testing.assert_allclose(
            probs[:, 3], oracle.fit(X[eligible], target[eligible, 3]).predict_proba(X)[:, 1], atol=1e-3
        )
        assert 0 < probs[:, 4].min() == probs[:, 4].max() < 0.01


@pytest.mark.parametrize("estimator", [hr.HiromClassifier(options={"scorers": ["forest"]}), hr.PerLabelClassifier()])
@pytest.mark.parametrize("classes", [[10, 2, 33], [True, False], [1.0, 0.0]])
def test_classes_that_are_numbers_stay_numbers(estimator, classes):
    y = np.array(classes * 40)
    X = np.tile(np.eye(len(classes)), (40, 1)) * 9 + np.random.default_rng(0).random((len(y), len(classes)))
    pred = estimator.fit(X, y).predict(X)

    assert pred.dtype == y.dtype and accuracy_score(y, pred) == 1
    assert estimator.classes_.tolist() == sorted(classes)
    assert (estimator.classes_[estimator.predict_proba(X).argmax(1)] == y).all()
    assert estimator.score(X, y) > 0.9


@pytest.mark.filterwarnings("ignore")
def test_the_tree_passes_scikit_learns_checks():
    check_estimator(hr.CostSensitiveTree())

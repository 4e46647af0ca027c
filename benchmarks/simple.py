"""What a user would try first with scikit-learn."""

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC


def words_and_characters():
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    return make_union(words, characters)


def as_columns(texts):
    return np.array([getattr(text, "columns", (text,)) for text in texts], dtype=object)


def one_category(texts, y):
    """Word and character TF-IDF for each column, under LinearSVC. It takes `as_columns(texts)`."""
    columns = as_columns(texts)
    features = make_column_transformer(*((words_and_characters(), number) for number in range(columns.shape[1])))
    return make_pipeline(features, LinearSVC()).fit(columns, y)


def name_similarity(names, texts):
    """The cosine of each text and each name."""
    vectorizer = words_and_characters().fit(names)
    return (vectorizer.transform(texts) @ vectorizer.transform(names).T).toarray()


def label_scores(train, target, test):
    """A score for each test row and label: by ridge regression on a table, and otherwise by an SVM per label."""
    if train.schema.kind == "table":
        numbers = make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")
        categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        features = make_column_transformer(numbers, remainder=categories)
        ridge = make_pipeline(features, RidgeCV(np.logspace(-1, 5, 13)))
        return ridge.fit(train.inputs, target.astype(np.float32)).predict(test.inputs)

    svms = OneVsRestClassifier(LinearSVC())
    if train.schema.kind == "text":
        svms = make_pipeline(words_and_characters(), svms)
    else:
        test.inputs.resize((len(test), train.inputs.shape[1]))

    scores = svms.fit(train.inputs, target).decision_function(test.inputs)
    scores[:, ~target.any(0)] = scores.min()  # scikit-learn gives 0 to a label that no row has, which ranks high
    return scores

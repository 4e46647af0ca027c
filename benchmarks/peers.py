"""Other tools behind one interface: `fit(texts, labels)`, then `rank(texts, k)`. They come with the `peers` extra."""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MultiLabelBinarizer

from . import simple
from .common import THREADS

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class OnWords:
    """The word features of the scikit-learn pipeline. Making them counts towards every time."""

    def fit(self, texts, labels):
        self.words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2, dtype=np.float32)
        self.binarizer = MultiLabelBinarizer(sparse_output=True)
        self.folder = tempfile.TemporaryDirectory()
        self.learn(self.words.fit_transform(texts), self.binarizer.fit_transform(labels))

    def rank(self, texts, k):
        return [self.binarizer.classes_[row].tolist() for row in self.best(self.words.transform(texts), k)]

    def as_file(self, x, y):
        path = Path(self.folder.name) / "train.txt"
        with open(path, "wb") as stream:
            stream.write(f"{x.shape[0]} {x.shape[1]} {y.shape[1]}\n".encode())
            dump_svmlight_file(x.sorted_indices(), y, stream, multilabel=True)
        return str(path)


class Omikuji(OnWords):
    """Its defaults, with three trees."""

    def learn(self, x, y):
        import omikuji

        self.model = omikuji.Model.train_on_data(self.as_file(x, y), n_threads=THREADS)
        self.model.init_prediction_thread_pool(THREADS)
        self.model.densify_weights(0.05, n_threads=THREADS)

    def best(self, x, k):
        def of_row(row):
            own = slice(*x.indptr[row : row + 2])
            pairs = sorted(zip(x.indices[own].tolist(), x.data[own].tolist()))
            return [label for label, _ in self.model.predict(pairs, top_k=k)]

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(of_row, range(x.shape[0])))


class NapkinXC(OnWords):
    """Its probabilistic label tree, from a file, since a large matrix in memory crashes it."""

    def learn(self, x, y):
        from napkinxc.models import PLT

        self.model = PLT(f"{self.folder.name}/model", threads=THREADS, seed=0)
        self.model.fit_on_file(self.as_file(x, y))

    def best(self, x, k):
        return self.model.predict(x.sorted_indices(), top_k=k)


class Neighbours(OnWords):
    """scikit-learn's nearest neighbours, since an SVM for each of so many labels takes hours."""

    def learn(self, x, y):
        self.y = y
        self.model = NearestNeighbors(n_neighbors=20, metric="cosine", n_jobs=THREADS).fit(x)

    def best(self, x, k):
        graph = self.model.kneighbors_graph(x, mode="distance")
        graph.data = (1 - graph.data) ** 2
        return [row.indices[np.argsort(-row.data)[:k]] for row in graph @ self.y]


class Pipeline:
    """Word and character TF-IDF for each column, under LinearSVC."""

    def fit(self, texts, labels):
        self.model = simple.one_category(texts, [label for (label,) in labels])

    def rank(self, texts, k):
        scores = self.model.decision_function(simple.as_columns(texts))
        return self.model.classes_[np.argsort(-scores, axis=1)[:, :k]].tolist()


class Embeddings:
    """`SentenceTransformer.encode` with our default encoder, under a logistic regression."""

    def fit(self, texts, labels):
        from sentence_transformers import SentenceTransformer

        self.encoder = SentenceTransformer(ENCODER, device="cpu")
        self.model = LogisticRegression(C=100).fit(self.encoded(texts), [label for (label,) in labels])

    def rank(self, texts, k):
        scores = self.model.decision_function(self.encoded(texts))
        return self.model.classes_[np.argsort(-scores, axis=1)[:, :k]].tolist()

    def encoded(self, texts):
        return self.encoder.encode(list(map(str, texts)))


class FastText:
    """As its tutorial advises: word pairs, 25 epochs, and the hierarchical softmax for many labels."""

    def fit(self, texts, labels):
        import fasttext

        self.names = sorted({label for row in labels for label in row})
        number = {name: place for place, name in enumerate(self.names)}
        loss = "hs" if len(self.names) > 1_000 else "softmax"

        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as stream:
            for text, row in zip(texts, labels):
                print(*(f"__label__{number[label]}" for label in row), _tokens(text), file=stream)
            stream.flush()
            options = {"lr": 0.5, "epoch": 25, "wordNgrams": 2, "bucket": 500_000, "loss": loss}
            self.model = fasttext.train_supervised(stream.name, thread=THREADS, verbose=0, **options)

    def rank(self, texts, k):
        ranked, _ = self.model.predict([_tokens(text) for text in texts], k)
        return [[self.names[int(label.removeprefix("__label__"))] for label in row] for row in ranked]


def _tokens(text):
    return " ".join(re.findall(r"\w+", text.lower()))


PEERS = {
    "Omikuji": Omikuji,
    "napkinXC": NapkinXC,
    "fastText": FastText,
    "scikit-learn, neighbours": Neighbours,
    "scikit-learn, SVM": Pipeline,
    "SentenceTransformer": Embeddings,
}

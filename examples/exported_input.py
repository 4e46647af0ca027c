"""The input of an exported model, from its JSON file alone. This is the specification, to port to any language.

    description = json.load(open("model.onnx.json"))
    inputs = build(description, [{"text": "green tea"}], "model.onnx.tokenizer.json")
    probs, marginals, labels = onnxruntime.InferenceSession("model.onnx").run(None, inputs)

A row is a dictionary of the model's columns. Numbers are floats, texts are stripped, None is missing, an image is an
upright RGB picture from Pillow or a list of them, and sparse `features` are a dictionary from column, counted from 0,
to value.
"""

import hashlib
import re
import unicodedata
from collections import Counter

import numpy as np
from PIL import Image
from sklearn.utils import murmurhash3_32

BUCKETS = 1 << 22


def build(description, rows, tokenizer_file=None):
    columns = description["columns"] or {}
    texts = [[row[name] or "" for name, kind in columns.items() if kind in ("text", "sequence")] for row in rows]
    image_columns = [name for name, kind in columns.items() if kind == "image"] or ["image"]

    whole = description["preprocessor"]
    parts = [whole[name] for name in ("bags", "encoded", "table", "words") if whole.get(name)] or [whole]
    builders = {
        "NgramPreprocessor": lambda part: bags([ngrams_of_row(part, cells) for cells in texts]),
        "SparsePreprocessor": lambda part: bags([sparse_row(part, row["features"]) for row in rows]),
        "TokenPreprocessor": lambda part: tokens(part, texts, tokenizer_file),
        "ImagePreprocessor": lambda part: images(part, [[row[name] for name in image_columns] for row in rows]),
        "WordPreprocessor": lambda part: name_words(part, texts),
        "TablePreprocessor": lambda part: {"x": np.stack([table_row(part, row) for row in rows])},
    }
    return {name: array for part in parts for name, array in builders[part["type"]](part).items()}


def tokens(part, texts, tokenizer_file):
    """The file already pads and truncates."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    rows = [list(filter(None, cells)) for cells in texts]
    rows = [shared_out(part, cells, tokenizer) if part["by_column"] and cells[1:] else cells for cells in rows]
    encodings = tokenizer.encode_batch([part["prefix"] + "\n".join(cells) for cells in rows])
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    }


def shared_out(part, cells, tokenizer):
    """The shortest cell first, each gets an equal share of the tokens that are left."""
    offsets = [tokenizer.encode(cell, add_special_tokens=False).offsets for cell in cells]
    left = part["max_tokens"] - len(tokenizer.encode(part["prefix"])) - len(cells) + 1
    for done, place in enumerate(sorted(range(len(cells)), key=lambda place: len(offsets[place]))):
        share = max(1, left // (len(cells) - done))
        if len(offsets[place]) > share:
            cells[place] = cells[place][: offsets[place][share - 1][1]]
        left -= min(share, len(offsets[place]))
    return cells


def name_words(part, texts):
    """For each text a bag of the whole, and then one for each sentence that has any word of the vocabulary."""
    number_of = {stem: number for number, stem in enumerate(part["vocabulary"])}
    found, places = [], []
    for row, cells in enumerate(texts):
        sentences = re.split(r"[.!?;]\s+|[\n。]", "\n".join(filter(None, cells)))
        size = -(-len(sentences) // 100)
        passages = [" ".join(sentences[start : start + size]) for start in range(0, len(sentences), size)]

        own = [bag for passage in passages if (bag := {number_of[stem] for stem in stems(passage) & number_of.keys()})]
        found += [set().union(*own), *own]
        places += [2 * row, *[2 * row + 1] * len(own)]

    return {
        "words": np.array([word for bag in found for word in bag], np.int64),
        "word_starts": np.cumsum([0, *map(len, found)])[:-1],
        "word_places": np.array(places, np.int64),
    }


def stems(text):
    text = unicodedata.normalize("NFKC", text).lower()
    words = re.findall(r"[\u0e00-\u0eff\u2e80-\ud7af]|[^\W_\u0e00-\u0eff\u2e80-\ud7af]+", text)
    return {(word.removesuffix("s") if len(word) > 3 else word)[:6] for word in words}


def images(part, rows):
    """A row's features are the mean of its images'."""
    lists = [[cell if isinstance(cell, list) else [cell] for cell in cells if cell is not None] for cells in rows]
    owned = [(row, image) for row, own in enumerate(lists) for cell in own for image in cell]
    found = {
        "pixels": np.stack([pixels(part, image) for _, image in owned] or [pixels(part, Image.new("RGB", (1, 1)))])
    }
    if not part["takes_any_number"]:
        return found

    is_own = np.arange(len(rows))[:, None] == np.array([row for row, _ in owned] or [-1])
    return found | {"image_shares": (is_own / is_own.sum(1, keepdims=True).clip(min=1)).astype(np.float32)}


def pixels(part, image):
    resized = np.asarray(image.resize((part["size"],) * 2, Image.Resampling.BICUBIC))
    resized = resized[..., ::-1] if part.get("bgr") else resized
    return ((resized / 255 - part["mean"]) / part["std"]).transpose(2, 0, 1).astype(np.float32)


def bags(vectors):
    return {
        "indices": np.array([feature for vector in vectors for feature in vector], np.int64),
        "starts": np.cumsum([0, *map(len, vectors)])[:-1],
        "values": np.array([value for vector in vectors for value in vector.values()], np.float32),
    }


def sparse_row(part, features):
    place = {column: number for number, column in enumerate(part["columns"])}
    return {
        place[column]: value * part["scales"][place[column]] for column, value in features.items() if column in place
    }


def ngrams_of_row(part, cells):
    if not part["by_column"]:
        return tf_idf(part, "\n".join(filter(None, cells)))

    vectors = [tf_idf(part, cell) for cell in cells]
    for number in part["long_columns"]:
        vectors[number] = unit_sum([vectors[number], tf_idf(part, cells[number][:200])], [1, 1])
    if len(vectors) == 1:
        return vectors[0]

    blocks = [unit_sum(vectors, [*part["weights"], *[1] * len(cells)][: len(cells)])]
    for block, number in enumerate(part["own_columns"], start=1):
        blocks.append({block * len(part["buckets"]) + feature: value for feature, value in vectors[number].items()})
    return unit_sum(blocks, [1, *part["own_weights"]])


def tf_idf(part, text):
    """Words and word pairs get the length 1 / sqrt(2), and so do runs of characters."""
    text = unicodedata.normalize("NFKC", text if part["reads_all"] else text[:20_000]).lower()
    words = re.findall(r"\w+|[^\w\s]", text)
    pairs = [f"{first} {second}" for first, second in zip(words, words[1:])]
    singles = re.findall(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af]", text) if part["reads_all"] else []

    padded = [f" {word} " for word in text.split()]
    lengths = range(part["runs"][0], part["runs"][1] + 1)
    runs = [word[start : start + n] for word in padded for n in lengths for start in range(len(word) - n + 1)]

    vector = {}
    feature_of = {bucket: feature for feature, bucket in enumerate(part["buckets"])}
    for ngrams, offset in [(words + pairs + singles, 0), (runs, BUCKETS)]:
        counts = Counter(feature_of.get(offset + abs(murmurhash3_32(ngram)) % BUCKETS) for ngram in ngrams)
        counts.pop(None, None)
        weighted = {feature: (1 + np.log(count)) * part["idf"][feature] for feature, count in counts.items()}
        vector |= {feature: value / 2**0.5 for feature, value in unit_sum([weighted], [1]).items()}
    return vector


def unit_sum(vectors, weights):
    total = Counter()
    for vector, weight in zip(vectors, weights):
        total.update({feature: weight * value for feature, value in vector.items()})

    length = np.linalg.norm(list(total.values()))
    return {feature: value / length for feature, value in total.items()}


def table_row(part, row):
    numbers = [name for name in part["columns"] if name not in part["levels"]]
    plain = [scaled(row[name], *scaling) for name, scaling in zip(numbers, part["scaling"])]
    for name, levels in part["levels"].items():
        plain += category(row[name] or "", levels, part["salt"])
    plain += [row[name] is None for name in part["flagged"]]

    views = [np.array(plain, float)]
    if part["ranks"]:
        views.append(views[0].copy())
        for column, (knots, scores) in zip(part["graded"], part["ranks"]):
            views[1][column] = np.interp(views[0][column], knots, scores)

    for view, matrix in zip(views, part["whitening"] or []):
        view[part["graded"]] = view[part["graded"]] @ np.array(matrix)
    return (np.concatenate(views + [plain] * part["keeps_plain"]) - part["centre"]).astype(np.float32)


def category(cell, levels, salt):
    """The levels are digests. A model from before format 3 has no salt, and holds them as they are."""
    key = " ".join(unicodedata.normalize("NFKC", cell).split())
    key = key.casefold() if len(key) > 2 else key
    spellings = [key, key.upper(), key.lower(), key.title()]
    if salt:
        spellings = [hashlib.sha256((salt + spelling).encode()).hexdigest()[:12] for spelling in spellings]
    else:
        levels = [level.casefold() if len(level) > 2 else level for level in levels]

    number = next((levels.index(spelling) for spelling in spellings if spelling in levels), -1)
    is_shared = len(levels) > 1024 and number >= 768
    on = [768 + number % 83, 851 + number % 85, 936 + number % 88] if is_shared else [number]
    return [column in on for column in range(min(len(levels), 1024))]


def scaled(value, median, tail, mean, std):
    if value is None:
        return 0

    compressed = np.arcsinh((value - median) / tail) if tail else value
    standard = np.float32(np.clip((compressed - mean) / std, -1e6, 1e6))
    return standard / np.sqrt(1 + (standard / 4) ** 2)

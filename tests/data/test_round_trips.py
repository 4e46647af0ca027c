"""A random hierarchy and data set, written in every format by other code than ours, read back the same."""

import random
from contextlib import suppress

import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets

from .layouts import STEMS, by_titles, layouts, random_tree

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", range(25))
def test_a_hierarchy_comes_back_at_once_or_once_its_columns_are_named(seed, tmp_path):
    paths = random_tree(seed)
    expected = {(path[-2] if path[1:] else None, path[-1]) for path in paths}
    stated, unstated = layouts(paths, random.Random(seed))

    for name, (text, options) in ({name: (text, {}) for name, text in stated.items()} | unstated).items():
        (tmp_path / name).write_text(text, "utf-8")
        assert by_titles(hr.read_hierarchy(tmp_path / name, **options)) == expected, f"{name}\n{text}"
        with suppress(hr.InputError):
            assert by_titles(hr.read_hierarchy(tmp_path / name)) == expected, f"{name}\n{text}"


@pytest.mark.parametrize("seed", range(8))
def test_data(seed, tmp_path):
    rng = random.Random(seed)
    names = [path[-1] for path in random_tree(seed)]
    uris = {name: f"http://x/{number}" for number, name in enumerate(names)}
    h = hr.Hierarchy(names, aliases={uri: name for name, uri in uris.items()})

    labels = [rng.sample(names, 1 + row % 3) for row in range(12)]
    texts = [f"{rng.choice(STEMS)} number {row}" for row in range(12)]
    frame = pd.DataFrame({"id": range(12), "text": texts, "labels": labels})

    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "lists.csv", index=False)
    frame.explode("labels").to_csv(tmp_path / "long.tsv", sep="\t", index=False)
    frame.assign(labels=frame["labels"].str.join("|")).to_excel(tmp_path / "a.xlsx", index=False)
    frame[["text"]].assign(**{name: [int(name in own) for own in labels] for name in names}).to_csv(
        tmp_path / "marks.csv", index=False
    )
    frame[["id", "text"]].to_csv(tmp_path / "joined.csv", index=False)

    fasttext = (" ".join([*(f"__label__{uris[name]}" for name in own), text]) for text, own in zip(texts, labels))
    annif = (text + "\t" + " ".join(f"<{uris[name]}>" for name in own) for text, own in zip(texts, labels))
    (tmp_path / "a.txt").write_text("\n".join(fasttext), "utf-8")
    (tmp_path / "annif.tsv").write_text("\n".join(annif), "utf-8")

    options = {"marks.csv": {"label_columns": names}, "joined.csv": {"labels": str(tmp_path / "long.tsv")}}
    for file in tmp_path.iterdir():
        rows = hr.read_data(file, hr.ReadOptions(**options.get(file.name, {})))
        found = h.names_of(encode_targets(rows, h, strict=True).closed.toarray())
        assert (list(rows.inputs), list(map(set, found))) == (texts, list(map(set, labels))), file.name

"""A random hierarchy and data set, written in every format by other code than ours, read back the same."""

import csv
import json
import random

import pandas as pd
import pytest
import yaml

import hirom_torch as hr
from hirom_torch.data.targets import encode_targets

from ..data.test_hierarchy_evidence import by_titles

pytestmark = pytest.mark.filterwarnings("ignore")
STEMS = ["Tea", "Men's wear", "Pots & pans", "Café", "緑茶", "Salt, coarse", "X-ray", "no"]


def random_tree(seed):
    """The path to each label, parents first. The first three form a chain."""
    rng = random.Random(seed)
    names = [f"{rng.choice(STEMS)} {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"[: rng.randint(5, 26)]]
    paths = [(names[0],), tuple(names[:2]), tuple(names[:3])]
    for name in names[3:]:
        paths.append((*rng.choice([(), *paths]), name))
    return sorted(paths)


def as_rows(path, rows, delimiter=","):
    with open(path, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)


def nested(paths, above=()):
    return {path[-1]: nested(paths, path) for path in paths if path[:-1] == above}


def write_hierarchies(paths, folder):
    code = {path: ".".join(f"{paths.index(path[:depth]) + 100}" for depth in range(1, len(path) + 1)) for path in paths}
    records = [{"id": code[path], "name": path[-1], "parentId": code.get(path[:-1])} for path in paths]
    edges = [(path[-2] if path[1:] else "", path[-1]) for path in paths]
    depth = max(map(len, paths))

    as_rows(folder / "edges.tsv", edges, "\t")
    as_rows(folder / "edges.csv", [("Child", "Parent"), *(edge[::-1] for edge in edges)])
    as_rows(folder / "codes.csv", [("Code", "Title"), *((code[path], path[-1]) for path in paths)], ";")
    as_rows(folder / "levels.csv", [[f"L{level + 1}" for level in range(depth)], *paths])
    pd.DataFrame(records).to_excel(folder / "table.xlsx", index=False)

    texts = {
        "paths.txt": "\n".join(" > ".join(path) for path in paths),
        "outline.md": "\n".join(f"{'  ' * len(path[1:])}- {path[-1]}" for path in paths),
        "mesh.txt": "\n".join(f"{path[-1]};A{code[path]}" for path in paths),
        "records.json": json.dumps({"version": 1, "categories": records}),
        "nested.json": json.dumps(nested(paths)),
        "nested.yaml": yaml.safe_dump(nested(paths)),
        "terms.obo": "".join(f"[Term]\nid: {r['id']}\nname: {r['name']}\nis_a: {r['parentId']}\n" for r in records),
        "skos.ttl": "@prefix s: <http://www.w3.org/2004/02/skos/core#> .\n"
        + "".join(
            f'<x:{r["id"]}> a s:Concept; s:prefLabel "{r["name"]}"; s:broader <x:{r["parentId"]}> .\n' for r in records
        ),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")


@pytest.mark.parametrize("seed", range(12))
def test_hierarchies(seed, tmp_path):
    paths = random_tree(seed)
    write_hierarchies(paths, tmp_path)
    for file in tmp_path.iterdir():
        assert by_titles(hr.read_hierarchy(file)) == {(path[-2] if path[1:] else None, path[-1]) for path in paths}, (
            file.name
        )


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

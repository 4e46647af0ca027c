"""The benchmark sets, and the figures published for them."""

import zipfile
from typing import NamedTuple

import pandas as pd

import hirom_torch as hr
from hirom_torch.data.datasets import locate

from .common import RUNS, data_folder

# Micro average precision of C-HMCNN (Giunchiglia and Lukasiewicz, 2020), and the HMC-loss of HIROM, CSSA,
# top-down and least H-loss in Bi and Kwok (2012).
PUBLISHED = {
    "cellcycle_FUN": (0.255, [0.089, 0.257, 0.384, 0.097]),
    "church_FUN": (None, [0.092, 0.276, 0.391, 0.099]),
    "derisi_FUN": (0.195, [0.090, 0.266, 0.390, 0.098]),
    "eisen_FUN": (0.306, [0.094, 0.265, 0.373, 0.100]),
    "gasch1_FUN": (0.286, [0.086, 0.242, 0.363, 0.095]),
    "pheno_FUN": (None, [0.104, 0.309, 0.406, 0.105]),
    "seq_FUN": (0.292, [0.084, 0.251, 0.350, 0.091]),
    "cellcycle_GO": (0.413, [0.12, 0.24, 2.26]),
    "derisi_GO": (0.370, [0.12, 0.24, 2.26]),
    "eisen_GO": (0.455, [0.14, 0.24, 2.25]),
    "gasch1_GO": (0.436, [0.12, 0.23, 2.26]),
    "pheno_GO": (None, [0.21, 0.27, 2.18]),
    "seq_GO": (0.446, [0.11, 0.31, 2.27]),
    "Enron": (0.756, [0.146, 0.149, 0.304, 0.158]),
    "ImCLEF07A": (0.956, [0.124, 0.166, 0.217, 0.132]),
    "ImCLEF07D": (0.927, [0.045, 0.088, 0.095, 0.048]),
    "Diatoms": (0.758, []),
    "rcv1": (None, [0.040, 0.064, 0.113, 0.042]),
    "caltech101": (None, [0.051, 0.096, 0.183, 0.057]),
}
TABULAR = list(PUBLISHED)[:-2]
OTHERS = {
    "rcv1": ("train.svm.gz", None, "test.svm.gz", "hierarchy.tsv"),
    "goemotions": ("train.csv.gz", "val.csv.gz", "test.csv.gz", None),
    "hwv": ("train.jsonl.gz", None, "test.jsonl.gz", "hwv.taxonomy"),
    "persuasion": ("train.json", "val.json", "test.json", "hierarchy.tsv"),
}

ONE_CATEGORY = {
    "mwpd": ("hierarchy.tsv", ["name", "category_text", "description"]),
    "esco": ("hierarchy.tsv.gz", None),
}


class Files(NamedTuple):
    train: list
    val: str | None
    test: str
    hierarchy: str | None = None
    text_columns: list | None = None


def files_of(name):
    if name in OTHERS:
        train, *others = (file and str(data_folder() / name / file) for file in OTHERS[name])
        return Files([train], *others[:2], _as_table(others[2]) if name == "hwv" else others[2])
    if name == "caltech101":
        if not (RUNS / name).exists():
            zipfile.ZipFile(data_folder() / name / "images.zip").extractall(RUNS / f"{name}.partial")
            (RUNS / f"{name}.partial").rename(RUNS / name)
        return Files([str(RUNS / name / "train")], None, str(RUNS / name / "test"))
    train, _, (test,) = locate(name)
    return Files(list(map(str, train)), None, str(test))


def _as_table(path):
    """A parent and its children on each line, saved as a table that needs no option."""
    RUNS.mkdir(parents=True, exist_ok=True)
    hierarchy = hr.read_hierarchy(path, "children")
    edges = [(parent, name) for name in hierarchy.names for parent in hierarchy.parents(name) or [""]]
    pd.DataFrame(edges, columns=["parent", "child"]).to_csv(RUNS / "families.csv", index=False)
    return str(RUNS / "families.csv")


def one_category_set(name):
    if name == "german_titles":
        return _german_titles()
    if name not in ONE_CATEGORY:
        return files_of(name)

    hierarchy, text_columns = ONE_CATEGORY[name]
    train, test, hierarchy = (str(data_folder() / name / file) for file in ("train.csv.gz", "test.csv.gz", hierarchy))
    return Files([train], None, test, hierarchy, text_columns)


def _german_titles():
    """Short texts in another language: 8,000 and 3,000 titles of library records that have one class."""
    folder = data_folder() / "tib_sid"
    RUNS.mkdir(parents=True, exist_ok=True)
    paths = []
    for part, rows in [("train", 8_000), ("test", 3_000)]:
        records = pd.read_csv(folder / f"{part}.csv.gz", dtype=str).dropna(subset="bk")
        records = records[(records["lang"] == "de") & ~records["bk"].str.contains("|", regex=False)]
        titles = records.sample(min(rows, len(records)), random_state=0)[["title", "bk"]]

        paths.append(str(RUNS / f"german_titles_{part}.csv"))
        titles.to_csv(paths[-1], header=["text", "labels"], index=False)

    return Files(paths[:1], None, paths[1], str(folder / "bk_hierarchy.tsv.gz"))


def paper_labels(name, hierarchy):
    """For a Gene Ontology set, our reconstruction of the paper's terms: molecular function, without rare ones."""
    if not name.endswith("_GO"):
        return hierarchy
    train = next(file for file in files_of(name).train if ".train." in file)
    counts = hierarchy.encode(hr.read_data(train).labels).sum(0)
    common = [label for label, count in zip(hierarchy.names, counts) if count > 10]
    return hierarchy.subset(label for label in common if "GO0003674" in [label, *hierarchy.ancestors(label)])

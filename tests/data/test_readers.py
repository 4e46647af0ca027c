"""ARFF, LIBSVM and images."""

import gzip

import numpy as np
import pytest
import scipy.sparse
from PIL import Image
from sklearn.datasets import load_svmlight_file

import hirom_torch as hr
from hirom_torch._util import limits
from hirom_torch.data.images import load_image
from hirom_torch.data.targets import encode_targets

from .. import samples

ARFF = """% a comment
@relation test
@attribute 'odd name' NUMERIC
@attribute text real
@attribute text numeric
@attribute kind {'a,b', c}
@attribute note string
@ATTRIBUTE class hierarchical 01/02, 01, 03, 01/02

@data
1, ?, 3, 'a,b', 'it\\'s 5%', 01/02@03 % another
{1 5, 3 c, 4 "x y", 5 01}
"""


def read(tmp_path, text, name="data.arff", **options):
    (tmp_path / name).write_bytes(text.encode())
    return hr.read_data(tmp_path / name, hr.ReadOptions(**options))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_arff(tmp_path, line_end):
    rows = read(tmp_path, ARFF.replace("\n", line_end))
    assert rows.hierarchy.names == ("01", "03", "01/02") and rows.labels == [["01/02", "03"], ["01"]]
    assert list(rows.inputs) == ["odd name", "text", "text.1", "kind", "note"]
    np.testing.assert_array_equal(rows.inputs.iloc[:, :3], [[1, np.nan, 3], [0, 5, 0]])
    assert rows.inputs.iloc[:, 3:].to_numpy().tolist() == [["a,b", "it's 5%"], ["c", "x y"]]


def test_arff_dag_and_wide_sparse_rows(tmp_path):
    header = "".join(f"@attribute a{i} numeric\n" for i in range(3000))
    rows = read(tmp_path, header + "@attribute class hierarchical a/c,root/a,root/b,b/c\n@data\n{7 2.5, 3000 c}\n")
    assert set(rows.hierarchy.edges) == {("a", "c"), ("b", "c")}
    assert scipy.sparse.issparse(rows.inputs) and rows.inputs[0, 7] == rows.inputs.sum() == 2.5


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("1, ?, 3,", "1, 3,", "line 11: expected 6 values"),
        ("1, ?, 3,", "1, x, 3,", "line 11: 'x' in the column 'text' is not a number"),
        ("3 c,", "3 d,", "line 12: 'd' is not among the values of 'kind'"),
        ("{1 5", "{9 5", "line 12: expected an attribute number"),
        ("01}", "01", "line 12: a sparse row must end"),
        ("5%'", "5", "line 11: a quotation mark"),
        ("NUMERIC", "matrix", "line 3: .*unknown type"),
        ("@data", "", "line 11: expected @RELATION"),
        ("hierarchical 01/02, 01, 03, 01/02", "hierarchical root/a,a/b,b/a", "line 8: .*cycle"),
    ],
)
def test_malformed_arff(tmp_path, old, new, message):
    with pytest.raises(hr.InputError, match=f"data.arff, {message}"):
        read(tmp_path, ARFF.replace(old, new))


@pytest.mark.slow
def test_every_benchmark_file_loads(real_data):
    sizes = {"eisen_FUN": 461, "eisen_GO": 3573, "cellcycle_FUN": 499, "cellcycle_GO": 4125}
    files = sorted((real_data / "clus").glob("*.arff.gz"))
    assert len(files) >= 47
    for path in files:
        rows, lines = hr.read_data(path), gzip.decompress(path.read_bytes()).decode().splitlines()
        assert len(rows) == sum(bool(line.strip()) and line[0] not in "@%" for line in lines)
        assert len(rows.hierarchy) == sizes.get(path.name.split(".")[0], len(rows.hierarchy))
        assert encode_targets(rows, rows.hierarchy, strict=True).closed.sum(1).min() > 0


def test_libsvm_matches_scikit_learn(tmp_path):
    path = samples.write_libsvm(tmp_path)
    rows, (X, y) = hr.read_data(path), load_svmlight_file(path, multilabel=True)
    assert (rows.inputs != X).nnz == 0
    assert rows.labels == [[samples.PATHS[int(label)] for label in labels] for labels in y]


def test_libsvm_from_zero_and_without_labels(tmp_path):
    rows = read(tmp_path, "# note\n1, 2 0:3 2:1\n\n 1:5 # none\n", "data.svm")
    assert rows.labels == [["1", "2"], []] and rows.inputs.toarray().tolist() == [[3, 0, 1], [0, 5, 0]]


@pytest.mark.parametrize(
    "line, message",
    [("0 1:x", "feature:value"), ("5 1:1", "from 0 to 1"), ("0 1:nan", "finite"), ("0 9999999999:1", "limit")],
)
def test_malformed_libsvm(tmp_path, line, message):
    with pytest.raises(hr.InputError, match=f"line 2: .*{message}"):
        read(tmp_path, f"0 1:1\n{line}\n", "data.svm", label_names=["a", "b"])


def test_image_modes_and_rotation(tmp_path):
    red = Image.new("RGB", (4, 2), "red")
    exif = Image.Exif()
    exif[0x0112] = 6
    for image, options, size, colour in [
        (red.convert("P"), {}, (4, 2), (255, 0, 0)),
        (Image.new("L", (4, 2), 100), {}, (4, 2), (100, 100, 100)),
        (Image.new("I;16", (4, 2), 25_700), {}, (4, 2), (100, 100, 100)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), {}, (4, 2), (255, 255, 255)),
        (red, {"exif": exif}, (2, 4), (255, 0, 0)),
    ]:
        image.save(tmp_path / "a.png", **options)
        loaded = load_image(tmp_path / "a.png", 32)
        assert (loaded.size, loaded.getpixel((0, 0))) == (size, colour)


def test_image_folders(tmp_path, monkeypatch):
    folder = samples.write_images(tmp_path / "photos", each=1)
    for stray in ("blue/._0.png", "blue/Thumbs.db"):
        (folder / stray).write_text("not an image")
    rows = hr.read_data(folder)
    assert rows.labels == [["blue"], ["warm > red"], ["warm > yellow"]] and rows.ids[1] == "warm/red/0.png"
    (tmp_path / "list.csv").write_text("image,labels\nphotos\\blue\\0.png,cold\n")
    assert list(hr.read_data(tmp_path / "list.csv").inputs) == [str(folder / "blue/0.png")]
    (folder / "blue/bad.JPG").write_text("not an image")
    with pytest.raises(hr.InputError, match="bad.JPG.*skip_unreadable"):
        hr.read_data(folder)
    (folder / "blue/cut.png").write_bytes((folder / "blue/0.png").read_bytes()[:200])
    with pytest.warns(hr.InputWarning, match="skipped 2.*bad.JPG.*cut.png"):
        assert hr.read_data(folder, hr.ReadOptions(skip_unreadable=True)).ids == rows.ids
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    with pytest.raises(hr.InputError, match="above the limit"):
        hr.read_data(folder)

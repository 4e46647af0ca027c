"""An option that only some formats take is applied or refused."""

import numpy as np
import pandas as pd
import pytest

import hirom_torch as hr
from hirom_torch.inputs.reading.training_rows import read_training_rows

from .. import samples
from ..samples import hirom
from .test_hierarchy_files import OBO
from .test_readers import ARFF
from .test_refusals import written

CSV = "text,labels\ngreen tea,Tea\nwood saw,Saws"


@pytest.mark.parametrize(
    "name, text, options",
    [
        ("a.csv", CSV, {"sheet": "Jan"}),
        ("a.csv", CSV, {"first_feature": 0}),
        ("a.jsonl", '{"text": "tea", "labels": "Tea"}', {"delimiter": ";"}),
        ("a.jsonl", '{"text": "tea", "labels": "Tea"}', {"quotes": False}),
        ("a.arff", ARFF, {"weight_column": "text"}),
        ("a.arff", ARFF, {"feature_columns": "kind"}),
        ("a.svm", "0 1:1\n1 2:1", {"id_column": "id"}),
    ],
)
def test_an_option_of_another_format_is_refused(tmp_path, name, text, options):
    path = written(tmp_path, text, name)
    assert len(hr.read_data(path))

    for read in (lambda: hr.read_data(path, hr.ReadOptions(**options)), lambda: hr.fit(path, **options)):
        with pytest.raises(hr.InputError, match=f"{name} is read as .*{next(iter(options))} applies only to"):
            read()


def test_an_option_serves_whichever_file_takes_it(tmp_path):
    train, book = written(tmp_path, CSV), tmp_path / "b.xlsx"
    with pd.ExcelWriter(book) as writer:
        for sheet in ("Jan", "Feb"):
            pd.DataFrame({"text": [sheet], "labels": ["Tea"]}).to_excel(writer, sheet_name=sheet, index=False)

    assert list(read_training_rows(str(train), str(book), sheet="Feb").val.inputs) == ["Feb"]
    assert list(hr.read_data([train, book], hr.ReadOptions(sheet="Feb")).inputs)[-1] == "Feb"


def test_a_models_columns_do_not_stand_in_the_way_of_a_folder(tmp_path):
    folder = samples.write_images(tmp_path / "photos", each=1)
    listed = written(tmp_path, "file,kind\nphotos/blue/0.png,blue")
    options = hr.ReadOptions(image_column="file", label_column="kind")

    assert len(hr.read_data(folder, schema=hr.read_data(listed, options).schema)) == 3
    with pytest.raises(hr.InputError, match="photos is read as images"):
        hr.read_data(folder, options)


@pytest.mark.parametrize(
    "name, text, options",
    [
        ("a.csv", "parent,child\nHome,Pans", {"sheet": "Jan"}),
        ("a.csv", "parent,child\nHome,Pans", {"language": "de"}),
        ("a.csv", "parent,child\nHome,Pans", {"namespace": "a"}),
        ("a.csv", "parent,child\nHome,Pans", {"path_names": True}),
        ("a.obo", OBO, {"id_column": "name"}),
    ],
)
def test_a_hierarchy_refuses_an_option_of_another_format(tmp_path, name, text, options):
    with pytest.raises(hr.InputError, match=f"{next(iter(options))} applies only to"):
        hr.read_hierarchy(written(tmp_path, text, name), **options)


def test_a_column_to_ignore_must_exist_in_a_dataframe_too():
    with pytest.raises(hr.InputError, match="no column 'shopp'"):
        hr.make_rows(samples.table(10), options=hr.ReadOptions(ignore_columns="shopp"))


def test_a_file_that_is_no_text_is_not_taken_for_badly_encoded_text(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, 2)))
    with pytest.raises(hr.InputError, match="cannot tell how to read .*a.npy: save it as one of csv"):
        hr.read_data(tmp_path / "a.npy")

    (tmp_path / "a.train").write_text("__label__a green tea", "utf-16")
    with pytest.raises(hr.InputError, match="set encoding"):
        hr.read_data(tmp_path / "a.train")
    assert hr.read_data(tmp_path / "a.train", hr.ReadOptions(encoding="utf-16")).labels == [["a"]]


def test_inspect_takes_the_columns_for_the_data_beside_a_hierarchy(tmp_path):
    hierarchy = written(tmp_path, "parent,child\nHome,Pans\nHome,Saws", "h.csv")
    data = written(tmp_path, "title,kind\nwood saw,Saws")
    assert hirom("inspect", hierarchy, data, "--label_column", "kind", "--json").json()["unseen_labels"] == ["Pans"]

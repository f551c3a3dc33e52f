"""How the cells of a label column become classes, flags or numbers."""

import json

import numpy as np
import pytest
from support.annotated import advice, save_images, write
from support.common import module, no_warning, noise, save_image

from lightning_lazydata.errors import LazyDataError, SourceError
from lightning_lazydata.sources.containers.arrays import Arrays
from lightning_lazydata.sources.labels.parse import typed_labels
from lightning_lazydata.sources.table.source import Table


def labels_of(root, name, content, **options):
    for image in "ab":
        save_image(root / f"{image}.png", noise(0, 6, 8))
    index = Table(write(root / name, content), **options).scan()
    return index.columns["label"].tolist(), index.classes


@pytest.mark.parametrize("options", [{"image": "path"}, {"features": ["x"]}], ids=["images", "features"])
def test_blank_and_uncertain_flags_are_counted_and_can_be_filled(tmp_path, options):
    rows = "path,x,a,b,split\n0.png,1,1.0,,train\n1.png,2,-1,0,train\n2.png,3,,,train\n3.png,4,,,test\n"
    path = write(save_images(tmp_path, "0.png") / "t.csv", rows)
    options = {**options, "label": ["a", "b"], "split": "split"}
    with pytest.raises(SourceError, match="1 blank cell and -1 in 1 cell") as caught:
        Table(path, **options).scan()
    assert Table(path, **options, **advice(caught.value, "flag_values")).scan().classes == ["a", "b"]
    assert np.isnan(Table(path, **options, flag_values={"blank": None, -1: 0}).scan().columns["label"][0, 1])
    with no_warning():
        index = Table(path, **options, flag_values={"blank": 0, -1: 1}).scan()
        assert Table(path, **options, label_type="regression").scan().classes == []
    np.testing.assert_array_equal(index.columns["label"], [[1, 0], [1, 0], [0, 0], [np.nan] * 2])


def test_an_empty_label_column_is_refused(tmp_path):
    with pytest.raises(SourceError, match="the column y is empty in every row"):
        Table(write(tmp_path / "t.csv", "x,y\n1,\n2,NA\n"), features=["x"], label="y").scan()


def test_a_val_split_without_labels_is_refused(tmp_path):
    root = save_images(tmp_path / "d", "train/a/0.png", "train/b/0.png", "val/0.png")
    table = write(root / "t.csv", "p,y,s\ntrain/a/0.png,a,train\nval/0.png,,val")
    by_split = {"train": root / "train", "val": root / "val"}
    for source in (root, by_split, Table(table, image="p", label="y", split="s")):
        with pytest.raises(SourceError, match="val has no labels, though train has"):
            module(source).keys()
        assert "a" in module(source, accept="unlabelled_val").classes


@pytest.mark.parametrize("rows", [[[0, 1, 0], [1, 0, 1]], [[0, 1], [1, 0]]])
def test_a_row_of_zeros_and_ones_is_a_flag_for_each_class(tmp_path, rows):
    pairs, names = list(zip(["a.png", "b.png"], rows, strict=True)), ["x", "y", "z"][: len(rows[0])]
    records = "\n".join(json.dumps({"id": path, "y": row}) for path, row in pairs)
    assert labels_of(tmp_path, "t.jsonl", records, image="id", label="y", classes=names) == (rows, names)
    lines = "\n".join(" ".join([path, *map(str, row)]) for path, row in pairs)
    assert labels_of(tmp_path, "t.txt", lines, label_separator=" ") == (rows, ["0", "1", "2"][: len(names)])


def test_lists_of_the_ids_0_and_1_stay_classes_and_uneven_flags_are_refused(tmp_path):
    assert labels_of(tmp_path, "t.txt", "a.png 1\nb.png 0 1", label_separator=" ")[0] == [[0, 1], [1, 1]]
    with pytest.raises(LazyDataError, match=r"row 2.*each of the 3 classes"):
        labels_of(tmp_path, "t.txt", "a.png 1 0 0\nb.png 0 1", label_separator=" ")


def test_lists_as_pandas_writes_them_give_their_names(tmp_path):
    content = "id,y\na,\"['haze', 'road']\"\nb,['road']\n"
    found = labels_of(tmp_path, "t.csv", content, image="id", label="y", label_separator=",")
    assert found == ([[1, 1], [0, 1]], ["haze", "road"])


def test_labels_of_minus_one_and_one_are_refused_with_advice_that_works():
    arrays = {"features": np.eye(3), "label": np.array([1, -1, 1])}
    with pytest.raises(SourceError, match=r"classes=\[-1, 1\]"):
        Arrays(**arrays).scan()
    assert Arrays(**arrays, classes=[-1, 1]).scan().columns["label"].tolist() == [1, 0, 1]
    assert Arrays(**arrays, classes={-1: "no", 1: "yes"}).scan().columns["label"].tolist() == [1, 0, 1]
    assert Arrays(**arrays, classes=["no", "yes"]).scan().columns["label"].tolist() == [1, -1, 1]


@pytest.mark.parametrize("form", [{"name": "table", "text": "text", "label": "label"}, {"name": "lines"}])
def test_many_whole_numbers_are_classes_only_if_they_count_up(tmp_path, form):
    def source(numbers):
        rows = "".join(f"{number}\ta text\n" for number in numbers)
        return form | {"root": write(tmp_path / f"{numbers}.tsv", f"label\ttext\n{rows}")}

    for ages in (range(18, 29), range(0, 44, 4)):
        with pytest.raises(SourceError, match=r"11 numbers.*label_type to class or regression"):
            module(source(ages)).keys()
        assert module(source(ages) | {"label_type": "class"}).num_classes == 11
    assert module(source(range(18, 28))).num_classes == 10
    assert module({"train": source(range(1, 31)), "val": source(range(2, 30, 2))}).num_classes == 30


def test_ages_in_the_names_of_folders_or_files_are_refused_with_advice_that_works(tmp_path):
    root = save_images(tmp_path / "d", *(f"{age}/{age}_1.png" for age in range(5, 16)))
    for source in ({"root": root}, {"root": root, "label": r"(\d+)_"}):
        with pytest.raises(SourceError, match="11 numbers") as caught:
            module(source).keys()
        assert module(source | advice(caught.value, "classes")).num_classes == 11
    assert module(save_images(root, *(f"{number}/0.png" for number in range(1, 5)))).num_classes == 15


@pytest.mark.parametrize("names", [range(2005, 2020), range(7, 9000, 600)])
def test_folders_that_are_named_by_years_or_ids_are_classes(tmp_path, names):
    assert module(save_images(tmp_path / "d", *(f"{name}/0.png" for name in names))).classes == sorted(map(str, names))


@pytest.mark.parametrize("cells", [["1", "#DIV/0!"], ["cat", "#N/A"]])
def test_a_spreadsheets_error_is_no_class(tmp_path, cells):
    content, options = "id,y\na,{}\nb,{}\n".format(*cells), {"image": "id", "label": "y"}
    with pytest.raises(SourceError, match=r"row 3: y is '#.*spreadsheet's error"):
        labels_of(tmp_path, "t.csv", content, **options)
    assert labels_of(tmp_path, "t.csv", content, **options, classes=cells) == ([0, 1], cells)


def test_the_kind_of_text_labels_does_not_depend_on_the_order_of_a_set():
    for number in range(1, 30):
        assert typed_labels([f"0{number}", f"{number}.5"]).tolist() == [f"0{number}", f"{number}.5"]
        assert typed_labels([f"+{number}", f"{number}.5"]).tolist() == [number, number + 0.5]

"""The `classes` option, and class names that may be spellings of one."""

import numpy as np
import pytest
from support import annotated
from support.annotated import advice, by_key, save_images, whole, write
from support.common import module, no_warning

from lightning_lazydata.errors import ConfigError, SourceError
from lightning_lazydata.sources import Arrays, ImageFolder, Lines, Table


def test_classes_spelt_alike_are_refused_until_they_are_merged_or_kept_apart(tmp_path):
    names = ["cat", "CAT", "cat.", "dog"]
    save_images(tmp_path / "d", *(f"{name}/0.png" for name in names))
    table = write(tmp_path / "t.csv", "x,y\n" + "".join(f"1,{name}\n" for name in names))
    lines = write(tmp_path / "t.tsv", "".join(f"{name}\ttext\n" for name in names))
    sources = [{"name": "table", "root": table, "features": ["x"], "label": "y"}, {"name": "lines", "root": lines}]
    for source in ({"root": tmp_path / "d"}, *sources):
        with pytest.raises(SourceError, match=r"'CAT' and 'cat' and 'cat\.' may be") as caught:
            module(source, pipeline=None).keys()
        assert module(source | {"classes": {"*": "*"}}, pipeline=None).classes == sorted(names)
        with no_warning():
            dm = whole(source | advice(caught.value, "classes"))
        assert (dm.classes, sorted(dm.labels("train"))) == (["cat", "dog"], [0, 0, 0, 1])


@pytest.mark.parametrize(
    "names", [["cat", "ｃａｔ"], ["ＣＡＴ", "cat"], ["A", "Ａ"], ["cat", "cat\u200b"], ["cat", "\x1b[1;31mcat\x1b[0m"]]
)
def test_full_width_letters_and_unseen_characters_are_another_spelling(names):
    parts = [Arrays(features=np.ones((1, 1)), label=[name]) for name in names]
    for source in (Arrays(features=np.eye(2), label=names), parts):
        with pytest.raises(SourceError, match="spellings of one class"):
            module(source).keys()
    assert Arrays(features=np.eye(4), label=["a", "A", ".", ","]).scan().classes == [",", ".", "A", "a"]


def test_classes_may_be_a_file_of_names(tmp_path, photos):
    with pytest.raises(ConfigError, match=r"n\.txt is empty"):
        module({"root": photos, "classes": write(tmp_path / "n.txt", "\n")})
    assert (
        module({"root": photos, "classes": write(tmp_path / "n.txt", "\ufefffox\r\ndog\n\ncat\n")}).classes[0] == "fox"
    )


def test_a_mapping_merges_renames_and_selects_classes(tmp_path, photos):
    classes = {"fox": "wild", "cat": "tame", "dog": "tame"}
    assert np.bincount(ImageFolder(photos, classes=classes).scan().columns["label"]).tolist() == [20, 40]
    index = ImageFolder(photos, classes={"dog": "*", "*": None}).scan()
    assert index.classes == ["dog"] and {key[:3] for key in index.keys} == {"dog"}
    with pytest.raises(SourceError, match=r"'cat', 'dog', which the mapping.*'\*': null"):
        ImageFolder(photos, classes={"fox": "wild"}).scan()
    with pytest.raises(SourceError, match=r"no class 'fax'.*Did you mean 'fox'"):
        ImageFolder(photos, classes={"fax": None, "*": "*"}).scan()
    index = Arrays(features=np.ones((3, 1)), label=[2, 1, 5], classes={5: "a", 1: None, 2: "b"}).scan()
    assert (list(index.keys), index.columns["label"].tolist()) == (["0", "2"], [1, 0])
    dm = whole(Lines(write(tmp_path / "t.tsv", "a\tx\nb\ty\nc\tz\n"), classes={"b": None, "*": "*"}))
    assert [(sample["text"], sample["label"]) for sample in by_key(dm).values()] == [("x", 0), ("z", 1)]


def test_a_mapping_merges_tags_and_a_name_that_only_val_has(tmp_path):
    path = write(tmp_path / "t.csv", "x,y,s\n1,a b,train\n2,c,train\n3,B,val\n")
    classes = {"B": "b", "c": None, "*": "*"}
    index = Table(path, features=["x"], label="y", label_separator=" ", split="s", classes=classes).scan()
    assert (index.classes, index.columns["label"].tolist()) == (["b", "a"], [[1, 1], [0, 0], [1, 0]])


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_a_mapping_merges_and_drops_boxes(tmp_path, kind):
    source = getattr(annotated, f"write_{kind}")(tmp_path / "d", 6)
    before = by_key(whole(source, storage="memmap"))
    dm = whole({**source, "classes": {"dog": None, "*": "animal"}}, storage="memmap")
    assert dm.classes == ["background", "animal"]
    for key, sample in by_key(dm).items():
        assert sample["boxes"].tolist() == before[key]["boxes"][before[key]["labels"] != 2].tolist()
        assert set(sample["labels"].tolist()) <= {1}

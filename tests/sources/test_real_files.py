"""Real files of every source, as other tools wrote them, are read rightly or get a message that gives the setting."""

import pytest
from support.annotated import by_key, whole
from support.common import module

from lightning_lazydata.errors import LazyDataWarning, SourceError
from lightning_lazydata.sources import Coco, Segmentation, Table, WebDataset, Yolo


def test_real_inputs(real_data):
    root = real_data / "as-written"
    assert len(WebDataset(root / "dotted-tar").scan()) == 5
    assert [sample["boxes"].tolist() for sample in by_key(whole(Yolo(root / "yolo-moved"))).values()] == [
        [[10, 5, 30, 15]]
    ] * 3
    assert len(whole(Table(root / "spellings/float-ids.csv", image="{id}.png", label="animal")).keys()) == 4
    assert len(module(real_data / "flowers", split={"val": str(root / "list-with-labels.txt")}).keys("val")) == 3
    with pytest.raises(SourceError, match="soft edges"):
        Segmentation(root / "soft-masks", mask_values={255: 1}).scan()
    for source, message in [
        (Coco(root / "parent-category"), r"'parts' has no boxes.*classes=\['nut', 'bolt'\]"),
        (Table(root / "blank-flags/train.csv", image="path", label=["a", "b", "c"]), "5 blank cells"),
        (Table(root / "spellings/labels.csv", image="{id}.png", label="animal"), "spellings of one class"),
        (root / "flat-val", "val has no labels"),
    ]:
        with pytest.warns(LazyDataWarning, match=message):
            assert module(source).classes

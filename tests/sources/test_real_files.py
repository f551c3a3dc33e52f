"""Real files of every source, as other tools wrote them, are read rightly or get a message that gives the setting."""

import pytest
from support.annotated import by_key, logged, whole
from support.common import module, no_warning

from lightning_lazydata.errors import SourceError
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
    with logged(r"'parts' has no boxes.*classes=\['nut', 'bolt'\]"):
        assert module(Coco(root / "parent-category")).classes[1] == "parts"
    for source, message in [
        (Table(root / "blank-flags/train.csv", image="path", label=["a", "b", "c"]), "5 blank cells"),
        (Table(root / "spellings/labels.csv", image="{id}.png", label="animal"), "spellings of one class"),
        (root / "flat-val", "val has no labels"),
    ]:
        with pytest.raises(SourceError, match=message):
            module(source).keys()


@pytest.mark.parametrize(
    ("root", "options"),
    [
        ("flowers", {}),
        ("exif", {}),
        ("pngsuite", {}),
        ("camvid", {"name": "segmentation", "images": "{split}", "masks": "{split}annot"}),
        ("coco", {"name": "coco"}),
        ("coco", {"name": "coco", "masks": True}),
        ("coco", {"name": "coco", "annotations": "annotations/person_keypoints_{split}.json"}),
        ("blood-cells-voc", {"name": "voc"}),
        ("yolo", {"name": "yolo"}),
        ("containers/test_catvnoncat.h5", {"name": "arrays", "image": "test_set_x", "label": "test_set_y"}),
        ("containers/sample.tgz", {"name": "webdataset"}),
        ("containers/words.lmdb", {"name": "lmdb", "image": "image-{index:09d}", "label": "label-{index:09d}"}),
        ("text/SMSSpamCollection", {"name": "lines"}),
        ("tables/penguins.csv", {"name": "table", "features": ["island", "sex", "body_mass_g"], "label": "species"}),
    ],
)
def test_ordinary_real_data_needs_no_setting_and_gets_no_warning(real_data, root, options):
    with no_warning():
        assert len(module({"root": real_data / root, **options}).keys("train"))

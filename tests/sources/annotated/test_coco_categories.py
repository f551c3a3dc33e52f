"""COCO categories that have no boxes."""

import json

from support.annotated import advice, logged, whole, write, write_coco
from support.common import no_warning

from lightning_lazydata.sources import Coco, Lines


def test_a_coco_category_with_no_boxes_is_named_and_nan_in_unused_fields_is_read(tmp_path):
    write_coco(tmp_path, 6)
    content = json.loads((path := tmp_path / "annotations.json").read_text())
    content["categories"] = [{"id": 0, "name": 'a", NaN, b'}, *content["categories"]]
    content["annotations"][0] |= {"area": float("nan"), "score": [-float("inf"), -1]}
    write(path, json.dumps(content))
    with logged("NaN, b' has no boxes") as caught:
        assert Coco(tmp_path).scan().classes[1:3] == ['a", NaN, b', "cat"]
    with no_warning():
        assert Coco(tmp_path, **advice(caught[0], "classes")).scan().classes[1] == "cat"
    lines = write(tmp_path / "a.jsonl", '{"text": "NaN", "score": NaN}\n')
    assert whole(Lines(lines)).dataset("train")[0]["text"] == "NaN"


def test_a_part_of_a_larger_coco_set_keeps_its_labels_without_a_warning(tmp_path):
    write_coco(tmp_path, 6)
    content = json.loads((path := tmp_path / "annotations.json").read_text())
    content["categories"] += [{"id": number, "name": f"class {number}"} for number in range(1000, 1005)]
    content["annotations"][-1]["category_id"] = 1004
    write(path, json.dumps(content))
    with no_warning():
        assert Coco(tmp_path).scan().classes[-2:] == ["class 1003", "class 1004"]

"""What training makes of COCO's crowds, and of its keypoints' names and edges."""

import json

import albumentations as A
import numpy as np
import pytest
import torch
from support.annotated import whole, write_coco, write_voc
from support.common import noise, save_image
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline


def marks(dm, stage):
    return [mark for batch in dm.dataloader("train", stage) for own in batch["iscrowd"] for mark in own.tolist()]


@pytest.mark.parametrize("steps", [[], [A.Mosaic(target_size=(64, 64), cell_shape=(64, 64), p=1)]])
def test_crowds_are_dropped_in_the_train_stage_only_and_difficult_objects_stay(steps, tmp_path):
    coco, voc = write_coco(tmp_path / "coco", 6), write_voc(tmp_path / "voc", 6)
    file = tmp_path / "coco/annotations.json"
    file.write_text(file.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 4))
    for file in (tmp_path / "voc").rglob("*.xml"):
        file.write_text(file.read_text().replace("<bndbox>", "<difficult>1</difficult><bndbox>"))
    dm = whole(coco, pipeline=Pipeline(train=steps))
    assert set(marks(dm, "train")) == {0} and sorted(marks(dm, "eval")) == [0, 0, 1, 1, 1, 1]
    assert marks(whole(voc), "train") == [1] * 6
    assert sorted(marks(whole([coco, voc], accept="copies"), "train")) == [0, 0, *[1] * 6]


class WithAreas(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, number):
        boxes, areas = torch.tensor([[30.0, 30, 40, 38], [1, 1, 10, 10]]), torch.tensor([50, 60])
        count = 2 * bool(number)
        return noise(number), {"boxes": boxes[:count], "labels": torch.tensor([1, 2])[:count], "area": areas[:count]}


@pytest.mark.parametrize("step", [A.Crop(0, 0, 20, 20), A.Mosaic(target_size=(64, 64), cell_shape=(40, 40), p=1)])
def test_a_datasets_own_areas_stay_with_their_boxes(step):
    dm = whole(WithAreas(), pipeline=Pipeline(fixed=[A.Resize(60, 72)], train=[step]))
    for stage in ("train", "eval"):
        batch = next(iter(dm.dataloader("train", stage)))
        assert len(areas := torch.cat(batch["area"])) and torch.equal(areas, 40.0 + 10 * torch.cat(batch["labels"]))


def poses(root, points, *skeletons):
    save_image(root / "a.png", noise(0, 47, 64))
    annotation = {"image_id": 1, "category_id": 0, "bbox": [0, 0, 64, 47], "keypoints": np.ravel(points).tolist()}
    categories = [{"id": at, "name": f"newt{at}", "keypoints": names} for at, names in enumerate(skeletons)]
    images = [{"id": 1, "file_name": "a.png", "width": 64, "height": 47}]
    (root / "annotations.json").write_text(
        json.dumps({"images": images, "annotations": [annotation], "categories": categories})
    )
    return {"name": "coco", "root": root}


def points_after(source, steps, **arguments):
    dm = whole(source, pipeline=Pipeline(train=steps), storage="memmap", **arguments)
    return next(iter(dm.train_dataloader()))["keypoints"][0][0].numpy()


FACE, POINTS = ["nose", "left_eye", "right_eye"], [[30, 20, 2], [40, 10, 2], [20, 11, 1]]


def test_a_flip_swaps_the_sources_left_and_right_unless_other_pairs_are_given(tmp_path):
    source, flip = poses(tmp_path, POINTS, FACE), [A.HorizontalFlip(p=1)]
    assert points_after(source, flip).tolist() == [[33, 20, 2], [43, 11, 1], [23, 10, 2]]
    assert points_after(source, flip, flip_pairs=[]).tolist() == [[33, 20, 2], [23, 10, 2], [43, 11, 1]]


def test_skeletons_that_disagree_are_refused_only_for_a_flip(tmp_path):
    source = poses(tmp_path, POINTS, FACE, FACE[::-1])
    assert points_after(source, []).tolist() == POINTS
    with pytest.raises(LazyDataError, match="at different positions"):
        points_after(source, [A.HorizontalFlip()])


@pytest.mark.parametrize("libraries_only", ["0", "1"])
def test_a_point_on_the_far_edge_stays_until_it_is_cut_off(libraries_only, tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    source = poses(tmp_path, [[64, 30, 2], [9, 47, 2], [64, 47, 2]], ["a", "b", "c"])
    flips = [A.HorizontalFlip(p=1), A.VerticalFlip(p=1), A.Transpose(p=1)]
    for steps in (
        [A.LongestMaxSize(640)],
        [A.LongestMaxSize(82)],
        flips,
        [v2.RandomHorizontalFlip(1)],
        [v2.Resize(99)],
    ):
        assert points_after(source, steps)[:, 2].tolist() == [2, 2, 2], steps
    assert points_after(source, [A.Crop(0, 0, 63, 47)])[:, 2].tolist() == [0, 2, 0]

"""Each scene has a red, a green and a blue rectangle, so the pixels alone tell where an annotation belongs."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.pipelines import CLASSES, scene, serve
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import StepError

FIXED = [
    A.Resize(96, 100, mask_interpolation=cv2.INTER_CUBIC),
    A.SmallestMaxSize(60, area_for_downscale="image_mask"),
    A.PadIfNeeded(90, 90),
    A.Transpose(p=1),
    v2.Resize((80, 90)),
    v2.Pad((3, 5, 7, 9)),
]
TRAIN = [
    A.HorizontalFlip(),
    A.D4(),
    A.RandomRotate90(),
    A.RandomCrop(44, 44, pad_if_needed=True),
    A.RandomResizedCrop((64, 64), scale=(0.4, 1), mask_interpolation=cv2.INTER_LINEAR),
    A.Affine(scale=(0.9, 1.2), translate_percent=(-0.3, 0.3), p=1),
    A.OneOf([A.VerticalFlip(), A.Sequential([A.Pad(6), A.RandomCrop(50, 50)])], p=1),
    A.RandomSizedBBoxSafeCrop(64, 64),
    A.RandomGamma(),
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.RandomCrop(44, pad_if_needed=True),
    v2.RandomResizedCrop(64, scale=(0.4, 1)),
    v2.RandomAffine(0, translate=(0.3, 0.3), scale=(0.9, 1.2)),
    v2.Compose([v2.ToImage(), v2.RandomZoomOut(side_range=(1, 1.4))]),
    T.ColorJitter(brightness=0.1),
]


def items(samples, epochs=1, **stages):
    dm = serve(samples, Pipeline(**stages, normalize=None), storage="memmap", as_dict=True)
    dataset = dm.dataset("train")
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        yield from ({name: np.asarray(value) for name, value in item.items()} for item in dataset)


def grown(region, pixels):
    return cv2.dilate(region.astype(np.uint8), np.ones((2 * pixels + 1,) * 2, np.uint8)).astype(bool)


def assert_on_objects(item, tight=True, slack=3):
    regions = item["image"] > 110
    assert item["mask"].dtype == np.int64
    assert set(np.unique(item["mask"])) <= {0, *CLASSES}
    assert item["iscrowd"].tolist() == [label == 2 for label in item["labels"]]
    for label, region in enumerate(regions, 1):
        marked = item["mask"] == CLASSES[label - 1]
        if label not in item["labels"]:
            assert grown(~region, slack).all(), "an object in view lost its box"
        assert grown(marked, slack)[~grown(~region, slack)].all()
        assert grown(region, slack)[~grown(~marked, slack)].all()
    for label, box, points in zip(item["labels"], item["boxes"], item["keypoints"], strict=True):
        region = regions[label - 1]
        assert (box[2:] > box[:2]).all() and box.min() >= 0 and (box[2:] <= region.shape[::-1]).all()
        if region.any():
            x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
            margins = (box - [x, y, x + width, y + height]) * [-1, -1, 1, 1]
            assert margins.min() >= -slack and (margins.max() <= slack or not tight)
        elif tight:
            assert (box[2:] - box[:2]).min() <= slack
        for (x, y, visibility), given in zip(points, (2, 1, 0), strict=True):
            assert visibility in (0, given)
            assert grown(region, 1)[int(y), int(x)] if visibility else x == y == 0


@pytest.mark.slow
def test_annotations_sit_on_their_objects_after_any_steps():
    boxes = points = count = 0
    for seed in range(len(TRAIN) * 2):
        rng = np.random.default_rng(seed)
        train = [TRAIN[seed % len(TRAIN)], TRAIN[rng.integers(len(TRAIN))]]
        for item in items([scene([seed, i]) for i in range(4)], 2, fixed=[FIXED[seed % len(FIXED)]], train=train):
            assert_on_objects(item)
            count, boxes = count + 1, boxes + len(item["boxes"])
            points += np.count_nonzero(item["keypoints"][..., 2])
    # Crops did drop some, and most came through.
    assert 2 * count < boxes < 3 * count
    assert boxes < points < 2 * boxes


@pytest.mark.parametrize(
    "step",
    [
        A.Rotate(p=1),
        A.SafeRotate(p=1),
        A.Affine(shear=(-15, 15), p=1),
        A.Perspective(p=1),
        v2.RandomRotation(60),
        v2.RandomRotation(60, expand=True),
        v2.RandomPerspective(0.3, p=1),
    ],
    ids=lambda step: type(step).__name__,
)
def test_boxes_enclose_their_objects_after_a_warp(step):
    for item in items([scene(seed) for seed in range(8)], train=[step]):
        assert_on_objects(item, tight=False)


@pytest.mark.parametrize(
    "step",
    [
        A.PadIfNeeded(150, 170, border_mode=cv2.BORDER_REFLECT_101),
        A.Affine(scale=0.5, border_mode=cv2.BORDER_REFLECT, p=1),
    ],
)
def test_each_reflected_copy_of_an_object_has_its_own_points(step):
    for item in items([scene(seed) for seed in range(3)], train=[step]):
        assert len(item["boxes"]) > 3
        assert np.count_nonzero(item["keypoints"][..., 2]) > 6
        for label, box, points in zip(item["labels"], item["boxes"], item["keypoints"], strict=True):
            for x, y, _ in points[points[:, 2] > 0]:
                assert box[0] - 1 <= x <= box[2] and box[1] - 1 <= y <= box[3]
                assert item["mask"][int(y), int(x)] == CLASSES[label - 1]


@pytest.mark.parametrize("crop", [A.Crop(0, 0, 2, 2), v2.Compose([v2.Pad((0, 0, 200, 0)), v2.CenterCrop(2)])])
def test_a_sample_can_lose_all_its_boxes_and_go_on(crop):
    (item,) = items([scene(0)], fixed=[crop], train=[A.HorizontalFlip(p=1), v2.RandomVerticalFlip(p=1)])
    assert [item[name].shape for name in ("boxes", "labels", "keypoints")] == [(0, 4), (0,), (0, 3, 3)]


def test_torchvisions_detection_recipe_keeps_labels_with_their_boxes():
    sanitize = v2.SanitizeBoundingBoxes(min_size=20, labels_getter=lambda sample: sample[1]["labels"])
    recipe = v2.Compose([v2.ToImage(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), sanitize, v2.ToPureTensor()])
    found = list(items([scene(seed) for seed in range(12)], train=recipe))
    assert 0 < sum(len(item["boxes"]) for item in found) < 24
    for item in found:
        for label, (left, top, right, bottom) in zip(item["labels"], item["boxes"].astype(int), strict=True):
            assert min(right - left, bottom - top) >= 20
            assert (item["image"][label - 1, top:bottom, left:right] == 255).all()


@pytest.mark.parametrize("flip", [A.HorizontalFlip(p=1), v2.RandomHorizontalFlip(p=1)])
def test_keypoints_without_boxes_move_too(flip):
    (item,) = items([{"image": scene(0)["image"], "keypoints": np.float32([[10, 20, 2], [0, 0, 0]])}], train=[flip])
    assert item["keypoints"].tolist() == [[69, 20, 2], [0, 0, 0]]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("resize", [A.Resize(90, 90, mask_interpolation=cv2.INTER_LINEAR), v2.Resize((90, 90))])
def test_masks_of_any_dtype_come_out_int64_and_unblended(dtype, resize):
    samples = [{"image": scene(seed)["image"], "mask": scene(seed)["mask"].astype(dtype)} for seed in range(6)]
    pipeline = Pipeline(fixed=[resize], train=[A.HorizontalFlip(), A.Rotate()])
    ((_, masks),) = serve(samples, pipeline, storage="memmap").train_dataloader()
    assert masks.dtype == torch.int64
    assert masks.unique().tolist() == np.unique(samples[0]["mask"]).tolist()


@pytest.mark.parametrize("stage", ["fixed", "train"])
@pytest.mark.parametrize("ignore", [-100, 255, 1000])
def test_a_mask_is_padded_with_any_ignore_value(ignore, stage):
    sample = {name: scene(0)[name] for name in ("image", "mask")}
    for pad in (A.Pad(2, fill=7, fill_mask=ignore), v2.Pad(2, fill={tv_tensors.Image: 7, tv_tensors.Mask: ignore})):
        (item,) = items([sample], **{stage: [pad]})
        assert (item["image"][0, 0, 0], item["mask"][0, 0]) == (7, ignore)


@pytest.mark.parametrize("step", [T.RandomHorizontalFlip(), T.RandomApply([T.RandomCrop(8)]), T.RandAugment()])
def test_a_transform_that_would_leave_annotations_behind_is_refused(step):
    with pytest.raises(StepError, match=r"would not follow; use torchvision\.transforms\.v2"):
        list(items([scene(0)], train=[step]))

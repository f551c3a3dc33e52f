"""A box and its mask stay together through cuts and warps, and no sliver of a box survives."""

import albumentations as A
import cv2
import numpy as np
import pytest
from support.annotated import box_around
from support.common import noise
from support.pipelines import runner, serve
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline


def rod(seed=0):
    """A diagonal bar, which fills little of its box, and a small square whose box is finer than its pixels."""
    masks = np.zeros((2, 64, 64), np.uint8)
    cv2.fillPoly(masks[0], [np.array([[14, 17], [17, 14], [49, 46], [46, 49]])], 1)
    masks[1, 20:24, 36:40] = 1
    return {
        "image": noise(seed, 64, 64),
        "boxes": np.float32([[14, 14, 50, 50], [36.2, 20.2, 39.8, 23.8]]),
        "masks": masks,
    }


def first(pipeline, **arguments):
    batch = next(iter(serve([rod()], pipeline, as_dict=True, **arguments).dataloader("train", "eval")))
    return batch["boxes"][0].numpy(), batch["masks"][0].numpy(), batch["labels"][0].tolist()


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize("stage", ["fixed", "eval"])
def test_a_box_that_is_cut_or_warped_follows_its_mask(stage, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    for step in (A.Rotate((45, 45), p=1), v2.RandomRotation((45, 45))):
        boxes, masks, _ = first(Pipeline(**{stage: [step]}))
        assert boxes.tolist() == list(map(box_around, masks)) and np.ptp(boxes[0].reshape(2, 2), axis=0).min() < 8
    boxes, masks, labels = first(Pipeline(**{stage: [A.Crop(32, 0, 64, 28)]}))
    np.testing.assert_allclose(boxes, [[4.2, 20.2, 7.8, 23.8]], atol=1e-4)
    assert labels == [2] and len(masks) == 1


def test_a_box_stays_around_its_mask_under_a_dropout_s_holes():
    stripes = A.CoarseDropout((1, 1), (64, 64), (40, 40), p=1)
    boxes, masks, _ = first(Pipeline(eval=[stripes]))
    assert boxes[0].tolist() == box_around(masks[0]) == [14, 14, 50, 50]


def test_a_patch_keeps_only_the_boxes_whose_masks_it_holds():
    dm = serve([rod()], Pipeline(), patches=32, as_dict=True)
    [batch] = dm.dataloader("train", "eval")
    assert all(mask.any() for masks in batch["masks"] for mask in masks)
    assert batch["boxes"][0].tolist() == [box_around(batch["masks"][0][0].numpy())]


def test_boxes_keep_their_corners_where_nothing_cuts_them():
    boxes = first(Pipeline(eval=[A.Rotate(p=1e-9), A.HorizontalFlip(p=1), A.Resize(128, 128), A.Pad(2)]))[0]
    np.testing.assert_allclose(boxes[1], [50.4, 42.4, 57.6, 49.6], atol=1e-4)


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_every_route_gives_the_same_boxes(kernels, both_ways, monkeypatch):
    monkeypatch.setenv("LAZYDATA_KERNELS", kernels)
    steps = [A.RandomCrop(30, 30), A.Resize(40, 40), A.HorizontalFlip(), A.RandomCrop(50, 36, pad_if_needed=True)]
    both_ways(lambda: serve(list(map(rod, range(16))), Pipeline(train=steps), storage="memmap", as_dict=True, seed=0))


def test_copies_in_a_reflecting_border_get_boxes_or_are_refused():
    boxes, masks, _ = first(Pipeline(eval=[A.Pad(30, border_mode=cv2.BORDER_REFLECT)]))
    assert len(boxes) > 2 and all(cv2.connectedComponents(mask)[0] == 2 for mask in masks)
    with pytest.raises(LazyDataError, match=r"CropAndPad .* repeats objects .* set border_mode=0"):
        first(Pipeline(eval=[A.CropAndPad(px=30, border_mode=cv2.BORDER_REFLECT)]))


@pytest.mark.parametrize("libraries_only", ["0", "1"])
def test_a_crop_that_ends_at_a_boxs_edge_leaves_no_sliver(libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    run = runner([A.HorizontalFlip(), A.RandomResizedCrop((96, 96), (0.1, 0.5))])
    boxes = np.float32([[x, x, x + 9, x + 9] for x in range(40)])
    made = np.concatenate([run({"image": noise(0, 51, 57), "boxes": boxes}, seed)["boxes"] for seed in range(40)])
    assert (made[:, 2:] - made[:, :2]).min() > 1


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_every_route_keeps_the_same_boxes_and_points_on_whole_pixels(kernels, both_ways, monkeypatch):
    monkeypatch.setenv("LAZYDATA_KERNELS", kernels)
    boxes = np.float32([[x, x, x + 12, x + 12] for x in range(40)])
    keypoints = np.dstack([boxes.reshape(-1, 2, 2), np.ones((40, 2), np.float32)])
    samples = [{"image": noise(seed, 51, 51), "boxes": boxes, "keypoints": keypoints} for seed in range(12)]
    pipeline = Pipeline(train=[A.RandomResizedCrop((96, 96), (0.2, 1)), A.HorizontalFlip(), A.RandomCrop(80, 80)])
    assert both_ways(lambda: serve(samples, pipeline, storage="memmap", as_dict=True, seed=0))

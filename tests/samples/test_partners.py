"""Steps that need other samples get them from the training split."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from support.common import assert_same, noise
from support.pipelines import CLASSES, scene, serve, through
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline

MOSAIC = A.Mosaic(target_size=(96, 96), cell_shape=(64, 80), p=1)


def scenes(count):
    """Scenes with one, two or three of their objects annotated."""
    made = []
    for seed in range(count):
        sample = scene(seed)
        masks = np.stack([sample["mask"] == value for value in CLASSES]).astype(np.uint8)
        rows = {name: sample[name][: seed % 3 + 1] for name in ("boxes", "keypoints")} | {
            "masks": masks[: seed % 3 + 1]
        }
        made.append(sample | rows | {"after": sample["image"], "clean": sample["image"]})
    return made


@pytest.mark.slow
@pytest.mark.parametrize("step", [MOSAIC, A.Sequential([A.HorizontalFlip(), MOSAIC, A.VerticalFlip()], p=1)])
def test_a_mosaic_keeps_its_partners_boxes_classes_masks_and_keypoints(step):
    dm = serve(
        scenes(9), Pipeline(train=[step], normalize=None), kinds={"clean": "map", "after": "value"}, as_dict=True
    )
    counts = []
    for item in dm.dataset("train"):
        counts.append(len(item["boxes"]))
        assert "mosaic_metadata" not in item
        assert_same(item["clean"], item["image"] / 255)
        for box, label, mask, points in zip(*(item[f] for f in ("boxes", "labels", "masks", "keypoints")), strict=True):
            left, top, right, bottom = box.round().int().tolist()
            assert (item["mask"][top:bottom, left:right] == CLASSES[label - 1]).all()
            assert mask.sum() == mask[top:bottom, left:right].sum() == (bottom - top) * (right - left)
            assert all(left <= x <= right and top <= y <= bottom for x, y, seen in points.tolist() if seen)
    assert max(counts) > 3


def test_a_mosaic_keeps_keypoints_on_the_far_edge():
    corner = {
        "image": noise(0, 40, 40),
        "boxes": np.float32([[0, 0, 40, 40]]),
        "keypoints": np.float32([[[40, 40, 2]]]),
    }
    step = A.Mosaic(target_size=(80, 80), cell_shape=(40, 40), center_range=(0.5, 0.5), p=1)
    item = serve([corner] * 4, Pipeline(train=[step]), as_dict=True).dataset("train")[0]
    assert item["keypoints"][:, 0, 2].tolist() == [2] * 4
    torch.testing.assert_close(item["keypoints"][:, 0, :2], item["boxes"][:, 2:], atol=0.05, rtol=0)


def test_aligned_images_get_the_same_mosaic():
    kinds = {"after": "image", "clean": "map"}
    for item in serve(scenes(4), Pipeline(train=[MOSAIC]), kinds=kinds, as_dict=True).dataset("train"):
        assert_same(item["after"], item["image"])


@pytest.mark.parametrize("step", [A.FDA(p=1), A.HistogramMatching(p=1), A.PixelDistributionAdaptation(p=1), MOSAIC])
def test_partners_depend_on_the_seed_and_not_on_the_batch_or_the_worker(step):
    def images(**arguments):
        dm = serve([noise(n) // (n + 1) for n in range(6)], Pipeline(train=[step]), **arguments)
        return torch.cat(list(dm.train_dataloader()))

    assert_same(images(batch_size=6), images(batch_size=1, num_workers=1, storage="memmap"))
    assert not torch.equal(images(), images(seed=1))


@pytest.mark.parametrize("split", ["train", "val"])
def test_partners_are_training_samples(split):
    flat = [np.full((64, 80, 3), 10 * (n + 1), np.uint8) for n in range(12)]
    dm = serve(flat, Pipeline(train=[MOSAIC], eval=[MOSAIC], normalize=None), split={"val": 6, "test": 0})
    training, partners = {10 * (int(key) + 1) for key in dm.keys("train")}, set()
    for key, image in zip(dm.keys(split), dm.dataset(split), strict=True):
        partners |= set(image.unique().tolist()) - {10 * (int(key) + 1)}
    assert len(partners) > 2 and partners <= training


@pytest.mark.parametrize("workers", [0, 1])
def test_partners_are_among_the_selected_samples(workers):
    flat = [np.full((64, 80, 3), 10 * (n + 1), np.uint8) for n in range(12)]
    dm = serve(flat, Pipeline(train=[MOSAIC], normalize=None), num_workers=workers, batch_size=4, as_dict=True)
    loader, keys = dm.train_dataloader(), list(dm.keys("train"))
    for chosen, weights, seen in ((keys[:4], None, keys[:4]), (keys[6:9], [1, 0, 1], keys[6:9:2]), (None, None, keys)):
        dm.select(chosen, weights)
        images = torch.cat([batch["image"] for batch in loader])
        assert set(images.unique().tolist()) - {0} == {10 * (int(key) + 1) for key in seen}
    dm.select(keys[:4])
    assert_same(next(iter(loader))["image"], dm.batch_at(3, 0)["image"])


def test_a_stage_that_has_no_partners_says_so():
    with pytest.raises(LazyDataError, match="needs other samples, which only train and eval are given"):
        list(serve([noise(0)], Pipeline(offline=[A.FDA(p=1)], copies=1)).train_dataloader())


def test_partners_lend_no_landmarks():
    faces = [{"image": noise(0, 64, 80), "keypoints": np.float32([[30, 30, 2], [40, 30, 2], [35, 40, 2]])}] * 12
    alone = Pipeline(train=[lambda s: {**s, "mosaic_metadata": [{"image": s["image"]}] * 3}, MOSAIC])
    made = [serve(faces, steps, as_dict=True, batch_size=12) for steps in (Pipeline(train=[MOSAIC]), alone)]
    assert_same(*(next(iter(dm.train_dataloader()))["keypoints"] for dm in made))


@pytest.mark.parametrize("step", [A.FDA(p=1), A.Sequential([MOSAIC, A.RandomGamma(p=1)], p=1)])
def test_16_bit_partners_give_what_8_bit_ones_do(step):
    images = [cv2.blur(noise(n), (3, 3)) // (n + 1) for n in range(4)]
    wide = [image * np.uint16(257) for image in images]
    assert (through(wide, Pipeline(train=[step])) - through(images, Pipeline(train=[step]))).abs().mean() < 0.01


@pytest.mark.parametrize("steps", [[A.ToFloat(), MOSAIC], [A.ToFloat(), A.FDA(p=1)], [v2.Grayscale(), MOSAIC]])
def test_partners_that_are_unlike_the_image_are_refused(steps):
    with pytest.raises(LazyDataError, match="put it before the steps that change the dtype or the channels"):
        through([noise(0)], Pipeline(train=steps))


def test_a_step_that_would_whiten_floats_is_refused():
    with pytest.raises(LazyDataError, match="right values only for uint8"):
        through([noise(0) / np.float32(255)], Pipeline(train=[A.PixelDistributionAdaptation(p=1)]))


def test_a_map_that_partners_lack_is_named():
    pipeline = Pipeline(train=[lambda sample: {**sample, "clean": sample["image"]}, MOSAIC])
    with pytest.raises(LazyDataError, match="its partners have no 'clean'"):
        serve([noise(0)], pipeline, kinds={"clean": "map"}).dataset("train")[0]


def test_partners_come_from_every_offline_copy():
    def shade(sample):
        return {"image": np.full_like(sample["image"], np.random.randint(256))}

    pipeline = Pipeline(offline=[shade], copies=3, train=[MOSAIC], normalize=None)
    assert len(through([noise(0)] * 8, pipeline, storage="memmap").unique()) == 3


def test_keypoints_cannot_swap_in_a_part_of_a_mosaic():
    step = A.Sequential([A.HorizontalFlip(p=1), MOSAIC], p=1)
    with pytest.raises(LazyDataError, match="make the flip its own step"):
        serve([scene(0)], Pipeline(train=[step]), flip_pairs=[[0, 1]]).dataset("train")[0]


def test_a_single_image_gets_training_partners_too():
    dm = serve([np.full((8, 8, 3), 200, np.uint8)], Pipeline(eval=[A.HistogramMatching(blend_ratio=(1, 1), p=1)]))
    assert (dm.transform(noise(0)) * 255).round().unique().tolist() == [200]


@pytest.mark.parametrize("boxes", [{}, {"boxes": np.float32([[1, 1, 9, 9]])}])
def test_a_mosaic_keeps_ids_and_padding_that_the_dtype_of_one_mask_cannot_hold(boxes):
    masks = [np.full((20, 48), value, dtype) for value, dtype in ((1, "u1"), (300, "i2"), (2, "u1"), (-1, "i2"))]
    samples = [{"image": np.full((20, 48, 1), n + 1, "u1"), "mask": m, "edges": m} | boxes for n, m in enumerate(masks)]
    for fill in (7, -100):
        step = A.Mosaic(target_size=(96, 96), cell_shape=(64, 64), fit_mode="contain", fill_mask=fill, p=1)
        dm = serve(samples, Pipeline(train=[step], normalize=None), kinds={"edges": "mask"}, as_dict=True)
        for item in dm.dataset("train"):
            expected = torch.tensor([fill, 1, 300, 2, -1])[item["image"][0].long()]
            assert_same([item["mask"], item["edges"]], [expected] * 2)


def test_a_map_that_is_in_other_units_than_its_partners_is_refused():
    pipeline = Pipeline(train=[lambda sample: {**sample, "depth": sample["depth"] / 1000}, MOSAIC])
    dm = serve([{"image": noise(0), "depth": np.ones((40, 48), np.uint16)}], pipeline, kinds={"depth": "map"})
    with pytest.raises(LazyDataError, match="partners' 'depth' has another dtype"):
        dm.dataset("train")[0]

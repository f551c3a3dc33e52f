"""The layout and size of the image that a step returns."""

import warnings

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import assert_same, module, noise, ready, save_image
from support.pipelines import chw, noises, through

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import UnreadableError


@pytest.mark.parametrize("channels", [3, 1, 6])
@pytest.mark.parametrize(
    "step",
    [
        lambda sample: {"image": sample["image"].transpose(2, 0, 1)},
        lambda sample: {"image": chw(sample["image"])},
        A.Lambda(image=lambda image, **_: image.transpose(2, 0, 1)),
    ],
)
def test_an_image_that_a_step_returns_with_its_channels_first_is_turned_back(step, channels):
    images = noises(2, 32, 32, channels)
    assert_same(through(images, Pipeline(train=[step], normalize=None)), torch.stack(list(map(chw, images))))


@pytest.mark.parametrize(
    "pipeline", ["imagenet", Pipeline(fixed=[A.NoOp(p=1), T.Resize(256)], train=[T.CenterCrop(9)])]
)
def test_a_sliver_is_not_enlarged_into_a_huge_record(pipeline, tmp_path):
    save_image(tmp_path / "data/a/line.png", np.zeros((1, 1500, 3), np.uint8))
    save_image(tmp_path / "data/a/photo.png", noise(0))
    arguments = {"pipeline": pipeline, "split": {"val": 0, "test": 0}, "batch_size": 1}
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(UnreadableError, match=r"a/line\.png: it is 1 by 1500 pixels"):
            ready(tmp_path / "data", **arguments)
        assert list(module(tmp_path / "data", on_error="skip", **arguments).keys("train")) == ["a/photo.png"]


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize("crop", [A.CenterCrop(32, 64), T.CenterCrop((32, 64)), lambda s: {"image": s["image"][16:48]}])
def test_a_crop_of_a_cube_of_bands_is_not_taken_for_channels_first(crop, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    [cube] = noises(1, 64, 64, 64)
    assert_same(through([cube], Pipeline(train=[crop], normalize=None))[0], chw(cube[16:48]))


def test_more_planes_are_turned_back_and_a_small_image_of_many_channels_is_not():
    doubled = Pipeline(train=[lambda s: {"image": np.dstack([s["image"]] * 2).transpose(2, 0, 1)}])
    folded = Pipeline(train=[lambda s: {"image": s["image"].reshape(4, 4, 48)}])
    assert through(noises(1), doubled).shape == (1, 6, 40, 48) and through(noises(1, 16, 16), folded).shape == (
        1,
        48,
        4,
        4,
    )


@pytest.mark.parametrize(("stage", "storage"), [("fixed", "memmap"), ("train", "none")])
def test_steps_take_a_big_endian_image(stage, storage):
    image = noise(0) / np.float32(255)
    pipeline = Pipeline(**{stage: [T.CenterCrop(20)]})
    assert_same(*(through([one], pipeline, storage=storage) for one in (image.astype(">f4"), image)))

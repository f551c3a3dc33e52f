"""Depth keeps its values and its holes, and a target that looks like depth or flow has to be declared."""

import albumentations as A
import numpy as np
import pytest
import torch
from support.common import noise, ready, save_image
from support.pipelines import EVERYTHING_TRAINS, serve
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline

DEPTH = np.where(noise(0)[:, :, 0] < 50, 0, 3000).astype(np.uint16)
RESIZE = A.Resize(30, 31)


def targets(source, pipeline, **arguments):
    dm = ready(source, pipeline=pipeline, split=EVERYTHING_TRAINS, executor=0, **arguments)
    return next(iter(dm.train_dataloader()))[1]


def pairs(root, target):
    for number in range(3):
        save_image(root / f"rgb/{number}.png", noise(number))
        save_image(root / f"depth/{number}.png", target)
    return {"name": "pairs", "root": root, "images": "rgb", "targets": "depth"}


@pytest.mark.parametrize("libraries_only", ["0", "1"])
@pytest.mark.parametrize(
    "steps",
    [
        [A.RandomResizedCrop((30, 31)), A.HorizontalFlip(), A.Pad(2, fill=9, fill_mask=7)],
        [A.Rotate(fill_mask=7, p=1), A.ElasticTransform(p=1), A.ColorJitter(p=1), A.CoarseDropout(fill_mask=7, p=1)],
        [v2.RandomResizedCrop(30), v2.Pad(2, fill=7), v2.RandomRotation(30, v2.InterpolationMode.BILINEAR, fill=7)],
    ],
)
def test_no_step_invents_a_depth(steps, libraries_only, monkeypatch):
    monkeypatch.setenv("LAZYDATA_LIBRARIES_ONLY", libraries_only)
    for depth in (DEPTH, (DEPTH // 15).astype(np.uint8)):
        samples = [{"image": noise(number), "far": depth} for number in range(4)]
        dm = serve(samples, Pipeline(train=steps), kinds={"far": "depth"}, storage="memmap")
        [(images, made)] = dm.train_dataloader()
        assert made.dtype == torch.float32 and made.shape == (4, 1, *images.shape[2:])
        assert made.unique().tolist() == [0, depth.max()]


@pytest.mark.parametrize("stage", ["fixed", "train"])
def test_an_undeclared_target_with_holes_is_not_blended(stage, tmp_path):
    source, pipeline = pairs(tmp_path / "data", DEPTH), Pipeline(**{stage: [RESIZE]})
    with pytest.raises(LazyDataError, match=rf"{stage}.Resize would invent .* data.kinds=\{{target: depth\}}"):
        targets(source, pipeline)
    assert targets(source, pipeline, kinds={"target": "depth"}).unique().tolist() == [0, 3000]
    assert len(targets(source, pipeline, kinds={"target": "map"}).unique()) > 2
    assert targets(source, Pipeline(**{stage: [A.CenterCrop(9, 9), A.VerticalFlip(p=1)]})).unique().tolist() == [
        0,
        3000,
    ]


def test_a_16_bit_photo_that_fades_to_black_is_blended(tmp_path):
    glow = np.tile(np.linspace(-9000, 60000, 48).clip(0), (40, 1)).astype(np.uint16)
    assert targets(pairs(tmp_path / "data", glow), Pipeline(fixed=[RESIZE])).shape == (3, 1, 30, 31)


def test_an_undeclared_target_of_two_float_channels_is_not_mirrored():
    images, flow = np.stack([noise(number) for number in range(3)]), np.ones((3, 40, 48, 2), np.float32)
    source, flip = {"name": "arrays", "image": images, "target": flow}, Pipeline(train=[A.HorizontalFlip(p=1)])
    with pytest.raises(LazyDataError, match=r"HorizontalFlip would not turn .* data.kinds=\{target: flow\}"):
        targets(source, flip)
    assert targets(source, flip, kinds={"target": "flow"})[0, :, 0, 0].tolist() == [-1, 1]
    assert targets(source, Pipeline(train=[A.RandomCrop(9, 9)])).unique().tolist() == [1]

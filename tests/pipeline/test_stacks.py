"""Steps on volumes and clips: 3-D ones, 2-D ones on every plane with one draw, and MONAI's."""

import random

import albumentations as A
import cv2
import numpy as np
import pytest
from support.common import assert_same
from support.stacks import draw_scans, stacks
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.libraries.rules import RULES
from lightning_lazydata.pipeline.parsing import parse_stage
from lightning_lazydata.pipeline.running.draft import form_of
from lightning_lazydata.pipeline.running.node import ways
from lightning_lazydata.pipeline.running.stage import Stage

IN_3D = [name for name in RULES if name.startswith("albumentations") and name.endswith(("3D", "CubicSymmetry"))]
NEAREST = {"interpolation": cv2.INTER_NEAREST}
ALIGNED = [
    A.CubicSymmetry(p=0.7),
    A.RandomCrop3D((5, 12, 9), pad_if_needed=True),
    A.Pad3D((0, 1, 2, 0, 1, 3)),
    A.PadIfNeeded3D(pad_divisor_zyx=(4, 4, 4)),
    A.OneOf([A.CenterCrop3D((4, 9, 9), pad_if_needed=True), A.VerticalFlip()]),
    A.CoarseDropout3D(fill_mask=0),
    A.HorizontalFlip(),
    A.RandomRotate90(),
    A.D4(),
    A.RandomCrop(7, 8, pad_if_needed=True),
    A.PadIfNeeded(15, 15, border_mode=cv2.BORDER_CONSTANT),
    v2.RandomVerticalFlip(),
    v2.RandomCrop(6, pad_if_needed=True),
]
RESAMPLING = [
    A.RandomResizedCrop((9, 11), **NEAREST),
    A.Rotate(**NEAREST),
    A.Affine(scale=(0.8, 1.2), rotate=(-30, 30), **NEAREST),
    A.GridDistortion(2, **NEAREST),
]


def stage(steps, kind="volume", fast=True):
    return Stage(
        parse_stage(steps, "train"), "train", Schema(declared={"image": kind, "other": "image", "extra": "mask"}), fast
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype", "channels"), [("volume", np.float32, 1), ("clip", np.uint8, 3)])
def test_every_field_stays_aligned_after_random_steps(kind, dtype, channels):
    for seed in range(60):
        rng, size = random.Random(seed), (6, 13, 10)
        # Each voxel holds its own coordinates, and padding is 0.
        places = np.moveaxis(np.indices(size), 0, -1) + 1
        mask = (places @ [7, 11, 13] % 250 + 1).astype(np.uint8)
        image = np.repeat(mask[..., None], channels, 3).astype(dtype)
        sample = {"image": image, "other": image.copy(), "mask": mask, "extra": mask.copy(), "affine": np.eye(4)}
        steps = rng.sample(ALIGNED + RESAMPLING * (seed % 2), 4)
        made = stage(steps, kind)(sample, seed)
        for name in ("image", "other"):
            np.testing.assert_array_equal(made[name], np.repeat(made["mask"][..., None], channels, 3), str(steps))
        np.testing.assert_array_equal(made["extra"], made["mask"], str(steps))
        np.testing.assert_equal(stage(steps, kind, fast=False)(sample, seed), made, str(steps))
        if not seed % 2:
            at = np.argwhere(made["mask"])
            came_from = np.rint(at @ made["affine"][:3, :3].T + made["affine"][:3, 3]).astype(int)
            np.testing.assert_array_equal(mask[*came_from.T], made["mask"][*at.T], str(steps))


@pytest.mark.parametrize("name", IN_3D)
def test_a_3d_rule_gives_its_library_s_voxels(name):
    volume = np.random.default_rng(0).integers(0, 256, (7, 11, 13, 2), np.uint8)
    for number in range(len(RULES[name].examples)):
        ours = stage([RULES[name].example(getattr(A, name.partition(".")[2]), number)])
        for seed in range(150 if "Cubic" in name else 10):
            made = ours({"image": volume, "mask": volume[..., 0]}, seed)
            ours.seed(seed)
            expected = (transform := ours.steps[0].transform)(volume=volume, mask3d=volume[..., 0])
            np.testing.assert_array_equal(made["image"], expected["volume"])
            # The library cuts holes into a mask although it is told not to.
            np.testing.assert_array_equal(
                made["mask"], volume[..., 0] if transform.__dict__.get("fill_mask", 0) is None else expected["mask3d"]
            )


@pytest.mark.parametrize(
    "step",
    [A.ColorJitter(p=1), A.GaussNoise(p=1), A.ElasticTransform(p=1), A.RandomResizedCrop((8, 8)), v2.RandAugment()],
    ids=lambda step: type(step).__name__,
)
def test_a_2d_step_gives_each_plane_what_it_gives_an_image_with_that_seed(step):
    clip = np.random.default_rng(0).integers(0, 256, (3, 20, 24, 3), np.uint8)
    for seed in range(4):
        frames = [stage([step], "image")({"image": frame}, seed)["image"] for frame in clip]
        np.testing.assert_array_equal(stage([step], "clip")({"image": clip}, seed)["image"], frames)


@pytest.mark.parametrize("step", [A.CubicSymmetry(), A.OneOf([A.Pad3D(1)], p=1)])
def test_a_3d_step_refuses_an_image(step):
    with pytest.raises(LazyDataError, match="works on volumes and clips, not on an image"):
        stage([step], "image")({"image": np.zeros((4, 4, 3), np.uint8)}, 0)


def test_a_step_that_would_place_each_slice_apart_is_refused():
    mask = np.zeros((2, 30, 30), np.uint8)
    mask[0, 2, 2] = mask[1, 25, 25] = 1
    with pytest.raises(LazyDataError, match="would not stay aligned"):
        stage([A.CropNonEmptyMaskIfExists(5, 5)])({"image": mask[..., None], "mask": mask}, 0)


@pytest.mark.slow
def test_monai_s_transforms_are_seeded_steps(tmp_path):
    from monai import transforms

    keys, source = ["image", "label"], draw_scans(tmp_path)
    fixed = [transforms.Spacingd(keys, (3, 2, 0.5), mode="nearest")]
    train = [
        transforms.RandCropByPosNegLabeld(keys, "label", (6, 6, 6)),
        transforms.Compose(
            [transforms.RandFlipd(["image", "mask"], 0.5, 0), transforms.RandRotate90d(["image", "mask"], 0.5)]
        ),
        transforms.RandAffined(keys, prob=0.5, rotate_range=1, mode="nearest"),
    ]

    def epochs(steps=train, **arguments):
        loader = stacks(source, pipeline=Pipeline(fixed=fixed, train=steps), **arguments).train_dataloader()
        return [*loader, *loader]

    first, second = epochs()
    assert first[0].shape == (3, 1, 6, 6, 6) and (first[0][:, 0] % 3 == first[1]).all()
    assert first[0].sum() != second[0].sum()
    assert_same(epochs(num_workers=1), [first, second])
    with pytest.raises(LazyDataError, match="mode 'nearest'"):
        epochs([transforms.RandAffined(keys, prob=1, rotate_range=1)])
    with pytest.raises(LazyDataError, match="is random"):
        stacks(source, pipeline=Pipeline(fixed=[transforms.RandFlipd(keys, 0.5)]))


@pytest.mark.slow
def test_a_monai_transform_that_leaves_the_mask_behind_is_refused(tmp_path):
    from monai import transforms

    def batch(*steps):
        return next(iter(stacks(source, pipeline=Pipeline(train=[transforms.Compose(steps)])).train_dataloader()))

    source = draw_scans(tmp_path)
    for steps in (
        [transforms.Flipd("image", 0)],
        [transforms.RandFlipd("image"), transforms.RandFlipd("label")],
        [transforms.RandFlipd(["image", "mask"]), transforms.Rand3DElasticd("image", (5, 7), (50, 100))],
    ):
        with pytest.raises(LazyDataError, match="leaves 'mask' behind"):
            batch(*steps)
    blur = transforms.RandSimulateLowResolutiond("image", prob=0)
    scans, masks = batch(transforms.Flipd("image", 0), transforms.Flipd("label", 0), blur)
    assert (scans[:, 0] % 3 == masks).all()


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_brightness_and_gamma_paint_a_whole_scan_as_their_library_paints_each_slice(channels):
    steps = [A.CubicSymmetry(), A.RandomBrightnessContrast(p=1), A.RandomGamma(), A.RandomCrop3D((3, 5, 4))]
    steps.append(A.RandomBrightnessContrast(ensure_safe_range=True))
    sample = {"image": np.random.default_rng(0).random((6, 13, 10, channels), np.float32)}
    ruled, called = stage(steps), stage(steps, fast=False)
    assert all(by_rule for _, by_rule in ways(ruled.nodes, form_of(sample, ruled.schema)))
    for seed in range(10):
        np.testing.assert_allclose(ruled(sample, seed)["image"], called(sample, seed)["image"], rtol=0, atol=1e-6)

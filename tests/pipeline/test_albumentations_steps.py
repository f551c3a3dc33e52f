import copy

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import ImageFont
from support.annotated import logged
from support.common import assert_same, noise
from support.pipelines import CLASSES, chw, noises, runner, scene, serve, through, transform_classes

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import ConfigError, StepError
from lightning_lazydata.fields.sample import same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFERENCES = [noise(99, 64, 80)]
FURTHER_FIELDS = {
    "cropping_bbox": [10, 10, 60, 50],
    "fda_metadata": REFERENCES,
    "hm_metadata": REFERENCES,
    "pda_metadata": REFERENCES,
    "overlay_metadata": {"image": noise(98, 8, 8)},
    "textimage_metadata": {"bbox": [0.1, 0.1, 0.9, 0.4], "text": "one two three"},
    "mosaic_metadata": [{"image": image, "mask": np.zeros((64, 80), np.uint8)} for image in REFERENCES],
}


@pytest.mark.parametrize(("name", "arguments"), transform_classes().items(), ids=transform_classes())
def test_every_transform_runs_from_config_and_repeats_whatever_ran_before(name, arguments, tmp_path):
    if name == "TextImage":
        arguments = {"font_path": tmp_path / "font.ttf"}
        arguments["font_path"].write_bytes(ImageFont.load_default(10).font_bytes)
    sample = scene(0) | {"image": noise(0, 64, 80)} | FURTHER_FIELDS
    if name == "OverlayElements":
        del sample["boxes"], sample["keypoints"]
    untouched = copy.deepcopy(sample)

    def fields(result):
        return {field: result[field] for field in sample if field not in FURTHER_FIELDS}

    run = runner({name: {**arguments, "p": 1}})
    first = fields(run(sample, 1))
    run(sample, 2)
    np.random.seed(5)
    cv2.setRNGSeed(5)
    assert same(first, fields(run(sample, 1)))
    assert same(first, fields(runner([getattr(A, name)(**arguments, p=1)])(sample, 1)))
    assert same(fields(sample), fields(untouched))
    assert first["mask"].shape == first["image"].shape[:2]
    assert set(np.unique(first["mask"])) <= {0, *CLASSES}


def test_nested_containers_from_config_equal_those_from_python():
    python = [
        A.OneOf([A.Blur(), A.Sequential([A.InvertImg(), A.SomeOf([A.ToGray(), A.Solarize()], n=2)])], p=0.9),
        A.OneOrOther(A.HorizontalFlip(), A.VerticalFlip()),
        A.RandomOrder([A.Rotate(), A.Rotate(limit=5)], n=2),
        A.SelectiveChannelTransform([A.InvertImg()], channels=[1]),
        A.Compose([A.GaussNoise()], p=0.5),
    ]
    some = {"n": 2, "transforms": {"ToGray": {}, "Solarize": {}, "Equalize": None}}
    config = {
        "OneOf": {"p": 0.9, "transforms": ["Blur", {"Sequential": {"transforms": {"InvertImg": {}, "SomeOf": some}}}]},
        "OneOrOther": {"first": "HorizontalFlip", "second": {"_target_": "albumentations.VerticalFlip"}},
        "RandomOrder": {"n": 2, "transforms": {"Rotate": {}, "Rotate_2": {"limit": 5}}},
        "SelectiveChannelTransform": {"channels": [1], "transforms": ["InvertImg"]},
        "Compose": {"p": 0.5, "transforms": ["GaussNoise"]},
    }
    images = [noise(0)] * 24
    result = through(images, Pipeline(train=python))
    assert_same(result, through(images, {"train": config}))
    assert len(result.unique(dim=0)) > 16


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            {"HorizontalFlp": {}},
            "train.HorizontalFlp is not an albumentations transform. Did you mean 'HorizontalFlip'",
        ),
        ({"Blur": {"blur_limt": 3}}, "train.Blur.blur_limt is not a known option. Did you mean 'blur_limit'"),
        ({"HorizontalFlip": {"always_apply": True}}, "always_apply is gone .* Set p=1"),
        ({"OneOf": {"transforms": {"Blurr": {}}}}, "train.OneOf.transforms.Blurr .* Did you mean 'Blur'"),
        ({"OneOf": {"transforms": ["Blur"], "prob": 1}}, "train.OneOf.prob is not a known option"),
        ({"OneOf": {"transforms": [{"_target_": "numpy.flip"}]}}, "only albumentations transforms. Move flip out"),
        ({"CenterCrop": {"height": 8}}, "train.CenterCrop.width is required"),
        ({"Blur": {"p": 2}}, "train.Blur has an argument that it cannot use"),
        ({"Blur": 0.5}, "train.Blur cannot be 0.5. Give its arguments as a mapping"),
        ({"HorizontalFlip": {}, "HorizontalFlp": None}, "turns off no step. Did you mean 'HorizontalFlip'"),
        ({"RandAugment": {}}, "add _target_: torchvision.transforms.v2.RandAugment"),
        ([A.HorizontalFlip], r"is a class, not a transform. Call it: HorizontalFlip\("),
        ([3], "cannot be 3"),
    ],
)
def test_a_bad_step_is_named_with_its_fix(stage, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(train=stage)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.GaussNoise(var_limit=10), "train.GaussNoise.var_limit is not a known option"),
        (lambda: A.OneOf([A.Blur(blur_limt=3)]), "train.OneOf.Blur.blur_limt .* Did you mean 'blur_limit'"),
        (lambda: A.Blur(always_apply=True), "Set p=1"),
        # Its parent class has this argument.
        (lambda: A.ShiftScaleRotate(scale=2), "ShiftScaleRotate.scale .* Did you mean 'scale_limit'"),
    ],
)
def test_an_argument_that_albumentations_would_ignore_is_an_error(make, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(train=[make()])


def test_a_failing_step_is_named_with_the_sample():
    with (
        logged("will fail"),
        pytest.raises(StepError, match=r"0000: data\.pipeline\.train\.ISONoise failed on a uint8 image of shape"),
    ):
        through(noises(2, channels=1), Pipeline(train=[A.ISONoise(p=1)]))


def test_steps_are_copied_and_never_altered():
    rotate = A.Rotate(p=1, mask_interpolation=cv2.INTER_LINEAR)
    compose = A.Compose([A.OneOf([rotate], p=1)], bbox_params=A.BboxParams("coco"), seed=3)
    generator, state = rotate.py_random, rotate.py_random.getstate()
    pipeline = Pipeline(train=compose)
    before = through(noises(4), pipeline)
    assert (rotate.py_random, generator.getstate()) == (generator, state)
    assert (rotate.mask_interpolation, rotate.params, list(rotate.processors)) == (cv2.INTER_LINEAR, {}, ["bboxes"])
    rotate.limit = (0, 0)
    assert_same(through(noises(4), pipeline), before)


def test_a_function_that_writes_to_its_sample_leaves_the_source_alone():
    def blacken(sample):
        sample["image"][:] = 0
        return sample

    images = noises(2)
    assert not through(images, Pipeline(train=[blacken])).any()
    assert np.array_equal(images, noises(2))


def test_additional_targets_follow_the_image():
    samples = [{"image": image, "depth": image[..., 0].copy()} for image in noises(8)]
    compose = A.Compose([A.RandomCrop(20, 20), A.HorizontalFlip()], additional_targets={"depth": "mask"})
    (batch,) = serve(samples, Pipeline(train=compose, normalize=None), as_dict=True).train_dataloader()
    assert_same(batch["depth"], batch["image"][:, 0].long())


def test_a_function_can_hand_a_transform_its_reference_images():
    def with_reference(sample):
        return sample | {"hm_metadata": [np.full((8, 8, 3), 200, np.uint8) + noise(0, 8, 8) % 8]}

    steps = [with_reference, A.HistogramMatching(blend_ratio=(1, 1), p=1)]
    assert through(noises(2), Pipeline(train=steps, normalize=None)).min() >= 199


@pytest.mark.parametrize("storage", ["none", "memmap"])
def test_fixed_runs_before_either_live_stage(storage):
    images = noises(3)
    pipeline = Pipeline(
        fixed=[A.Crop(0, 0, 20, 10)], train=[A.VerticalFlip(p=1)], eval=[A.InvertImg(p=1)], normalize=None
    )
    cropped = torch.stack([chw(image[:10, :20]) for image in images])
    assert_same(through(images, pipeline, "train", storage=storage), cropped.flip(2))
    assert_same(through(images, pipeline, "eval", storage=storage), 255 - cropped)

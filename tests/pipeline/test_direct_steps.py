"""Direct steps against the libraries' own Composes, and timm's and Hugging Face's transforms as bare steps."""

import copy
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support.common import assert_same, epoch, noise, ready
from timm import data as timm
from timm.data.random_erasing import RandomErasing
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.errors import LazyDataWarning
from lightning_lazydata.kernels import available
from lightning_lazydata.pipeline.adapters import direct
from lightning_lazydata.pipeline.rng import StageRng, seed_globals
from lightning_lazydata.pipeline.stage import Stage

MODES = v1.InterpolationMode


def torchvision_step(draw):
    T, size = draw.choice([v1, v2]), (draw.randint(12, 50), draw.randint(12, 50))
    smooth, any_mode = (draw.choice([MODES.BILINEAR, MODES.BICUBIC, *more]) for more in ([], [MODES.NEAREST] * 2))
    p, fill = draw.choice([0, 0.3, 0.8, 1]), draw.choice([None, 77, (1, 2, 3)])
    return draw.choice(
        [
            lambda: T.RandomResizedCrop(size, interpolation=smooth),
            lambda: T.RandomResizedCrop(size, (0.9, 1), draw.choice([(0.3, 0.5), (2, 3)]), any_mode),
            lambda: T.Resize(draw.choice([size, size[0], [size[0]]]), smooth),
            lambda: T.CenterCrop(size),
            lambda: T.RandomCrop(12, draw.choice([None, 3, (1, 2)]), fill=fill or 0),
            lambda: T.RandomHorizontalFlip(p),
            lambda: T.RandomVerticalFlip(p),
            lambda: T.ColorJitter(*(draw.choice([0, 0.2, 0.5]) for _ in range(4))),
            lambda: T.RandomGrayscale(p),
            lambda: T.RandomSolarize(draw.randint(0, 255), p),
            lambda: T.GaussianBlur(draw.choice([3, 9, (5, 23)])),
            lambda: T.RandAugment(draw.randint(1, 5), draw.randint(0, 30), interpolation=any_mode, fill=fill),
            lambda: T.TrivialAugmentWide(interpolation=any_mode, fill=fill),
            lambda: T.RandomApply([torchvision_step(draw) for _ in range(draw.randint(1, 2))], p),
            lambda: T.RandomRotation(20),
        ]
    )()


def timm_step(draw):
    if draw.random() < 0.3:
        return timm.RandomResizedCropAndInterpolation(24, interpolation=draw.choice(["bilinear", "bicubic", "random"]))
    policy = draw.choice(
        ["rand-m9-mstd0.5", "rand-m7-n4-mstd101-inc1", "rand-m14-mmax15-p1", "rand-tweights", "rand-t3a"]
    )
    return timm.rand_augment_transform(
        policy, draw.choice([{}, {"interpolation": Image.NEAREST, "img_mean": (1, 2, 3)}])
    )


def albumentations_step(draw):
    p = draw.choice([0.5, 1])
    return draw.choice(
        [
            lambda: A.ColorJitter(*(draw.choice([0, 0.2, 0.5]) for _ in range(4)), p=p),
            lambda: A.ColorJitter((0, 0), (0, 0), (0, 0), (0.35, 0.35), p=0.1),
            lambda: A.ToGray(method=draw.choice(["weighted_average", "max"]), p=p),
            lambda: A.GaussianBlur(draw.choice([0, (3, 7)]), p=p),
            lambda: A.CoarseDropout((1, 3), fill=draw.choice([0, 9, "random"]), p=p),
            lambda: A.OneOf([albumentations_step(draw), A.Sharpen()], p=p),
            lambda: A.RandomResizedCrop((32, 45)),
        ]
    )()


def through_library(transforms, image, seed):
    if isinstance(transforms[0], A.BasicTransform | A.BaseCompose):
        rng, compose = StageRng(), A.Compose(copy.deepcopy(transforms))
        compose.set_random_state(rng.numpy, rng.python)
        rng.reseed(seed)
        return compose(image=image, force_apply=True)["image"]
    seed_globals(seed)
    return np.atleast_3d(v1.Compose(transforms)(Image.fromarray(image.squeeze())))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::lightning_lazydata.errors.LazyDataWarning", "ignore:The image is already gray")
@pytest.mark.parametrize("any_step", [torchvision_step, timm_step, albumentations_step])
def test_any_mix_of_steps_gives_the_pixels_of_their_library(any_step):
    draw, ran_direct = random.Random(0), set()
    for _ in range(150):
        transforms = [any_step(draw) for _ in range(draw.randint(1, 4))]
        stage = Pipeline(train=transforms).stage("train")
        ran_direct |= {type(step.transform).__name__ for step in stage.steps if direct.direct_step(step)}
        for seed in (draw.getrandbits(64) for _ in range(3)):
            grey = any_step is not timm_step and draw.random() < 0.1 and "fill=" not in str(transforms)
            image = noise(seed, draw.randint(20, 60), draw.randint(20, 60), 1 if grey else 3)
            image.flags.writeable = False
            expected = through_library(transforms, image, seed)
            for out in (None, np.zeros(expected.shape, np.uint8), np.zeros(image.shape, np.uint8)):
                np.testing.assert_array_equal(stage({"image": image}, seed, out)["image"], expected, str(stage.steps))
    assert ran_direct >= set(direct.MAKERS[any_step.__name__.removesuffix("_step")]) - {"Normalize", "MaybePILToTensor"}


def timm_recipe(**options):
    train = timm.create_transform(24, True, auto_augment="rand-m9-mstd0.5", re_prob=0.5, re_mode="pixel", **options)
    return train, timm.create_transform(24, **options)


def reference_recipe():
    closing = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))]
    train = [v2.RandomResizedCrop(24), v2.TrivialAugmentWide(), *closing, v2.RandomErasing(), v2.ToPureTensor()]
    return v2.Compose(train), v2.Compose([v2.Resize(28), v2.CenterCrop(24), *closing])


@pytest.mark.parametrize("recipe", [timm_recipe, reference_recipe])
def test_steps_after_a_normalize_get_the_floats_of_the_compose(recipe):
    train, evaluate = recipe()
    stage = Pipeline.from_compose(train, evaluate).stage("train")
    assert stage.called_transforms(None) == ["RandomErasing"]
    for seed in range(20):
        made = stage({"image": noise(seed)}, seed)["image"]
        seed_globals(seed)
        np.testing.assert_allclose(made, train(Image.fromarray(noise(seed))).permute(1, 2, 0), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_are_the_same_without_the_kernels_and_the_set_up_line_says_what_is_compiled(
    photos, channels_last, monkeypatch, caplog
):
    view = [v2.RandomApply([v2.ColorJitter(0.4, hue=0.1)], 0.5), v2.RandomApply([v2.RandomInvert()], 0.5)]
    views = Pipeline(train=[v2.RandomResizedCrop(24), Views(view, count=3)], eval=[v2.Resize((24, 24))])
    for pipeline in (views, Pipeline.from_compose(*timm_recipe())):
        fast = epoch(photos, pipeline=pipeline, channels_last=channels_last)
        with monkeypatch.context() as patched:
            patched.setenv(available.SWITCH, "0")
            assert_same(epoch(photos, pipeline=pipeline, channels_last=channels_last), fast)
    assert "train is compiled step by step but for RandomInvert; eval is compiled step by step;" in caplog.text
    assert "train is not compiled (LAZYDATA_KERNELS=0)" in caplog.text


def test_a_step_on_tensors_or_with_a_hook_or_beside_a_mask_that_it_moves_is_called():
    hooked = v2.RandomGrayscale()
    hooked.register_forward_hook(lambda *_: None)
    steps = [v2.ColorJitter(0.5), v2.CenterCrop(9), hooked, v2.ToImage(), v2.Resize(7)]
    stage, sample = Pipeline(train=steps).stage("train"), {"image": noise(0), "mask": noise(1)[..., 0]}
    assert stage.called_transforms(sample) == ["CenterCrop", "RandomGrayscale", "Resize"]
    assert stage.called_transforms({"image": noise(0, channels=1)}) is None
    assert_same(stage(sample, 1), Stage(stage.steps, "train", fast=False)(sample, 1))


def test_a_container_with_a_hook_is_called():
    hooked = v2.RandomApply([v2.RandomGrayscale()])
    hooked.register_forward_hook(lambda module, given, made: made.crop((0, 0, 2, 2)))
    assert Pipeline(train=[hooked]).stage("train")({"image": noise(0)}, 0)["image"].shape == (2, 2, 3)


@pytest.mark.parametrize("T", [v1, v2])
def test_a_timm_step_in_a_torchvision_container_draws_from_the_samples_seed(T):
    transforms = [T.RandomApply([timm.RandomResizedCropAndInterpolation(9), T.RandomGrayscale()], 1)]
    stage = Pipeline(train=transforms).stage("train")
    for seed in range(3):
        assert_same(stage({"image": noise(0)}, seed)["image"], through_library(transforms, noise(0), seed))


def test_contrast_rounds_as_albumentations_does_at_a_level_that_equals_the_mean():
    transforms = [A.ColorJitter(0, 0.9, 0, 0, p=1)]
    stage = Pipeline(train=transforms).stage("train")
    for level in range(0, 256, 5):
        image = np.full((4, 5, 3), level, np.uint8)
        assert_same(stage({"image": image}, level)["image"], through_library(transforms, image, level))


def test_a_class_that_draws_in_another_way_is_left_to_its_library():
    class RandomGrayscale(v2.RandomGrayscale):
        __module__ = v2.RandomGrayscale.__module__

        def forward(self, image):
            torch.rand(1)
            return super().forward(image)

    with pytest.warns(LazyDataWarning, match="RandomGrayscale differs from its kernel"):
        stage = Pipeline(train=[RandomGrayscale(), v2.ColorJitter(0.5)]).stage("train")
    assert stage.called_transforms(None) == ["RandomGrayscale"]


def test_making_a_stage_draws_nothing_and_it_runs_outside_the_inference_mode_that_made_it():
    direct._agrees.cache_clear()  # noqa: SLF001
    before = torch.get_rng_state()
    with torch.inference_mode():
        stage = Pipeline(train=[v2.RandomResizedCrop(9)]).stage("train")
    assert torch.equal(torch.get_rng_state(), before) and stage({"image": noise(0)}, 0)["image"].shape == (9, 9, 3)


def test_bare_timm_steps_get_what_they_would_in_a_compose(photos):
    steps = [
        timm.ResizeKeepRatio(30),
        timm.CenterCropOrPad(24),
        timm.auto_augment_transform("original", {"translate_const": 5}),
    ]
    pipeline = Pipeline(fixed=steps[:2], train=[steps[2], RandomErasing(1, device="cpu")])
    images = next(iter(ready(photos, pipeline=pipeline).train_dataloader()))[0]
    assert images.shape[1:] == (3, 24, 24) and (images == 0).all(1).flatten(1).any(1).all() and images.max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["fixed", "eval"])
def test_a_hugging_face_processor_is_a_step(photos, stage):
    processor = pytest.importorskip("transformers").ViTImageProcessor(size={"height": 16, "width": 20})
    pipeline = Pipeline(**{stage: [processor]}, **({"train": [processor]} if stage == "eval" else {}))
    dm = ready(photos, pipeline=pipeline, split={"val": 0, "test": 0})
    made = torch.cat([images for images, _ in dm.dataloader("train", "eval")])
    plain = ready(photos, pipeline=Pipeline(normalize=None), split={"val": 0, "test": 0}, batch_size=1)
    pictures = [v2.functional.to_pil_image(images[0]) for images, _ in plain.dataloader("train", "eval")]
    assert torch.equal(made, processor(pictures, return_tensors="pt")["pixel_values"])


@pytest.mark.slow
def test_floats_that_a_direct_normalize_leaves_in_fixed_are_cached_as_they_are(photos):
    steps = [v2.Resize((9, 12)), v2.ToTensor(), v2.Normalize([0.5], [0.25]), v2.RandomHorizontalFlip(p=1)]
    assert_same(
        epoch(photos, pipeline=Pipeline(fixed=steps)), epoch(photos, pipeline=Pipeline(train=steps, eval=steps))
    )

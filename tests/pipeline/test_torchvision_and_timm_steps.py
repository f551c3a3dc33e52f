"""Which of torchvision's and timm's steps run by rules, and Hugging Face's processors as steps."""

import copy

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
from lightning_lazydata.batching.route import Route
from lightning_lazydata.errors import LazyDataWarning
from lightning_lazydata.kernels import available
from lightning_lazydata.pipeline.checks import rule_check
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.seeds import StageRng, seed_globals


def called(stage, sample=None):
    return [name for name, by_rule in Route.of(stage, sample).ways if not by_rule]


def through_library(transforms, image, seed):
    if isinstance(transforms[0], A.BasicTransform | A.BaseCompose):
        rng, compose = StageRng(), A.Compose(copy.deepcopy(transforms))
        compose.set_random_state(rng.numpy, rng.python)
        rng.reseed(seed)
        return compose(image=image, force_apply=True)["image"]
    seed_globals(seed)
    return np.atleast_3d(v1.Compose(transforms)(Image.fromarray(image.squeeze())))


@pytest.mark.slow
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
    assert called(stage) == (["RandomErasing"] if recipe is timm_recipe else [])
    for seed in range(20):
        made = stage({"image": noise(seed)}, seed)["image"]
        seed_globals(seed)
        np.testing.assert_allclose(made, train(Image.fromarray(noise(seed))).permute(1, 2, 0), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_are_the_same_without_the_kernels_and_the_set_up_line_says_what_is_compiled(
    photos, channels_last, monkeypatch, caplog
):
    view = [v2.RandomApply([v2.ColorJitter(0.4, hue=0.1)], 0.5), v2.RandomApply([v2.RandomChannelPermutation()], 0.5)]
    views = Pipeline(train=[v2.RandomResizedCrop(24), Views(view, count=3)], eval=[v2.Resize((24, 24))])
    for pipeline in (views, Pipeline.from_compose(*timm_recipe())):
        fast = epoch(photos, pipeline=pipeline, channels_last=channels_last)
        with monkeypatch.context() as patched:
            patched.setenv(available.SWITCH, "0")
            assert_same(epoch(photos, pipeline=pipeline, channels_last=channels_last), fast)
    assert (
        "train is compiled step by step but for RandomChannelPermutation; eval is compiled step by step;" in caplog.text
    )
    assert "train is not compiled (LAZYDATA_KERNELS=0)" in caplog.text


def test_a_step_with_a_hook_or_with_no_rule_for_its_image_is_called():
    hooked = v2.RandomGrayscale()
    hooked.register_forward_hook(lambda *_: None)
    steps = [v2.ColorJitter(0.5), v2.CenterCrop(9), hooked, v2.ToImage(), v2.Resize(7, antialias=False)]
    stage, sample = Pipeline(train=steps).stage("train"), {"image": noise(0), "mask": noise(1)[..., 0]}
    assert called(stage, sample) == ["RandomGrayscale", "Resize"]
    assert "ColorJitter" in called(stage, {"image": noise(0).astype(np.uint16)})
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

    with pytest.warns(LazyDataWarning, match="RandomGrayscale differs from its library"):
        stage = Pipeline(train=[RandomGrayscale(), v2.ColorJitter(0.5)]).stage("train")
    assert called(stage) == ["RandomGrayscale"]


def test_making_a_stage_draws_nothing_and_it_runs_outside_the_inference_mode_that_made_it():
    rule_check._agrees.cache_clear()  # noqa: SLF001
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
def test_floats_that_the_rule_of_normalize_leaves_in_fixed_are_cached_as_they_are(photos):
    steps = [v2.Resize((9, 12)), v2.ToTensor(), v2.Normalize([0.5], [0.25]), v2.RandomHorizontalFlip(p=1)]
    assert_same(
        epoch(photos, pipeline=Pipeline(fixed=steps)), epoch(photos, pipeline=Pipeline(train=steps, eval=steps))
    )

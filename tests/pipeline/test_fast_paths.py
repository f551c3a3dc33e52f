"""A fast path may never change a pixel: each recipe also goes through albumentations' own Compose."""

import copy
import json
import random
import weakref

import albumentations as A
import cv2
import numpy as np
import pytest
from support.common import assert_same, epoch, noise, ready

from lightning_lazydata import LazyDataError, Pipeline
from lightning_lazydata.pipeline.adapters import planners
from lightning_lazydata.pipeline.rng import StageRng
from lightning_lazydata.storage import Jpeg

INTERPOLATIONS = [cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_AREA, cv2.INTER_LANCZOS4]
BORDERS = [cv2.BORDER_CONSTANT, cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101, cv2.BORDER_REPLICATE, cv2.BORDER_WRAP]


def any_step(draw):
    height, width = draw.choice([(24, 24), (draw.randint(8, 40), draw.randint(8, 40))])
    p = draw.choice([1, 1, 0.5, 0])
    resizing = {"interpolation": draw.choice(INTERPOLATIONS), "area_for_downscale": draw.choice([None, "image"])}
    padding = {"border_mode": draw.choice(BORDERS), "fill": draw.choice([0, 77, (1, 2, 3)])}
    return draw.choice(
        [
            lambda: A.RandomResizedCrop((height, width), p=p, **resizing),
            lambda: A.RandomSizedCrop((4, 8), (height, width), p=p, **resizing),
            lambda: A.Resize(height, width, p=p, **resizing),
            lambda: A.SmallestMaxSize(draw.choice([height, [height, width]]), p=p, **resizing),
            lambda: A.LongestMaxSize(max_size_hw=(height + 20, width + 20), p=p, **resizing),
            lambda: A.RandomCrop(height, width, pad_if_needed=True, pad_position="random", p=p, **padding),
            lambda: A.CenterCrop(height, width, pad_if_needed=True, p=p, **padding),
            lambda: A.Pad(draw.choice([4, (1, 2), (0, 1, 2, 3)]), p=p, **padding),
            lambda: A.PadIfNeeded(height, width, position=draw.choice(["center", "random"]), p=p, **padding),
            lambda: A.HorizontalFlip(p=p),
            lambda: A.VerticalFlip(p=p),
            lambda: A.RandomBrightnessContrast(),
            lambda: A.Affine(rotate=(-20, 20)),
        ]
    )()


def through_compose(transforms, image, seed):
    rng = StageRng()
    compose = A.Compose(copy.deepcopy(transforms))
    compose.set_random_state(rng.numpy, rng.python)
    rng.reseed(seed)
    return compose(image=image, force_apply=True)["image"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_steps_gives_the_pixels_of_compose(seed):
    draw, recognized = random.Random(seed), set()
    for _ in range(100):
        transforms = [any_step(draw) for _ in range(draw.randint(1, 4))]
        recognized |= {type(transform).__name__ for transform in transforms if planners.planner(transform)}
        stage = Pipeline(train=transforms).stage("train")
        for sample_seed in (draw.getrandbits(64) for _ in range(3)):
            image = noise(sample_seed, draw.randint(20, 60), draw.randint(20, 60), draw.choice([1, 3, 3, 4]))
            image.flags.writeable = False
            expected = through_compose(transforms, image, sample_seed)
            for out in (None, np.zeros(expected.shape, np.uint8), np.zeros((24, 24, image.shape[2]), np.uint8)):
                np.testing.assert_array_equal(
                    stage({"image": image}, sample_seed, out)["image"], expected, str(stage.steps)
                )
    assert recognized == set(planners.PLANNERS)


def test_the_imagenet_recipe_on_real_photos_gives_the_pixels_of_compose(real_data):
    pipeline = Pipeline.preset("imagenet")
    transforms = [*pipeline.fixed, *pipeline.train]
    stage, out = Pipeline(train=transforms).stage("train"), np.zeros((224, 224, 3), np.uint8)
    for seed, path in enumerate(sorted((real_data / "flowers").glob("*/*.jpg"))[::6]):
        photo = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        assert stage({"image": photo}, seed, out)["image"] is out
        np.testing.assert_array_equal(out, through_compose(transforms, photo, seed))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("preset", ["imagenet", "imagenet_strong", "cifar", "whole"])
def test_batches_are_the_same_with_the_fast_paths_off(photos, preset, channels_last, monkeypatch):
    arguments = {"pipeline": {"name": preset, "size": 28, "normalize": None}, "channels_last": channels_last}
    quick = epoch(photos, **arguments)
    monkeypatch.setattr(planners, "PLANNERS", {})
    assert_same(epoch(photos, storage="none", **arguments), quick)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_cached_jpeg_has_the_pixels_that_opencv_decodes(channels):
    for seed in range(40):
        stored = Jpeg().encode(noise(seed, seed + 1, 43 - seed, channels))
        expected = np.atleast_3d(cv2.imdecode(stored, cv2.IMREAD_UNCHANGED))[:, :, ::-1]
        np.testing.assert_array_equal(Jpeg().decode(stored), expected, strict=True)
    with pytest.raises(LazyDataError, match="damaged"):
        Jpeg().decode(stored[:-20])


@pytest.mark.slow
@pytest.mark.parametrize("color", ["rgb", "gray"])
def test_a_batch_that_is_planned_whole_equals_one_made_by_albumentations(photos, color, monkeypatch):
    draw, source = random.Random(0), {"root": photos, "color": color}
    runs = []
    for number in range(24):
        steps = [step for step in (any_step(draw) for _ in range(3)) if planners.planner(step)]
        steps += [draw.choice([A.RandomCrop(24, 24, pad_if_needed=True), A.Resize(80, 80)]), A.HorizontalFlip()]
        pipeline = Pipeline(train=steps, eval=[A.Resize(8, 8)], normalize=[None, "imagenet"][number % 2])
        codec = "raw" if number % 3 else "jpeg"
        runs.append({"pipeline": pipeline, "channels_last": number % 4 < 2, "split": {"train": 16}, "codec": codec})
    with monkeypatch.context() as patched:
        patched.setattr(planners, "PLANNERS", {})
        expected = [epoch(source, **arguments) for arguments in runs]
    loaders = [ready(source, **arguments).train_dataloader() for arguments in runs]
    monkeypatch.delattr(A.BasicTransform, "__call__")
    assert_same(list(map(list, loaders)), expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_is_plain_numbers_and_executing_it_draws_nothing(seed):
    draw = random.Random(seed)
    transforms = [step for step in (any_step(draw) for _ in range(8)) if planners.planner(step)]
    stage = Pipeline(train=transforms).stage("train")
    images = [noise(number, 30 + number, 50 - number) for number in range(10)]
    plans = [stage.plan({"image": image}, number) for number, image in enumerate(images)]
    assert all(plan.ops is not None for plan in plans) and any(plan.ops for plan in plans) and json.dumps(plans)
    before = stage.rng.python.getstate(), stage.rng.numpy.bit_generator.state
    for number in reversed(range(10)):
        made = stage.execute({"image": images[number]}, plans[number])
        np.testing.assert_array_equal(made["image"], through_compose(transforms, images[number], number))
    assert (stage.rng.python.getstate(), stage.rng.numpy.bit_generator.state) == before


def test_a_subclass_of_a_recognized_step_runs_its_own_code(photos):
    class Blank(A.HorizontalFlip):
        def apply(self, image, **params):
            return np.zeros_like(image)

    images, _ = epoch(photos, pipeline=Pipeline(fixed=[A.Resize(8, 8)], train=[Blank(p=1)]))[0]
    assert not images.any()


def test_a_crop_larger_than_the_image_names_the_step():
    stage = Pipeline(train=[A.RandomCrop(64, 64)]).stage("train")
    with pytest.raises(LazyDataError, match=r"train\.RandomCrop failed on a uint8 image of shape \(40, 48, 3\)"):
        stage({"image": noise(0)}, 0)


def test_an_op_that_fails_is_reported_under_the_name_of_its_step():
    stage = Pipeline(train={"border": A.PadIfNeeded(60, 60, fill=(1, 2, 3, 4, 5))}).stage("train")
    with pytest.raises(LazyDataError, match=r"train\.border failed"):
        stage({"image": noise(0)}, 0)


def test_a_batch_of_cached_jpegs_is_decoded_one_image_at_a_time(photos, monkeypatch):
    pipeline = Pipeline(fixed=[A.Resize(40, 40)], train=[A.RandomCrop(8, 8), A.InvertImg(p=1)])
    loader = ready(photos, pipeline=pipeline, codec="jpeg", batch_size=16).train_dataloader()
    decode, decoded, alive = Jpeg.decode, [], []

    def watched(codec, stored):
        alive.append(sum(image() is not None for image in decoded))
        decoded.append(weakref.ref(image := decode(codec, stored)))
        return image

    monkeypatch.setattr(Jpeg, "decode", watched)
    next(iter(loader))
    assert len(alive) == 16 and max(alive) <= 1

import functools
import itertools
import os
import random
from collections import Counter

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import assert_same, noise
from support.pipelines import noises, scene, serve, through
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.errors import ConfigError, RandomStepError

CORNERS = np.arange(4, dtype=np.uint8).reshape(2, 2, 1)
RNG, LEGACY, PYTHON, TORCH = np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()
WRAPPED = A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=7)

DRAWS = {
    "random": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "torch": lambda: torch.rand(()).item(),
    "own Generator": lambda: RNG.random(),
    "own RandomState": lambda: LEGACY.rand(),
    "own Random": PYTHON.random,
    "own torch.Generator": lambda: torch.rand((), generator=TORCH).item(),
}
UNSEEDABLE = {"new Generator": lambda: np.random.default_rng().random(), "urandom": lambda: os.urandom(1)[0] / 256}


def flip(sample, draw, axis, p=0.5):
    return sample | {"image": np.flip(sample["image"], axis)} if draw() < p else sample


def flips(first, second):
    return [functools.partial(flip, draw=DRAWS[name], axis=axis) for axis, name in enumerate((first, second))]


def wrapper(sample):
    return sample | WRAPPED(image=sample["image"])


class Flip:
    def __init__(self, axis):
        self.axis, self.rng = axis, np.random.default_rng(0)

    def __call__(self, sample):
        return flip(sample, self.rng.random, self.axis)


TWO_FLIPS = {
    "albumentations": [A.HorizontalFlip(), A.VerticalFlip()],
    "seeded Compose": WRAPPED,
    "nested": [A.Sequential([A.OneOf([A.HorizontalFlip()]), A.Sequential([A.VerticalFlip(p=1)])], p=1)],
    "torchvision": [T.RandomHorizontalFlip(), v2.RandomVerticalFlip()],
    "albumentations and torchvision": [A.HorizontalFlip(), T.RandomVerticalFlip()],
    "albumentations and random": [A.HorizontalFlip(), flips("random", "random")[0]],
    "random and numpy": flips("random", "numpy"),
    "numpy and torch": flips("numpy", "torch"),
    "own numpy generators": flips("own Generator", "own RandomState"),
    "own python and torch generators": flips("own Random", "own torch.Generator"),
    "objects with equal seeds": [Flip(0), Flip(1)],
    "function around a Compose": [wrapper],
}


def corners(steps, count, **arguments):
    """Which corner of each image comes to the top left."""
    pipeline = Pipeline(train=steps, normalize=None)
    return through([CORNERS] * count, pipeline, **{"batch_size": 100} | arguments)[:, 0, 0, 0].tolist()


@pytest.mark.parametrize("steps", TWO_FLIPS.values(), ids=TWO_FLIPS)
def test_two_even_flips_give_all_four_outcomes_about_equally(steps):
    counts = Counter(corners(steps, 400))
    assert all(70 <= counts[corner] <= 130 for corner in range(4)), counts


def test_an_even_step_in_an_even_container_fires_a_quarter_of_the_time():
    assert 70 <= sum(corners([A.Sequential([A.HorizontalFlip()], p=0.5)], 400)) <= 130


@pytest.mark.parametrize("steps", TWO_FLIPS.values(), ids=TWO_FLIPS)
def test_a_samples_pixels_depend_on_nothing_that_ran_before(steps):
    dataset = serve([CORNERS] * 24, Pipeline(train=steps, normalize=None)).dataset("train")
    backwards = []
    for position in reversed(range(24)):
        for draw in DRAWS.values():
            draw()
        backwards.append(int(dataset[position][0, 0, 0]))
    assert corners(steps, 24, batch_size=5) == backwards[::-1]


class Shift(A.NoOp):
    def __init__(self):
        super().__init__(p=1)
        self.rng = np.random.default_rng(0)

    def apply_to_bboxes(self, boxes, **params):
        return boxes + np.array([0, 0, self.rng.random() / 100, 0, 0])


def test_a_transforms_own_generator_is_seeded_when_it_moves_boxes():
    dataset = serve([scene(0)] * 2, Pipeline(train=[Shift()])).dataset("train")
    dataset.set_epoch(0)
    first, other, again = (dataset[position][1]["boxes"].tolist() for position in (0, 1, 0))
    assert first == again != other


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_workers_draw_as_the_main_process_does(start):
    steps = [wrapper, Flip(1), T.RandAugment(), A.GaussNoise(), *flips("own Generator", "numpy"), v2.AutoAugment()]
    images, pipeline = [noise(0)] * 16, Pipeline(train=steps)
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    assert_same(through(images, pipeline, batch_size=3, **workers), through(images, pipeline))


@pytest.mark.slow
def test_seed_and_epoch_change_the_draws_of_every_kind_of_step():
    for steps in TWO_FLIPS.values():
        loader = serve([CORNERS] * 24, Pipeline(train=steps, normalize=None), batch_size=24).train_dataloader()
        first, second = (next(iter(loader))[:, 0, 0, 0].tolist() for _ in range(2))
        assert second != first != corners(steps, 24, seed=1)


def test_the_callers_random_state_is_left_alone():
    def restart():
        for seed in (random.seed, np.random.seed, torch.manual_seed, LEGACY.seed, PYTHON.seed, TORCH.manual_seed):
            seed(3)
        RNG.bit_generator.state = np.random.PCG64(3).state

    restart()
    expected = [draw() for draw in DRAWS.values()]
    restart()
    live = [A.GaussNoise(), T.ColorJitter(0.5), *(step for name in DRAWS for step in flips(name, name))]
    dm = serve(noises(6), Pipeline(fixed=[T.Resize(20), lambda sample: sample], train=live), storage="memmap")
    list(dm.train_dataloader()), dm.dataset("train")[0], dm.fields
    Pipeline.from_compose(T.RandomCrop(8), T.RandomCrop(8))
    assert [draw() for draw in DRAWS.values()] == expected


def prepare(step, images=None, **arguments):
    serve(images or noises(3), Pipeline(fixed=[step]), **arguments)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (A.ToGray(), "ToGray"),
        (A.Sequential([A.Resize(8, 8), A.Equalize()], p=1), "Sequential.Equalize"),
        (A.OneOf([A.NoOp()]), "OneOf"),
        (T.RandomHorizontalFlip(), "RandomHorizontalFlip"),
        (v2.RandomApply([v2.Grayscale()]), "RandomApply"),
    ],
)
def test_a_step_that_fires_by_chance_is_refused_in_fixed_at_once(step, name):
    with pytest.raises(RandomStepError) as caught:
        Pipeline(fixed=[step])
    assert str(caught.value) == (
        f"data.pipeline.fixed.{name} is random (p=0.5), so the cache would keep one outcome for ever. "
        "Move it to data.pipeline.train, or set p=1. If it is too slow for every epoch, data.pipeline.offline caches "
        "several outcomes."
    )


@pytest.mark.parametrize("storage", ["memmap", "none"])
@pytest.mark.parametrize(
    "step",
    [
        A.RandomCrop(8, 8),
        A.CLAHE(p=1),
        A.RandomGravel(p=1),
        A.PadIfNeeded(64, 64, position="random"),
        A.OneOf([A.NoOp(p=0.99), A.InvertImg(p=0.01)], p=1),
        T.RandomCrop(8),
        v2.TrivialAugmentWide(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_step_with_a_range_is_refused_in_fixed(step, storage):
    with pytest.raises(RandomStepError, match=rf"fixed\.{type(step).__name__} is random .* data\.pipeline\.train"):
        prepare(step, storage=storage)


@pytest.mark.parametrize("step", [A.Rotate(p=1), A.RandomCrop(40, 48), T.RandomRotation(30)])
def test_a_random_step_is_refused_even_if_the_probed_images_hide_it(step):
    with pytest.raises(RandomStepError):
        prepare(step, [np.zeros((40, 48, 3), np.uint8)] * 3)


@pytest.mark.parametrize("draw", (DRAWS | UNSEEDABLE).values(), ids=DRAWS | UNSEEDABLE)
def test_user_code_that_seldom_fires_is_refused_in_fixed_whatever_its_generator(draw):
    with pytest.raises(RandomStepError, match=r"fixed\.flip is random .* or take the chance out of it"):
        prepare(functools.partial(flip, draw=draw, axis=0, p=0.05), [CORNERS] * 3)


class Brighten(A.ImageOnlyTransform):
    def apply(self, image, **params):
        return image // random.randint(1, 2)


@pytest.mark.parametrize(
    "step",
    [
        Brighten(p=1),
        A.Lambda(image=lambda image, **params: image + np.random.randint(2, dtype=np.uint8)),
        T.Lambda(lambda image: image.rotate(random.choice([0, 90]))),
        functools.partial(flip, draw=itertools.cycle([0, 1]).__next__, axis=0),
        wrapper,
    ],
)
def test_user_code_in_any_wrapping_is_refused_in_fixed(step):
    with pytest.raises(RandomStepError):
        prepare(step)


@pytest.mark.parametrize(
    "step",
    [
        A.Rotate(limit=(90, 90), p=1),
        A.CLAHE(clip_limit=(2, 2), p=1),
        A.GaussianBlur(blur_limit=(5, 5), sigma_limit=(1, 1), p=1),
        A.RandomBrightnessContrast((0.1, 0.1), (0.2, 0.2), p=1),
        A.OneOf([A.InvertImg()], p=1),
        A.HorizontalFlip(p=0),
        T.RandomRotation((90, 90)),
        v2.RandomHorizontalFlip(p=1),
        lambda sample: sample | {"image": np.random.default_rng(0).permutation(sample["image"])},
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_range_of_one_value_is_not_random(step):
    images = noises(1)
    assert_same(through(images, Pipeline(fixed=[step])), through(images, Pipeline(train=[step])))


def test_steps_that_make_several_images_are_refused_in_fixed():
    with pytest.raises(RandomStepError, match=r"fixed\.Views is random"):
        Pipeline(fixed=[Views([A.HorizontalFlip()])])
    with pytest.raises(ConfigError, match=r"fixed\.FiveCrop makes several images"):
        prepare(T.FiveCrop(8), storage="memmap")

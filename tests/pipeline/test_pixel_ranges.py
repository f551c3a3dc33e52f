"""Steps that normalize, rescale or clip pixels give the right values, or are refused."""

import contextlib
import warnings

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import module, no_warning, noise
from support.pipelines import MEAN, STD, noises, runner, serve, smooth, standardize, through, transform_classes
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, Pipeline, Views
from lightning_lazydata.errors import StepError

WEIGHTS = ResNet50_Weights.DEFAULT.transforms(crop_size=32, resize_size=40)


def as_a_processor_does(sample):
    return {**sample, "image": ((sample["image"] / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)}


@pytest.mark.parametrize("stage", ["eval", "fixed"])
@pytest.mark.parametrize("step", [standardize, as_a_processor_does])
def test_a_step_that_normalizes_is_refused_beside_normalize(step, stage):
    pipeline = Pipeline(**{stage: [step, A.HorizontalFlip(p=1)]}, normalize="imagenet")
    refused = pytest.raises(StepError, match="images are already normalized")
    with refused, warnings.catch_warnings(action="ignore"):
        through(noises(2), pipeline, "eval")


def test_the_transforms_of_weights_beside_a_normalize_in_train_are_normalized_once():
    pipeline = Pipeline(train=[T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(MEAN, STD)], eval=[WEIGHTS])
    with no_warning():
        torch.testing.assert_close(through(noises(2), pipeline, "eval"), through(noises(2), pipeline, "train"))


@pytest.mark.parametrize("normalize", ["unit", "dataset", None])
def test_a_stage_that_alone_normalizes_is_refused_before_either_is_served(normalize):
    for train, evaluate in (([A.RandomCrop(32, 32)], [WEIGHTS]), ([standardize], [lambda sample: sample])):
        pipeline = Pipeline(train=train, eval=evaluate, normalize=normalize)
        with pytest.raises(StepError, match=r"normalizes images .* and data.pipeline.\w+ does not"):
            serve(noises(2), pipeline).train_dataloader()
        assert len(through(noises(2), pipeline, accept="float_range")) == 2
    with no_warning():
        assert through(noises(2), Pipeline(eval=[WEIGHTS]), "eval").min() < -1


def test_noise_and_signed_data_are_not_taken_for_normalized():
    noisy = Pipeline(train=[T.ToTensor(), v2.GaussianNoise(sigma=0.3, clip=False)], normalize="imagenet")
    halved = Pipeline(train=[lambda s: {"image": s["image"] / 2}], normalize={"mean": 0.1, "std": 2})
    with no_warning():
        assert through([np.zeros((40, 40, 3), np.uint8)], noisy).min() < -4
        assert through([smooth("f4") * 8 - 6], halved).min() < -1


@pytest.mark.parametrize("normalize", ["unit", "imagenet", {"mean": 0.5, "std": 0.5}])
def test_floats_that_were_never_scaled_are_refused(normalize):
    floats, to_floats = [image.astype("f4") for image in noises(4)], [v2.ToImage(), v2.ToDtype(torch.float32)]
    for images, steps in ((floats, []), (noises(4), to_floats), (noises(4), [lambda s: {"image": s["image"] * 1.0}])):
        with pytest.raises(StepError, match=r"values of about \d+ to 25\d, far outside .* to dataset"):
            serve(images, Pipeline(train=steps, normalize=normalize)).train_dataloader()
    for fitting in ("dataset", None, {"mean": 128, "std": 64}):
        assert len(through(floats, Pipeline(normalize=fitting))) == 4


def test_a_streams_floats_are_judged_too():
    class Scans(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (smooth("f4", seed) * 4000 for seed in range(6))

    with pytest.raises(StepError, match="far outside"):
        list(module({"train": Scans()}, pipeline=Pipeline()).train_dataloader())


@pytest.mark.parametrize("odd", range(3))
def test_one_odd_sample_decides_nothing(odd):
    images = [smooth("f4", seed) * (255 if seed == odd else 1) for seed in range(6)]
    assert len(through(images, Pipeline(fixed=[A.RandomBrightnessContrast((0, 0), (0, 0), p=1)]))) == 6
    assert len(through(images, Pipeline(train=[A.GaussNoise()], normalize="imagenet"))) == 6
    with pytest.raises(StepError, match="far outside"):
        through([image * (seed != odd) * 255 for seed, image in enumerate(images)], Pipeline())


def test_normalize_steps_that_differ_by_rounding_are_the_same():
    exact, rounded = T.Normalize(MEAN, STD), T.Normalize(torch.tensor(MEAN), np.float32(STD))
    expected = through(noises(2), Pipeline(normalize="imagenet"))
    for pipeline in (
        Pipeline(train=[exact], eval=[rounded]),
        Pipeline(train=[rounded], normalize="imagenet"),
        Pipeline.from_compose(T.Compose([T.ToTensor(), exact]), T.Compose([T.ToTensor(), rounded])),
    ):
        assert pipeline.train == pipeline.eval == []
        torch.testing.assert_close(through(noises(2), pipeline), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint16", "float64", "int16"])
def test_a_colour_step_gives_on_any_dtype_what_it_gives_on_floats_or_is_refused(dtype):
    image, ran = smooth(dtype), set()
    white = 1 if dtype == "float64" else np.iinfo(dtype).max
    for name, arguments in transform_classes().items():
        if not issubclass(getattr(A, name), A.ImageOnlyTransform) or name in ("ToFloat", "FromFloat", "Normalize"):
            continue
        with contextlib.suppress(StepError), warnings.catch_warnings(action="ignore"):
            run = runner([A.OneOf([getattr(A, name)(**arguments, p=1)], p=1)])
            made, expected = (run({"image": given}, 1)["image"] for given in (image, (image / white).astype("f4")))
            assert made.dtype == dtype and np.abs(made / white - expected).mean() < 0.02, name
            ran.add(name)
    assert "ChannelShuffle" in ran and ("RandomGamma" in ran) == (dtype != "int16")


def test_steps_that_leave_0_to_1_on_purpose_are_not_taken_for_normalizing():
    def hounsfield(sample):
        return {"image": sample["image"].astype("f4") - 1024}

    scan = noise(0).astype(np.uint16) * 8
    erasing = Pipeline(
        train=[v2.ToDtype(torch.float32, True), v2.RandomErasing(1, (0.7, 0.8), (1, 1), "random")], normalize="imagenet"
    )
    with no_warning():
        assert through([scan], Pipeline(train=[hounsfield], normalize={"mean": 400, "std": 800})).min() < -1.5
        assert through(noises(2), erasing).min() < -5


def test_the_transforms_of_weights_are_refused_beside_normalize_whatever_the_pixels():
    with pytest.raises(LazyDataError, match=r"has a Normalize step.* is set as well"):
        Pipeline(eval=[WEIGHTS], normalize="imagenet")


@pytest.mark.parametrize(
    "stages",
    [
        {"train": [A.GaussNoise(p=0.01)]},
        {"train": [A.OneOf([A.HorizontalFlip(), A.RandomBrightnessContrast()])]},
        {"train": [Views([v2.RandomApply([v2.ColorJitter(0.4)])])]},
        {"fixed": [A.RandomBrightnessContrast((0.1, 0.1), (0, 0), p=1)]},
        {"batch": [v2.ColorJitter(0.4)]},
    ],
)
@pytest.mark.parametrize(("low", "high"), [(-1000, 3000), (-1, 1)])
def test_a_step_that_would_clip_a_scan_to_0_to_1_is_refused(stages, low, high):
    scans = [smooth("f4", seed) * (high - low) + low for seed in range(3)]
    with pytest.raises(StepError, match=rf"pipeline\.{next(iter(stages))}.* takes them for 0-1 and clips them"):
        serve(scans, Pipeline(**stages, normalize="dataset")).train_dataloader()


def test_a_scan_passes_steps_that_keep_its_range_and_any_step_once_it_is_scaled():
    steps = [A.HorizontalFlip(), A.Blur(p=1), lambda s: {"image": (s["image"] + 1000) / 4000}, A.GaussNoise(p=1)]
    assert through([smooth("f4") * 4000 - 1000], Pipeline(train=steps)).std() > 0.1

"""Steps that normalize, rescale or clip pixels give the right values, or are reported."""

import contextlib
import warnings

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import no_warning, noise
from support.pipelines import MEAN, STD, noises, runner, smooth, standardize, through, transform_classes
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, LazyDataWarning, Pipeline
from lightning_lazydata.errors import StepError

WEIGHTS = ResNet50_Weights.DEFAULT.transforms(crop_size=32, resize_size=40)


def as_a_processor_does(sample):
    return {**sample, "image": ((sample["image"] / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)}


@pytest.mark.parametrize("stage", ["eval", "fixed"])
@pytest.mark.parametrize("step", [standardize, as_a_processor_does])
def test_a_step_that_normalizes_is_refused_beside_normalize(step, stage):
    pipeline = Pipeline(**{stage: [step, A.HorizontalFlip(p=1)]}, normalize="imagenet")
    refused = pytest.raises(StepError, match=f"{stage}.{step.__name__} gives an image that is already normalized")
    with refused, warnings.catch_warnings(action="ignore"):
        through(noises(2), pipeline, "eval")


def test_the_transforms_of_weights_beside_a_normalize_in_train_are_normalized_once():
    pipeline = Pipeline(train=[T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(MEAN, STD)], eval=[WEIGHTS])
    with no_warning():
        torch.testing.assert_close(through(noises(2), pipeline, "eval"), through(noises(2), pipeline, "train"))


def test_a_stage_that_alone_normalizes_gives_a_warning():
    with pytest.warns(LazyDataWarning, match="normalizes the image, and no step in data.pipeline.train does"):
        through(noises(2), Pipeline(train=[A.RandomCrop(32, 32)], eval=[WEIGHTS]), "eval")
    with no_warning():
        assert through(noises(2), Pipeline(eval=[WEIGHTS]), "eval").min() < -1


def test_noise_and_signed_data_are_not_taken_for_normalized():
    noisy = Pipeline(train=[T.ToTensor(), v2.GaussianNoise(sigma=0.3, clip=False)], normalize="imagenet")
    halved = Pipeline(train=[lambda s: {"image": s["image"] / 2}], normalize={"mean": 0.1, "std": 2})
    with no_warning():
        assert through([np.zeros((40, 40, 3), np.uint8)], noisy).min() < -4
        assert through([smooth("f4") * 8 - 6], halved).min() < -1


def test_floats_that_were_never_scaled_give_a_warning():
    with pytest.warns(LazyDataWarning, match="lambda turns a uint8 image into floats of up to 255"):
        through(noises(2), Pipeline(train=[lambda s: {"image": s["image"].astype("f4")}]))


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


def test_a_step_that_clips_a_scan_to_0_to_1_gives_a_warning():
    scan = smooth("f4") * 4000 - 1000
    with pytest.warns(LazyDataWarning, match="GaussNoise clips floats to 0-1"):
        through([scan], Pipeline(train=[A.GaussNoise(p=1)]))

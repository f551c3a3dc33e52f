import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from support.common import assert_same
from support.pipelines import MEAN, STD, chw, noises, serve, through
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.errors import ConfigError

IMAGES = noises(4)
PIXELS = torch.stack([chw(image) for image in IMAGES])


def normalized(unit, mean, std):
    return (unit - torch.tensor(mean).reshape(-1, 1, 1)) / torch.tensor(std).reshape(-1, 1, 1)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=2e-6)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, PIXELS),
        ("unit", PIXELS / 255),
        ("imagenet", normalized(PIXELS / 255, MEAN, STD)),
        ({"mean": 0.5, "std": 0.25}, normalized(PIXELS / 255, 0.5, 0.25)),
        ({"mean": [0.1, 0.2, 0.3], "std": 2.0}, normalized(PIXELS / 255, [0.1, 0.2, 0.3], 2.0)),
    ],
)
def test_each_form_gives_its_values(setting, expected, channels_last):
    assert_same(through(IMAGES, Pipeline(normalize=setting), channels_last=channels_last), expected)


def test_dataset_is_measured_on_the_training_split_alone():
    dark, bright = [image // np.uint8([2, 4, 8]) for image in noises(6)], [np.full((40, 48, 3), 255, np.uint8)] * 2
    dm = serve(dark + bright, Pipeline(normalize="dataset"), split={"val": "000[67]", "test": 0})
    unit = torch.stack([chw(image) for image in dark]).double() / 255
    mean, std = unit.mean((0, 2, 3)).tolist(), unit.std((0, 2, 3), correction=0).tolist()
    torch.testing.assert_close(next(iter(dm.train_dataloader())), normalized(unit.float(), mean, std))
    torch.testing.assert_close(next(iter(dm.val_dataloader())), normalized(torch.ones(2, 3, 40, 48), mean, std))


@pytest.mark.parametrize(
    "convert", [lambda image: image.astype(np.uint16) * 257, lambda image: image / 255], ids=["uint16", "float"]
)
@pytest.mark.parametrize("pipeline", [Pipeline(normalize="imagenet"), Pipeline(train=[A.Normalize()])])
def test_white_is_white_in_every_dtype(convert, pipeline):
    assert_close(through(list(map(convert, IMAGES)), pipeline), normalized(PIXELS / 255, MEAN, STD))


def test_imagenet_on_grey_uses_the_average_of_its_channels():
    grey = through([image[..., :1] for image in IMAGES], Pipeline(normalize="imagenet"))
    assert_close(grey, normalized(PIXELS[:, :1] / 255, 0.449, 0.226))


@pytest.mark.parametrize(
    ("closing", "setting"),
    [
        ([A.Normalize(), ToTensorV2()], "imagenet"),
        ([T.ToTensor(), T.Normalize(MEAN, STD)], "imagenet"),
        ([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.ToPureTensor()], "imagenet"),
        ([{"Normalize": {"mean": 0.5, "std": 0.5}}], {"mean": [0.5], "std": [0.5]}),
        ([T.ToTensor()], "unit"),
    ],
)
@pytest.mark.parametrize("stage", ["fixed", "train", "eval"])
def test_a_closing_step_becomes_the_setting(closing, setting, stage):
    pipeline = Pipeline(**{stage: [A.Resize(8, 8), *closing]}, normalize=None)
    assert (len(getattr(pipeline, stage)), pipeline.normalize) == (1, setting)


def test_a_normalize_that_closes_every_view_becomes_the_setting():
    pipeline = Pipeline(train=[Views(T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)]))])
    assert pipeline.normalize == "imagenet"
    assert_close(next(iter(serve(IMAGES, pipeline).train_dataloader())), [normalized(PIXELS / 255, MEAN, STD)] * 2)


@pytest.mark.parametrize(
    "stages",
    [
        {"train": [A.Normalize(), A.NoOp()], "eval": [A.Normalize()]},
        {"train": [A.Sequential([A.Normalize()], p=1)], "eval": [A.Normalize()]},
        {"train": [torch.nn.Sequential(T.ConvertImageDtype(torch.float32), T.Normalize(MEAN, STD))]},
        {"fixed": [A.Normalize()], "train": [A.NoOp()]},
    ],
)
@pytest.mark.parametrize("stage", ["train", "eval"])
def test_images_are_normalized_once_wherever_the_step_stands(stages, stage):
    assert_close(through(IMAGES, Pipeline(**stages), stage), normalized(PIXELS / 255, MEAN, STD))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"normalize": "imagnet"}, "Did you mean 'imagenet'"),
        ({"normalize": {"mean": 0.5, "sdt": 1}}, "Did you mean 'std'"),
        ({"normalize": {"mean": 0.5}}, r"normalize\.std is required"),
        ({"normalize": {"mean": 0.5, "std": 0}}, "above 0"),
        ({"normalize": {"mean": [0, 0], "std": [1, 1, 1]}}, "a number for each channel"),
        ({"normalize": {"mean": [0, 0], "std": 1}}, "2 means, but the image has 3 channels"),
        ({"normalize": {"mean": [123.7, 116.3, 103.5], "std": 58}}, "Divide mean and std by 255"),
        ({"train": [A.Normalize()], "normalize": "dataset"}, "Remove one of them"),
        ({"train": [A.Normalize(normalization="min_max")], "normalize": "imagenet"}, "Remove one of them"),
        ({"train": [A.Normalize()], "eval": [A.Normalize(0.5, 0.5)]}, "different Normalize steps"),
        ({"train": [T.Normalize(MEAN, STD), T.RandomErasing()]}, r"eval has none.* Add it to data\.pipeline\.eval"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(arguments, message):
    with pytest.raises(ConfigError, match=message):
        through(IMAGES, Pipeline(**arguments))

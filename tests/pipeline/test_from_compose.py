import logging
import warnings
from pathlib import Path

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from albumentations.pytorch import ToTensorV2
from PIL import Image
from support.common import assert_same, noise, ready, save_image
from support.pipelines import EVERYTHING_TRAINS, MEAN, STD, noises, scene, serve, through
from timm.data import create_transform
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import ConfigError, StepError
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.seeds import StageRng, globals_kept, sample_seeds, seed_globals

SEEDS = sample_seeds(hash_texts(f"{i:04d}" for i in range(16)), 0, 0)


def directly(compose, seed, image, **fields):
    """What the Compose itself gives when its generators stand where the loader puts them for this sample."""
    with globals_kept():
        seed_globals(seed)
        if not isinstance(compose, A.Compose):
            return compose(Image.fromarray(image.squeeze()))
        draws = StageRng()
        draws.reseed(seed)
        compose.set_random_state(draws.numpy, draws.python)
        return compose(force_apply=True, image=image, **fields)


class TwoCrops:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image), self.transform(image)]


def closing(library=T):
    return [library.ToTensor(), library.Normalize(MEAN, STD)]


def closing_v2():
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def both(*steps):
    return [*steps], [*steps]


with warnings.catch_warnings(action="ignore"):
    # Each has the train and eval steps, and how many of them can be cached.
    TORCHVISION = {
        "imagenet": (
            [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), *closing()],
            [T.Resize(28), T.CenterCrop(24), *closing()],
            0,
        ),
        "erasing after normalize": (
            [T.Resize(28), T.RandomCrop(24, 2), T.AutoAugment(), *closing(), T.RandomErasing(0.7, value="random")],
            [T.Resize(28), T.CenterCrop(24), *closing()],
            1,
        ),
        "v2 on PIL": (
            [v2.Resize(28), v2.RandAugment(), v2.PILToTensor(), *closing_v2(), v2.RandomErasing(), v2.ToPureTensor()],
            [v2.Resize(28), *closing(v2)],
            1,
        ),
        "v2 on tensors": (
            [v2.ToImage(), v2.Resize(28), v2.TrivialAugmentWide(), v2.JPEG((40, 90)), *closing_v2()],
            [v2.ToImage(), v2.Resize(28), *closing_v2()],
            1,
        ),
        "the same random steps": (*both(T.Resize(28), T.RandomCrop(20), T.TrivialAugmentWide(), T.ToTensor()), 1),
        "resize after ToTensor": (*both(T.ToTensor(), T.Resize(28), T.Normalize(0.5, 0.5)), 0),
        "uint8": (*both(T.CenterCrop(20), T.PILToTensor()), 1),
        "timm's uint8": (*both(*create_transform(20, normalize=False).transforms, T.RandomRotation(30)), 3),
        "unscaled floats": (*both(v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120] * 3, [60] * 3)), 0),
        "grey": (*both(T.Grayscale(), T.ToTensor(), T.Normalize((0.13,), (0.31,))), 1),
        "lambdas": (
            *both(lambda image: image.convert("L"), T.ToTensor(), T.Lambda(lambda x: x.repeat(3, 1, 1) - 1)),
            1,
        ),
        "through numpy": (*both(np.array, lambda array: array[::2].copy(), T.ToTensor()), 1),
        "back to PIL": (*both(T.ToTensor(), T.RandomErasing(), T.ToPILImage(), T.RandAugment(), T.ToTensor()), 0),
        "nested": (*both(T.Compose([T.Resize(20), T.ToTensor()]), T.Compose([lambda x: x * 2, T.GaussianBlur(3)])), 1),
        "containers": (
            [T.RandomApply([T.ColorJitter(0.4)]), T.RandomChoice([T.AugMix(), T.RandomGrayscale()]), *closing()],
            [T.ToTensor(), T.Normalize(0.5, 0.5)],
            0,
        ),
        "two crops": ([TwoCrops(T.Compose([T.RandomCrop(20), *closing()]))], closing(), 0),
    }


@pytest.mark.parametrize(("train", "eval", "cached"), TORCHVISION.values(), ids=TORCHVISION)
def test_torchvision_composes_give_what_they_give_by_themselves(train, eval, cached):
    composes = {"train": T.Compose(train), "eval": v2.Compose(eval)}
    pipeline = Pipeline.from_compose(*composes.values())
    assert len(pipeline.fixed) == cached
    dm = serve(noises(8), pipeline, storage="memmap")
    for stage, compose in composes.items():
        expected = [directly(compose, seed, image) for seed, image in zip(SEEDS, noises(8), strict=False)]
        batch = next(iter(dm.dataloader("train", stage)))
        torch.testing.assert_close(batch, torch.utils.data.default_collate(expected), rtol=0, atol=1e-6)


def test_real_photos_come_out_as_from_torchvisions_image_folder(real_data):
    compose = T.Compose([T.Resize(64), T.CenterCrop(56), *closing()])
    theirs = ImageFolder(real_data / "flowers", compose)
    rows = {Path(path).relative_to(theirs.root).as_posix(): row for row, (path, _) in enumerate(theirs.samples)}
    dm = ready(theirs.root, pipeline=Pipeline.from_compose(compose, compose), split={"val": 20}, storage="none")
    assert len(dm.pipeline.fixed) == 2
    for key, ours in zip(dm.keys("val"), dm.dataset("val"), strict=True):
        torch.testing.assert_close(ours, theirs[rows[key]], rtol=0, atol=1e-6)


def test_a_large_jpeg_reaches_the_compose_at_its_full_size(tmp_path):
    file = save_image(tmp_path / "photos" / "large.jpg", noise(0, 400, 480))
    compose = A.Compose([A.SmallestMaxSize(32), ToTensorV2()])
    dm = ready(file.parent, pipeline=Pipeline.from_compose(compose, compose), split=EVERYTHING_TRAINS)
    assert_same(dm.dataset("train")[0], compose(image=np.array(Image.open(file)))["image"])


def test_ten_crop_as_torchvision_documents_it_gives_ten_views():
    crops = T.Compose([T.TenCrop(20), T.Lambda(lambda crops: torch.stack([T.ToTensor()(crop) for crop in crops]))])
    views = serve([noise(0)], Pipeline.from_compose(crops, crops)).dataset("train", "eval")[0]
    assert_same(torch.stack(views), crops(Image.fromarray(noise(0))))


@pytest.mark.parametrize(
    ("ending", "convert"),
    [
        ([A.Normalize()], np.asarray),
        ([A.Normalize()], np.float32),
        ([A.Normalize(mean=(120, 110, 100), std=60, max_pixel_value=1)], np.asarray),
        ([A.Normalize(), A.CoarseDropout()], np.asarray),
        ([A.Normalize(normalization="image_per_channel")], np.asarray),
        ([A.ToFloat()], np.asarray),
        ([], np.asarray),
    ],
)
def test_albumentations_composes_give_what_they_give_by_themselves(ending, convert):
    some = A.OneOf([A.Blur(), A.Rotate()])
    train = A.Compose([A.SmallestMaxSize(32), A.RandomCrop(24, 24), A.HorizontalFlip(), some, *ending, ToTensorV2()])
    eval = A.Compose([A.SmallestMaxSize(32), A.CenterCrop(24, 24), *ending, ToTensorV2()])
    pipeline, images = Pipeline.from_compose(train, eval), [convert(image) for image in noises(8)]
    assert len(pipeline.fixed) == 1
    for stage, compose in (("train", train), ("eval", eval)):
        expected = [directly(compose, seed, image)["image"] for seed, image in zip(SEEDS, images, strict=False)]
        torch.testing.assert_close(through(images, pipeline, stage), torch.stack(expected), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{"min_visibility": 0.6}, {"min_area": 280}, {"min_width": 17}])
def test_bbox_params_drop_the_boxes_that_the_compose_drops(limits):
    def compose(*steps, **limits):
        boxes = A.BboxParams("pascal_voc", label_fields=["classes"], **limits)
        return A.Compose([A.LongestMaxSize(60), *steps, ToTensorV2()], bbox_params=boxes)

    composes = {"train": compose(A.RandomCrop(40, 40), A.HorizontalFlip(), **limits), "eval": compose()}
    pipeline = Pipeline.from_compose(*composes.values())
    assert len(pipeline.fixed) == 1
    scenes = [{name: scene(seed)[name] for name in ("image", "boxes")} for seed in range(16)]
    dm = serve(scenes, pipeline, storage="memmap")
    kept = dict.fromkeys(composes, 0)
    for stage, compose in composes.items():
        for seed, given, (image, target) in zip(SEEDS, scenes, dm.dataset("train", stage), strict=True):
            expected = directly(compose, seed, given["image"], bboxes=given["boxes"], classes=[1, 2, 3])
            assert_same(image, expected["image"])
            assert target["labels"].tolist() == expected["classes"]
            np.testing.assert_allclose(target["boxes"], np.reshape(expected["bboxes"], (-1, 4)), atol=1e-3)
            kept[stage] += len(target["labels"])
    assert 0 < kept["train"] < kept["eval"] == 48


def test_the_division_is_logged(caplog):
    with caplog.at_level(logging.INFO, "lightning_lazydata"):
        Pipeline.from_compose(
            T.Compose([T.Resize(256), T.RandomCrop(224), *closing()]),
            T.Compose([T.Resize(256), T.CenterCrop(224), *closing()]),
        )
    assert caplog.messages == ["Pipeline(fixed=[Resize], train=[RandomCrop], eval=[CenterCrop], normalize='imagenet')"]


def test_steps_with_other_arguments_are_not_shared():
    assert Pipeline.from_compose(A.Compose([A.Resize(8, 8)]), A.Compose([A.Resize(8, 9)])).fixed == []


@pytest.mark.parametrize("library", [T, v2])
@pytest.mark.parametrize("name", ["AutoAugment", "RandAugment", "TrivialAugmentWide"])
def test_policies_mix_with_albumentations_and_functions(library, name):
    def invert(sample):
        return sample | {"image": 255 - sample["image"]}

    policy = getattr(library, name)()
    pipeline = Pipeline(fixed=[invert, library.CenterCrop(30)], train=[policy, A.VerticalFlip(p=1)], normalize=None)
    compose = T.Compose([T.CenterCrop(30), policy, T.PILToTensor()])
    expected = torch.stack([directly(compose, seed, 255 - noise(0)) for seed in SEEDS]).flip(2)
    assert_same(through([noise(0)] * 16, pipeline), expected)
    assert len(expected.unique(dim=0)) > 4


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (v2.MixUp(num_classes=2), ConfigError, r"Move it to data\.pipeline\.batch"),
        (v2.ConvertBoundingBoxFormat("CXCYWH"), ConfigError, "boxes are xyxy pixels in every stage"),
        (T.Compose([T.ToTensor(), torch.flatten]), StepError, "not an image; reshape in the model"),
        (lambda sample: sample["image"], StepError, "must return the sample dict"),
    ],
)
def test_a_step_that_cannot_work_here_says_why(step, error, message):
    with pytest.raises(error, match=message):
        through(noises(2), Pipeline(train=[step]))


def test_fixed_runs_before_both_composes_and_the_log_suggests_it(caplog):
    train, evaluate = [v2.RandomResizedCrop(16), v2.ToImage()], [v2.Resize(20), v2.CenterCrop(16), v2.ToImage()]
    Pipeline.from_compose(v2.Compose(train), v2.Compose(evaluate))
    assert "cached at full size" in caplog.text
    caplog.clear()
    pipeline = Pipeline.from_compose(v2.Compose(train), v2.Compose(evaluate), fixed=v2.Resize(24))
    by_hand = Pipeline.from_compose(v2.Compose([v2.Resize(24), *train]), v2.Compose([v2.Resize(24), *evaluate]))
    assert "fixed=[Resize]" in caplog.text and "full size" not in caplog.text
    for stage in ("train", "eval"):
        assert_same(through(noises(4), pipeline, stage), through(noises(4), by_hand, stage))
    assert pipeline.to_config()["fixed"]["size"] == [24]
    with pytest.raises(ConfigError, match=r"fixed\.RandomHorizontalFlip is random"):
        Pipeline.from_compose(v2.Compose(train), v2.Compose(evaluate), fixed=v2.RandomHorizontalFlip())

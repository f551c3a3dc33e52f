"""Fields stay aligned with the image. An array that stays behind, or a mask padded with a class, gives a warning."""

import random

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import epoch, no_warning, noise, ready, save_image
from support.pipelines import CLASSES, MEAN, STD, scene, serve, standardize
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, LazyDataWarning, Pipeline


def any_step(draw):
    fire = {"p": draw.choice([0.5, 1])}
    return draw.choice(
        [
            A.HorizontalFlip(**fire),
            A.VerticalFlip(**fire),
            A.Transpose(**fire),
            A.RandomCrop(56, 56, pad_if_needed=True),
            A.RandomResizedCrop((64, 64), scale=(0.6, 1)),
            A.Rotate(20, **fire),
            A.RandomGamma(**fire),
            A.MedianBlur(3, **fire),
            A.RandomBrightnessContrast(0.05, 0.05, **fire),
            A.ToFloat(),
            v2.RandomHorizontalFlip(),
            v2.Resize((60, 70)),
            v2.Pad(3),
            T.RandomVerticalFlip(),
            lambda sample: {**sample, "image": sample["image"].transpose(2, 0, 1)},
            lambda sample: {**sample, "image": sample["image"].astype(np.float32)},
            standardize,
        ]
    )


@pytest.mark.parametrize("name", ["depth", "label", "masks"])
@pytest.mark.parametrize(
    ("arguments", "mover"),
    [
        ({"pipeline": Pipeline(train=[A.Blur(), A.HorizontalFlip()])}, "train.HorizontalFlip"),
        ({"pipeline": Pipeline(train=[v2.RandomHorizontalFlip()])}, "train.RandomHorizontalFlip"),
        ({"pipeline": Pipeline(), "patches": 16}, "data.patches"),
    ],
)
def test_an_array_that_stays_behind_while_the_image_moves_gives_a_warning(name, arguments, mover):
    items = [{"image": noise(0), name: np.full((2, 40, 48) if name == "masks" else (40, 48), 0.5, "f4")}] * 4
    options = {"split": {"val": 0, "test": 0}, "as_dict": True, "storage": "none"}
    with pytest.warns(LazyDataWarning, match=f"'{name}' has the image's height and width, but .*{mover} moves"):
        epoch(torch.utils.data.Subset(items, range(4)), **options, **arguments)


def test_an_array_that_fixed_leaves_behind_gives_a_warning_and_one_that_follows_gives_none():
    samples = [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.warns(LazyDataWarning, match="fixed.VerticalFlip moves only"):
        serve(samples, Pipeline(fixed=[A.VerticalFlip(p=1)]), as_dict=True)
    both = A.Compose([A.HorizontalFlip(p=1)], additional_targets={"depth": "image"})
    with no_warning():
        for steps in ([A.ColorJitter(), A.CoarseDropout(), v2.ColorJitter()], [both]):
            assert len(list(serve(samples, Pipeline(train=steps), as_dict=True).train_dataloader())) == 1


@pytest.mark.parametrize("library", ["torchvision.transforms.v2", "kornia.augmentation"])
def test_an_array_that_a_batch_step_leaves_behind_gives_a_warning(library):
    steps, samples = pytest.importorskip(library), [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.warns(LazyDataWarning, match="'depth' .* data.pipeline.batch.RandomVerticalFlip moves only"):
        list(serve(samples, Pipeline(batch=[steps.RandomVerticalFlip()]), as_dict=True).train_dataloader())
    with no_warning():
        list(serve(samples, Pipeline(batch=[steps.RandomGrayscale()]), as_dict=True).train_dataloader())


@pytest.mark.parametrize(
    ("step", "pads"),
    [
        (A.Rotate(), True),
        (A.OneOf([A.Blur(), A.Affine(rotate=9)]), True),
        (A.PadIfNeeded(64, 64), True),
        (A.RandomCrop(8, 8, pad_if_needed=True), True),
        (v2.RandomRotation(9), True),
        (v2.RandomCrop(8, padding=2), True),
        (A.Rotate(fill_mask=255), False),
        (A.Rotate(border_mode=cv2.BORDER_REFLECT), False),
        (A.RandomCrop(8, 8), False),
        (A.CoarseDropout(), False),
        (v2.RandomCrop(8), False),
        (v2.RandomRotation(9, fill={tv_tensors.Mask: 255, "others": 0}), False),
    ],
)
def test_padding_a_mask_with_class_0_beside_an_ignore_index_gives_a_warning(step, pads, tmp_path):
    save_image(tmp_path / "data/images/a.png", noise(0))
    save_image(tmp_path / "data/masks/a.png", noise(0)[:, :, 0] % 2)
    source = {"name": "segmentation", "root": tmp_path / "data", "classes": ["sky", "road"]}
    arguments = {"pipeline": Pipeline(train=[step]), "split": {"val": 0, "test": 0}, "storage": "none"}
    with pytest.warns(LazyDataWarning, match="class 0.*fill_mask") if pads else no_warning():
        ready(source | {"ignore_index": 255}, **arguments)
    with no_warning():
        ready(source, **arguments)


def test_padding_with_class_0_gives_a_warning_in_a_later_pipeline_and_in_the_batch_stage(tmp_path):
    kornia = pytest.importorskip("kornia.augmentation")
    save_image(tmp_path / "data/images/a.png", noise(0))
    save_image(tmp_path / "data/masks/a.png", noise(0)[:, :, 0] % 2)
    source = {"name": "segmentation", "root": tmp_path / "data", "classes": ["sky", "road"], "ignore_index": 255}
    dm = ready(source, pipeline=Pipeline(), split={"val": 0, "test": 0}, storage="none")
    for stage, step in (("train", A.Rotate()), ("batch", v2.RandomRotation(9)), ("batch", kornia.RandomAffine(9))):
        with pytest.warns(LazyDataWarning, match=f"pipeline.{stage}.* pads masks with class 0"):
            dm.pipeline = Pipeline(**{stage: [step]})
    with no_warning():
        dm.pipeline = Pipeline(batch=[kornia.RandomAffine(9, padding_mode="reflection"), kornia.RandomVerticalFlip()])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_steps_over_random_fields_are_aligned_and_scaled_or_refused(seed):
    draw, outcomes = random.Random(seed), []
    for case in range(30):
        sample, dtype = scene(case), draw.choice(["uint8", "uint8", "uint16", "float32"])
        sample["image"] = (sample["image"] * {"uint8": 1.0, "uint16": 257.0, "float32": 1 / 255}[dtype]).astype(dtype)
        sample["depth"] = sample["mask"].astype(np.float32)
        left_out = ["keypoints", *draw.sample(["mask", "boxes", "depth", "depth"], 3)[: draw.randint(1, 3)]]
        sample = {name: value for name, value in sample.items() if name not in left_out}
        steps = [any_step(draw) for _ in range(draw.randint(1, 3))]
        try:
            with no_warning():
                pipeline = Pipeline(train=steps, eval=steps, normalize="imagenet")
                [batch] = serve([sample], pipeline, as_dict=True, batch_size=1).train_dataloader()
        except (LazyDataError, LazyDataWarning):
            outcomes.append("refused")
            continue
        outcomes.append("checked")
        image = batch["image"][0].permute(1, 2, 0).numpy() * STD + MEAN
        assert image.shape[2] == 3 and image.min() > -0.01 and 0.8 < image.max() < 1.01, steps
        shown = np.where(image.max(axis=2) > 0.5, np.array(CLASSES)[image.argmax(axis=2)], 0)
        for name in {"mask", "depth"} & batch.keys():
            assert (batch[name][0].numpy() == shown).mean() > 0.95, (name, steps)
        for box, label in zip(batch["boxes"][0], batch["labels"][0], strict=True) if "boxes" in batch else ():
            left, top, right, bottom = box.round().int().tolist()
            own = shown == CLASSES[label - 1]
            assert own[top:bottom, left:right].sum() >= 0.85 * own.sum(), steps
    assert outcomes.count("checked") >= 10 and "refused" in outcomes

"""Fields stay aligned with the image. An array that would stay behind, or a mask of another size, is refused."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
import torchvision.transforms as T
from support.common import epoch, no_warning, noise
from support.pipelines import CLASSES, MEAN, STD, scene, serve, standardize, through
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
def test_an_array_that_stays_behind_while_the_image_moves_is_refused(name, arguments, mover):
    items = [{"image": noise(0), name: np.full((2, 40, 48) if name == "masks" else (40, 48), 0.5, "f4")}] * 4
    options = {"split": {"val": 0, "test": 0}, "as_dict": True, "storage": "none"}
    with pytest.raises(LazyDataError, match=f"'{name}' has the image's height and width, but .*{mover} moves"):
        epoch(torch.utils.data.Subset(items, range(4)), **options, **arguments)


def test_an_array_that_fixed_leaves_behind_is_refused_and_one_that_follows_is_not():
    samples = [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.raises(LazyDataError, match=r"fixed.VerticalFlip moves only"):
        serve(samples, Pipeline(fixed=[A.VerticalFlip(p=1)]), as_dict=True)
    both = A.Compose([A.HorizontalFlip(p=1)], additional_targets={"depth": "image"})
    with no_warning():
        for steps in ([A.ColorJitter(), A.CoarseDropout(), v2.ColorJitter()], [both]):
            assert len(list(serve(samples, Pipeline(train=steps), as_dict=True).train_dataloader())) == 1


@pytest.mark.parametrize("library", ["torchvision.transforms.v2", "kornia.augmentation"])
def test_an_array_that_a_batch_step_leaves_behind_is_refused(library):
    steps, samples = pytest.importorskip(library), [{"image": noise(0), "depth": noise(1, channels=1)}]
    with pytest.raises(LazyDataError, match=r"'depth' .* data.pipeline.batch.RandomVerticalFlip moves only"):
        list(serve(samples, Pipeline(batch=[steps.RandomVerticalFlip()]), as_dict=True).train_dataloader())
    with no_warning():
        list(serve(samples, Pipeline(batch=[steps.RandomGrayscale()]), as_dict=True).train_dataloader())


@pytest.mark.parametrize("stages", [{"fixed": [A.Resize(9, 9)]}, {"offline": [A.Resize(9, 9)], "copies": 1}])
def test_an_array_in_the_index_that_a_cached_stage_leaves_behind_is_refused_also_with_a_warm_cache(stages):
    images = np.stack([noise(seed) for seed in range(3)])
    source, options = {"name": "arrays", "image": images}, {"pipeline": Pipeline(**stages), "as_dict": True}
    assert epoch(source, **options)
    with pytest.raises(LazyDataError, match=r"'depth' .*Resize moves only"):
        epoch(source | {"extra": {"depth": images[..., 0]}}, **options)


def test_an_array_may_stay_behind_as_a_value_or_be_used_up_by_a_function_first():
    def as_channel(sample):
        return {"image": np.dstack([sample["image"], sample["depth"]])}

    def adds_depth(sample):
        return sample | {"depth": sample["image"][:, :, 0]}

    samples, flip = [{"image": noise(0), "depth": noise(1, channels=1)}], A.HorizontalFlip(p=1)
    [batch] = serve(samples, Pipeline(train=[flip]), kinds={"depth": "value"}, as_dict=True).train_dataloader()
    assert np.array_equal(batch["depth"][0], samples[0]["depth"])
    assert through(samples, Pipeline(train=[as_channel, flip])).shape == (1, 4, 40, 48)
    with pytest.raises(LazyDataError, match=r"'depth' .*train.HorizontalFlip moves only"):
        through([noise(0)], Pipeline(train=[adds_depth, flip]))


def trim(sample):
    return sample | {"image": sample["image"][4:]}


@pytest.mark.parametrize(
    "stages",
    [
        {"fixed": [trim, A.Resize(9, 9)]},
        {"train": [trim, A.RandomCrop(9, 9)]},
        {"train": [trim]},
        {"train": [A.Lambda(image=lambda image, **_: image[4:])]},
        {"batch": [lambda batch: batch | {"image": batch["image"][:, :, 4:]}]},
    ],
)
def test_a_step_that_leaves_a_mask_with_another_size_is_refused(stages):
    with pytest.raises(LazyDataError, match=r"leaves 'mask' with another size .*accept=\[mask_size\]"):
        list(serve([{"image": noise(0), "mask": noise(0)[:, :, 0]}], Pipeline(**stages)).train_dataloader())


@pytest.mark.parametrize("crop", [A.RandomCrop(9, 9), v2.RandomCrop(9)])
def test_an_accepted_mask_of_another_size_is_served_but_never_cropped(crop):
    samples = [{"image": noise(0), "mask": noise(0)[:, :, 0]}]
    [(images, masks)] = serve(samples, Pipeline(train=[trim]), accept="mask_size").train_dataloader()
    assert (images.shape[2:], masks.shape[1:]) == ((36, 48), (40, 48))
    with pytest.raises(LazyDataError, match="its mask is 40x48 and its image 36x48"):
        list(serve(samples, Pipeline(train=[trim, crop]), accept="mask_size").train_dataloader())
    with pytest.raises(LazyDataError, match="the mask is not of the image's size"):
        list(serve(samples, Pipeline(train=[trim], batch=[v2.CenterCrop(9)]), accept="mask_size").train_dataloader())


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

"""The augmentation that every loader in a comparison must do, and a check that it did."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
from torchvision.transforms import v2

BATCH, PROBES, PROBE_LABEL = 128, 48, 0
_PROBE_BLUE = 200


@dataclass(frozen=True)
class Recipe:
    """A crop and a flip. `crop` is resized (a random resized crop), plain, or padded (by 4 pixels first)."""

    crop: str = "resized"
    stored: int = 256
    size: int = 224
    flip: bool = True
    #: Whether each image has a mask, which comes third in a batch, as int64.
    masks: bool = False
    #: One of `PUBLISHED`, which then takes the place of the crop and the flip.
    name: str | None = None

    def steps(self) -> list[Any]:
        if self.name:
            return PUBLISHED[self.name](self.size)
        side = self.size
        crop = A.RandomResizedCrop((side, side)) if self.crop == "resized" else A.RandomCrop(side, side)
        return [A.Pad(4)] * (self.crop == "padded") + [crop] + [A.HorizontalFlip()] * self.flip


def _torchvision(side: int) -> list[Any]:
    return [v2.RandomResizedCrop(side), v2.RandomHorizontalFlip()]


def _colour(side: int) -> list[Any]:
    return [*Recipe(size=side).steps(), A.ColorJitter(p=0.8), A.ToGray(p=0.2), A.GaussianBlur(p=0.5)]


def _timm(side: int) -> list[Any]:
    from timm.data import create_transform

    options = {"interpolation": "bicubic", "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.25, "re_mode": "pixel"}
    return list(create_transform(side, is_training=True, **options).transforms)


def _strong(side: int) -> list[Any]:
    from lightning_lazydata import Pipeline

    return Pipeline.preset("imagenet_strong", size=side).train


def _dino(side: int) -> list[Any]:
    """A list of steps for each view."""

    def view(size: int, scale: tuple[float, float], blur: float, *last: Any) -> list[Any]:
        return [
            v2.RandomResizedCrop(size, scale, interpolation=v2.InterpolationMode.BICUBIC),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
            v2.RandomGrayscale(p=0.2),
            v2.RandomApply([v2.GaussianBlur(9)], p=blur),
            *last,
        ]

    large = [view(side, (0.4, 1), 1.0), view(side, (0.4, 1), 0.1, v2.RandomSolarize(128, p=0.2))]
    return large + [view(96, (0.05, 0.4), 0.5)] * 8


#: Recipes that people train with. Each gives its steps for a size of crop. timm's gives normalized floats.
PUBLISHED = {
    "torchvision": _torchvision,
    "randaugment": lambda side: [*_torchvision(side), v2.RandAugment()],
    "colour": _colour,
    "timm": _timm,
    "strong": _strong,
    "dino": _dino,
}


@dataclass
class FirstViewFirst:
    """A loader's batches of several views as (first view, labels, other views...), so that each photo counts once."""

    loader: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return ((views[0], labels, *views[1:]) for views, labels in self.loader)


def mask_of(image: np.ndarray) -> np.ndarray:
    """A mask that follows from its image, so that a check can tell whether they were moved together."""
    return image[..., 0] // 64


def add_probes(root: Path) -> None:
    """Adds a first class of pictures whose red is x and whose green is y, so that any crop tells where it is from."""
    across, down = np.meshgrid(np.linspace(0, 255, 500), np.linspace(0, 255, 375))
    picture = cv2.imencode(".jpg", np.dstack([np.full_like(down, _PROBE_BLUE), down, across]).astype(np.uint8))[1]
    (root / "0-probes").mkdir()
    for number in range(PROBES):
        (root / "0-probes" / f"{number}.jpg").write_bytes(picture.tobytes() + b"%d" % number)


def check(recipe: Recipe, counts: list[int], loader: Iterable[Any]) -> None:
    """Fails unless an epoch has each class's count, shuffled, as RGB crops that move and flip, rightly labelled."""
    labels, probes = [], []
    for images, batch_labels, *masks in loader:
        images, batch_labels = np.asarray(images), np.asarray(batch_labels).ravel()
        if images.dtype == np.float32:
            assert images.flags.c_contiguous
            images = images[batch_labels == PROBE_LABEL].transpose(0, 2, 3, 1)
            probes += list((images * (0.229, 0.224, 0.225) + (0.485, 0.456, 0.406)) * 255)
        else:
            images = images.transpose(0, 2, 3, 1) if images.shape[1] == 3 else images
            assert images.dtype == np.uint8 and images.flags.c_contiguous
            probes += list(images[batch_labels == PROBE_LABEL].astype(float))
        if recipe.masks:
            assert masks[0].numpy().dtype == np.int64 and (masks[0].numpy() == mask_of(images)).mean() > 0.9
        labels += batch_labels.tolist()
    assert np.bincount(labels).tolist() == counts, "not every sample came once"
    assert np.count_nonzero(np.diff(labels)) > len(labels) / 10, "not shuffled"
    assert {probe.shape for probe in probes} == {(recipe.size, recipe.size, 3)}
    if recipe.name not in (None, "torchvision"):
        # These change colours and geometry at once, so a probe no longer tells where it is from.
        blues = np.array([probe[..., 2].mean() for probe in probes])
        assert np.count_nonzero(np.abs(blues - _PROBE_BLUE) > 5) > len(blues) / 10, "the colours do not change"
        assert len({probe.tobytes() for probe in probes}) == len(probes), "the crop does not move"
        return
    near, far = recipe.size // 4, recipe.size - recipe.size // 4
    corners = np.array([[probe[near, near], probe[far, far]] for probe in probes])
    assert np.abs(corners[:, :, 2] - _PROBE_BLUE).max() < 12, "wrong pixels, channels or labels"
    width, height, _ = (corners[:, 1] - corners[:, 0]).T
    assert height.min() > 20 and corners[:, 0, 1].std() > 4, "the crop does not move"
    assert (height.std() > 6) == (recipe.crop == "resized"), "the crop has the wrong scale"
    assert 0.2 < (width < 0).mean() < 0.8 if recipe.flip else (width > 0).all(), "the wrong share is flipped"

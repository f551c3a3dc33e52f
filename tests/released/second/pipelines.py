"""Runs a recorded pipeline, which is a Python expression over the names in this file."""

import random

import albumentations as A
import numpy as np
import torch
from timm.data import create_transform
from torchvision import transforms as T
from torchvision.transforms import v2

from lightning_lazydata import LazyDataError, LazyDataModule, Pipeline, Views

from ..cases import scribble

SHAPES = ((20, 24), (27, 19), (22, 22), (18, 40))
#: The channels, dtype and highest value of each sort of image.
IMAGES = {
    "rgb": (3, np.uint8, 255),
    "grey": (1, np.uint8, 255),
    "rgba": (4, np.uint8, 255),
    "uint16": (3, np.uint16, 65535),
    "float": (3, np.float32, 1),
    "bands": (6, np.uint8, 255),
    "float_bands": (5, np.float32, 1),
}
KINDS = {
    **dict.fromkeys(("depth", "clean", "large", "heat"), "map"),
    **dict.fromkeys(("parts", "holes"), "mask"),
    "after": "image",
    "landmarks": "keypoints",
}


def pixels(rng, height, width, channels, dtype, highest):
    """A slope under noise, so that each pixel and each image's statistics differ."""
    slope = np.linspace(0, 1, height)[:, None, None] * rng.rand(channels) * 0.5
    return ((slope + rng.rand(height, width, channels) * 0.5) * highest).astype(dtype)


def sample(number, image):
    """Every field that a sample can have. `RandomState` gives the same numbers in every version of NumPy."""
    rng, (height, width) = np.random.RandomState(number), SHAPES[number % len(SHAPES)]
    count = (number + 2) % 4
    corners = rng.rand(count, 2) * (width - 9, height - 9)
    boxes = np.hstack([corners, corners + 3 + rng.rand(count, 2) * 6]).astype(np.float32)
    keypoints = np.dstack([corners[:, None] + rng.rand(count, 3, 2) * 3, rng.randint(1, 3, (count, 3))])
    keypoints[1:, 2] = 0
    return {
        "label": number % 2,
        "boxes": boxes,
        "labels": np.arange(count) % 2 + 1,
        "keypoints": keypoints.astype(np.float32),
        "landmarks": (rng.rand(3, 2) * (width, height)).astype(np.float32),
        "masks": rng.randint(0, 2, (count, height, width)).astype(np.uint8),
        "mask": rng.randint(0, 4, (height, width)).astype(np.uint8),
        "parts": rng.randint(0, 400, (height, width)),
        "holes": (rng.rand(height, width) * 9).astype(np.float32),
        "depth": (rng.rand(height, width) * 9).astype(np.float32),
        "heat": pixels(rng, height, width, 2, np.uint16, 65535),
        "clean": pixels(rng, height, width, *IMAGES["rgb"]),
        "large": pixels(rng, 2 * height, 2 * width, *IMAGES["rgb"]),
        "image": pixels(rng, height, width, *IMAGES[image]),
        "after": pixels(rng, height, width, *IMAGES[image]),
    }


class Samples(torch.utils.data.Dataset):
    def __init__(self, numbers, image, fields):
        names = ["image", *fields, *["labels"] * ("boxes" in fields)]
        whole = [sample(number, image) for number in numbers]
        self.items = [{name: one[name] for name in names} for one in whole]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, number):
        return self.items[number]


def source(numbers, image, fields):
    return {"name": "dataset", "dataset": Samples(numbers, image, fields), "channels": "last"}


def module(image, fields, pipeline, **options):
    fields = fields.split()
    arguments = {
        "source": {"train": source(range(4), image, fields), "val": source(range(4, 6), image, fields)},
        "split": {"test": 0},
        "kinds": {name: KINDS[name] for name in fields if name in KINDS},
        "flip_pairs": [[0, 1]] if {"keypoints", "landmarks"} & set(fields) else None,
        "as_dict": True,
        "batch_size": 4,
    }
    return LazyDataModule(pipeline=pipeline, num_workers=0, executor=0, seed=7, **(arguments | options))


def darken(image, **_):
    return (image / 2).astype(image.dtype)


def halve(sample):
    return {**sample, "image": darken(sample["image"])}


def roll(sample):
    return {**sample, "image": np.roll(sample["image"], random.randrange(3), axis=2)}


class Noise:
    """Holds a generator, which the module must seed."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, sample):
        kept = self.rng.random(sample["image"].shape) > 0.1
        return {**sample, "image": sample["image"] * kept}


class OwnFlip(A.DualTransform):
    def apply(self, image, **_):
        return np.ascontiguousarray(image[::-1])


class OwnMirror(v2.Transform):
    def transform(self, value, params):
        return v2.functional.horizontal_flip(value)


NAMES = {"A": A, "T": T, "v2": v2, "Mode": T.InterpolationMode, "torch": torch} | {
    one.__name__: one
    for one in (module, Pipeline, Views, create_transform, darken, halve, roll, scribble, Noise, OwnFlip, OwnMirror)
}


def predictions(height, width):
    """Sets of arguments for `to_source`."""
    rng = np.random.RandomState(0)
    boxes = np.array([[0.1, 0.2, 0.6, 0.9], [0, 0, 1, 1]]) * (width, height, width, height)
    keypoints = np.array([[[0.3, 0.4, 2], [0.8, 0.1, 1], [0, 0, 0]]]) * (width, height, 1)
    return {
        "boxes": {"boxes": boxes.astype(np.float32)},
        "keypoints": {"keypoints": keypoints.astype(np.float32)},
        "mask": {"mask": rng.randint(0, 4, (height, width))},
        "scores": {"mask": rng.rand(2, height, width).astype(np.float32)},
        "masks": {"masks": rng.randint(0, 2, (2, height, width)).astype(np.uint8)},
    }


def taken_back(dm, batch):
    """What `to_source` makes of predictions for the batch's last sample."""
    found = {}
    for name, given in predictions(*batch["image"][-1].shape[-2:]).items():
        try:
            (found[name],) = dm.to_source(batch["index"][-1], **given).values()
        except LazyDataError:
            found[name] = "refused"
    return found


def by_field(batches):
    """Each field's value in every batch. A tuple's fields are its positions."""
    if isinstance(batches[0], list) and isinstance(batches[0][0], dict):
        batches = [item for items in batches for item in items]
    batches = [batch if isinstance(batch, dict) else dict(enumerate(batch)) for batch in batches]
    return {name: [batch[name] for batch in batches] for name in batches[0]}


def results_of(text):
    """Two epochs of training, validation and `to_source`, by names such as `train/mask`."""
    dm = eval(text, dict(NAMES))
    dm.prepare_data()
    dm.setup("fit")
    loader, val = dm.train_dataloader(), list(dm.val_dataloader())
    parts = {"train": by_field([*loader, *loader]), "val": by_field(val)}
    if isinstance(val[-1], dict):
        parts["to_source"] = taken_back(dm, val[-1])
    return {f"{part}/{name}": value for part, fields in parts.items() for name, value in fields.items()}

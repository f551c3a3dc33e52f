"""Sources in memory, and short ways to put them through a pipeline."""

import inspect

import albumentations as A
import cv2
import numpy as np
import torch
from support.common import module, noise

from lightning_lazydata import Pipeline
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources import Source

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

EVERYTHING_TRAINS = {"val": 0, "test": 0}
# Far apart, so that any blend of two is no class.
CLASSES = (50, 130, 210)

# What the classes that have no defaults need, for a 40x48 image.
REQUIRED = {
    "height": 32,
    "width": 32,
    "size": (32, 32),
    "min_max_height": (20, 30),
    "num_grid_xy": (4, 4),
    "magnitude": 3,
    "font_path": "unused.ttf",
}


class Samples(Source):
    """Serves sample dicts as they are. Box i of each has the label i + 1."""

    def __init__(self, samples):
        self.samples = samples

    def scan(self):
        keys, columns = [f"{i:04d}" for i in range(len(self.samples))], {}
        if "boxes" in self.samples[0]:
            counts = [len(sample["boxes"]) for sample in self.samples]
            labels = np.concatenate([np.arange(count) + 1 for count in counts])
            columns = {
                "_box_labels": Ragged.of_lengths(labels, counts),
                "_box_iscrowd": Ragged.of_lengths(labels == 2, counts),
                "_annotated": np.ones(len(keys), bool),
            }
        return Index(keys, classes=["background", "red", "green", "blue"] if columns else (), columns=columns)

    def read(self, row):
        return dict(self.samples[int(row["key"])])


def serve(images, pipeline, **arguments):
    """A prepared module that trains on these images, or samples, in their order."""
    source = Samples([item if isinstance(item, dict) else {"image": item} for item in images])
    defaults = {"split": EVERYTHING_TRAINS, "storage": "none", "shuffle": False, "executor": 0}
    dm = module(source, pipeline=pipeline, **(defaults | arguments))
    dm.prepare_data()
    return dm


def through(images, pipeline, stage="train", **arguments):
    """All the images after a stage, as one tensor."""
    return torch.cat(list(serve(images, pipeline, **arguments).dataloader("train", stage)))


def noises(count, height=40, width=48, channels=3):
    return [noise(seed, height, width, channels) for seed in range(count)]


def chw(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def runner(steps):
    """A function of a sample and a seed that runs the steps, for sweeps that need no loader."""
    stage = Pipeline(train=steps, eval=steps).stage("train")

    def run(sample, seed):
        with stage.isolated():
            return stage(sample, seed)

    return run


def transform_classes():
    """Every concrete transform of albumentations that works on images, with the arguments that make it run."""
    abstract = {"BasicTransform", "DualTransform", "ImageOnlyTransform", "Transform3D"}
    special = {
        "Crop": {"x_max": 32, "y_max": 32},
        "CropAndPad": {"px": (-4, 4)},
        "PadIfNeeded": {"min_height": 50, "min_width": 56},
        "Pad": {"padding": (1, 2, 3, 4)},
        "LongestMaxSize": {"max_size": 60},
        "SmallestMaxSize": {"max_size": 50},
    }
    found = {}
    for name, kind in vars(A).items():
        if isinstance(kind, type) and issubclass(kind, A.BasicTransform) and name not in abstract:
            if issubclass(kind, A.Transform3D) or name.startswith("ToTensor"):
                continue
            needed = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
            found[name] = {key: REQUIRED[key] for key in needed} | special.get(name, {})
    return found


def scene(seed, height=64, width=80):
    """A red, a green and a blue rectangle on black, each with its box, its class in the mask, and two inner points."""
    rng = np.random.default_rng(seed)
    image, mask = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8)
    boxes, points = [], []
    for number, cell in enumerate(rng.permutation(4)[:3]):
        w, h = rng.integers(18, 27, 2)
        x = cell % 2 * width // 2 + rng.integers(2, width // 2 - w - 1)
        y = cell // 2 * height // 2 + rng.integers(2, height // 2 - h - 1)
        image[y : y + h, x : x + w, number], mask[y : y + h, x : x + w] = 255, CLASSES[number]
        boxes.append([x, y, x + w, y + h])
        points.append([[x + 6, y + 6, 2], [x + w - 7, y + h - 7, 1], [0, 0, 0]])
    return {"image": image, "mask": mask, "boxes": np.float32(boxes), "keypoints": np.float32(points)}


def smooth(dtype, seed=0):
    image = cv2.resize(noise(seed, 10, 12), (48, 40)) / 255
    return image.astype(dtype) if np.dtype(dtype).kind == "f" else np.rint(image * np.iinfo(dtype).max).astype(dtype)


def standardize(sample):
    return {**sample, "image": (sample["image"] - sample["image"].mean()) / sample["image"].std()}

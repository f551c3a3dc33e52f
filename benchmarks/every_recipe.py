"""Times published recipes against a plain Dataset that runs the same objects over the same pixels.

Both sides run in this one process, on one thread, and give normalized float32 in batches of 32. They take turns, and
each figure is the median of its turns in CPU microseconds a sample.
"""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness import arguments

# isort: split
import albumentations as A
import cv2
import numpy as np
import torch
from PIL import Image
from published import GROUPS, Published
from tables import Table, report
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline

BATCH, BOXES, MEAN, STD = 32, 8, 0.45, 0.25
WHITE = {"uint8": 255, "uint16": 65535, "float32": 1}


def samples_for(recipe: Published, photos: list[Path]) -> list[dict[str, Any]]:
    samples, rng, side = [], np.random.default_rng(0), recipe.stored
    for number, path in enumerate(photos):
        photo = cv2.resize(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), (side, side), interpolation=cv2.INTER_AREA)
        image = photo[:, :, np.arange(recipe.channels) % 3] * (WHITE[recipe.dtype] / 255)
        sample = {"image": np.ascontiguousarray(image, recipe.dtype), "label": number % 10}
        if recipe.target == "mask":
            sample = {"image": sample["image"], "mask": photo[:, :, 0] // 32}
        if recipe.target == "boxes":
            corners = rng.uniform(0.1, 0.6, (BOXES, 2)) * side
            boxes = np.hstack([corners, corners + rng.uniform(0.05, 0.3, (BOXES, 2)) * side]).astype(np.float32)
            sample = {"image": sample["image"], "boxes": boxes, "labels": np.arange(BOXES) + 1}
        samples.append(sample)
    return samples


class InMemory(torch.utils.data.Dataset):
    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, at: int) -> dict[str, Any]:
        return self.samples[at]


class WithAlbumentations(InMemory):
    def __init__(self, recipe: Published, samples: list[dict[str, Any]]) -> None:
        normalize = A.Normalize([MEAN] * recipe.channels, [STD] * recipe.channels, WHITE[recipe.dtype])
        boxes = A.BboxParams("pascal_voc", ["labels"]) if recipe.target == "boxes" else None
        self.samples, self.compose = samples, A.Compose([*recipe.steps(), normalize, A.ToTensorV2()], boxes)

    def __getitem__(self, at: int) -> Any:
        sample = self.samples[at]
        if "mask" in sample:
            made = self.compose(image=sample["image"], mask=sample["mask"])
            return made["image"], made["mask"].long()
        if "boxes" in sample:
            made = self.compose(image=sample["image"], bboxes=sample["boxes"], labels=sample["labels"])
            return made["image"], {"boxes": torch.as_tensor(made["bboxes"]), "labels": torch.as_tensor(made["labels"])}
        return self.compose(image=sample["image"])["image"], sample["label"]


class WithTorchvision(InMemory):
    def __init__(self, recipe: Published, samples: list[dict[str, Any]]) -> None:
        steps, numbers = recipe.steps(), ([MEAN] * recipe.channels, [STD] * recipe.channels)
        self.samples, self.takes_arrays = samples, isinstance(steps[0], v2.ToImage)
        if isinstance(steps[0], v2.Transform):
            self.compose = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*numbers)])
        else:
            self.compose = v1.Compose([*steps, v1.ToTensor(), v1.Normalize(*numbers)])

    def __getitem__(self, at: int) -> Any:
        sample = self.samples[at]
        image = sample["image"] if self.takes_arrays else Image.fromarray(sample["image"].squeeze())
        if "mask" in sample:
            image, mask = self.compose(image, tv_tensors.Mask(sample["mask"]))
            return image, mask.long()
        if "boxes" in sample:
            boxes = tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=sample["image"].shape[:2])
            return self.compose(image, {"boxes": boxes, "labels": torch.as_tensor(sample["labels"])})
        return self.compose(image), sample["label"]


def by_hand(recipe: Published, samples: list[dict[str, Any]]) -> Iterable[Any]:
    kind = WithTorchvision if isinstance(recipe.steps()[0], torch.nn.Module) else WithAlbumentations
    collate = (lambda items: tuple(zip(*items, strict=True))) if recipe.target == "boxes" else None
    return DataLoader(kind(recipe, samples), BATCH, shuffle=True, collate_fn=collate)


def ours(recipe: Published, samples: list[dict[str, Any]], cache: str) -> Iterable[Any]:
    pipeline = Pipeline(train=recipe.steps(), normalize={"mean": MEAN, "std": STD})
    options = {"split": {"val": 0, "test": 0}, "batch_size": BATCH, "num_workers": 0, "storage": "memmap"}
    dm = LazyDataModule(InMemory(samples), pipeline=pipeline, cache_dir=cache, executor=0, **options)
    return dm.train_dataloader()


def cpu_a_sample(loaders: list[Iterable[Any]], count: int, turns: int) -> list[float]:
    """Each loader's median, over epochs that they take in turn. The first epoch is not counted."""
    times: list[list[float]] = [[] for _ in loaders]
    for _ in range(turns + 1):
        for own, loader in zip(times, loaders, strict=True):
            started = time.process_time()
            for _ in loader:
                pass
            own.append((time.process_time() - started) / count * 1e6)
    return [statistics.median(own[1:]) for own in times]


def timed(name: str, recipe: Published, photos: list[Path], turns: int) -> dict[str, Any]:
    samples = samples_for(recipe, photos)
    with tempfile.TemporaryDirectory() as cache:
        own, other = cpu_a_sample([ours(recipe, samples, cache), by_hand(recipe, samples)], len(samples), turns)
    times = {"Ours, CPU µs": round(own), "Hand-written": round(other), "Our lead": other / own}
    return {"Recipe": name, "Stored size": recipe.stored, **times}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("folder", type=Path, help="any folder with JPEG photos below it")
    parser.add_argument("--match", default="", help="only the recipes with this in their names")
    parser.add_argument("--count", type=int, default=128, help="samples in an epoch")
    options = parser.parse_args()
    photos = sorted(options.folder.rglob("*.jpg"))[: options.count]
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    tables: dict[str, Table] = {}
    for group, recipes in GROUPS.items():
        for name, recipe in recipes.items():
            if options.match in name:
                tables.setdefault(group, []).append(timed(name, recipe, photos, options.turns))
    report(tables, options.json)


if __name__ == "__main__":
    main()

"""Trains a head on a pretrained ResNet-18 through our imagenet preset and through torchvision's standard recipe.

It needs timm, and downloads timm/resnet18.a1_in1k. For each seed, all get the same split and the same first weights.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_lazydata import LazyDataModule

BATCH, FEATURES = 32, 512
FINISH = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
RECIPES = {
    "train": T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *FINISH]),
    "test": T.Compose([T.Resize(256), T.CenterCrop(224), *FINISH]),
}


def standard(root: Path, dm: LazyDataModule, split: str, workers: int) -> Iterable[Any]:
    photos, keys = ImageFolder(root, RECIPES[split]), set(dm.keys(split))
    rows = [row for row, (path, _) in enumerate(photos.samples) if Path(path).relative_to(root).as_posix() in keys]
    return DataLoader(Subset(photos, rows), BATCH, split == "train", num_workers=workers, persistent_workers=True)


def pretrained() -> Any:
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    backbone = backbone.to(memory_format=torch.channels_last).requires_grad_(False)
    return lambda images: backbone(images.contiguous(memory_format=torch.channels_last))


def accuracy(features: Any, train: Iterable[Any], test: Iterable[Any], classes: int, epochs: int) -> float:
    head = torch.nn.Linear(FEATURES, classes)
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=epochs * len(train))
    for _ in range(epochs):
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(features(images)), labels).backward()
            optimizer.step()
            schedule.step()
    return float(torch.cat([head(features(images)).argmax(1) == labels for images, labels in test]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of photos")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    backbone = pretrained()
    runs: dict[str, list[tuple[float, float]]] = {"torchvision": [], "raw": [], "jpeg": []}
    for seed in options.seeds:
        for name, results in runs.items():
            # A new cache for each run, so that its build is in the wall time.
            with tempfile.TemporaryDirectory() as cache:
                dm = LazyDataModule(
                    options.folder,
                    split={"val": 0, "test": 0.33, "seed": seed},
                    pipeline="imagenet",
                    codec="jpeg" if name == "jpeg" else "raw",
                    cache_dir=cache,
                    batch_size=BATCH,
                    num_workers=options.workers,
                    seed=seed,
                )
                torch.manual_seed(seed)
                started = time.perf_counter()
                if name == "torchvision":
                    train, test = (standard(options.folder, dm, split, options.workers) for split in RECIPES)
                else:
                    train, test = dm.train_dataloader(), dm.test_dataloader()
                score = accuracy(backbone, train, test, dm.num_classes, options.epochs)
                results.append((score, time.perf_counter() - started))
                print(f"seed {seed}, {name}: {score:.1%} in {results[-1][1]:.1f} s", flush=True)
                del train, test
    for name, results in runs.items():
        scores, seconds = zip(*results, strict=True)
        print(f"{name:<12}{statistics.mean(scores):.1%} in {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    main()

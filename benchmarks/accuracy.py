"""Whether our `imagenet` preset, cached raw or as JPEG, trains as well as torchvision's standard recipe.

A linear head is trained on the features of timm/resnet18.a1_in1k, which is downloaded. One split says little, so each
recipe's features are made once, and serve many random splits.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from lightning_lazydata import LazyDataModule

BATCH = 32
FINISH = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
TRAIN = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *FINISH])
TEST = T.Compose([T.Resize(256), T.CenterCrop(224), *FINISH])


@torch.no_grad()
def features(backbone: torch.nn.Module, batches: Iterable[Any]) -> torch.Tensor:
    return torch.cat([backbone(images) for images, _ in batches])


def passes(name: str, root: Path, backbone: torch.nn.Module, epochs: int) -> list[torch.Tensor]:
    """Every photo's features, in ImageFolder's order: a tensor for each training epoch, then one for testing."""
    if name == "torchvision":
        recipes = [TRAIN] * epochs + [TEST]
        return [features(backbone, DataLoader(ImageFolder(root, recipe), BATCH)) for recipe in recipes]
    with tempfile.TemporaryDirectory() as cache:
        whole = {"split": {"val": 0, "test": 0}, "shuffle": False, "batch_size": BATCH, "num_workers": 0}
        dm = LazyDataModule(root, pipeline="imagenet", codec=name, cache_dir=cache, **whole)
        places = {key: place for place, key in enumerate(dm.keys("train"))}
        order = [places[Path(path).relative_to(root).as_posix()] for path, _ in ImageFolder(root).samples]
        loaders = [dm.train_dataloader()] * epochs + [dm.dataloader("train", stage="eval")]
        return [features(backbone, loader)[order] for loader in loaders]


def accuracy(features_by_pass: list[torch.Tensor], labels: torch.Tensor, seed: int) -> float:
    """Trains a head on two thirds of the photos, and scores it on the rest."""
    torch.manual_seed(seed)
    *epochs, evaluated = features_by_pass
    test, train = torch.randperm(len(labels)).tensor_split([len(labels) // 3])
    steps = [(epoch[rows], labels[rows]) for epoch in epochs for rows in train[torch.randperm(len(train))].split(BATCH)]
    head = torch.nn.Linear(evaluated.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=len(steps))
    for inputs, targets in steps:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(inputs), targets).backward()
        optimizer.step()
        schedule.step()
    return float((head(evaluated[test]).argmax(1) == labels[test]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of photos")
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    labels = torch.tensor(ImageFolder(options.folder).targets)
    torch.manual_seed(0)
    for name in ("torchvision", "raw", "jpeg"):
        features_by_pass = passes(name, options.folder, backbone, options.epochs)
        scores = [accuracy(features_by_pass, labels, seed) for seed in range(options.splits)]
        print(f"{name:<12}{statistics.mean(scores):.1%}, deviation {statistics.stdev(scores):.1%}", flush=True)


if __name__ == "__main__":
    main()

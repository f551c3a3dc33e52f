"""The comparison of accuracy.py with less noise: each recipe's features are made once, and serve many random splits."""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from accuracy import BATCH, RECIPES, accuracy, pretrained
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from lightning_lazydata import LazyDataModule


def features(backbone: Any, batches: Iterable[Any]) -> torch.Tensor:
    return torch.cat([backbone(images) for images, _ in batches])


def passes(name: str, root: Path, backbone: Any, epochs: int) -> list[torch.Tensor]:
    """Every photo's features, in ImageFolder's order: a tensor for each training epoch, then one for testing."""
    if name == "torchvision":
        stages = ["train"] * epochs + ["test"]
        return [features(backbone, DataLoader(ImageFolder(root, RECIPES[stage]), BATCH)) for stage in stages]
    with tempfile.TemporaryDirectory() as cache:
        whole = {"split": {"val": 0, "test": 0}, "shuffle": False, "batch_size": BATCH, "num_workers": 0}
        dm = LazyDataModule(root, pipeline="imagenet", codec=name, cache_dir=cache, **whole)
        places = {key: place for place, key in enumerate(dm.keys("train"))}
        order = [places[Path(path).relative_to(root).as_posix()] for path, _ in ImageFolder(root).samples]
        loaders = [dm.train_dataloader()] * epochs + [dm.dataloader("train", stage="eval")]
        return [features(backbone, loader)[order] for loader in loaders]


def score(epoch_features: list[torch.Tensor], labels: torch.Tensor, seed: int) -> float:
    torch.manual_seed(seed)
    test, train = torch.randperm(len(labels)).tensor_split([len(labels) // 3])
    steps = [
        (epoch[rows], labels[rows])
        for epoch in epoch_features[:-1]
        for rows in train[torch.randperm(len(train))].split(BATCH)
    ]
    return accuracy(lambda given: given, steps, [(epoch_features[-1][test], labels[test])], int(labels.max()) + 1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="class folders of photos")
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
    backbone = pretrained()
    labels = torch.tensor(ImageFolder(options.folder).targets)
    torch.manual_seed(0)
    for name in ("torchvision", "raw", "jpeg"):
        epoch_features = passes(name, options.folder, backbone, options.epochs)
        scores = [score(epoch_features, labels, seed) for seed in range(options.splits)]
        print(f"{name:<12}{statistics.mean(scores):.1%}, deviation {statistics.stdev(scores):.1%}", flush=True)


if __name__ == "__main__":
    main()

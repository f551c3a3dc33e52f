"""The loaders that people write today, each as well as it is usually written."""

import os
from pathlib import Path
from typing import Any

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

import albumentations as A
import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH, CROP, STORED = 128, 224, 256


def _loader(dataset: Dataset[Any], workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=True)


def image_folder(root: Path, workers: int) -> DataLoader[Any]:
    """torchvision's standard recipe: contiguous, normalized float32."""
    steps = [
        transforms.RandomResizedCrop(CROP),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    return _loader(ImageFolder(root, transforms.Compose(steps)), workers)


class MemmapDataset(Dataset[tuple[torch.Tensor, int]]):
    """Square photos in one .npy file, augmented by albumentations: uint8, channels last."""

    def __init__(self, root: Path, file: Path) -> None:
        cv2.setNumThreads(0)
        samples = ImageFolder(root).samples
        self.labels = np.array([label for _, label in samples])
        images = np.lib.format.open_memmap(file, "w+", np.uint8, (len(samples), STORED, STORED, 3))
        for row, (path, _) in enumerate(samples):
            photo = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
            images[row] = cv2.resize(photo, (STORED, STORED), interpolation=cv2.INTER_AREA)
        images.flush()
        self.images = np.load(file, mmap_mode="r")
        self.augment = A.Compose([A.RandomResizedCrop((CROP, CROP)), A.HorizontalFlip()])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.augment(image=self.images[row])["image"]), int(self.labels[row])


def memmap(root: Path, file: Path, workers: int) -> DataLoader[Any]:
    return _loader(MemmapDataset(root, file), workers)

"""Baselines: the loaders that people write by hand, each as well as it is usually written."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import albumentations as A
import cv2
import h5py
import numpy as np
import torch
from PIL import Image
from recipes import BATCH, FirstViewFirst, Recipe, mask_of
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

_SHARD = 256


def data_loader(dataset: Dataset[Any], workers: int, shuffle: bool = True) -> DataLoader[Any]:
    cv2.setNumThreads(0)
    return DataLoader(dataset, BATCH, shuffle, num_workers=workers, persistent_workers=True)


def image_folder(root: Path, workers: int) -> DataLoader[Any]:
    """torchvision's standard recipe: contiguous, normalized float32."""
    steps = [
        transforms.RandomResizedCrop(Recipe.size),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    return data_loader(ImageFolder(root, transforms.Compose(steps)), workers)


def jpeg(image: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", image[:, :, ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def decode(data: bytes) -> np.ndarray:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


@dataclass
class Baseline:
    """A loader to compare: `write` stores the photos in its format, and `loader` opens them for training."""

    recipe: Recipe
    codec: str = "raw"
    #: The module that it needs, if that may be missing.
    needs: ClassVar[str] = "torch"

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        raise NotImplementedError

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        raise NotImplementedError


class _Indexed(Baseline, Dataset[Any]):
    """A map-style Dataset that opens its files in the worker, and augments through albumentations."""

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        np.save(folder / "labels.npy", labels)
        self.store(folder, images)

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        self.folder, self.labels, self.images = folder, np.load(folder / "labels.npy"), None
        self.augment = A.Compose(self.recipe.steps())
        return data_loader(self, workers)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        if self.images is None:
            self.images = self.open()
            # Otherwise forked workers would all draw the same augmentations.
            self.augment.set_random_seed(torch.initial_seed() % 2**32)
        return self.augmented(row)

    def augmented(self, row: int) -> tuple[Any, ...]:
        return torch.from_numpy(self.augment(image=self.read(row))["image"]), int(self.labels[row])

    def store(self, folder: Path, images: np.ndarray) -> None:
        raise NotImplementedError

    def open(self) -> Any:
        raise NotImplementedError

    def read(self, row: int) -> np.ndarray:
        return self.images[row]


class Memmap(_Indexed):
    """All images in one memory-mapped .npy file."""

    def store(self, folder: Path, images: np.ndarray) -> None:
        np.save(folder / "images.npy", images)

    def open(self) -> Any:
        return np.asarray(np.load(self.folder / "images.npy", mmap_mode="c"))


class MemmapWithPillow(Memmap):
    """The same file, augmented through a torchvision Compose on PIL images, or through one for each view."""

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        self.labels, self.folder, steps = np.load(folder / "labels.npy"), folder, self.recipe.steps()
        self.images, self.has_views = self.open(), isinstance(steps[0], list)
        self.composes = list(map(transforms.Compose, steps if self.has_views else [steps]))
        return FirstViewFirst(data_loader(self, workers)) if self.has_views else data_loader(self, workers)

    def augmented(self, row: int) -> tuple[Any, ...]:
        picture = Image.fromarray(self.images[row])
        views = [compose(picture) for compose in self.composes]
        views = [view if isinstance(view, torch.Tensor) else torch.from_numpy(np.array(view)) for view in views]
        return views if self.has_views else views[0], int(self.labels[row])


class MemmapWithMasks(Memmap):
    """All images in one memory-mapped .npy file, and their masks in another."""

    def store(self, folder: Path, images: np.ndarray) -> None:
        super().store(folder, images)
        np.save(folder / "masks.npy", mask_of(images))

    def open(self) -> Any:
        self.masks = np.asarray(np.load(self.folder / "masks.npy", mmap_mode="c"))
        return super().open()

    def augmented(self, row: int) -> tuple[Any, ...]:
        made = self.augment(image=self.images[row], mask=self.masks[row])
        return torch.from_numpy(made["image"]), int(self.labels[row]), torch.from_numpy(made["mask"]).long()


class HDF5(_Indexed):
    """All images in one HDF5 dataset."""

    def store(self, folder: Path, images: np.ndarray) -> None:
        with h5py.File(folder / "images.h5", "w") as file:
            file["images"] = images

    def open(self) -> Any:
        return h5py.File(self.folder / "images.h5")["images"]


class Pt(_Indexed):
    """All images in one memory-mapped `torch.save` file."""

    def store(self, folder: Path, images: np.ndarray) -> None:
        torch.save(torch.tensor(images), folder / "images.pt")

    def open(self) -> Any:
        return torch.load(self.folder / "images.pt", mmap=True).numpy()


class LMDB(_Indexed):
    """An LMDB record for each image."""

    needs = "lmdb"

    def store(self, folder: Path, images: np.ndarray) -> None:
        import lmdb

        with lmdb.open(str(folder), map_size=2 * images.nbytes + 2**24) as file, file.begin(write=True) as records:
            for row, image in enumerate(images):
                records.put(b"%d" % row, image.tobytes())

    def open(self) -> Any:
        import lmdb

        return lmdb.open(str(self.folder), readonly=True, lock=False).begin(buffers=True)

    def read(self, row: int) -> np.ndarray:
        return np.frombuffer(self.images.get(b"%d" % row), np.uint8).reshape(self.recipe.stored, -1, 3)


class Files(_Indexed):
    """A .npy file for each image."""

    def store(self, folder: Path, images: np.ndarray) -> None:
        for row, image in enumerate(images):
            np.save(folder / f"{row}.npy", image)

    def open(self) -> Any:
        return self.folder

    def read(self, row: int) -> np.ndarray:
        return np.load(self.folder / f"{row}.npy")


class WebDataset(Baseline):
    """Tar shards, read by the webdataset library."""

    needs = "webdataset"

    def write(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        import webdataset

        with webdataset.ShardWriter(str(folder / "%04d.tar"), maxcount=_SHARD, verbose=0) as shards:
            for row in np.random.default_rng(0).permutation(len(images)):
                image = {"jpg": jpeg(images[row])} if self.codec == "jpeg" else {"npy": np.array(images[row])}
                shards.write({"__key__": str(row), "cls": int(labels[row]), **image})

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        import webdataset

        augment = A.Compose(self.recipe.steps())

        def samples(records: Iterable[dict[str, Any]]) -> Iterator[tuple[np.ndarray, int]]:
            for record in records:
                image = decode(record["jpg"]) if "jpg" in record else np.load(io.BytesIO(record["npy"]))
                yield augment(image=image)["image"], int(record["cls"])

        shards = sorted(map(str, folder.glob("*.tar")))
        dataset = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(_SHARD).compose(samples)
        return data_loader(dataset, workers, shuffle=False)

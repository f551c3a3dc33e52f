"""The share of a ResNet-50's training rate on synthetic data that each loader sustains, with 2 cores and one GPU.

Every route runs the same loop under a Trainer, with mixed precision and channels-last images. DALI runs if it is
installed. Without a GPU, the sizes must be made small: --model resnet18 --size 32 --batch 8 --steps 3.
"""

import argparse
import contextlib
import importlib.util
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cv2
import lightning as L
import numpy as np
import torch
import torchvision
from harness import repeat_photos
from torchvision import transforms

from lightning_lazydata import LazyDataModule

MEAN, STD, CLASSES = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 10
ROUTES = {"raw": {}, "jpeg": {"codec": "jpeg"}, "jpeg, decode=device": {"codec": "jpeg", "decode": "device"}}


class Timed(L.LightningModule):
    """Trains a torchvision model, and times all steps after the first `warm_up`."""

    def __init__(self, name: str, warm_up: int) -> None:
        super().__init__()
        self.net = torchvision.models.get_model(name, num_classes=CLASSES).to(memory_format=torch.channels_last)
        self.warm_up, self.images, self.started, self.rate = warm_up, 0, 0.0, 0.0

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def training_step(self, batch: Any) -> torch.Tensor:
        images, labels = batch
        self.images += len(images)
        return torch.nn.functional.cross_entropy(self.net(images.contiguous(memory_format=torch.channels_last)), labels)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self.warm_up:
            self.images, self.started = 0, self._now()
        elif self.global_step == self.trainer.max_steps:
            self.rate = self.images / (self._now() - self.started)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def draw_photos(folder: Path) -> Path:
    """JPEGs of ImageNet's usual size, and with detail at several scales, of about its usual number of bytes."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(16):
        layers = [cv2.resize(rng.normal(0, 20, (side, side, 3)), (500, 375)) for side in (4, 16, 64, 300)]
        cv2.imwrite(str(folder / f"{number}.jpg"), (128 + sum(layers)).clip(0, 255).astype(np.uint8))
    return folder


def synthetic(options: argparse.Namespace, device: str) -> Iterator[Any]:
    images = torch.randn(options.batch, options.size, options.size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(CLASSES, (options.batch,), device=device)
    while True:
        yield images, labels


def image_folder(root: Path, options: argparse.Namespace) -> Any:
    steps = [transforms.RandomResizedCrop(options.size), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    dataset = torchvision.datasets.ImageFolder(root, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))
    loading = {"num_workers": options.cores, "persistent_workers": True, "pin_memory": torch.cuda.is_available()}
    return torch.utils.data.DataLoader(dataset, options.batch, shuffle=True, drop_last=True, **loading)


def ours(root: Path, options: argparse.Namespace, **route: Any) -> LazyDataModule:
    batches = {"batch_size": options.batch, "drop_last": True, "channels_last": True, "num_workers": options.cores}
    data = {"split": {"val": 0, "test": 0}, "pipeline": {"size": options.size}, "cache_dir": root.parent / "cache"}
    return LazyDataModule(root, **data, **batches, **route)


def dali(root: Path, options: argparse.Namespace) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    @pipeline_def(batch_size=options.batch, num_threads=options.cores, device_id=0)
    def steps() -> Any:
        files, labels = fn.readers.file(file_root=str(root), random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="mixed", random_area=[0.08, 1.0])
        resized = fn.resize(crops, size=[options.size] * 2, antialias=False)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        images = fn.crop_mirror_normalize(
            resized, mean=mean, std=std, mirror=fn.random.coin_flip(), output_layout="HWC"
        )
        return images, labels.gpu()

    for (batch,) in DALIGenericIterator(steps(), ["images", "labels"]):
        yield batch["images"].permute(0, 3, 1, 2), batch["labels"].flatten().long()


def rate(data: Any, options: argparse.Namespace) -> float:
    """Images a second. The warm-up is a fifth as long, and uses up the batches that were made ahead."""
    model, on_gpu = Timed(options.model, max(1, options.steps // 5)), torch.cuda.is_available()
    L.Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=1,
        precision="16-mixed" if on_gpu else "32-true",
        max_steps=model.warm_up + options.steps,
        benchmark=True,
        barebones=True,
        limit_val_batches=0,
    ).fit(model, data)
    return model.rate


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="any folder with JPEG photos; by default, drawn ones")
    parser.add_argument("--count", type=int, default=7680, help="photos are repeated up to this many")
    parser.add_argument("--model", default="resnet50")
    for name, default in {"size": 224, "batch": 128, "steps": 100, "cores": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, on_gpu = parser.parse_args(arguments), torch.cuda.is_available()
    rates: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cpus := os.sched_getaffinity(0))
        os.sched_setaffinity(0, sorted(cpus)[: options.cores])
        photos = options.folder or draw_photos(Path(scratch, "drawn"))
        root = repeat_photos(photos, Path(scratch, "photos"), options.count, None)
        loaders: dict[str, Callable[[], Any]] = {
            "synthetic": lambda: synthetic(options, "cuda" if on_gpu else "cpu"),
            **{f"ours, {name}": lambda route=route: ours(root, options, **route) for name, route in ROUTES.items()},
            "ImageFolder": lambda: image_folder(root, options),
        }
        if on_gpu and importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            loaders["DALI"] = lambda: dali(root, options)
        else:
            print("DALI is left out: it needs a GPU, and pip install nvidia-dali-cuda120")
        print(f"{options.model} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, {options.cores} cores")
        for name, make in loaders.items():
            rates[name] = rate(make(), options)
            print(f"{name:<26} {rates[name]:>7,.0f} images/s {rates[name] / rates['synthetic']:>5.0%}", flush=True)
    return rates


if __name__ == "__main__":
    for logger in ("lightning_lazydata", "lightning.pytorch"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    main()

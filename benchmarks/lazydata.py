"""This package's loader, behind the same interface as the baselines."""

import logging
import os
import queue
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import lightning as L
from baselines import Baseline
from recipes import BATCH, FirstViewFirst, mask_of

from lightning_lazydata import LazyDataModule, Pipeline, Views

logging.getLogger("lightning_lazydata").setLevel(logging.WARNING)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


@dataclass
class LazyData(Baseline):
    """A LazyDataModule's training loader. It builds its cache from the original photos, next to its folder."""

    storage: str = "memmap"
    #: With a preset, batches are as a user gets them by default. Without, they are channels-last uint8.
    preset: str | None = None
    in_trainer: bool = False
    kernels: bool = True

    def module(self, folder: Path, workers: int) -> LazyDataModule:
        # The baselines can store only squares, so we store the same pixels.
        square = A.Resize(self.recipe.stored, self.recipe.stored, interpolation=cv2.INTER_AREA)
        steps, floats = self.recipe.steps(), self.recipe.name == "timm"
        steps = [Views(steps)] if isinstance(steps[0], list) else steps
        # Where training normalizes in a step, evaluation must too.
        fixed, evaluate = [square] + [_add_mask] * self.recipe.masks, steps * floats
        return LazyDataModule(
            folder.parent / "photos",
            split={"val": 0, "test": 0},
            pipeline=self.preset or Pipeline(fixed=fixed, train=steps, eval=evaluate, normalize=None),
            channels_last=not (self.preset or floats),
            as_dict=self.recipe.masks,
            storage=self.storage,
            codec=self.codec,
            cache_dir=folder,
            batch_size=BATCH,
            num_workers=workers,
        )

    def write(self, folder: Path, images: Any, labels: Any) -> None:
        self.module(folder, 0).prepare_data()

    def loader(self, folder: Path, workers: int) -> Iterable[Any]:
        os.environ["LAZYDATA_KERNELS"] = str(int(self.kernels))
        dm = self.module(folder, workers)
        if self.recipe.name == "dino":
            return FirstViewFirst(dm.train_dataloader())
        if self.recipe.masks:
            return _WithMasks(dm.train_dataloader())
        return _EmptySteps(dm).epochs() if self.in_trainer else dm.train_dataloader()


def _add_mask(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "mask": mask_of(sample["image"])}


@dataclass
class _WithMasks:
    """A loader's dict batches as tuples."""

    loader: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return ((batch["image"], batch["label"], batch["mask"]) for batch in self.loader)


class _EmptySteps(L.LightningModule):
    """A model whose training step only counts images, to measure the loader inside a Trainer."""

    def __init__(self, dm: LazyDataModule) -> None:
        super().__init__()
        self._dm, self._images = dm, 0
        self._go, self._done = threading.Semaphore(0), queue.Queue[int]()

    def epochs(self) -> Iterable[Any]:
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(accelerator="cpu", max_epochs=-1, limit_val_batches=0, **off)
        threading.Thread(target=trainer.fit, args=(self, self._dm), daemon=True).start()
        return _Epochs(self._go, self._done)

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        self._go.acquire()
        self._images = 0

    def training_step(self, batch: Any, index: int) -> None:
        self._images += len(batch[0])

    def on_train_epoch_end(self) -> None:
        self._done.put(self._images)


@dataclass
class _Epochs:
    """An iterable that lets the Trainer run one epoch per iteration, and yields one stand-in batch of that size."""

    go: threading.Semaphore
    done: queue.Queue[int]

    def __iter__(self) -> Iterator[Any]:
        self.go.release()
        yield [range(self.done.get())]

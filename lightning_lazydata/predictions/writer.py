"""A callback that writes predictions to files, from one device or several."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
import xxhash
from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, LazyDataError
from lightning_lazydata.frameworks import Callback
from lightning_lazydata.loading.loader import Loader
from lightning_lazydata.predictions.collector import PredictionCollector
from lightning_lazydata.predictions.folder import OutputFolder
from lightning_lazydata.predictions.results import Prediction, PredictionConverter, per_sample
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import Position
from lightning_lazydata.sources.annotated.class_masks import RunCode
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.sources.table.source import Table


class PredictionWriter(Callback):
    """Writes what `predict_step` returns: a CSV of classes, masks at the source's size, or COCO results.

    Patches are joined into whole images. Under DDP, the first rank writes everything, so the ranks need share no disk.

    Args:
        folder: where the files go. With several loaders, each has a folder in it that is named by its number.
        overwrite: whether to replace the predictions for other samples. Only a complete run replaces any file.
        scores: whether to write every class's score, after the class with the highest.
        masks: `png` for a file for each mask, or `rle` for a CSV of run lengths, with a row for each class.
        rle_order: as a table's argument. It and `rle_start` default to the source's.
        rle_start: likewise.
        escape: whether an apostrophe goes before text that a spreadsheet would run, such as the key `-a.jpg`.
    """

    #: Tells the loaders to give every rank a batch at every step, even if that repeats a sample.
    drops_repeats = True

    def __init__(
        self,
        folder: str | Path,
        *,
        overwrite: bool = False,
        scores: bool = False,
        masks: str = "png",
        rle_order: str | None = None,
        rle_start: int | str | None = None,
        escape: bool = True,
    ) -> None:
        self.folder = config.absolute(folder, "PredictionWriter.folder")
        self.overwrite = config.flag(overwrite, "PredictionWriter.overwrite")
        self.scores = config.flag(scores, "PredictionWriter.scores")
        self.masks = config.one_of(masks, ("png", "rle"), "PredictionWriter.masks")
        self.rle_order, self.rle_start = rle_order, rle_start
        self.escape = config.flag(escape, "PredictionWriter.escape")
        self._run_code(None)
        self._loaders: list[tuple[Loader, PredictionConverter]] = []
        #: On the first rank, each loader's folder, and what writes into it.
        self._outputs: list[tuple[OutputFolder, PredictionCollector]] = []

    def _run_code(self, source: Source | None) -> RunCode | None:
        """How to count runs, or None for PNG files. What is not set is as in the source's tables of run lengths."""
        parts = [part for part, _ in source.parts] if isinstance(source, Joined) else [source]
        own = next((part.run_code for part in parts if isinstance(part, Table) and part.objects), RunCode())
        start = own.start if self.rle_start is None else self.rle_start
        code = RunCode.of(self.rle_order or own.order, start, "PredictionWriter")
        return code if self.masks == "rle" else None

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        given = trainer.predict_dataloaders
        loaders = list(
            given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given]
        )
        self._loaders = []
        for loader in loaders:
            if not isinstance(loader, Loader) or loader.config.sampling.trains:
                raise ConfigError(
                    "PredictionWriter needs to know each sample's key, so it takes no stream, training loader or "
                    "loader of your own. Give trainer.predict a LazyDataModule, or dm.dataloader(split)."
                )
            module: Any = loader.config.epochs.owner
            code = self._run_code(module.module_state.settings.source)
            self._loaders.append((loader, PredictionConverter(module.module_state, loader, self.scores, code)))
        refusal = None
        try:
            for number, (loader, converter) in enumerate(self._loaders) if trainer.is_global_zero else ():
                path = self.folder / str(number) if len(loaders) > 1 else self.folder
                keys = xxhash.xxh3_128_hexdigest(np.sort(converter.index.hashes[loader.dataset.rows[:]]).tobytes())
                with self._writing():
                    folder = OutputFolder(path, keys, self.overwrite, self.escape)
                self._outputs.append((folder, PredictionCollector(converter, folder.files)))
        except ConfigError as error:
            refusal = error
        # Raised on one rank alone, it would leave the others waiting.
        if refusal := distributed.from_rank_zero(trainer, refusal):
            raise refusal

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loader, converter = self._loaders[dataloader_idx]
        sampler = loader.config.epochs.batch_sampler(loader.config.sampling)
        places, repeats = sampler.samples(sampler.epoch_steps.after(Position(), batch_idx))
        predicted = per_sample(outputs, len(places), converter.labels)
        # A repeat is there only to give this rank something to do.
        own = {
            place: converter(int(loader.dataset.rows[place]), given)
            for place, repeat, given in zip(places.tolist(), repeats, predicted, strict=True)
            if not repeat
        }
        with self._writing():
            for _, prediction in sorted(_gathered(trainer, own).items()):
                self._outputs[dataloader_idx][1].add(prediction)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._writing():
            for (loader, _), (folder, collector) in zip(self._loaders, self._outputs, strict=False):
                if collector.count == len(loader.dataset) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                    collector.check_whole()
                    folder.publish()
        self._close()
        # So that any rank may read the files once `predict` returns.
        trainer.strategy.barrier()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        for folder, _ in self._outputs:
            folder.close()
        self._loaders, self._outputs = [], []

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, LazyDataError):
                raise
            raise ConfigError(f"PredictionWriter cannot write in {self.folder} ({error}).") from error


def _gathered(trainer: Trainer, own: dict[int, Prediction]) -> dict[int, Prediction]:
    """On the first process, the predictions of all for this step; on the others, none. All take every step."""
    if trainer.world_size == 1:
        return own
    shares: list[Any] = [{}] * trainer.world_size
    dist.gather_object(own, shares if trainer.is_global_zero else None)
    return {place: prediction for share in shares for place, prediction in share.items()}

"""A callback that writes predictions to files, from one device or several."""

from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, log
from lightning_lazydata.loading.loader import Loader
from lightning_lazydata.predictions.files import PredictionFiles
from lightning_lazydata.predictions.results import Prediction, PredictionCollector, PredictionConverter, per_sample
from lightning_lazydata.sampling.batch_sampler import Position


class PredictionWriter(Callback):
    """Writes what `predict_step` returns: a CSV of classes, masks at the source's size, or COCO results.

    Patches are joined into whole images. Under DDP, the first rank writes everything, so the ranks need share no disk.

    Args:
        folder: where the files go. With several loaders, each has a folder in it that is named by its number.
    """

    #: Tells the loaders to give every rank a batch at every step, even if that repeats a sample.
    drops_repeats = True

    def __init__(self, folder: str | Path) -> None:
        self.folder = config.absolute(folder, "PredictionWriter.folder")
        self._loaders: list[tuple[Loader, PredictionConverter, PredictionCollector]] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        given = trainer.predict_dataloaders
        loaders = list(
            given.values() if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given]
        )
        self._loaders = []
        for number, loader in enumerate(loaders):
            if not isinstance(loader, Loader) or loader.config.sampling.trains:
                raise ConfigError(
                    "PredictionWriter needs to know each sample's key, so it takes no stream, training loader or "
                    "loader of your own. Give trainer.predict a LazyDataModule, or dm.dataloader(split)."
                )
            module: Any = loader.config.epochs.owner
            converter = PredictionConverter(module.module_state, loader)
            folder = self.folder / str(number) if len(loaders) > 1 else self.folder
            if trainer.is_global_zero:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise ConfigError(f"PredictionWriter cannot make the folder {folder} ({error}).") from error
            self._loaders.append((loader, converter, PredictionCollector(converter, PredictionFiles(folder))))

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        loader, converter, collector = self._loaders[dataloader_idx]
        sampler = loader.config.epochs.batch_sampler(loader.config.sampling)
        places, repeats = sampler.samples(sampler.epoch_steps.after(Position(), batch_idx))
        predicted = per_sample(outputs, len(places), converter.labels)
        # A repeat is there only to give this rank something to do.
        own = {
            place: converter(int(loader.dataset.rows[place]), given)
            for place, repeat, given in zip(places.tolist(), repeats, predicted, strict=True)
            if not repeat
        }
        for _, prediction in sorted(_gathered(trainer, own).items()):
            collector.add(prediction)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for _, _, collector in self._loaders:
            if names := collector.finish():
                log.info("wrote %s in %s", " and ".join(names), collector.files.folder)
        self._loaders = []
        # So that any rank may read the files once `predict` returns.
        trainer.strategy.barrier()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for _, _, collector in self._loaders:
            collector.files.close()
        self._loaders = []


def _gathered(trainer: Trainer, own: dict[int, Prediction]) -> dict[int, Prediction]:
    """On the first process, the predictions of all for this step; on the others, none. All take every step."""
    if trainer.world_size == 1:
        return own
    shares: list[Any] = [{}] * trainer.world_size
    dist.gather_object(own, shares if trainer.is_global_zero else None)
    return {place: prediction for share in shares for place, prediction in share.items()}

"""`LazyDataModule`: the public arguments, Lightning's hooks and the loaders. `state/` does their work."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast

from lightning_lazydata import arguments, config, overrides
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.config import DEFAULTS
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.export.read import pipeline_for
from lightning_lazydata.frameworks import DataModule
from lightning_lazydata.loading.loader import Loader
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.presets import PresetName
from lightning_lazydata.queries import DataQueries
from lightning_lazydata.sampling import distributed
from lightning_lazydata.state import checkpoint, loaders, logged, summary
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.tools import replay

# LightningCLI takes dotted overrides, such as --data.pipeline.size=160, only for a type that names dict.
_Spec: TypeAlias = dict[str, Any] | Any
# These names are for editors to complete. The registries decide.
_StorageName: TypeAlias = Literal["memmap", "hdf5", "lmdb", "pt", "webdataset", "files", "none"]
_CodecName: TypeAlias = Literal["raw", "png", "jpeg", "float16"]


class LazyDataModule(DataQueries, checkpoint.RestoredAnywhere, DataModule):
    """Train, validation, test and prediction loaders from a source, through a cache.

    A source, storage or codec is a name, `{name: ..., options}`, `{_target_: ...}` or an object.

    Args:
        source: a source; a folder of class folders; a map-style Dataset; a list of these, joined end to end; an
            IterableDataset; or a mapping of them under train, val, test and predict.
        split: `train`, `val` and `test` as fractions, counts, key patterns or list files; and `seed`, `stratify`,
            `group`, `stable`, `folds`, `fold`. By default a tenth each is held out for val and test.
        exclude: keys, key patterns or list files of samples to leave out. No other sample changes its split.
        pipeline: a preset's name, a Pipeline, or its config. By default, the source's preset.
        schedule: edits of the pipeline's config, or Pipelines, by the epoch from which training uses each:
            `{0: {"size": 128}, 10: {"size": 224}}`.
        storage: the cache's file format: memmap, hdf5, lmdb, pt, webdataset, files, or none for no cache.
        codec: how the cache encodes images: raw, png, jpeg or float16.
        cache_dir: the cache's folder. By default $LAZYDATA_CACHE, else the user's cache folder.
        local_cache_dir: a folder on the node's own disk, to which shards are copied in the background.
        rescan: False starts from the last listing of the source, for data that does not change.
        decode: `device` decodes, crops and flips a jpeg cache on the Trainer's device, and not in the workers.
        batch_size: the samples in a training batch, on each device.
        eval_batch_size: the same for evaluation. By default, `batch_size`.
        num_workers: a count, or auto to suit this rank's CPUs and the memory.
        seed: for order and augmentation. By default seed_everything's, else 0.
        shuffle: whether training is shuffled; `shards` keeps reads close together, for slow disks.
        drop_last: whether training drops an incomplete last batch.
        group_by_length: in training, batches hold texts of similar length, which cuts padding.
        balance: `classes`, or the name of a field of weights, to draw training samples by.
        samples_per_epoch: how many training samples an epoch draws.
        sampler: `{name: repeated, times: 3}`, `{name: pk, per_class: 4}`, or a function `(labels, epoch, rng)` that
            returns an epoch's order as positions in `labels`.
        patches: a window size, or `{size, stride, foreground}`, to train on random windows and evaluate on a grid.
        clip: a number of frames, or `{frames, stride, eval_clips}`, to cut videos or folders of frames into clips.
        kinds: the kinds of extra fields, so that they move with the image: `{"after": "image", "depth": "map"}`.
        aligned: False gives each of a sample's images its own random draws. By default they share them.
        flip_pairs: the keypoints that swap when an image is mirrored, as pairs of positions. By default, the source's.
        as_dict: gives dict batches, with every field and `index`.
        channels_last: whether images have torch's channels-last memory format. Their shape is NCHW either way.
        on_error: raise, or skip to leave unreadable samples out.
        accept: the checks to pass on purpose, by the names that their errors give.
        executor: where the cache is built: a number of local processes (0 for this one), an Executor, or the
            address of a Dask scheduler.
        collate_fn: makes a batch, in the worker, from a list of items as `dataset` gives them.
        pin_memory: by default, on under a Trainer on CUDA.
        persistent_workers: as in DataLoader.
        prefetch_factor: as in DataLoader.
        timeout: as in DataLoader.
        multiprocessing_context: as in DataLoader; the cache's build uses it too.
        worker_init_fn: as in DataLoader.
    """

    @config.suggests_arguments("data")
    def __init__(
        self,
        source: _Spec,
        *,
        split: dict[str, Any] | None = None,
        exclude: str | Path | Sequence[str | int] | None = DEFAULTS["exclude"],
        pipeline: Literal["auto"] | PresetName | _Spec = "auto",
        schedule: dict[Any, Any] | None = DEFAULTS["schedule"],
        storage: _StorageName | _Spec = "memmap",
        codec: _CodecName | _Spec = DEFAULTS["codec"],
        cache_dir: str | Path | None = DEFAULTS["cache_dir"],
        local_cache_dir: str | Path | None = DEFAULTS["local_cache_dir"],
        rescan: bool = DEFAULTS["rescan"],
        decode: Literal["workers", "device"] = DEFAULTS["decode"],
        batch_size: int = DEFAULTS["batch_size"],
        eval_batch_size: int | None = DEFAULTS["eval_batch_size"],
        num_workers: int | str = DEFAULTS["num_workers"],
        seed: int | None = DEFAULTS["seed"],
        shuffle: bool | Literal["shards"] = DEFAULTS["shuffle"],
        drop_last: bool = DEFAULTS["drop_last"],
        group_by_length: bool = DEFAULTS["group_by_length"],
        balance: str | None = DEFAULTS["balance"],
        samples_per_epoch: int | None = DEFAULTS["samples_per_epoch"],
        sampler: Literal["repeated", "pk"] | _Spec = DEFAULTS["sampler"],
        patches: _Spec = DEFAULTS["patches"],
        clip: _Spec = DEFAULTS["clip"],
        kinds: dict[str, Any] | None = DEFAULTS["kinds"],
        aligned: bool | None = DEFAULTS["aligned"],
        flip_pairs: Literal["auto"] | Sequence[Sequence[int]] | None = DEFAULTS["flip_pairs"],
        as_dict: bool = DEFAULTS["as_dict"],
        channels_last: bool = DEFAULTS["channels_last"],
        on_error: Literal["raise", "skip"] = DEFAULTS["on_error"],
        accept: str | Sequence[str] | None = DEFAULTS["accept"],
        executor: _Spec = DEFAULTS["executor"],
        collate_fn: Callable[[list[Any]], Any] | None = DEFAULTS["collate_fn"],
        pin_memory: bool | None = DEFAULTS["pin_memory"],
        persistent_workers: bool = DEFAULTS["persistent_workers"],
        prefetch_factor: int = DEFAULTS["prefetch_factor"],
        timeout: float = DEFAULTS["timeout"],
        multiprocessing_context: Any = DEFAULTS["multiprocessing_context"],
        worker_init_fn: Callable[[int], None] | None = DEFAULTS["worker_init_fn"],
    ) -> None:
        given = {name: config.plain(value) for name, value in locals().items() if name not in ("self", "__class__")}
        overrides.check_arguments(pipeline, split)
        super().__init__()
        checkpoint.check_restored(given)
        self._arguments = {name: checkpoint.comparable(value) for name, value in given.items()}
        settings = arguments.parse_settings(given)
        # It may be a set or an array, which a checkpoint cannot hold.
        given["exclude"] = list(settings.exclude) or None
        checkpoint.save_arguments(self, given)
        # As text, since a NaN is unequal to its pickled copy.
        self._saved = {name: repr(value) for name, value in self.hparams.items()}
        self._logged = logged.LoggedSettings(given)
        self.module_state = ModuleState(settings, self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_transform = name.endswith(("transform", "transforms"))
        if hasattr(self, "module_state") and (is_transform or name in self._arguments):
            # A subclass may keep a value of its own under such a name: in its class, or set in one of its methods.
            in_method = sys._getframe(1).f_locals.get("self") is self  # noqa: SLF001
            in_class = hasattr(type(self), name) and getattr(type(self), name) is not DataQueries.transform
            is_own = in_method or in_class or (name in vars(self) and type(self) is not LazyDataModule)
            if not is_own and is_transform:
                raise ConfigError(f"Setting dm.{name} would change nothing. Assign a Pipeline to dm.pipeline.")
            if not is_own and checkpoint.comparable(value) != self._arguments[name]:
                raise ConfigError(
                    f"Setting dm.{name} would change nothing, since the module is made. Pass {name} to LazyDataModule."
                )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({summary.describe(self.module_state)})"

    # Lightning's own makes every loader, which builds the cache.
    __str__ = __repr__

    @property
    def hparams_initial(self) -> Any:
        """What the Trainer's loggers get: the data's settings, and any hyperparameters that a subclass has saved."""
        # Not under their own names: one that the model has too, such as `seed`, would make Lightning raise.
        saved = super().hparams_initial
        others = {name: saved[name] for name in saved if name not in self._arguments and not name.startswith("_")}
        return others | self._logged.of(self.module_state)

    @property
    def batch_size(self) -> int:
        """The training batch size. A new value applies from the next loader on."""
        return self.module_state.settings.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._set_batch_sizes(batch_size=arguments.parse_batch_size(size))

    @property
    def eval_batch_size(self) -> int | None:
        """The batch size of evaluation, which can be set too."""
        return self.module_state.settings.eval_batch_size

    @eval_batch_size.setter
    def eval_batch_size(self, size: int | None) -> None:
        self._set_batch_sizes(eval_batch_size=arguments.parse_eval_batch_size(size))

    def _set_batch_sizes(self, **sizes: int | None) -> None:
        # A subclass may set one before it calls `__init__`, whose argument then holds.
        if hasattr(self, "module_state"):
            self.module_state.set_loading(**sizes)
            self._save(sizes)

    def _save(self, arguments: dict[str, Any]) -> None:
        self.hparams.update(arguments)
        self._saved |= {name: repr(value) for name, value in arguments.items()}

    @property
    def pipeline(self) -> Pipeline:
        """The steps that samples go through. A new one applies at once in a fit, else from the next loader on."""
        return self.module_state.settings.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Any) -> None:
        state, given = self.module_state, config.plain(pipeline)
        steps = pipeline_for(state.settings.indexed, given, state.settings.preset)
        saved = checkpoint.storable({"pipeline": given})
        state.set_pipeline(steps)
        # One that is set before the fit has its loader, as in `setup`, is set again by a resumed run.
        is_under_way = (trainer := state.epochs.fitting) is not None and trainer.train_dataloader is not None
        state.set_in_fit = {"config": saved["pipeline"], "steps": repr(steps)} if is_under_way else None
        self._save(saved)

    def prepare_data(self) -> None:
        """Lists the source, and builds what the cache lacks."""
        self.module_state.prepare()

    def setup(self, stage: str | None = None) -> None:
        """Gives every rank the seed and the data of rank 0, and logs a summary."""
        self.module_state.setup()
        self.module_state.epochs.begin_fit()
        if distributed.rank_and_world(self.trainer)[0] == 0:
            summary.announce(self.module_state)

    def train_dataloader(self) -> Loader:
        return self.dataloader("train", "train")

    def val_dataloader(self) -> Any:
        return loaders.evaluation_loaders(self.module_state, "val")

    def test_dataloader(self) -> Any:
        return loaders.evaluation_loaders(self.module_state, "test")

    def predict_dataloader(self) -> Any:
        return loaders.evaluation_loaders(self.module_state, "predict")

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save_state(self.module_state, self.trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load_state(self.module_state, state_dict)
        if self.module_state.epochs.fitting:
            if (pipeline := checkpoint.pipeline_set_in_fit(state_dict)) is not None:
                self.pipeline = pipeline
            self.module_state.set_in_fit = state_dict.get("set_in_fit")

    def dataloader(self, split: str, stage: str = "eval", *, keys: Iterable[str] | None = None) -> Loader:
        """A loader of any split, through the pipeline's `train` or `eval` stage.

        All but the training loader keep the order of `keys(split)`. With `keys`, it serves those samples in that order.
        """
        # A subclass may keep values of its own there.
        for name, saved in self._saved.items() if type(self) is LazyDataModule else ():
            if repr(self.hparams.get(name)) != saved:
                raise ConfigError(f"Editing dm.hparams.{name} would change nothing. Pass {name} to LazyDataModule.")
        return cast(Loader, loaders.make_loader(self.module_state, split, stage, keys))

    def select(self, keys: Iterable[str] | None = None, weights: Any = None) -> None:
        """From the next epoch on, trains on these samples, drawn in proportion to these weights.

        `weights` go with `keys`, or without them with `keys("train")`. Each call replaces the last, so `select()` goes
        back to the whole split. Under DDP every rank must call it, and rank 0's arguments hold.
        """
        self.module_state.select(keys, weights)

    def batch_at(
        self, epoch: int, batch_idx: int, *, rank: int | None = None, world_size: int | None = None
    ) -> dict[str, Any]:
        """The training batch of this step, with the run's exact pixels: a dict of every field, and the samples' `key`.

        `rank` is by default this process's. `world_size` is for a module that has neither trained nor loaded a
        checkpoint.
        """
        return replay.batch_at(self.module_state, epoch, batch_idx, rank, world_size)

    def dataset(self, split: str, stage: str | None = None) -> SplitDataset:
        """The split as a map-style Dataset, by default through its own stage.

        Through `train`, each read of an item is augmented anew. After `set_epoch(n)`, reads have the pixels of epoch n.
        """
        state = self.module_state
        dataset = loaders.make_dataset(state, split, stage)
        # In a fit, a subclass is making a loader of its own, which stands for ours.
        if state.epochs.fitting and split == dataset.collator.stage.name == "train":
            state.start_training()
            loaders.start_staging(state)
        return dataset

"""Builds the datasets and loaders of a DataModule."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata import config
from lightning_lazydata.batching import device_decoding, dry_run
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.dataset import SplitDataset
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.data_state import DataState
from lightning_lazydata.errors import BatchError, ConfigError, StepError, log, warn
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.fitted import FittedState
from lightning_lazydata.index.index import Index
from lightning_lazydata.loading.loader import Loader, LoaderConfig
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.loading.stream import arguments
from lightning_lazydata.loading.stream.loader import StreamDataset, StreamLoader
from lightning_lazydata.loading.summary import explain_erasing, holdings, kernel_reports, suggest_shards
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.normalize import UNIT
from lightning_lazydata.samples.originals import OriginalSizes, original_sizes
from lightning_lazydata.samples.partners import Partners
from lightning_lazydata.samples.stored import ShardSamples
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import EpochTracker, SamplingConfig
from lightning_lazydata.sampling.parse import PK, Custom, SamplerChoice, contradiction
from lightning_lazydata.sampling.selection import Selected, positions_of
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.shards.staging import StagedReader
from lightning_lazydata.splits import Splits
from lightning_lazydata.splits.names import stage_of
from lightning_lazydata.storage.codecs import Jpeg


class DataModuleLike(Protocol):
    """What is read from the DataModule each time, since Lightning and its Tuner change it."""

    trainer: Trainer | None

    @property
    def batch_size(self) -> int: ...

    @property
    def eval_batch_size(self) -> int | None: ...


class LoaderBuilder:
    """Puts a DataModule's data, options, fitted state and epochs together into loaders. The command uses it too."""

    def __init__(
        self,
        module: DataModuleLike,
        data: DataState,
        options: LoaderOptions,
        seed: int | None,
        sampler: SamplerChoice = None,
    ) -> None:
        self._module, self.data, self.options, self._sampler = module, data, options, sampler
        self.epochs = EpochTracker(module, seed)
        self.fitted = FittedState(data, self.epochs)
        self._announced = ""
        #: The stages that have yet to run after the last fit, and need no listing of their own.
        self._after_fit: set[TrainerFn | None] = set()

    def batch_size(self, stage: str) -> int:
        return self._module.batch_size if stage == "train" else self._module.eval_batch_size or self._module.batch_size

    def prepare(self) -> None:
        """Lists the source and updates the cache. The Trainer's validate, test and predict keep the module's split."""
        trainer, data = self.epochs.trainer, self.data
        if trainer is None or self.epochs.fitting:
            data.expire(keep_split=False)
        else:
            # A model that was fitted on this module is about to be scored on it.
            data.expect_classes(data.known_classes)
            if not data.is_prepared or self._lists_again(trainer):
                data.expire(keep_split=True)
        self._prepare_if_needed()
        if data.has_index and (trainer is None or self.epochs.fitting):
            data.copies(self._check_before_build)

    def _lists_again(self, trainer: Trainer) -> bool:
        """Whether a later stage needs a new listing. Right after a fit, only files to predict or a lost cache do."""
        if trainer.state.fn not in self._after_fit and self.data.config.rescan:
            return True
        prepared = self.data.prepared()
        deleted = (path := prepared.whole.index.path) is not None and not path.exists()
        predicts = trainer.state.fn == TrainerFn.PREDICTING and "predict" in prepared.splits.rows
        return deleted or (predicts and self.data.config.rescan)

    def _check_decoding(self) -> None:
        """Raises now what `decode="device"` would raise after the build."""
        if type(self.data.config.given_cache.codec) is not Jpeg or self.data.config.grid:
            raise device_decoding.not_jpeg()
        for stage in ("eval",) if self.epochs.trainer and not self.epochs.fitting else ("train", "eval"):
            device_decoding.planner_of(self.data.pipeline.stage(stage))

    def _prepare_if_needed(self) -> None:
        if self.options.decode == "device":
            self._check_decoding()
        for stream in self.data.streams.values():
            # A dataset may download when it is made, and this is where one rank of a node does that.
            _ = stream.dataset
        if self.data.has_index and not self.data.is_prepared:
            self.data.prepare(self._check_before_build)
            # Any that have to be read are read here, where the other ranks wait without a time-out.
            self._original_sizes()

    def _original_sizes(self) -> OriginalSizes | Array | None:
        return original_sizes(self.data.config.source, self.data.prepared().whole.index, self.data.config.cache.derived)

    def _check_before_build(
        self, index: Index, splits: Splits, tried: dict[int, Sample], stages: tuple[str, ...]
    ) -> None:
        # The user's function is called only for an epoch that is due, and with the samples that it will draw from.
        if "train" in splits.rows and not isinstance(self._sampler, Custom):
            self._samplers(index, splits["train"]).get(1, None, 0, 0)
        if self.data.config.grid:
            return
        trainer = self.epochs.trainer
        for stage in ("eval",) if trainer and not self.epochs.fitting else stages:
            stacked = self.batch_size(stage) > 1 and self.options.collate_fn is None
            try:
                dry_run.dry_run_batch(index, splits, tried, self.data.pipeline.stage(stage), stacked)
            except (BatchError, StepError) as error:
                # Without a Trainer, there is no telling whether this stage will ever be batched.
                if trainer and (stage == "train" or not self.epochs.fitting or trainer.enable_validation):
                    raise
                warn(f"Loaders with the {stage} stage will fail. {error}")

    def _samplers(self, index: Index, rows: Array) -> TrainingSamplers:
        return TrainingSamplers(index, rows, self.options, self._sampler, self.batch_size("train"))

    def select(self, keys: Iterable[str] | None, weights: Any) -> None:
        """Has training draw from these samples from the next epoch on. Every rank must call it, and rank 0's holds."""
        self.data.require_index("train")
        samples, splits = self.data.listed()
        chosen: Selected | ConfigError
        try:
            if weights is not None and isinstance(self._sampler, PK | Custom):
                raise contradiction(self._sampler, "select's weights")
            chosen = Selected.of(samples.index, splits["train"], keys, weights)
        except ConfigError as error:
            # Raised on one rank alone, it would leave the others waiting.
            chosen = error
        if isinstance(chosen := distributed.from_rank_zero(self.epochs.trainer, chosen), ConfigError):
            raise chosen
        self.epochs.order.pending = chosen
        if keys is not None and any(need.whole for need in self.data.pipeline.stage("train").partners.values()):
            self.epochs.warn_once(
                "Mosaic takes its partners from the whole training split, so the model also sees the annotations of "
                "samples that select leaves out. To hide those, leave them out of data.split."
            )

    def setup(self) -> None:
        """Gives every rank the seed and the data of rank 0, and logs a summary. Every rank must call it."""
        trainer = self.epochs.trainer
        leads = trainer is None or trainer.is_global_zero
        if self.data.has_index and leads:
            self._prepare_if_needed()
        if self.data.has_index and trainer:
            self.epochs.agree_on_seed()
            if trainer.world_size > 1:
                self._share_data(trainer)
                # Before the ranks met, each may have selected other samples.
                self.epochs.order = distributed.from_rank_zero(trainer, self.epochs.order)
        if trainer:
            self._after_fit = set(TrainerFn) if self.epochs.fitting else self._after_fit - {trainer.state.fn}
        if distributed.rank_and_world(trainer)[0] == 0 and (summary := self._summary()) != self._announced:
            self._announced = summary
            log.info("%s", summary)
            explain_erasing(self.data.pipeline)
            if self.data.has_index and self.options.shuffle is True:
                suggest_shards(self.data.prepared().samples)

    def _share_data(self, trainer: Trainer) -> None:
        """Has every other rank open the index that rank 0 prepared, or that its own node's first rank did."""
        data, per_node = self.data, getattr(self._module, "prepare_data_per_node", False)
        prepared_here = trainer.is_global_zero or (not trainer.local_rank and per_node and data.is_prepared)
        own = data.handle() if prepared_here else None
        handle, local = distributed.from_rank_zero(trainer, own), distributed.from_node_leader(trainer, own)
        if handle and not trainer.is_global_zero:
            # A node with its own cache has other shards if it built with other workers, and so other index files.
            shared = all((data.config.cache.folder / file).exists() for file in (handle[0], handle[2]) if file)
            data.follow(local if local and local[1] == handle[1] and not shared else handle, self.prepare)

    def _summary(self) -> str:
        workers = self.workers(next(iter(self.data.known_sizes or self.data.streams)))
        return "; ".join([holdings(self.data), *kernel_reports(self.data), f"workers {workers}"])

    def image_format(self) -> ImageFormat:
        return ImageFormat(self.fitted.normalization(), self.options.channels_last)

    def unmeasured_format(self) -> ImageFormat:
        """A format with the shapes and dtypes of the real one, for which no statistics have to be measured."""
        setting = self.data.pipeline.normalization
        return ImageFormat(UNIT if isinstance(setting, str) else setting, self.options.channels_last)

    def fields(self) -> dict[str, dry_run.Field]:
        data, image_format = self.data, self.unmeasured_format()
        if data.streams:
            collator, rows = arguments.first_items(data, image_format, self.epochs.seed)
            return dry_run.fields(collator, rows, image_format, len(data.classes))
        samples, splits = data.listed()
        split, rows = next(iter(splits.rows.items()))
        encoding = self.fitted.feature_encoding()
        samples = data.samples_to_try(split, stage_of(split))
        collator = Collator.of(samples, rows, data.pipeline.stage(stage_of(split)), encoding)
        fields = dry_run.fields(collator, rows, image_format, len(data.classes))
        # A live step may have made other features of them.
        if encoding and "features" in fields and fields["features"].shape == (len(encoding.names),):
            fields["features"] = dataclasses.replace(fields["features"], categories=encoding.code_counts)
        return fields

    def dataset(self, split: str, stage: str | None = None, keys: Iterable[str] | None = None) -> SplitDataset:
        self.data.require_index(split)
        live = self.data.pipeline.stage(config.one_of(stage or stage_of(split), ("train", "eval"), "stage"))
        prepared, options = self.data.prepared(), self.options
        rows, encoding = prepared.splits[split], self.fitted.feature_encoding()
        samples = self.data.samples_for(split, live.name, self._check_before_build)
        collator = Collator.of(samples, rows, live, encoding, options.as_dict, options.collate_fn)
        collator = dataclasses.replace(collator, original_sizes=self._original_sizes())
        if live.partners and "train" in prepared.splits.rows:
            collator = dataclasses.replace(collator, partners=Partners(samples, prepared.splits["train"]))
        if options.balance:
            output = dataclasses.replace(collator.output, internal=collator.output.internal | {options.balance})
            collator = dataclasses.replace(collator, output=output)
        if keys is not None:
            rows = rows[positions_of(keys, prepared.samples.index, rows, split)]
        if split != "predict":
            self.data.check_split(split == live.name == "train" and keys is None, self.epochs.warn_once)
        if options.local_cache_dir:
            self._stage_shards(options.local_cache_dir)
        return SplitDataset(collator, rows, self.image_format(), self.epochs.seed)

    def _stage_shards(self, folder: Path) -> None:
        """Has the samples read from copies of their shards in this folder, and starts to make those."""
        prepared = self.data.prepared()
        stored = [s for s in (prepared.copies, prepared.whole) if isinstance(s, ShardSamples)]
        if not (stored := [samples for samples in stored if samples.reader.locator.files()]):
            self.epochs.warn_once(
                "data.local_cache_dir is not used: it takes the shards of a cache, or of an export in a folder, and "
                "this data has none. For an export at a URL, put data.cache_dir on the local disk."
            )
        # One after the other, so that what training reads comes first, and gets the room if there is too little.
        copier = None
        for samples in stored:
            if not isinstance(samples.reader, StagedReader):
                samples.reader = StagedReader(samples.reader.locator, folder)
            copier = samples.reader.start(copier)

    def workers(self, split: str, stage: str | None = None) -> int:
        """The number of worker processes that a loader of this split gets."""
        options, trainer, stage = self.options, self.epochs.trainer, stage or stage_of(split)
        if split in self.data.streams:
            return arguments.workers(self.data.streams[split], split, options, distributed.ranks_on_node(trainer))
        samples, splits = self.data.prepared().samples, self.data.prepared().splits
        rows, live = splits[split], self.data.pipeline.stage(stage)
        batch_size = self.batch_size("train" if split == stage == "train" else "eval")
        bare = samples.index.meta.features and self.data.config.source.in_place and not live.steps
        # Receiving a batch of features from a worker takes nearly as long as gathering it here.
        if bare and options.num_workers == "auto" and options.collate_fn is None:
            return 0

        def batch_bytes() -> int:
            encoding = self.fitted.encoding or Encoding.for_trial(samples.index, splits)
            collator = Collator.of(self.data.samples_to_try(split, live.name), rows[:1], live, encoding)
            return batch_size * dry_run.sample_bytes(collator, rows, self.unmeasured_format())

        size = (split == stage == "train" and options.samples_per_epoch) or len(rows)
        steps = -(-size // (batch_size * distributed.rank_and_world(trainer)[1]))
        return options.workers(steps, batch_bytes, distributed.ranks_on_node(trainer))

    def loader(self, split: str, stage: str, keys: Iterable[str] | None = None) -> Any:
        """A `Loader`, or for a stream a `StreamLoader`. With `keys`, it serves those samples in that order."""
        if split in self.data.streams and keys is None:
            return self._stream_loader(split, config.one_of(stage, ("train", "eval"), "stage"))
        if not self.data.has_index and keys is None:
            raise ConfigError(
                f"There is no {split} split, and none can be carved from a stream. Give it a source: "
                f"source={{'train': ..., '{split}': ...}}."
            )
        self._prepare_if_needed()
        dataset = self.dataset(split, stage, keys)
        if split == stage == "train" and keys is None:
            samplers = self._samplers(dataset.collator.samples.index, dataset.rows)
            sampling = SamplingConfig(split, stage, len(dataset), self.batch_size("train"), samplers)
            # Its errors belong here, and not in the first call of `len`.
            self.epochs.sampler(sampling)
        else:
            # Under a name of their own, passes over some keys leave the split's count of epochs alone.
            name = split if keys is None else f"the given keys of {split}"
            sampling = SamplingConfig(name, stage, len(dataset), self.batch_size("eval"))
        workers, number = self.workers(split, stage), self.data.pipeline_number
        return Loader(dataset, LoaderConfig(sampling, self.epochs, self.options, workers, self._batch_stage(), number))

    def _stream_loader(self, split: str, stage: str) -> StreamLoader:
        trains, stream = split == stage == "train", self.data.streams[split]
        size = self.batch_size("train" if trains else "eval")
        recipe = arguments.stream_config(self.data, split, stage, size, self.options)
        batch_stage, sharded_by = self._batch_stage() if trains else None, arguments.sharded_by(stream, split)
        workers = self.workers(split)
        return StreamLoader(
            StreamDataset(
                split, recipe, self.image_format(), batch_stage, self.epochs, self.options, workers, sharded_by
            )
        )

    def _batch_stage(self) -> BatchStage | None:
        steps = self.data.pipeline.batch_steps
        return BatchStage(steps, len(self.data.classes), self.data.pipeline.schema) if steps else None

    def loaders(self, kind: str) -> Any:
        """The loader of val, test or predict, or a list of them if there are several sets."""
        sets = [name for name in self.data.streams if name.partition("/")[0] == kind]
        if self.data.has_index:
            self._prepare_if_needed()
            sets += self.data.prepared().splits.sets(kind)
        if not sets and kind == "val" and self.epochs.fitting:
            way = "set data.split.val=0.1"
            if self.data.streams:
                way = "give it a source: source={'train': ..., 'val': ...}"
            self.epochs.warn_once(f"There is no val split, so validation is skipped. To have one, {way}.")
            return []
        loaders = [self.loader(name, "eval") for name in sets or [kind]]
        return loaders if len(loaders) > 1 else loaders[0]

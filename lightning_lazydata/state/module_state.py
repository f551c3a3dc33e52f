"""`ModuleState`, the one owner of what a DataModule holds. It decides when the data is listed and prepared."""

import dataclasses
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, counted, log, warn
from lightning_lazydata.index.index import CategoryId
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.samples.stored import LiveSamples, Samples
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import EpochTracker, HasTrainer
from lightning_lazydata.sampling.parse import PK, Custom, contradiction
from lightning_lazydata.sampling.selection import Selected
from lightning_lazydata.splits import Splits, changes
from lightning_lazydata.state import measure, ranks
from lightning_lazydata.state.last_index import LastIndex
from lightning_lazydata.state.listing import Listing, list_source, split_index
from lightning_lazydata.state.preflight import Preflight
from lightning_lazydata.state.prepared import Prepared, build, fixed_fingerprint, open_built, with_copies
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.system import CloudPickleMixin


@dataclasses.dataclass
class _Found:
    """What has been worked out from the source so far. It is all dropped at once, when the source is listed again."""

    listing: Listing | None = None
    prepared: Prepared | None = None
    statistics: Normalization | None = None
    encoding: Encoding | None = None


class _Pickled(CloudPickleMixin):
    """Attributes on their way to another process. They may hold lambdas, or classes from a notebook cell."""


class ModuleState:
    """A DataModule's settings, its data, what its model was trained with, and its place in the run (`epochs`).

    Reading it may list or prepare the data on first use, but never changes what it will give later. Only the methods
    under "Changes" do that.
    """

    def __init__(self, settings: Settings, module: HasTrainer | None = None, trained: Trained | None = None) -> None:
        self.settings, self.trained = settings, trained or Trained(settings.stream_classes)
        self.epochs = EpochTracker(module or SimpleNamespace(trainer=None), settings.seed, settings.accept)
        #: How often the pipeline has been replaced.
        self.pipeline_number = 0
        #: The line that `setup` logged last.
        self.announced = ""
        self._found = _Found()
        #: A listing whose split the next one keeps.
        self._earlier: Listing | None = None
        self._reopened = False
        #: The Trainer's stages that have yet to run after the last fit.
        self._after_fit: set[TrainerFn | None] = set()

    def __getstate__(self) -> tuple[EpochTracker, _Pickled]:
        # `epochs` refers back to the module, so it has to be in the same pickle as that.
        rest = _Pickled()
        vars(rest).update(vars(self), epochs=None)
        return self.epochs, rest

    def __setstate__(self, state: tuple[EpochTracker, _Pickled]) -> None:
        vars(self).update(vars(state[1]), epochs=state[0])

    # The data

    @property
    def is_prepared(self) -> bool:
        return self._found.prepared is not None

    def without_patches(self) -> "ModuleState":
        """A state of its own for the whole samples as they are now, which keeps the split of a trained model."""
        # The source stays as it is, so that it still reads scenes.
        other = ModuleState(dataclasses.replace(self.settings, grid=None), trained=self.trained)
        if self.trained.split:
            other._earlier = self.prepared().listing if self.is_prepared else self._earlier
        return other

    def list_anew(self) -> Listing:
        """The source as it is now. The module's own listing stays as it is."""
        return list_source(self.settings, self.trained, self._earlier)

    def listing(self) -> Listing:
        """The index and the splits, for which no cache is built."""
        found = self._found
        if found.prepared or (found.listing is None and self._reopen()):
            return self.prepared().listing
        found.listing = found.listing or self.list_anew()
        return found.listing

    def listed(self) -> tuple[Samples, Splits]:
        """The samples and splits that loaders serve. A cache is built only if they depend on it."""
        settings = self.settings
        if not (settings.cache.skip_unreadable or settings.grid):
            listing = self.listing()
            if not self.is_prepared:
                return LiveSamples(listing.index, settings.preprocessor()), listing.splits
        return self.prepared().samples, self.prepared().splits

    def prepared(self, preflight: Preflight | None = None) -> Prepared:
        """The data with its cache up to date. A build first passes `preflight`."""
        if prepared := self._found.prepared or self._reopen():
            return prepared
        prepared = build(self.settings, self.list_anew(), preflight)
        if self._earlier is None:
            LastIndex(self.settings).save(prepared.whole.index)
        return self._hold(prepared)

    def copies(self) -> Samples | None:
        """The offline copies of the training images, which are built on first use. None if the pipeline has none."""
        self._found.prepared = with_copies(self.settings, self.prepared(), self._preflight())
        return self._found.prepared.copies

    def _hold(self, prepared: Prepared) -> Prepared:
        self._found, self._earlier = _Found(prepared=prepared), None
        return prepared

    def _reopen(self) -> Prepared | None:
        """With `rescan=False`, the data as it was last prepared, if the cache still has all of it."""
        settings = self.settings
        if settings.rescan or self._earlier or (index := LastIndex(settings).load()) is None:
            return None
        self.trained.check_classes(index.classes)
        if not self._reopened:
            count = counted(len(index) - len(index.meta.unreadable), "sample")
            log.info("reusing %s without looking at %s, since data.rescan is false", count, settings.source.place())
        self._reopened = True
        return self._hold(open_built(settings, split_index(settings, index)))

    def _preflight(self) -> Preflight:
        return Preflight(self.settings, self.epochs.trainer)

    @property
    def skipped(self) -> dict[str, str]:
        """The keys that `on_error=skip` left out, each with its reason."""
        return self.prepared().skipped if self.settings.given_cache.skip_unreadable else {}

    @property
    def known_classes(self) -> list[str]:
        """The classes, as far as they are known without looking at the source."""
        listing = self._found.prepared.listing if self._found.prepared else self._found.listing
        return (listing.index.classes if listing else []) or list(self.trained.classes)

    @property
    def known_sizes(self) -> dict[str, int]:
        """The size of each split that has an index, or nothing if the source has not been listed."""
        known = self._found.prepared or self._found.listing
        return {name: len(rows) for name, rows in known.splits.rows.items()} if known else {}

    @property
    def classes(self) -> list[str]:
        if self.settings.stream_classes or not self.settings.has_index:
            return self.settings.stream_classes or self.known_classes
        return self.listing().index.classes or list(self.trained.classes)

    # What a model's inputs and outputs depend on: the model's own values, or else those of the data.

    def category_ids(self) -> list[CategoryId]:
        """Each class's id in the source's COCO files, or else in those that the model was trained on. May be empty."""
        own = self.listing().index.meta.category_ids if self.settings.has_index else ()
        return list(own or self.trained.category_ids)

    def normalization(self) -> Normalization | None:
        """The pipeline's `normalize`, with `dataset` replaced by the statistics of the training split."""
        if not isinstance(setting := self.settings.pipeline.normalization, str):
            return setting
        if statistics := self.trained.statistics or self._found.statistics:
            return statistics
        if "train" in self.settings.streams:
            raise ConfigError("data.pipeline.normalize=dataset cannot be measured on a stream. Give {mean, std}.")
        statistics = measure.image_statistics(self.prepared(), self.settings.pipeline, self.feature_encoding())
        self._found.statistics = statistics
        return statistics

    def feature_encoding(self) -> Encoding | None:
        """How a table's features are encoded, or None for data without features."""
        samples, splits = self.listed()
        if encoding := self.trained.encoding:
            encoding.check(samples.index)
            return encoding
        if self._found.encoding is None and samples.index.meta.features:
            self._found.encoding = measure.feature_encoding(samples.index, splits)
            if self.epochs.trainer and not self.epochs.fitting and not samples.index.labelled(splits["train"]).any():
                warn(
                    "Features are being fitted on rows without labels, so their codes and statistics may not be those "
                    "that the model was trained with. Pass the checkpoint as ckpt_path."
                )
        return self._found.encoding

    def to_save(self) -> Trained:
        """`trained`, completed with what is known of the data. Nothing is listed or measured for it."""
        trained, found = self.trained, self._found
        index = found.prepared.whole.index if found.prepared else None
        return dataclasses.replace(
            trained,
            classes=self.known_classes,
            statistics=trained.statistics or found.statistics,
            encoding=trained.encoding or found.encoding,
            category_ids=trained.category_ids if index is None else self.category_ids(),
            targets=trained.targets_of(index, self.settings.pipeline.schema),
        )

    def check_split(self) -> None:
        """Warns if the split is not the one that the model was trained with."""
        if not self.trained.split:
            return
        listing = self.prepared().listing
        now = listing.index, listing.splits, listing.fingerprints, self.settings.split
        if changed := changes.changed_sets(*now, self.trained.split):
            self.epochs.warn_once(
                f"The split has changed since the model was trained, so {' and '.join(changed)} may hold samples that "
                "it was trained on. Restore the files and data.split. To keep a split as files come and go, use "
                "dm.save_split."
            )

    # Changes

    def prepare(self) -> None:
        """The hook `prepare_data`: lists the source again if that is due, and updates the cache."""
        trainer, prepared = self.epochs.trainer, self._found.prepared
        evaluates = trainer is not None and not self.epochs.fitting
        if evaluates:
            # A model that was fitted on this module is about to be scored on it.
            self.trained = dataclasses.replace(self.trained, classes=self.known_classes)
        if lists_again(self.settings, prepared, trainer.state.fn if trainer else None, self._after_fit):
            self.forget(keep_split=evaluates)
        self.ensure_prepared()
        if self.settings.has_index and not evaluates:
            self.copies()

    def ensure_prepared(self) -> None:
        """Does what loaders need, unless it has been done."""
        preflight = self._preflight()
        preflight.check_decoding()
        for stream in self.settings.streams.values():
            # A dataset may download when it is made, and this is where one rank of a node does that.
            _ = stream.dataset
        if self.settings.has_index:
            self.prepared(preflight)

    def forget(self, keep_split: bool) -> None:
        """Has the source listed again on next use."""
        prepared = self._found.prepared
        self._earlier = (prepared.listing if prepared else self._earlier) if keep_split else None
        self._found = _Found()

    def setup(self) -> None:
        """The hook `setup`: gives every rank the seed and the data of rank 0. Every rank must call it."""
        trainer, has_index = self.epochs.trainer, self.settings.has_index
        if has_index and (trainer is None or trainer.is_global_zero):
            self.ensure_prepared()
        if trainer is None:
            return
        if has_index:
            self.epochs.agree_on_seed()
        if has_index and trainer.world_size > 1:
            self._share_data(trainer)
            # Before the ranks met, each may have selected other samples.
            self.epochs.order = distributed.from_rank_zero(trainer, self.epochs.order)
        self._after_fit = set(TrainerFn) if self.epochs.fitting else self._after_fit - {trainer.state.fn}

    def _share_data(self, trainer: Trainer) -> None:
        leads_node = not trainer.local_rank and getattr(self.epochs.owner, "prepare_data_per_node", False)
        prepared_here = trainer.is_global_zero or (leads_node and self.is_prepared)
        if handle := ranks.exchange(trainer, self.settings, self.handle() if prepared_here else None):
            self.follow(handle)

    def handle(self) -> ranks.Handle:
        return ranks.Handle.of(self.settings, self.prepared())

    def follow(self, handle: ranks.Handle) -> None:
        """Takes another rank's data: by mapping its index or, where this node has no such file, by preparing it."""
        if handle.index and self.is_prepared and self.handle() == handle:
            return
        earlier = self.prepared().listing if self.is_prepared else self._earlier
        if (prepared := ranks.open_handle(self.settings, handle, earlier)) is None:
            self.prepare()
        self._hold(ranks.matched(self.settings, prepared or self.prepared(), handle))

    def set_pipeline(self, pipeline: Pipeline) -> None:
        """What has been prepared is kept, unless the cached samples change. Offline copies are looked up again."""
        old, new, prepared = self.settings, self.settings.with_pipeline(pipeline), self._found.prepared
        cached_with = (prepared and prepared.cached_with) or fixed_fingerprint(old.pipeline)
        reading = [(one.pipeline.schema, one.has_index and one.source.reads_scenes) for one in (old, new)]
        if fixed_fingerprint(pipeline) != cached_with or reading[0] != reading[1]:
            self.forget(keep_split=True)
        else:
            self._found.prepared = prepared and dataclasses.replace(prepared, copies=None)
        self.settings, self.pipeline_number, self._found.statistics = new, self.pipeline_number + 1, None
        # A model that is in training keeps the statistics that it started with.
        if not self.epochs.trainer:
            self.trained = dataclasses.replace(self.trained, statistics=None)

    def set_loading(self, **changes: Any) -> None:
        """Changes settings that only loaders use, such as `batch_size`, from the next loader on."""
        self.settings = dataclasses.replace(self.settings, **changes)

    def start_training(self) -> None:
        """Notes that the model now trains on this data, so that it keeps its split, statistics and feature codes."""
        self.normalization()
        listing = self.prepared().listing
        split = changes.record(listing.index, listing.splits, listing.fingerprints, self.settings.split)
        self.trained = dataclasses.replace(
            self.trained,
            split=split,
            statistics=self.trained.statistics or self._found.statistics,
            encoding=self.feature_encoding(),
        )

    def restore(self, trained: Trained) -> None:
        """Takes what a checkpoint's model was trained with. Raises if the data's classes are others."""
        source = self.settings.indexed
        if source is not None and (as_trained := source.for_trained(trained.classes)) is not source:
            self.settings, self._found = dataclasses.replace(self.settings, indexed=as_trained), _Found()
        trained.check_classes(self.known_classes)
        if self.is_prepared:
            trained.check_label_classes(self.prepared().whole.index)
        self.trained = trained

    def select(self, keys: Iterable[str] | None, weights: Any) -> None:
        """Has training draw from these samples from the next epoch on. Every rank must call it, and rank 0's holds."""
        self.settings.require_index("train")
        samples, splits = self.listed()
        chosen: Selected | ConfigError
        try:
            if weights is not None and isinstance(sampler := self.settings.sampler, PK | Custom):
                raise contradiction(sampler, "select's weights")
            chosen = Selected.of(samples.index, splits["train"], keys, weights)
        except ConfigError as error:
            # Raised on one rank alone, it would leave the others waiting.
            chosen = error
        if isinstance(chosen := distributed.from_rank_zero(self.epochs.trainer, chosen), ConfigError):
            raise chosen
        self.epochs.order.pending = chosen
        if keys is not None and any(need.whole for need in self.settings.pipeline.stage("train").partners.values()):
            self.epochs.warn_once(
                "Mosaic takes its partners from the whole training split, so the model also sees the annotations of "
                "samples that select leaves out. To hide those, leave them out of data.split."
            )


def lists_again(
    settings: Settings, prepared: Prepared | None, stage: TrainerFn | None, after_fit: Collection[TrainerFn | None]
) -> bool:
    """Whether `prepare_data` lists the source again, in this stage of a Trainer or, for None, outside one.

    The first `validate` and `test` after a fit do not, nor does any evaluation with `rescan=False`, unless the cache
    has been deleted. Files to predict on are always looked for.
    """
    if prepared is None or stage in (None, TrainerFn.FITTING):
        return True
    if (path := prepared.whole.index.path) is not None and not path.exists():
        return True
    predicts = stage == TrainerFn.PREDICTING and "predict" in prepared.splits.rows
    return settings.rescan and (stage not in after_fit or predicts)

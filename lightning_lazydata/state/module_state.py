"""`ModuleState`, the one owner of what a DataModule holds. It decides when the data is listed and prepared."""

import copy
import dataclasses
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, counted
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import CategoryId, Index
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.schedule import Schedule
from lightning_lazydata.samples.contents import contents_of
from lightning_lazydata.samples.stored import LiveSamples, Samples
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.epochs import EpochTracker, HasTrainer
from lightning_lazydata.sampling.parse import PK, Custom, contradiction
from lightning_lazydata.sampling.selection import Selected
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.splits import Splits
from lightning_lazydata.state import measure, ranks
from lightning_lazydata.state.checks import guards, notes
from lightning_lazydata.state.checks.preflight import Preflight
from lightning_lazydata.state.last_index import LastIndex
from lightning_lazydata.state.listing import Listing, final_listing, list_unhashed, scan_source, with_split
from lightning_lazydata.state.prepared import (
    Prepared,
    build,
    fixed_fingerprint,
    lists_again,
    of_samples,
    open_built,
    with_copies,
)
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.system import CloudPickleMixin


@dataclasses.dataclass
class _Found:
    """What has been worked out from the source so far. It is all dropped at once, when the source is listed again."""

    index: Index | None = None
    #: Whether `index` comes from the cache, which has all of its samples.
    is_built: bool = False
    listing: Listing | None = None
    prepared: Prepared | None = None
    statistics: Normalization | None = None
    encoding: Encoding | None = None
    #: Whether `trained` has taken in this listing.
    is_trained_on: bool = False
    #: The live stages whose values have been checked, each with its pipeline's number.
    checked: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    #: Those of `batch_at`, by batch size. Making one goes through all training samples.
    samplers: dict[int, TrainingSamplers] = dataclasses.field(default_factory=dict)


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
        #: For a later part of a `Combined`, the first part's state, whose held-out samples it may not train on.
        self.scored: ModuleState | None = None
        #: Whether `trained` is surely a model's. A training loader may have been made only to look at a batch.
        self.knows_model = False
        #: How often the pipeline has been replaced.
        self.pipeline_number = 0
        #: The config and `repr` of a pipeline that was set during a fit. A resumed fit goes on with it.
        self.set_in_fit: dict[str, Any] | None = None
        #: Each `pipeline` and `schedule` that has had a training loader, by the hash of their steps.
        self.pipelines: dict[str, dict[str, Any]] = {}
        self._found = _Found()
        #: The Trainer's stages that have yet to run after the last fit.
        self._after_fit: set[TrainerFn | None] = set()

    def __getstate__(self) -> tuple[dict[str, Any], _Pickled]:
        # These refer back to modules, so they have to be in the same pickle as those.
        links, rest = {"epochs": self.epochs, "scored": self.scored}, _Pickled()
        vars(rest).update({name: value for name, value in vars(self).items() if name not in links})
        return links, rest

    def __setstate__(self, state: tuple[dict[str, Any], _Pickled]) -> None:
        vars(self).update(vars(state[1]) | state[0])

    # The data

    @property
    def _hashes(self) -> bool:
        """Whether samples are known by their contents. `fast_dev_run` is to start at once, and scores nothing."""
        return not getattr(self.epochs.trainer, "fast_dev_run", False)

    @property
    def _current(self) -> _Found:
        """`_found`, unless that is from a `fast_dev_run` that is over."""
        if self._found.listing and self._found.listing.contents is None and self._hashes:
            self._found = _Found()
        return self._found

    @property
    def is_prepared(self) -> bool:
        return self._current.prepared is not None

    def index(self) -> Index:
        """The index of whole samples, for which nothing is hashed, split or built."""
        found = self._found
        if found.index is None:
            found.index = self._last_index() or scan_source(self.settings, self.trained)
        return found.index

    def listing(self) -> Listing:
        """The index and the splits, for which no cache is built."""
        found = self._current
        found.listing = found.listing or self._list(self._draft(self.index()))
        return found.listing

    def list_anew(self) -> Listing:
        """The source as it is now, for reports. The module's own listing stays as it is, and so does the cache."""
        return self._list(self._draft(scan_source(self.settings, self.trained), saves=False))

    def _draft(self, index: Index, contents: Any = None, saves: bool = True) -> Listing:
        # The draw comes first, so that a mistake in `split` shows before any sample is read.
        settings, draft = self.settings, list_unhashed(self.settings, index)
        if contents is None and self._hashes:
            contents = contents_of(settings.preprocessor(), index, settings.cache, saves)
        return dataclasses.replace(draft, contents=contents)

    def _list(self, draft: Listing) -> Listing:
        return self._logged(final_listing(self.settings, draft, self.trained, self._scored_listing()))

    def _scored_listing(self) -> Listing | None:
        return self.scored.listing() if self.scored and self.scored.settings.has_index else None

    def _logged(self, listing: Listing) -> Listing:
        if listing.copies:
            count, place = counted(listing.copies, "sample"), self.settings.source.place()
            self.epochs.log_once(f"leaving {count} of {place} out of train, since val or test has the same inputs")
        return listing

    def _last_index(self) -> Index | None:
        """With `rescan=False`, the index as it was last prepared, if the cache still has all of its samples."""
        if self.settings.rescan or (index := LastIndex(self.settings).load()) is None:
            return None
        self.trained.check_classes(index.classes)
        count, place = counted(len(index) - len(index.meta.unreadable), "sample"), self.settings.source.place()
        self.epochs.log_once(f"reusing {count} without looking at {place}, since data.rescan is false")
        self._found.is_built = True
        return index

    def listed(self) -> tuple[Samples, Splits]:
        """The samples and splits that loaders serve. A cache is built only if they depend on it."""
        settings = self.settings
        if not (self.is_prepared or settings.cache.skip_unreadable or settings.grid):
            listing = self.listing()
            if not self._found.is_built:
                return LiveSamples(listing.index, settings.preprocessor()), listing.splits
        return self.prepared().samples, self.prepared().splits

    def prepared(self, preflight: Preflight | None = None) -> Prepared:
        """The data with its cache up to date. A build first passes `preflight`."""
        if prepared := self._current.prepared:
            return prepared
        if not self._found.is_built:
            # The files may have changed since they were listed.
            self._found = _Found()
        index = self.index()
        if self._found.is_built:
            return self._hold(open_built(self.settings, self.listing()))
        prepared = build(self.settings, self._draft(index), self.trained, self._scored_listing(), preflight)
        if self._hashes:
            LastIndex(self.settings).save(prepared.whole.index)
        return self._hold(prepared)

    def copies(self) -> Samples | None:
        """The offline copies of the training images, which are built on first use. None if the pipeline has none."""
        self._found.prepared = prepared = with_copies(self.settings, self.prepared(), self._preflight())
        return prepared.copies

    def samplers(self, batch_size: int) -> TrainingSamplers:
        """Training samplers that no loader uses."""
        settings, prepared = self.settings, self.prepared()
        new = TrainingSamplers(
            prepared.samples.index, prepared.splits["train"], settings.options, settings.sampler, batch_size
        )
        return self._found.samplers.setdefault(batch_size, new)

    def with_steps(self, pipeline: Pipeline, schedule: Schedule) -> "ModuleState":
        """A copy with another pipeline and schedule, for the same model."""
        other = copy.copy(self)
        vars(other).update(_found=copy.copy(self._found))
        other.settings = dataclasses.replace(self.settings, schedule=schedule)
        other.set_pipeline(pipeline)
        other.trained = self.trained
        return other

    def _hold(self, prepared: Prepared) -> Prepared:
        self._found = _Found(prepared.listing.index, True, self._logged(prepared.listing), prepared)
        return prepared

    def _preflight(self) -> Preflight:
        return Preflight(self.settings, self.epochs.trainer)

    @property
    def skipped(self) -> dict[str, str]:
        """The keys that `on_error=skip` left out, each with its reason."""
        return self.prepared().skipped if self.settings.given_cache.skip_unreadable else {}

    @property
    def known_classes(self) -> list[str]:
        """The classes, as far as they are known without looking at the source."""
        return ([] if self._found.index is None else self._found.index.classes) or list(self.trained.classes)

    @property
    def known_sizes(self) -> dict[str, int]:
        """The size of each split that has an index, or nothing if the source has not been listed."""
        known = self._found.prepared or self._found.listing
        return {name: len(rows) for name, rows in known.splits.rows.items()} if known else {}

    @property
    def classes(self) -> list[str]:
        if self.settings.stream_classes or not self.settings.has_index:
            return self.settings.stream_classes or self.known_classes
        return self.index().classes or list(self.trained.classes)

    # What a model's inputs and outputs depend on: the model's own values, or else those of the data.

    def category_ids(self) -> list[CategoryId]:
        """Each class's id in the source's COCO files, or else in those that the model was trained on. May be empty."""
        own = self.index().meta.category_ids if self.settings.has_index else ()
        return list(own or self.trained.category_ids)

    def normalization(self) -> Normalization | None:
        """The pipeline's `normalize`, with `dataset` replaced by the statistics of the training split."""
        if not isinstance(setting := self.settings.pipeline.normalization, str):
            return setting
        if statistics := self.trained.statistics or self._found.statistics:
            return statistics
        if "train" in self.settings.streams:
            raise ConfigError("data.pipeline.normalize=dataset cannot be measured on a stream. Give {mean, std}.")
        settings = self.settings
        statistics = measure.image_statistics(
            settings.source, self.prepared(), settings.pipeline, self.feature_encoding()
        )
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
        return self._found.encoding

    def check_values(self, collator: Collator, rows: Array) -> None:
        """Raises if the collator's stage or `normalize` does not suit the values of a few of these rows."""
        if (checked := (self.pipeline_number, collator.stage.name)) not in self._found.checked:
            self._preflight().check_values(collator, rows, self.prepared().splits)
            self._found.checked.add(checked)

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

    # Changes

    def prepare(self) -> None:
        """The hook `prepare_data`: lists the source again if that is due, and updates the cache."""
        trainer, prepared = self.epochs.trainer, self._current.prepared
        evaluates = trainer is not None and not self.epochs.fitting
        if evaluates:
            # A model that was fitted on this module is about to be scored on it.
            self.trained = dataclasses.replace(self.trained, classes=self.known_classes)
        if lists_again(self.settings, prepared, trainer.state.fn if trainer else None, self._after_fit):
            self.forget()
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

    def forget(self) -> None:
        """Has the source listed again on next use."""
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
        if (index := ranks.load_index(self.settings, handle.index)) is None:
            self.prepare()
        prepared = self.prepared() if index is None else open_built(self.settings, self._list(self._draft(index)))
        self._hold(ranks.matched(self.settings, prepared, handle))

    def set_pipeline(self, pipeline: Pipeline) -> None:
        """What has been prepared is kept, unless the cached samples change. Offline copies are looked up again."""
        old, new, prepared = self.settings, self.settings.with_pipeline(pipeline), self._found.prepared
        cached_with = (prepared and prepared.cached_with) or fixed_fingerprint(old.pipeline)
        reading = [(one.pipeline.schema, one.has_index and one.source.reads_scenes) for one in (old, new)]
        if fixed_fingerprint(pipeline) != cached_with or reading[0] != reading[1]:
            self.forget()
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
        settings, listing, old = self.settings, self.prepared().listing, self.trained
        new = dataclasses.replace(
            old, statistics=old.statistics or self._found.statistics, encoding=self.feature_encoding()
        )
        if is_new := listing.contents is not None and not self._found.is_trained_on:
            guards.check_older_split(settings, listing, old, listing.splits.held_out)
            new = with_split(settings, listing, new)
        self.trained, self._found.is_trained_on = new, True
        if self.epochs.fitting and (is_new or not self.knows_model):
            self.note_fit()

    def note_fit(self) -> None:
        """Notes in the cache what a Trainer fits a model on, for when that model comes back with only its weights."""
        if (listing := self.prepared().listing).contents is None:
            return
        self.knows_model = True
        if self.trained.encoding:
            notes.note_encoding(self.settings, self.trained.encoding)
        for state in (self, self.scored):
            if state and state.settings.has_index:
                notes.note_split(state.settings, state.listing(), self.settings, listing.samples_of("train"))

    def restore(self, trained: Trained) -> None:
        """Takes what a checkpoint's model was trained with. Raises if the data's classes are others."""
        source = self.settings.indexed
        if source is not None and (as_trained := source.for_trained(trained.classes)) is not source:
            self.settings, self._found = dataclasses.replace(self.settings, indexed=as_trained), _Found()
        trained.check_classes(self.known_classes)
        if self.is_prepared:
            trained.check_label_classes(self.prepared().whole.index)
        self.trained, self.knows_model = trained, bool(trained.split or trained.encoding)
        self.split_again()

    def split_again(self) -> None:
        """Splits the same index again, since the model or `scored` has changed. The cache has every sample already."""
        old, self._found.is_trained_on = self._found, False
        if old.listing is None:
            return
        listing = self._list(self._draft(old.listing.index, old.listing.contents))
        now, before = ((one.splits.fingerprints(one.index), one.is_legacy) for one in (listing, old.listing))
        if now != before:
            self._found = _Found(listing.index, old.is_built, listing)
            if old.prepared:
                self._hold(of_samples(self.settings, listing, old.prepared.whole))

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

"""`ModuleData`: what can be asked of a DataModule's data. Each answer is worked out on first use."""

import dataclasses
from types import SimpleNamespace
from typing import Self

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, counted
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import CategoryId, Index
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.samples.contents import contents_of
from lightning_lazydata.samples.stored import LiveSamples, Samples
from lightning_lazydata.sampling.epochs import EpochTracker, HasTrainer
from lightning_lazydata.sampling.training import TrainingSamplers
from lightning_lazydata.splits import Splits
from lightning_lazydata.state import measure
from lightning_lazydata.state.checks.preflight import Preflight
from lightning_lazydata.state.last_index import LastIndex
from lightning_lazydata.state.listing import Listing, draft_listing, final_listing, scan_source
from lightning_lazydata.state.prepared import Prepared, build, open_built, with_copies
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained


@dataclasses.dataclass
class Found:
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


class ModuleData:
    """A DataModule's settings, its data, what its model was trained with, and its place in the run (`epochs`).

    Reading it may list or prepare the data, but never changes what it will give later. Only `ModuleState` does that.
    """

    def __init__(self, settings: Settings, module: HasTrainer | None = None, trained: Trained | None = None) -> None:
        self.settings, self.trained = settings, trained or Trained(settings.stream_classes)
        self.epochs = EpochTracker(module or SimpleNamespace(trainer=None), settings.seed, settings.accept)
        #: For a later part of a `Combined`, the first part's data, whose held-out samples it may not train on.
        self.scored: Self | None = None
        #: How often the pipeline has been replaced.
        self.pipeline_number = 0
        self._found = Found()

    @property
    def _hashes(self) -> bool:
        """Whether samples are known by their contents. `fast_dev_run` is to start at once, and scores nothing."""
        return not getattr(self.epochs.trainer, "fast_dev_run", False)

    @property
    def _current(self) -> Found:
        """`_found`, unless that is from a `fast_dev_run` that is over."""
        if self._found.listing and self._found.listing.is_quick and self._hashes:
            self._found = Found()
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

    def _draft(self, index: Index, saves: bool = True) -> Listing:
        settings = self.settings
        contents = contents_of(settings.preprocessor(), index, settings.cache, saves) if self._hashes else None
        return draft_listing(settings, index, contents)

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
            self._found = Found()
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

    def _hold(self, prepared: Prepared) -> Prepared:
        self._found = Found(prepared.listing.index, True, self._logged(prepared.listing), prepared)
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
        statistics = measure.image_statistics(self.settings, self.prepared(), self.feature_encoding())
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

"""From a DataModule's arguments to samples that are ready to load.

`DataConfig` says what the data is, and `PreparedData` is what came of preparing it. Neither ever changes.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.accept import Accepted, accepting
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.config import start_folders, starting_from
from lightning_lazydata.errors import ConfigError, UnreadableError, byte_size, warn
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.files.cache_paths import CachePaths
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter, hash_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.samples.copies import Offline
from lightning_lazydata.samples.last_index import LastIndex
from lightning_lazydata.samples.patches import Grid, Patches
from lightning_lazydata.samples.stored import Cache, LiveSamples, Samples, list_unreadable
from lightning_lazydata.shards.reader import Prebuilt
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.folders.overlap import warn_of_shared_files
from lightning_lazydata.splits import Splits, SplitSpec, assign, changes
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.system import usable_memory

# What building a cache holds in memory for each line, with room for long file names.
_BUILD_BYTES = 400

#: Runs before a build, and may stop it. It gets the index, its splits, a few of the samples to be built by their rows,
#: and the live stages that will get such samples.
Check = Callable[[Index, Splits, dict[int, Sample], tuple[str, ...]], None]


@dataclass(frozen=True)
class PreparedData:
    """The samples and splits that loaders read, with the cache up to date."""

    samples: Samples
    splits: Splits
    #: The samples before they are cut into patches. Without patches, it is `samples`.
    whole: Samples
    #: The splits of `whole`, with its unreadable samples.
    assigned: Splits
    #: The fingerprint of `fixed` when the cache was opened. A global that a step uses may have changed since.
    cached_with: str | None
    #: The offline copies of the training samples in `whole`, once they have been prepared.
    copies: Samples | None = None

    @property
    def training_images(self) -> Array:
        """The rows of `whole` that training reads."""
        return np.setdiff1d(np.asarray(self.assigned.rows.get("train", ()), np.int64), list(self.whole.unreadable))

    @property
    def skipped(self) -> dict[str, str]:
        """The keys that `on_error=skip` left out, each with its reason."""
        return {self.whole.index.keys[row]: reason for row, reason in self.whole.unreadable.items()}

    @functools.cached_property
    def split_fingerprints(self) -> dict[str, str]:
        drawn_as = self.assigned.drawn_as if isinstance(self.assigned, changes.KeptSplits) else {}
        return {**changes.fingerprints(self.whole.index, self.assigned), **drawn_as}


@dataclass(frozen=True)
class DataConfig:
    """A source with its split, pipeline and cache. `scan()` lists the samples; `prepare()` also builds the cache."""

    source: Source
    split: SplitSpec
    pipeline: Pipeline
    given_cache: Cache
    grid: Grid | None = None
    rescan: bool = True
    accept: Accepted = frozenset()
    #: Where the relative paths that are opened late, such as those of split lists, may start.
    folders: tuple[str, ...] = dataclasses.field(default_factory=start_folders)

    @property
    def cache(self) -> Cache:
        """The given cache, but with no storage where shards would only be a copy of the source."""
        if isinstance(self.source, Prebuilt):
            return dataclasses.replace(self.given_cache, storage=None, codec=Codec())
        unneeded = self.source.in_place and not self.pipeline.steps["fixed"]
        return dataclasses.replace(self.given_cache, storage=None) if unneeded else self.given_cache

    @property
    def offline(self) -> Offline | None:
        """What makes the offline copies, if the pipeline has any."""
        copies = self.pipeline.copies
        return Offline(self.source, self.pipeline.stage("offline"), copies, self.given_cache) if copies else None

    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.source, self.pipeline.stage("fixed"), self.cache.codec)

    def scan(self, trained_on: Sequence[str] = (), earlier: PreparedData | None = None) -> tuple[Samples, Splits]:
        """Lists the source anew, and builds nothing. Its classes must be `trained_on`, if those are given.

        With `earlier`, its split is kept, and only the sets that the source defines take up new samples.
        """
        with starting_from(self.folders), accepting(self.accept):
            index = self.source.scan()
        check_classes(index.classes, trained_on)
        if not len(index):
            raise ConfigError(f"{self.source.place()} has no samples. Check data.source.")
        if index.is_lazy and self.cache.storage:
            self._check_cacheable(len(index))
            index = index.whole()
        # The padding token goes into the index, so that it goes wherever the tokens go.
        if (pad_id := pad_id_of(self.pipeline.steps["fixed"])) not in (0, index.meta.pad_id):
            index = index.with_meta(pad_id=pad_id)
        index, splits = self._divided(index, earlier)
        warn_of_shared_files(self.source, index, splits.rows)
        return LiveSamples(index, self.preprocessor()), splits

    def assign(self, index: Index) -> Splits:
        derived = CachePaths(self.cache.folder).derived
        with starting_from(self.folders), accepting(self.accept):
            return assign(index, self.split, self.source.anchor, derived, self.source.place())

    def _divided(self, index: Index, earlier: PreparedData | None) -> tuple[Index, Splits]:
        if earlier is None:
            return index, self.assign(index)
        old = earlier.whole.index, earlier.assigned, earlier.split_fingerprints
        return changes.carried_over(index, self.assign(index), *old)

    def _check_cacheable(self, count: int) -> None:
        if count * _BUILD_BYTES > usable_memory():
            raise ConfigError(
                f"Caching data.pipeline.fixed for the {count:,} lines of {self.source.place()} needs about "
                f"{byte_size(count * _BUILD_BYTES)} of memory, more than there is. Run its steps live, with "
                "data/storage=none."
            )

    def reopen(self, trained_on: Sequence[str]) -> PreparedData | None:
        """With `rescan=False`, the data as it was last prepared, if the cache still has all of that."""
        if self.rescan or (index := LastIndex(self.cache, self.preprocessor(), self.accept).load()) is None:
            return None
        check_classes(index.classes, trained_on)
        return self.open(index)

    def prepare(
        self, trained_on: Sequence[str] = (), check: Check | None = None, earlier: PreparedData | None = None
    ) -> PreparedData:
        """Lists the source anew, as `scan` does, and brings the cache up to date."""
        listing, splits = self.scan(trained_on, earlier)
        if listing.unreadable and not self.cache.skip_unreadable:
            raise UnreadableError(
                f"{list_unreadable(listing, self.source)}\nMend or remove these, or set data.on_error=skip."
            )
        last = LastIndex(self.cache, self.preprocessor(), self.accept)
        with self.cache.sync(self.source, self.pipeline.stage("fixed"), listing.index) as sync:
            if check and sync.tried is not None:
                check(listing.index, splits, sync.tried, ("eval",) if self.pipeline.copies else ("train", "eval"))
            samples = sync.finish()
        if earlier is None:
            last.save(samples.index)
        if samples.unreadable:
            warn(f"Leaving out what cannot be read. {list_unreadable(samples, self.source)}")
        return self._prepared(samples, splits)

    def open(self, index: Index, earlier: PreparedData | None = None) -> PreparedData:
        """Opens the data from an index that another process has prepared, without looking at the source."""
        index, splits = self._divided(index, earlier)
        return self._prepared(self.cache.open(self.source, self.pipeline.stage("fixed"), index), splits)

    def _prepared(self, whole: Samples, assigned: Splits) -> PreparedData:
        cached_with = fixed_fingerprint(self.pipeline) if self.cache.storage else None
        splits = assigned.without(np.array(list(whole.unreadable))) if whole.unreadable else assigned
        if self.grid is None:
            return PreparedData(whole, splits, whole, assigned, cached_with)
        patches = Patches(whole, self.grid, self.pipeline.schema)
        patches.find_foreground(np.asarray(splits.rows.get("train", ()), np.int64))
        return PreparedData(patches, patches.divided(splits), whole, assigned, cached_with)


def fixed_fingerprint(pipeline: Pipeline) -> str:
    try:
        return hash_of(Fingerprinter()(pipeline.steps["fixed"]))
    except RecursionError:
        # Like no other. Only a cache has to know such steps, and it refuses them by name.
        return uuid.uuid4().hex


def check_classes(classes: list[str], trained_on: Sequence[str]) -> None:
    old = list(trained_on)
    # Classes that were known only by their ids may have been given names, as those of a Hugging Face Dataset have.
    named = old == [str(number) for number in range(len(classes))][: len(old)] and not all(map(str.isdecimal, classes))
    if not old or not classes or classes == old or named:
        return
    gained, lost = ([name for name in one if name not in other] for one, other in ((classes, old), (old, classes)))
    change = " and ".join(f"{verb} {names[:5]}" for verb, names in (("gained", gained), ("lost", lost)) if names)
    raise ConfigError(
        f"The classes are not those that the model was trained on: they have {change or 'another order'}, so "
        "labels would mean other things. Restore the data, or set data.source.classes to the old names in their "
        "order. To train on new classes, load only the model's weights, and make a new LazyDataModule. For "
        "unlabelled photos in folders, give their source classes=[]."
    )

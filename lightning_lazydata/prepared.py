"""From a DataModule's arguments to samples that are ready to load.

`DataConfig` says what the data is, and `PreparedData` is what came of preparing it. Neither ever changes. `DataState`
is the one object that does: it holds a DataModule's current config, and the latest result.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.batching.patches import Grid, Patches
from lightning_lazydata.cache.copies import CachedCopies, Offline
from lightning_lazydata.cache.last_index import LastIndex
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.samples import Cache, LiveSamples, Samples, list_unreadable
from lightning_lazydata.config import start_folders, starting_from
from lightning_lazydata.core.cache_paths import CachePaths
from lightning_lazydata.core.derived import DerivedFiles
from lightning_lazydata.core.index import Index
from lightning_lazydata.core.sample import Array, Sample
from lightning_lazydata.core.system import CloudPickleMixin, usable_memory
from lightning_lazydata.errors import ConfigError, UnreadableError, byte_size, counted, log, warn
from lightning_lazydata.pipeline.checks import check_mask_padding
from lightning_lazydata.pipeline.fingerprint.fingerprinter import Fingerprinter, hash_of
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.shards.reader import Prebuilt
from lightning_lazydata.sources.annotated.masks import ignore_index_of
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.sources.overlap import warn_of_shared_files
from lightning_lazydata.splits import Splits, SplitSpec, assign, changes
from lightning_lazydata.storage.codecs import Codec

# What building a cache holds in memory for each line, with room for long file names.
_BUILD_BYTES = 400

#: Runs before a build, and may stop it. It gets the index, its splits, a few of the samples to be built by their rows,
#: and the live stages that will get such samples.
Check = Callable[[Index, Splits, dict[int, Sample], tuple[str, ...]], None]
#: What another rank needs to open the same data: the index's file in the cache, a hash of each split, and the file of
#: the offline copies' index.
Handle = tuple[Path | None, dict[str, str], Path | None]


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
        with starting_from(self.folders):
            index = self.source.scan()
        _check_classes(index.classes, trained_on)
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
        with starting_from(self.folders):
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
        if self.rescan or (index := LastIndex(self.cache, self.preprocessor()).load()) is None:
            return None
        _check_classes(index.classes, trained_on)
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
        last = LastIndex(self.cache, self.preprocessor())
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
        cached_with = _fixed_fingerprint(self.pipeline) if self.cache.storage else None
        splits = assigned.without(np.array(list(whole.unreadable))) if whole.unreadable else assigned
        if self.grid is None:
            return PreparedData(whole, splits, whole, assigned, cached_with)
        patches = Patches(whole, self.grid)
        return PreparedData(patches, patches.divided(splits), whole, assigned, cached_with)


class DataState(CloudPickleMixin):
    """A DataModule's data: the splits that have an index, listed and prepared on first use, and those that stream."""

    def __init__(self, pipeline: Pipeline, config: DataConfig | None, streams: Mapping[str, Stream]) -> None:
        self.pipeline, self._config, self.streams = pipeline, config, dict(streams)
        self._check(pipeline)
        self.folders = start_folders()
        self._listing: tuple[Samples, Splits] | None = None
        self._prepared: PreparedData | None = None
        #: Data that has to be prepared again, with the same samples in each split.
        self._outdated: PreparedData | None = None
        self._trained_on: list[str] = []
        self._reopened = False
        #: A record of the split that a model was last trained with, here or in a restored checkpoint.
        self.trained_split: dict[str, str] | None = None
        named = {tuple(stream.classes) for stream in streams.values() if stream.classes}
        if len(named) > 1:
            raise ConfigError("The streams in data.source have different classes. Give each the same list.")
        self._stream_classes = list(named.pop()) if named else []
        self.expect_classes(self._stream_classes)

    @property
    def has_index(self) -> bool:
        """False if every split is a stream."""
        return self._config is not None

    @property
    def source(self) -> Source | Stream:
        """The source of the splits that have an index, or else the first stream."""
        return self._config.source if self._config else next(iter(self.streams.values()))

    @property
    def config(self) -> DataConfig:
        """The config of the splits that have an index. Raises if there are none."""
        if self._config is None:
            raise _not_listable(self.source)
        return self._config

    def require_index(self, split: str | None) -> None:
        """Raises if this split is a stream."""
        if split in self.streams:
            raise _not_listable(self.streams[split])

    def _check(self, pipeline: Pipeline) -> None:
        sources = [part for part, _ in self.source.parts] if isinstance(self.source, Joined) else [self.source]
        check_mask_padding({**pipeline.steps, "batch": pipeline.batch_steps}, ignore_index_of(sources))
        if pipeline.copies and "train" in self.streams:
            raise ConfigError(
                "data.pipeline.offline needs a list of the samples, which a stream does not have. Move its steps to "
                "data.pipeline.train."
            )

    def set_pipeline(self, pipeline: Pipeline) -> None:
        """What has been prepared is kept, unless `fixed` changes. Offline copies are looked up again."""
        self._check(pipeline)
        self._prepared = self._prepared and dataclasses.replace(self._prepared, copies=None)
        cached_with = self._prepared and self._prepared.cached_with
        if _fixed_fingerprint(pipeline) != (cached_with or _fixed_fingerprint(self.pipeline)):
            self.expire(keep_split=True)
        self.pipeline = pipeline
        self._config = self._config and dataclasses.replace(self._config, pipeline=pipeline)

    def expire(self, keep_split: bool) -> None:
        """Has the source listed again on next use. With `keep_split`, only its own sets take up new samples."""
        self._outdated = (self._prepared or self._outdated) if keep_split else None
        self._listing = self._prepared = None

    def for_export(self) -> "DataState":
        """The data as it is listed now, without patches. The split that a model was trained with is kept."""
        state = DataState(self.pipeline, dataclasses.replace(self.config, grid=None), {})
        state.trained_split, state._outdated = self.trained_split, self._prepared or self._outdated
        state.expire(keep_split=self.trained_split is not None)
        state.check_split(trains=False)
        return state

    def scan(self) -> tuple[Samples, Splits]:
        return self.config.scan(self._trained_on, self._outdated)

    def listed(self) -> tuple[Samples, Splits]:
        """The samples and splits, without a build unless they depend on one."""
        if self._prepared or self._reopen() or self.config.cache.skip_unreadable or self.config.grid:
            return self.prepared().samples, self.prepared().splits
        self._listing = self._listing or self.scan()
        return self._listing

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    def prepared(self) -> PreparedData:
        return self._prepared or self.prepare()

    def prepare(self, check: Check | None = None) -> PreparedData:
        self._listing = self._prepared = None
        prepared = self._reopen() or self.config.prepare(self._trained_on, check, self._outdated)
        self._prepared, self._outdated = prepared, None
        return prepared

    def _reopen(self) -> PreparedData | None:
        """Takes up the last listing where `rescan=False` allows it, and says so once."""
        if self._outdated or self._listing or not (prepared := self.config.reopen(self._trained_on)):
            return None
        if not self._reopened:
            count = counted(len(prepared.whole.index) - len(prepared.whole.unreadable), "sample")
            log.info("reusing %s without looking at %s, since data.rescan is false", count, self.source.place())
        self._prepared, self._reopened = prepared, True
        return prepared

    def copies(self, check: Check | None = None) -> Samples | None:
        """The offline copies of the training images, built on first use. None if there are to be none."""
        prepared, offline = self.prepared(), self.config.offline
        if prepared.copies is None and offline and len(rows := prepared.training_images):
            index, splits = prepared.whole.index, prepared.assigned
            made = offline.prepare(prepared.whole, rows, lambda few: check and check(index, splits, few, ("train",)))
            self._prepared = prepared = dataclasses.replace(prepared, copies=made)
        return prepared.copies

    def samples_for(self, split: str, stage: str, check: Check | None = None) -> Samples:
        """What a loader reads. Only the training split's `train` stage gets offline copies."""
        samples = self.prepared().samples
        if not split == stage == "train" or (copies := self.copies(check)) is None:
            return samples
        return samples.of_copies(copies) if isinstance(samples, Patches) else copies

    def samples_to_try(self, split: str, stage: str) -> Samples:
        """Samples of the same shapes as `samples_for` gives, for which no copies are built."""
        (samples, splits), offline = self.listed(), self.config.offline
        if not split == stage == "train" or offline is None or self.config.grid:
            return samples
        return (self._prepared and self._prepared.copies) or offline.unbuilt(samples, splits[split])

    def check_split(self, trains: bool, warns: Callable[[str], None] = warn) -> None:
        """Warns if the split is not the one that the model was trained with. Training makes it that one."""
        if not (trains or self.trained_split):
            return
        prepared = self.prepared()
        now = prepared.whole.index, prepared.assigned, prepared.split_fingerprints, self.config.split
        if self.trained_split and (changed := changes.changed_sets(*now, self.trained_split)):
            warns(
                f"The split has changed since the model was trained, so {' and '.join(changed)} may hold samples that "
                "it was trained on. Restore the files and data.split. To keep a split as files come and go, use "
                "dm.save_split."
            )
        if trains:
            self.trained_split = changes.record(*now)

    def handle(self) -> Handle:
        prepared = self.prepared()
        path = prepared.whole.index.path
        hashes = changes.fingerprints(prepared.samples.index, prepared.splits)
        copies = prepared.copies.stored.index.path if isinstance(prepared.copies, CachedCopies) else None
        folder = self.config.cache.folder
        return path and path.relative_to(folder), hashes, copies and copies.relative_to(folder)

    def _load_index(self, file: Path | None) -> Index | None:
        with contextlib.suppress(OSError, ValueError):
            return Index.load(self.config.cache.folder / file) if file else None
        return None

    def follow(self, handle: Handle, prepare: Callable[[], object]) -> None:
        """Opens rank 0's data: by mapping its index, or where this node has no such file, by calling `prepare`."""
        # Only a file's name vouches for the labels too.
        if handle[0] and self._prepared and self.handle() == handle:
            return
        if (index := self._load_index(handle[0])) is None:
            prepare()
        else:
            earlier = self._prepared or self._outdated
            self._listing, self._outdated, self._prepared = None, None, self.config.open(index)
            if earlier and self.handle()[1] != handle[1]:
                # Rank 0 has kept its split.
                self._prepared = self.config.open(index, earlier)
        if self.handle()[1] != handle[1]:
            raise ConfigError(
                f"This rank finds other samples or splits in {self.source.place()} than rank 0 does. Give every node "
                "the same data, and every rank the same data.split."
            )
        if (offline := self.config.offline) and (index := self._load_index(handle[2])) is not None:
            self._prepared = dataclasses.replace(self.prepared(), copies=offline.open(self.prepared().whole, index))

    def save_split(self, folder: Path, overwrite: bool) -> dict[str, Any]:
        """Writes the split lists. Unreadable samples keep their places, and with patches the lists name images."""
        samples, splits = (self._prepared.whole, self._prepared.assigned) if self._prepared else self.scan()
        derived = DerivedFiles(CachePaths(self.config.cache.folder).derived)
        # Otherwise a rank could remove, as old, the lists that another has just written.
        with derived.lock(str(folder)) if overwrite else contextlib.nullcontext():
            return splits.save(samples.index, folder, overwrite)

    @property
    def skipped(self) -> dict[str, str]:
        self.listed()
        return self._prepared.skipped if self._prepared else {}

    @property
    def known_classes(self) -> list[str]:
        """The classes, as far as they are known without looking at the source."""
        samples = self._prepared.samples if self._prepared else self._listing[0] if self._listing else None
        return (samples.index.classes if samples is not None else []) or list(self._trained_on)

    @property
    def known_sizes(self) -> dict[str, int]:
        """The size of each split that has an index, or nothing if the source has not been listed."""
        splits = self._prepared.splits if self._prepared else self._listing and self._listing[1]
        return {name: len(rows) for name, rows in splits.rows.items()} if splits else {}

    @property
    def classes(self) -> list[str]:
        if self.has_index and not (self._stream_classes or self._prepared or self._listing or self._reopen()):
            self._listing = self.scan()
        return self._stream_classes or self.known_classes

    def expect_classes(self, classes: list[str]) -> None:
        """From now on, raises if the data's classes are not these, which a model was trained on."""
        self._trained_on = list(classes)
        _check_classes(self.known_classes, classes)


def _not_listable(stream: Source | Stream) -> ConfigError:
    return ConfigError(
        f"{stream.place()} is a stream, so its samples cannot be listed, counted or looked up. Read them from a "
        "loader, or give a source with random access."
    )


def _fixed_fingerprint(pipeline: Pipeline) -> str:
    try:
        return hash_of(Fingerprinter()(pipeline.steps["fixed"]))
    except RecursionError:
        # Like no other. Only a cache has to know such steps, and it refuses them by name.
        return uuid.uuid4().hex


def _check_classes(classes: list[str], trained_on: Sequence[str]) -> None:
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

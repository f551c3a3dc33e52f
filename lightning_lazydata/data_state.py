"""The data that a DataModule holds now: its current config, and what has been listed or prepared of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_lazydata.config import start_folders
from lightning_lazydata.errors import ConfigError, counted, log, warn
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.checks import check_mask_padding
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.prepared import Check, DataConfig, PreparedData, check_classes, fixed_fingerprint
from lightning_lazydata.samples.copies import CachedCopies
from lightning_lazydata.samples.foreground import Foreground
from lightning_lazydata.samples.patches import Patches
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sources.annotated.masks import ignore_index_of
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.splits import Splits, changes
from lightning_lazydata.system import CloudPickleMixin

#: What another rank needs to open the same data: the index's file in the cache, a hash of each split, and the file of
#: the offline copies' index.
Handle = tuple[Path | None, dict[str, str], Path | None]


class DataState(CloudPickleMixin):
    """A DataModule's data: the splits that have an index, listed and prepared on first use, and those that stream."""

    def __init__(self, pipeline: Pipeline, config: DataConfig | None, streams: Mapping[str, Stream]) -> None:
        self.pipeline, self._config, self.streams = pipeline, config, dict(streams)
        self._check(pipeline)
        self._use(pipeline)
        self.folders = start_folders()
        #: How often the pipeline has been replaced.
        self.pipeline_number = 0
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

    @property
    def ignore_index(self) -> int | None:
        if isinstance(source := self.source, Exported):
            return source.manifest.ignore_index
        return ignore_index_of([part for part, _ in source.parts] if isinstance(source, Joined) else [source])

    def _check(self, pipeline: Pipeline) -> None:
        check_mask_padding({**pipeline.steps, "batch": pipeline.batch_steps}, self.ignore_index)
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
        other_steps = fixed_fingerprint(pipeline) != (cached_with or fixed_fingerprint(self.pipeline))
        other_steps |= self._reads_scenes(pipeline) != self._reads_scenes(self.pipeline)
        if other_steps or pipeline.schema != self.pipeline.schema:
            self.expire(keep_split=True)
        self._use(pipeline)
        self.pipeline_number += 1

    def _reads_scenes(self, pipeline: Pipeline) -> bool:
        """Whether large images may stay in their files: only windows are wanted, and no step needs a whole image."""
        return bool(self._config and self._config.grid and not pipeline.steps["fixed"] and not pipeline.copies)

    def _use(self, pipeline: Pipeline) -> None:
        """Takes the pipeline, and tells the sources the kinds of their fields."""
        self.pipeline, kinds = pipeline, pipeline.schema.declared
        self.streams = {split: stream.with_kinds(kinds) for split, stream in self.streams.items()}
        if self._config:
            source = self._config.source.with_kinds(kinds).with_scenes(self._reads_scenes(pipeline))
            if (grid := self._config.grid) and grid.foreground:
                foreground = Foreground(grid.foreground.share, self.ignore_index, self._config.given_cache.derived)
                grid = dataclasses.replace(grid, foreground=foreground)
            self._config = dataclasses.replace(self._config, source=source, pipeline=pipeline, grid=grid)

    def expire(self, keep_split: bool) -> None:
        """Has the source listed again on next use. With `keep_split`, only its own sets take up new samples."""
        self._outdated = (self._prepared or self._outdated) if keep_split else None
        self._listing = self._prepared = None

    def for_export(self) -> "DataState":
        """The data as it is listed now, without patches. The split that a model was trained with is kept."""
        state = DataState(self.pipeline, self.config, {})
        # Not before, so that the source still reads scenes.
        state._config = dataclasses.replace(state.config, grid=None)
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
        # Otherwise a rank could remove, as old, the lists that another has just written.
        with self.config.cache.derived.lock(str(folder)) if overwrite else contextlib.nullcontext():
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
        check_classes(self.known_classes, classes)


def _not_listable(stream: Source | Stream) -> ConfigError:
    return ConfigError(
        f"{stream.place()} is a stream, so its samples cannot be listed, counted or looked up. Read them from a "
        "loader, or give a source with random access."
    )

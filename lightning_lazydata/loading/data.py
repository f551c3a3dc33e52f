"""A source with its splits and its cache, as they stood when they were last looked at."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.cache.maker import Maker
from lightning_lazydata.cache.samples import Cache, LiveSamples, Samples, list_unreadable
from lightning_lazydata.computed import blocks
from lightning_lazydata.errors import ConfigError, UnreadableError, byte_size, warn
from lightning_lazydata.index import Index, mix
from lightning_lazydata.loading.patches import Grid, Patches
from lightning_lazydata.pipeline.fingerprint import Describer, hash_of
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.sample import Sample
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.scratch import Scratch
from lightning_lazydata.splits import Splits, SplitSpec, assign
from lightning_lazydata.system import Portable, usable_memory

# What building a cache holds in memory for each line, with room for long file names.
_BUILD_BYTES = 400

#: Gets the index, its splits, and a few samples after `fixed` by their rows, before a build.
Check = Callable[[Index, Splits, dict[int, Sample]], None]


def _fingerprint(pipeline: Pipeline) -> str:
    try:
        return hash_of(Describer()(pipeline._stages["fixed"]))
    except RecursionError:
        # Like no other. Only a cache has to know such steps, and it refuses them by name.
        return uuid.uuid4().hex


class Data(Portable):
    """It is first only listed, which is enough to know the classes, and then prepared."""

    def __init__(self, source: Source, split: SplitSpec, pipeline: Pipeline, cache: Cache, grid: Grid | None) -> None:
        self.source, self.pipeline, self._cache, self.grid, self._split = source, pipeline, cache, grid, split
        self._listing: tuple[Samples, Splits] | None = None
        self._prepared: tuple[Samples, Splits] | None = None
        self._whole: Samples | None = None
        #: What `fixed` was when the cache was opened. A global that it uses may have changed since.
        self._cached_with: str | None = None
        #: The classes that a checkpoint's model was trained on.
        self._trained_on: list[str] = []

    @property
    def cache(self) -> Cache:
        """With no storage where shards would only be a copy of the source."""
        unneeded = self.source.in_place and not self.pipeline._stages["fixed"]
        return dataclasses.replace(self._cache, storage=None) if unneeded else self._cache

    def stage(self, name: str) -> Stage:
        return Stage(self.pipeline._stages[name], name)

    def maker(self) -> Maker:
        return Maker(self.source, self.stage("fixed"), self.cache.codec)

    def set_pipeline(self, pipeline: Pipeline) -> None:
        if _fingerprint(pipeline) != (self._cached_with or _fingerprint(self.pipeline)):
            self._listing = self._prepared = self._whole = self._cached_with = None
        self.pipeline = pipeline

    def scan(self) -> tuple[Samples, Splits]:
        """A fresh listing of whole samples, which builds nothing."""
        index = self.source.scan()
        self._check_classes(index.classes)
        if not len(index):
            raise ConfigError(f"{self.source.place()} has no samples. Check data.source.")
        if index.is_computed and self.cache.storage:
            self._check_cacheable(len(index))
            index = index.whole()
        index = self._with_padding(index)
        return LiveSamples(index, self.maker()), self._assign(index)

    def _assign(self, index: Index) -> Splits:
        return assign(index, self._split, self.source.anchor, self.cache.folder / "sources", self.source.place())

    def _with_padding(self, index: Index) -> Index:
        """In the index, so that it goes wherever the tokens go."""
        pad_id = pad_id_of(self.pipeline._stages["fixed"])
        return index if pad_id in (0, index.meta.pad_id) else index.with_meta(pad_id=pad_id)

    def _check_cacheable(self, count: int) -> None:
        if count * _BUILD_BYTES > usable_memory():
            raise ConfigError(
                f"Caching data.pipeline.fixed for the {count:,} lines of {self.source.place()} needs about "
                f"{byte_size(count * _BUILD_BYTES)} of memory, more than there is. Run its steps live, with "
                "data/storage=none."
            )

    def listed(self) -> tuple[Samples, Splits]:
        """The samples and splits, without a build unless they depend on one."""
        if self._prepared or self.cache.skip_unreadable or self.grid:
            return self.prepared()
        self._listing = self._listing or self.scan()
        return self._listing

    def prepared(self) -> tuple[Samples, Splits]:
        return self._prepared or self.prepare()

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    def prepare(self, check: Check = lambda index, splits, tried: None) -> tuple[Samples, Splits]:
        """Looks at the source anew, and brings the cache up to date."""
        self._listing = self._prepared = self._whole = None
        listing, splits = self.scan()
        index = listing.index
        if listing.unreadable and not self.cache.skip_unreadable:
            raise UnreadableError(
                f"{list_unreadable(listing, self.source)}\nMend or remove these, or set data.on_error=skip."
            )
        with self.cache.sync(self.source, self.stage("fixed"), index) as sync:
            if sync.tried is not None:
                check(index, splits, sync.tried)
            samples = sync.finish()
        if samples.unreadable:
            warn(f"Leaving out what cannot be read. {list_unreadable(samples, self.source)}")
        return self._settle(samples, splits)

    def _settle(self, samples: Samples, splits: Splits) -> tuple[Samples, Splits]:
        self._whole, self._cached_with = samples, _fingerprint(self.pipeline) if self.cache.storage else None
        if samples.unreadable:
            splits = splits.without(np.array(list(samples.unreadable)))
        if self.grid:
            samples = Patches(samples, self.grid)
            splits = samples.divided(splits)
        self._listing, self._prepared = None, (samples, splits)
        return self._prepared

    def handle(self) -> tuple[Path | None, int]:
        """What another rank needs to take up the same data: the index's file in the cache, and a hash of the splits."""
        samples, splits = self.prepared()
        path = self._whole.index.path if self._whole else None
        hashes = (
            mix(samples.index.hashes[rows[block]], number).sum()
            for number, rows in enumerate(splits.rows.values())
            for block in blocks(len(rows))
        )
        return path and path.relative_to(self.cache.folder), sum(map(int, hashes))

    def follow(self, handle: tuple[Path | None, int]) -> None:
        """Takes up rank 0's data: by mapping its index, or where this node has no such file, by looking for itself."""
        # Only a file's name vouches for the labels too.
        if handle[0] and self._prepared and self.handle() == handle:
            return
        index = None
        with contextlib.suppress(OSError, ValueError):
            index = Index.load(self.cache.folder / handle[0]) if handle[0] else None
        if index is None:
            self.prepare()
        else:
            self._settle(self.cache.open(self.source, self.stage("fixed"), index), self._assign(index))
        if self.handle()[1] != handle[1]:
            raise ConfigError(
                f"This rank finds other samples or splits in {self.source.place()} than rank 0 does. Give every node "
                "the same data, and every rank the same data.split."
            )

    def save_split(self, folder: Path, overwrite: bool) -> dict[str, Any]:
        """Unreadable samples keep their places in the lists, and with patches the lists name whole images."""
        index = self._whole.index if self._whole else self.scan()[0].index
        splits = self._assign(index)
        # Otherwise a rank could remove, as old, the lists that another has just written.
        with Scratch(self.cache.folder / "sources").turn(str(folder)) if overwrite else contextlib.nullcontext():
            return splits.save(index, folder, overwrite)

    @property
    def skipped(self) -> dict[str, str]:
        self.listed()
        whole = self._whole
        return {whole.index.keys[row]: reason for row, reason in whole.unreadable.items()} if whole else {}

    @property
    def known_classes(self) -> list[str]:
        """The classes, as far as they are known without looking at the source."""
        known = self._prepared or self._listing
        return (known[0].index.classes if known else []) or list(self._trained_on)

    @property
    def classes(self) -> list[str]:
        if not (self._prepared or self._listing):
            self._listing = self.scan()
        return self.known_classes

    def expect_classes(self, classes: list[str]) -> None:
        """Holds the data to the classes that a model was trained on."""
        self._trained_on = list(classes)
        self._check_classes(self.known_classes)

    def _check_classes(self, classes: list[str]) -> None:
        old = self._trained_on
        if not old or not classes or classes == old:
            return
        gained, lost = ([name for name in one if name not in other] for one, other in ((classes, old), (old, classes)))
        change = " and ".join(f"{verb} {names[:5]}" for verb, names in (("gained", gained), ("lost", lost)) if names)
        raise ConfigError(
            f"The classes are not those that the model was trained on: they have {change or 'another order'}, so "
            "labels would mean other things. Restore the data, or set data.source.classes to the old names in their "
            "order. To train on new classes, load only the model's weights, and make a new LazyDataModule. For "
            "unlabelled photos in folders, give their source classes=[]."
        )

"""Finds the index that a source had when its cache was last synced, so that `rescan=False` need not list it."""

import contextlib
from pathlib import Path

import numpy as np

from lightning_lazydata.cache.recipe import recipe_of
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.files.cache_paths import StorePaths
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.files.in_use import mark_in_use
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards.format import TABLE, is_whole, load_table
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.containers.arrays import Arrays
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.sources.scans import holds_scans
from lightning_lazydata.state.settings import Settings


def _is_files(source: Source) -> bool:
    """Whether the source is files on disk, whose last listing can be found again by its options."""
    if isinstance(source, Joined):
        return all(_is_files(part) for part, _ in source.parts)
    if source.in_place or isinstance(source, Arrays) or getattr(source, "frame", None) is not None:
        return False
    return source.anchor is not None and source.identity() is not None


def _scans_subject(source: Source) -> str:
    return f"whether there are scans in {source.place()} {hash_of(Fingerprinter()(source.identity()))}"


def held_scans(source: Source, notes: DerivedFiles, default: bool) -> bool:
    """Whether the source held NIfTI scans when it was last prepared. It is looked at only if there is no note."""
    note = notes.load_listing(_scans_subject(source), None) if _is_files(source) else None
    return bool(note["scans"][0]) if note else holds_scans(source, default)


class LastIndex:
    """A note in the cache of the latest index of one source and recipe. Data that lies in memory gets none."""

    def __init__(self, settings: Settings) -> None:
        cache, source = settings.cache, settings.source
        self._cache, self._notes, self._given = cache, cache.derived, settings.given_source or source
        self._subject = None
        parts = source.parts if isinstance(source, Joined) else [(source, None)]
        if _is_files(source):
            recipe = cache.storage and recipe_of(settings.preprocessor(), cache.storage)
            options = [Fingerprinter()(source.identity()), [split for _, split in parts], cache.skip_unreadable]
            # A listing that passed only with `accept` must not stand in for one without it.
            options += sorted(map(str, settings.accept))
            self._subject = f"the last index, with contents, of {source.place()} {hash_of([options, recipe])}"

    def _path(self) -> Path | None:
        note = self._notes.load_listing(self._subject, None) if self._subject else None
        return self._cache.folder / note["path"].tobytes().decode() if note and len(note["path"]) else None

    def save(self, index: Index) -> None:
        if self._subject and self._path() != index.path:
            path = index.path.relative_to(self._cache.folder).as_posix() if index.path else ""
            self._notes.save_listing(self._subject, None, {"path": np.frombuffer(path.encode(), np.uint8)})
            scans = np.array([holds_scans(self._given)], np.uint8)
            self._notes.save_listing(_scans_subject(self._given), None, {"scans": scans})

    def load(self) -> Index | None:
        """The index, or None unless it and all of its shards are still there, with sound tables."""
        if path := self._path():
            with contextlib.suppress(OSError, ValueError):
                index, storage = Index.load(path), self._cache.storage
                store = StorePaths(self._cache.folder / str(index.meta.store))
                # Held first, so that no cleaner can take the shards between this check and their use.
                if not mark_in_use(path, index):
                    return None
                if storage is None or all(
                    is_whole(store.shard(name, storage.suffix), name)
                    and load_table(store.shard(name, TABLE), name) is not None
                    for name in index.meta.shards
                ):
                    return index
        return None

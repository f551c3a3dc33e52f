"""Finds the files that this package wrote in a cache folder, by their names.

Other files and all links are never listed, so the cleaner cannot remove them.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata.cache.manifest import later_format, read_manifest
from lightning_lazydata.files import cache_paths
from lightning_lazydata.files.arrayfile import load_bundle
from lightning_lazydata.files.atomic import PARTIAL, read_json, write_json
from lightning_lazydata.files.cache_paths import CachePaths, FetchedPaths, StorePaths
from lightning_lazydata.files.in_use import lock_if_unused, remove_unless_in_use
from lightning_lazydata.shards import format as shards
from lightning_lazydata.storage.parse import STORAGES


def list_matching(folder: Path, pattern: str, *, folders: bool | None = False) -> list[Path]:
    """The entries whose whole names match: files, or `folders`, or with None both. Links are left out."""
    if folder.is_symlink():
        return []
    try:
        with os.scandir(folder) as found:
            named = [entry for entry in found if re.fullmatch(pattern, entry.name) and not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(Path(entry) for entry in named if folders in (None, entry.is_dir()))


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _statuses(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        # A build may be renaming it.
        with contextlib.suppress(FileNotFoundError):
            yield path.lstat()


def total_size(files: Iterable[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def last_changed(paths: Iterable[Path]) -> float:
    """The latest modification time, or 0 if none of the paths exists."""
    return max((status.st_mtime for status in _statuses(paths)), default=0.0)


@dataclass(frozen=True)
class SourceNote:
    """A store's record of which index a source had when it was last prepared."""

    file: Path
    place: str
    index: Path

    def is_of(self, place: str | None) -> bool:
        """Whether its source is at this place or inside this folder. None matches every source."""
        # An array's place is its file and its name, as in `data.h5:images`.
        if place is None or f"{self.place} + ".startswith((f"{place} + ", f"{place}:")):
            return True
        return any(Path(part).is_relative_to(place) for part in self.place.split(" + "))


def store_folders(cache_dir: Path) -> list[StorePaths]:
    """The folders that are named as stores are and have a manifest, sound or not."""
    named = map(StorePaths, list_matching(cache_dir, cache_paths.STORE_NAME, folders=True))
    return [paths for paths in named if _is_file(paths.manifest)]


def stores_of_later_releases(cache_dir: Path) -> list[Path]:
    return [paths.folder for paths in store_folders(cache_dir) if later_format(paths)]


@dataclass(frozen=True)
class StoreFiles:
    """Lists the files of one store on the disk."""

    paths: StorePaths
    recipe: dict[str, Any]
    suffix: str

    @classmethod
    def all_in(cls, cache_dir: Path) -> Iterator["StoreFiles"]:
        """The stores in a cache folder, but for those of later releases, whose files may have other names."""
        for paths in store_folders(cache_dir):
            if manifest := read_manifest(paths):
                yield cls(paths, manifest["recipe"], manifest["suffix"])

    @property
    def name(self) -> str:
        return self.paths.folder.name

    def indexes(self) -> list[Path]:
        return list_matching(self.paths.indexes, cache_paths.INDEX_NAME)

    def notes(self) -> list[SourceNote]:
        read = ((file, read_json(file)) for file in list_matching(self.paths.notes, cache_paths.NOTE_NAME))
        return [
            SourceNote(file, note["place"], self.paths.indexes / note["index"])
            for file, note in read
            if {"place", "index"} <= note.keys()
        ]

    def locks(self) -> Iterator[Path]:
        """The files that a run holds while it opens the store, builds it or reads it, in the order that it takes them.

        Each group is listed only when the caller has locked the one before, so a run cannot slip from one to the next.
        """
        yield self.paths.manifest
        yield from list_matching(self.paths.work, cache_paths.JOB_LOCK_NAME)
        yield from self.indexes()

    def last_used(self) -> float:
        return last_changed([self.paths.manifest, *self.indexes(), *self._tables()])

    def _tables(self) -> list[Path]:
        return list_matching(self.paths.shards, cache_paths.SHARD_NAME + re.escape(shards.TABLE))

    def shard_data(self) -> dict[str, Path | None]:
        """Each shard's file or folder, by its name; None if it has only its table."""
        data: dict[str, Path | None] = {table.name.removesuffix(shards.TABLE): None for table in self._tables()}
        for path in list_matching(self.paths.shards, cache_paths.SHARD_NAME + re.escape(self.suffix), folders=None):
            data[path.name.removesuffix(self.suffix)] = path
        return data

    def table(self, name: str) -> Path:
        return self.paths.shard(name, shards.TABLE)

    def shard_files(self, name: str, data: Path | None) -> list[Path]:
        """A shard's files in the order of removal. The table is first, since without it the shard is absent."""
        table = [self.table(name)] if _is_file(self.table(name)) else []
        if data is None or not data.is_dir():
            return table + ([data] if data else [])
        own_storage = self.recipe["storage"]["name"] not in STORAGES
        return table + list_matching(
            data, ".*" if own_storage and shards.is_whole(data, name) else cache_paths.MEMBER_NAME
        )

    def _jobs(self) -> list[Path]:
        return list_matching(self.paths.work, cache_paths.JOB_NAME, folders=True)

    def _drafts(self) -> list[Path]:
        return [draft for job in self._jobs() for draft in list_matching(job, cache_paths.DRAFT_NAME, folders=None)]

    def leftovers(self) -> list[Path]:
        """The drafts and partial files of writers that did not finish."""
        folders = self.paths.folder, self.paths.shards, self.paths.indexes, self.paths.notes
        files = [file for folder in folders for file in list_matching(folder, PARTIAL)]
        for draft in self._drafts():
            files += list_matching(draft, cache_paths.MEMBER_NAME) if draft.is_dir() else [draft]
        return files

    def files(self) -> list[Path]:
        """All files in the order of removal. The manifest is last, so that a half-removed store is still found."""
        return [
            *(note.file for note in self.notes()),
            *(file for name, data in self.shard_data().items() for file in self.shard_files(name, data)),
            *list_matching(self.paths.shards, cache_paths.LIST_NAME),
            *self.leftovers(),
            *reversed(list(self.locks())),
        ]

    def folders(self) -> list[Path]:
        """All folders, innermost first. The store's own is last."""
        parts = self.paths.shards, self.paths.indexes, self.paths.notes, self.paths.work
        paths = [*self._drafts(), *self._jobs(), *self.shard_data().values(), *parts, self.paths.folder]
        return [path for path in paths if path and path.is_dir() and not path.is_symlink()]

    def dead(self, current: Iterable[SourceNote]) -> list[Path]:
        """The files that none of these sources needs.

        A shard that no index names is kept: it is from a build that was stopped, and the next one will use it.
        """
        live = {note.index for note in current}
        named = {index: _shards_of(index) for index in self.indexes()}
        needed = {name for index in live for name in named.get(index, ())}
        unwanted = {name for names in named.values() for name in names} - needed
        data = self.shard_data()
        return [
            *(file for name in sorted(unwanted & data.keys()) for file in self.shard_files(name, data[name])),
            *(index for index in named if index not in live),
            *self.leftovers(),
        ]


def remove_files(files: Sequence[Path], folders: Sequence[Path]) -> None:
    """Removes the files, and those of the folders that are then empty.

    The last file may be the lock that keeps new runs out, so it outlasts every folder that it is not in.
    """
    for part in (files[:-1], files[-1:]):
        for file in part:
            file.unlink(missing_ok=True)
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.rmdir()


def remove_if_empty(paths: StorePaths) -> None:
    """Removes a store that holds no shard and no index, unless a run is using it."""
    if manifest := read_manifest(paths):
        store = StoreFiles(paths, manifest["recipe"], manifest["suffix"])
        with contextlib.suppress(OSError), lock_if_unused(store.locks()) as free:
            if free and not (store.shard_data() or store.indexes()):
                remove_files(store.files(), store.folders())


def note_index(paths: StorePaths, source_hash: str, place: str, index: Path) -> None:
    """Records a source's current index, and removes its previous one.

    The previous one stays if it lists a shard that the new one does not. That is how the cleaner later knows the shard
    to be obsolete, and not from a build that was stopped.
    """
    note = {"format": 1, "place": place, "index": index.name}
    if (before := read_json(paths.note(source_hash))) != note:
        write_json(paths.note(source_hash), note)
        if re.fullmatch(cache_paths.INDEX_NAME, str(before.get("index"))):
            previous = paths.indexes / before["index"]
            noted = {read_json(file).get("index") for file in list_matching(paths.notes, cache_paths.NOTE_NAME)}
            if previous.name not in noted and set(_shards_of(previous)) <= set(_shards_of(index)):
                remove_unless_in_use(previous)


def side_files(cache_dir: Path, place: str | None) -> Iterator[tuple[Path, str]]:
    """The files outside the stores, each with a description. With `place`, only those known to be that source's."""
    paths = CachePaths(cache_dir)
    for file in list_matching(paths.derived, cache_paths.KEPT_NAME):
        subject = "a damaged file"
        with contextlib.suppress(OSError, ValueError, KeyError):
            subject = load_bundle(file, check=False)[0]["subject"]
        if place is None or re.search(rf"{re.escape(place)}($|[ /\\])", subject):
            yield file, subject
    for folder in list_matching(paths.derived, cache_paths.FETCHED_NAME, folders=True):
        file = FetchedPaths(folder).note
        if _is_file(file) and place in (None, export := read_json(file).get("place")):
            yield file, f"what was fetched of the export {export}"
    if place is None:
        for folder, pattern, what in (
            (paths.indexes, cache_paths.INDEX_NAME, "the index of data with no storage"),
            (paths.derived, cache_paths.LISTING_NAME, "the listing of a source"),
            (paths.derived, cache_paths.UNPACKED_NAME, "an unpacked copy of a compressed source"),
        ):
            yield from ((file, what) for file in list_matching(folder, pattern))


def parts_of_side_file(side_file: Path) -> tuple[list[Path], list[Path]]:
    """The files and folders to count or remove with a side file, which is itself the last of the files."""
    if side_file != FetchedPaths(side_file.parent).note:
        return [*filter(_is_file, [side_file.with_suffix(cache_paths.CHECKSUM)]), side_file], []
    return [*list_matching(side_file.parent, cache_paths.FETCHED_FILE_NAME), side_file], [side_file.parent]


def _shards_of(index: Path) -> list[str]:
    """The names of the shards that an index file refers to."""
    try:
        return list(load_bundle(index)[0]["shards"])
    except (OSError, ValueError, KeyError):
        return []

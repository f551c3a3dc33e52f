"""A store is the cache's folder for one recipe. It finds records by the digest of their source's content.

Keys and paths play no part, so moved or renamed data is not built again.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lazydata.cache.compare_records import cpu_fingerprint
from lightning_lazydata.cache.manifest import FORMAT, later_format, read_manifest
from lightning_lazydata.cache.recipe import CacheRecipe
from lightning_lazydata.errors import CacheError, log
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of, read_json, write_json
from lightning_lazydata.files.cache_paths import SHARD_NAME, UNREADABLE, CachePaths, StorePaths
from lightning_lazydata.files.in_use import mark_in_use
from lightning_lazydata.files.locks import locked
from lightning_lazydata.index.hashing import nearest
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.locators import CacheLocator
from lightning_lazydata.shards.reader import read_once
from lightning_lazydata.shards.writer import Draft, write_failure
from lightning_lazydata.storage.base import Record, Storage

ABSENT = -1
_WRITERS = ("lightning-lazydata", "numpy", "torch", "h5py", "lmdb")
_TABLE_NAME = re.compile(f"({SHARD_NAME}){re.escape(shards.TABLE)}")


def read_list(file: Path) -> dict[str, Any]:
    """A list of undecodable samples or of opened files, which is named by its hash. An empty dict if it is damaged."""
    listed = read_json(file)
    return listed if file.name.startswith(hash_of(listed)) else {}


@dataclass
class RecordLocations:
    """Where a store has the records of some digests: for each, its shard's place in `names` (or ABSENT) and its row."""

    shard: Array
    row: Array
    names: list[str] = field(default_factory=list)
    #: Shards that are missing or cut short.
    damaged: list[str] = field(default_factory=list)
    #: Why a sample's content cannot be decoded, by its position among the digests.
    unreadable: dict[int, str] = field(default_factory=dict)

    def missing(self) -> Array:
        """The positions of the digests that have to be built."""
        absent = self.shard == ABSENT
        absent[list(self.unreadable)] = False
        return np.flatnonzero(absent)


@dataclass(frozen=True)
class Store:
    """Finds, adds and removes the shards of one recipe."""

    cache_dir: Path
    recipe: CacheRecipe
    storage: Storage
    #: Tells apart the stores of a recipe that has given several results, as one that reads the environment may.
    generation: int
    #: For a new generation, the digest of a sample on which it differs from an earlier one.
    differs_at: bytes = b""

    @classmethod
    def generations(cls, cache_dir: Path, recipe: CacheRecipe, storage: Storage) -> list[Self]:
        """The recipe's stores, the latest first. If it has none, the first one, whose folder does not exist yet."""
        stores = []
        for generation in CachePaths(cache_dir).generations(hash_of(recipe)) or [0]:
            store = cls(cache_dir, recipe, storage, generation)
            if written_in := later_format(store.paths):
                raise CacheError(
                    f"{store.folder} is in format {written_in}, from a later release. Upgrade this package."
                )
            stores.append(replace(store, differs_at=bytes.fromhex(store.manifest().get("differs_at", ""))))
        return stores

    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.paths)

    @functools.cached_property
    def paths(self) -> StorePaths:
        return CachePaths(self.cache_dir).store(hash_of(self.recipe), self.generation)

    @property
    def folder(self) -> Path:
        return self.paths.folder

    @property
    def shard_folder(self) -> Path:
        return self.paths.shards

    def _data(self, name: str) -> Path:
        return self.paths.shard(name, self.storage.suffix)

    def _table(self, name: str) -> Path:
        return self.paths.shard(name, shards.TABLE)

    def is_intact(self, name: str) -> bool:
        return shards.is_intact(self._data(name), name)

    def _listing(self) -> list[str]:
        return sorted(os.listdir(self.shard_folder)) if self.shard_folder.is_dir() else []

    def is_empty(self) -> bool:
        return not self._listing()

    def locate(self, digests: Array) -> RecordLocations:
        """Looks the digests up in the shards' tables, and in the lists of undecodable samples."""
        key: Callable[[Array], Any] = _leading_number
        keys, first, back = np.unique(key(digests), return_index=True, return_inverse=True)
        if ((wanted := digests[first])[back] != digests).any():
            # Two digests start alike, so they are sorted whole, which is several times slower.
            key, (keys, back) = np.asarray, np.unique(digests, return_inverse=True)
            wanted = keys
        found = RecordLocations(np.full(len(wanted), ABSENT, np.int32), np.zeros(len(wanted), np.int32))
        for name in (match[1] for match in map(_TABLE_NAME.fullmatch, self._listing()) if match):
            if (held := self._digests_in(name)) is None:
                found.damaged.append(name)
                continue
            at = nearest(keys, key(held))
            rows = np.flatnonzero((wanted[at] == held) & (found.shard[at] == ABSENT))
            if len(rows) and not shards.is_whole(self._data(name), name):
                found.damaged.append(name)
            elif len(rows):
                found.shard[at[rows]], found.row[at[rows]] = len(found.names), rows
                found.names.append(name)
        found.shard, found.row = found.shard[back], found.row[back]
        if len(absent := found.missing()):
            lists = self.lists(UNREADABLE)
            reasons = {bytes.fromhex(key).rstrip(b"\0"): reason for listed in lists for key, reason in listed.items()}
            known = absent[np.isin(digests[absent], np.array(list(reasons), shards.DIGEST))]
            found.unreadable = {row: reasons[digests[row]] for row in known.tolist()}
        return found

    def read(self, found: RecordLocations, position: int) -> Record:
        """One of the records that `locate` has found."""
        locator = CacheLocator(self.shard_folder, found.names, self.storage)
        return read_once(locator, int(found.shard[position]), int(found.row[position]))

    def lists(self, suffix: str) -> list[dict[str, Any]]:
        """The content of each list that `commit_list` wrote with this suffix."""
        return [read_list(self.shard_folder / file) for file in self._listing() if file.endswith(suffix)]

    def _digests_in(self, name: str) -> Array | None:
        """The digests in a shard's table, or None if the table is damaged."""
        with contextlib.suppress(OSError):
            if (table := shards.load_table(self._table(name), name)) is not None:
                return np.asarray(table["digest"])
        return None

    def hold(self, user: object) -> bool:
        """Keeps cleaners away from the store while `user` lives. Returns False if there is no store, or no longer."""
        if not mark_in_use(self.paths.manifest, user):
            return False
        with contextlib.suppress(OSError):
            self.paths.work.mkdir(exist_ok=True)
            self.paths.sync_lock.touch()
        mark_in_use(self.paths.sync_lock, user)
        return True

    @contextlib.contextmanager
    def building(self, job: str, user: object) -> Iterator[Path]:
        """Takes the lock of this job, waiting if another process has it, and gives a folder for drafts.

        The lock is released if its holder dies. The store is in use for as long as `user` lives.
        """
        drafts = self.paths.work / job
        with contextlib.ExitStack() as stack:
            with _writing_in(self.paths.work):
                while not self.hold(user):
                    self._create()
                # Cleaning removes empty folders.
                self._create()
                try:
                    stack.enter_context(locked(self.paths.job_lock(job), 0.5))
                except TimeoutError:
                    log.info("waiting for another process that is building this cache in %s", self.folder)
                    stack.enter_context(locked(self.paths.job_lock(job)))
                self._sweep(job)
                drafts.mkdir(exist_ok=True)
            stack.callback(shards.remove, drafts)
            yield drafts

    def _create(self) -> None:
        self.paths.work.mkdir(parents=True, exist_ok=True)
        self.shard_folder.mkdir(exist_ok=True)
        self.mend_manifest()

    def mend_manifest(self) -> None:
        """Writes the manifest if it is missing or damaged."""
        if not self.manifest():
            manifest = {"format": FORMAT, "suffix": self.storage.suffix, "recipe": self.recipe}
            manifest |= {"written_by": _versions(), "cpu": cpu_fingerprint() if self.is_empty() else None}
            write_json(self.paths.manifest, manifest | {"differs_at": self.differs_at.hex()})

    def note_cpu(self, cpu: str) -> None:
        """Notes the kind of CPU that is about to add records. A store that several kinds have filled names none."""
        if self.manifest().get("cpu") not in (cpu, None):
            self.note(cpu=None)

    def note(self, **entries: Any) -> None:
        """Sets entries of the manifest."""
        if manifest := self.manifest():
            with _writing_in(self.folder):
                write_json(self.paths.manifest, manifest | entries)

    def _sweep(self, job: str) -> None:
        """Removes the drafts of builds that died."""
        shards.remove(self.paths.work / job)
        for folder in filter(Path.is_dir, self.paths.work.iterdir()):
            with contextlib.suppress(OSError), locked(self.paths.job_lock(folder.name), 0):
                shards.remove(folder)

    def commit(self, draft: Draft) -> None:
        """Moves a draft into the store. The table goes last, since a shard counts as present once it has one."""
        target = self._data(draft.name)
        with _writing_in(self.shard_folder):
            shards.flush_to_disk(draft.data)
            shards.flush_to_disk(draft.table)
            if target.is_dir() and not shards.is_intact(target, draft.name):
                shards.remove(target)
            try:
                os.replace(draft.data, target)
            except OSError:
                # A build of other data has made the same shard, and a folder or an open file cannot be replaced.
                if not shards.is_intact(target, draft.name):
                    raise
            os.replace(draft.table, self._table(draft.name))

    def commit_unreadable(self, reasons: Mapping[bytes, str]) -> None:
        """Records why these digests cannot be decoded, so that later runs need not try them all again."""
        self.commit_list({digest.hex(): reason for digest, reason in reasons.items()}, UNREADABLE)

    def commit_list(self, listed: Mapping[str, Any], suffix: str) -> None:
        with _writing_in(self.shard_folder):
            write_json(self.shard_folder / f"{hash_of(listed)}{suffix}", listed, checksum=False)

    def discard(self, names: Iterable[str]) -> None:
        """Removes these shards."""
        for name in names:
            self._remove(self._table(name), self._data(name))

    def forget_unreadable(self, is_obsolete: Callable[[bytes, str], bool]) -> None:
        """Removes each list of undecodable samples that has a digest and reason for which `is_obsolete` holds."""
        for file in list(self.shard_folder.glob(f"*{UNREADABLE}")):
            if any(is_obsolete(bytes.fromhex(key).rstrip(b"\0"), why) for key, why in read_list(file).items()):
                self._remove(file)

    def _remove(self, *paths: Path) -> None:
        with _writing_in(self.shard_folder):
            for path in paths:
                shards.remove(path)


def _leading_number(digests: Array) -> Array:
    return digests.astype("S8").view(np.uint64)


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Turns a failed write into an error that gives the free space and the remedy."""
    try:
        yield
    except CacheError:
        raise
    except OSError as error:
        raise write_failure(folder, error) from error


def _versions() -> dict[str, str]:
    """The versions of what wrote a store, for information. Those that affect pixels are in the recipe."""
    versions = {"python": platform.python_version()}
    for name in _WRITERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions

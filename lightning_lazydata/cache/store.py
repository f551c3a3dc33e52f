"""A store is the folder of one recipe. Records are filed by the digest of their content, not by key or place."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import filelock
import numpy as np

from lightning_lazydata.arrayfile import read_json, write_json
from lightning_lazydata.cache.recipe import Recipe
from lightning_lazydata.errors import CacheError, log
from lightning_lazydata.pipeline.fingerprint import hash_of
from lightning_lazydata.sample import Array
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.writer import Draft, write_failure
from lightning_lazydata.storage.base import Storage

FORMAT = 1
ABSENT = -1
_UNREADABLE = ".unreadable.json"
_WRITERS = ("lightning-lazydata", "numpy", "torch", "h5py", "lmdb")
_TABLE_NAME = re.compile(rf"([0-9a-f]{{16}}-\d+-[0-9a-f]{{16}}){re.escape(shards.TABLE)}")


@dataclass
class Located:
    """Where a store has each of some digests: the number of its shard (or ABSENT), and its row there."""

    shard: Array
    row: Array
    names: list[str] = field(default_factory=list)
    #: Shards that are missing or cut short.
    damaged: list[str] = field(default_factory=list)
    #: Why a sample's content cannot be decoded, by its position among the digests.
    unreadable: dict[int, str] = field(default_factory=dict)

    def missing(self) -> Array:
        absent = self.shard == ABSENT
        absent[list(self.unreadable)] = False
        return np.flatnonzero(absent)


@dataclass(frozen=True)
class Store:
    cache_dir: Path
    recipe: Recipe
    storage: Storage
    #: Rises when the recipe turns out to give other pixels than it did. Runs that read the old ones are left alone.
    generation: int

    @classmethod
    def newest(cls, cache_dir: Path, recipe: Recipe, storage: Storage) -> Self:
        numbers = [path.name.partition("-")[2] for path in cache_dir.glob(f"{hash_of(recipe)}-*")]
        store = cls(cache_dir, recipe, storage, max((int(n) for n in numbers if n.isdigit()), default=0))
        manifest = read_json(store.folder / "manifest.json")
        if manifest and manifest["format"] > FORMAT:
            raise CacheError(
                f"{store.folder} is in format {manifest['format']}, from a later release. Upgrade this package."
            )
        return store

    @property
    def folder(self) -> Path:
        return self.cache_dir / f"{hash_of(self.recipe)}-{self.generation}"

    @property
    def shard_folder(self) -> Path:
        return self.folder / "shards"

    def shard_path(self, name: str) -> Path:
        return self.shard_folder / f"{name}{self.storage.suffix}"

    def _listing(self) -> list[str]:
        return sorted(os.listdir(self.shard_folder)) if self.shard_folder.is_dir() else []

    def is_empty(self) -> bool:
        return not self._listing()

    def locate(self, digests: Array) -> Located:
        wanted, back = np.unique(digests, return_inverse=True)
        found = Located(np.full(len(wanted), ABSENT, np.int32), np.zeros(len(wanted), np.int32))
        listing = self._listing()
        for name in (match[1] for match in map(_TABLE_NAME.fullmatch, listing) if match):
            held = self._digests_in(name)
            if held is None:
                found.damaged.append(name)
                continue
            at = np.minimum(np.searchsorted(wanted, held), len(wanted) - 1)
            rows = np.flatnonzero((wanted[at] == held) & (found.shard[at] == ABSENT))
            if len(rows) and not shards.is_whole(self.shard_path(name), name):
                found.damaged.append(name)
            elif len(rows):
                found.shard[at[rows]], found.row[at[rows]] = len(found.names), rows
                found.names.append(name)
        found.shard, found.row = found.shard[back], found.row[back]
        if len(absent := found.missing()):
            lists = (read_json(self.shard_folder / file) or {} for file in listing if file.endswith(_UNREADABLE))
            reasons = {bytes.fromhex(key).rstrip(b"\0"): reason for listed in lists for key, reason in listed.items()}
            known = absent[np.isin(digests[absent], np.array(list(reasons), shards.DIGEST))]
            found.unreadable = {row: reasons[digests[row]] for row in known.tolist()}
        return found

    def _digests_in(self, name: str) -> Array | None:
        try:
            table = np.load(self.shard_folder / f"{name}{shards.TABLE}", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            return None
        return np.asarray(table["digest"]) if name.startswith(shards.table_hash(table)) else None

    @contextlib.contextmanager
    def building(self, job: str) -> Iterator[Path]:
        """Waits for whoever is doing the same job, and gives a folder for drafts. A lock dies with its holder."""
        work = self.folder / "work"
        with contextlib.ExitStack() as stack:
            try:
                work.mkdir(parents=True, exist_ok=True)
                self.shard_folder.mkdir(exist_ok=True)
                if not read_json(self.folder / "manifest.json"):
                    manifest = {
                        "format": FORMAT,
                        "suffix": self.storage.suffix,
                        "recipe": self.recipe,
                        "written_by": _versions(),
                    }
                    write_json(self.folder / "manifest.json", manifest)
                lock = filelock.FileLock(work / f"{job}.lock")
                try:
                    stack.enter_context(lock.acquire(timeout=0.5))
                except filelock.Timeout:
                    log.info("waiting for another process that is building this cache in %s", self.folder)
                    stack.enter_context(lock.acquire())
                self._sweep(work, job)
                (work / job).mkdir(exist_ok=True)
            except OSError as error:
                raise write_failure(work, error) from error
            stack.callback(shards.remove, work / job)
            yield work / job

    @staticmethod
    def _sweep(work: Path, job: str) -> None:
        """Removes the drafts of builds that died."""
        shards.remove(work / job)
        for folder in filter(Path.is_dir, work.iterdir()):
            with contextlib.suppress(OSError), filelock.FileLock(f"{folder}.lock", timeout=0):
                shards.remove(folder)

    def commit(self, draft: Draft) -> None:
        """The table goes last: a shard exists once it has one."""
        target = self.shard_path(draft.name)
        try:
            # Without this, a power cut could leave a file that has the right size and holds zeros.
            for file in (*shards.files_of(draft.data), draft.table):
                with open(file, "rb+", buffering=0) as written:
                    os.fsync(written.fileno())
            if target.is_dir() and not shards.is_intact(target, draft.name):
                shards.remove(target)
            try:
                os.replace(draft.data, target)
            except OSError:
                # A build of other data has made the same shard, and a folder or an open file cannot be replaced.
                if not shards.is_intact(target, draft.name):
                    raise
            os.replace(draft.table, self.shard_folder / f"{draft.name}{shards.TABLE}")
        except OSError as error:
            raise write_failure(self.shard_folder, error) from error

    def commit_unreadable(self, reasons: Mapping[bytes, str]) -> None:
        listed = {digest.hex(): reason for digest, reason in reasons.items()}
        try:
            write_json(self.shard_folder / f"{hash_of(listed)}{_UNREADABLE}", listed)
        except OSError as error:
            raise write_failure(self.shard_folder, error) from error

    def discard(self, name: str) -> None:
        self._remove(self.shard_folder / f"{name}{shards.TABLE}", self.shard_path(name))

    def forget_unreadable(self) -> None:
        self._remove(*self.shard_folder.glob(f"*{_UNREADABLE}"))

    def _remove(self, *paths: Path) -> None:
        try:
            for path in paths:
                shards.remove(path)
        except OSError as error:
            raise write_failure(self.shard_folder, error) from error


def _versions() -> dict[str, str]:
    """For the record only: those that affect pixels are in the recipe."""
    versions = {"python": platform.python_version()}
    for name in _WRITERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions

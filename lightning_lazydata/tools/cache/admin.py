"""Lists the caches in a folder, and removes them by name. Nothing here imports torch, which takes seconds."""

import contextlib
import datetime
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_lazydata.cache.inventory import (
    StoreFiles,
    last_changed,
    parts_of_side_file,
    remove_files,
    side_files,
    stores_of_later_releases,
    total_size,
)
from lightning_lazydata.errors import CacheError, ConfigError, byte_size, some, suggest
from lightning_lazydata.files.in_use import lock_if_unused
from lightning_lazydata.tools.text import duration, table

_SIZE = re.compile("size|height|width|length")
_LATER = "it is from a later release; upgrade this package"


@dataclass(frozen=True)
class StoreInfo:
    """One store in the report of `lazydata cache list`."""

    name: str
    sources: list[str]
    storage: str
    codec: str
    fixed: list[str]
    #: The steps that made it, if it holds offline copies.
    offline: list[str]
    #: The sizes of each of those steps, such as `{"SmallestMaxSize": {"max_size": 256}}`.
    sizes: dict[str, dict[str, Any]]
    bytes: int
    #: The part of `bytes` that no source needs any more.
    dead_bytes: int
    last_used: datetime.datetime
    in_use: bool

    def steps(self) -> str:
        """Its steps with their sizes, such as `SmallestMaxSize(max_size=256)`."""
        sizes = {step: ", ".join(f"{key}={size}" for key, size in own.items()) for step, own in self.sizes.items()}
        shown = ", ".join(f"{step}({own})" if own else step for step, own in sizes.items())
        return f"offline: {shown}" if self.offline else shown


@dataclass(frozen=True)
class SideFileInfo:
    """A file outside the stores in that report, such as a text's line offsets or an archive's unpacked copy."""

    name: str
    what: str
    bytes: int
    last_used: datetime.datetime
    in_use: bool


@dataclass(frozen=True)
class CacheListing:
    """The report of `lazydata cache list`."""

    folder: Path
    source: str | None
    caches: list[StoreInfo]
    side_files: list[SideFileInfo]
    #: The reason for each cache that was left out, by its path.
    not_listed: dict[str, str]

    def __str__(self) -> str:
        everything: list[StoreInfo | SideFileInfo] = [*self.caches, *self.side_files]
        if not (everything or self.not_listed):
            return f"There is no cache{f' of {self.source}' if self.source else ''} in {self.folder}."
        caches = [("cache", "size", "dead", "last used", "format", "fixed", "sources"), *map(_row, self.caches)]
        files = [("file", "size", "last used", "holds")]
        files += [(file.name, byte_size(file.bytes), _last_use(file), file.what) for file in self.side_files]
        parts = [table(rows, align) for rows, align in ((caches, "<>>"), (files, "<>")) if len(rows) > 1]
        parts += [f"{path}: not listed, as {why}" for path, why in self.not_listed.items()]
        return "\n\n".join([*parts, f"{byte_size(sum(one.bytes for one in everything))} in {self.folder}"])


def _row(store: StoreInfo) -> tuple[str, ...]:
    sizes = byte_size(store.bytes), byte_size(store.dead_bytes) if store.dead_bytes else ""
    sources = some(store.sources, 3) or "(unfinished)"
    return store.name, *sizes, _last_use(store), f"{store.storage}, {store.codec}", store.steps(), sources


def _last_use(one: StoreInfo | SideFileInfo) -> str:
    return "in use" if one.in_use else f"{duration(max(0, time.time() - one.last_used.timestamp()))} ago"


def _date(timestamp: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(timestamp).astimezone()


@dataclass(frozen=True)
class Removal:
    """A group of files that `lazydata cache clean` or `remove` removed."""

    name: str
    what: str
    bytes: int


@dataclass
class CleanReport:
    """The report of `lazydata cache clean` and `remove`."""

    folder: Path
    dry_run: bool
    removed: list[Removal] = field(default_factory=list)
    #: Caches that were spared because a run is using them.
    in_use: list[str] = field(default_factory=list)
    #: The shards that were rewritten, with about how many bytes of dead records they held.
    compacted: list[Removal] = field(default_factory=list)

    def remove(self, name: str, what: str, files: list[Path], folders: Sequence[Path] = ()) -> None:
        """Adds these files to the report, and unless it is a dry run, removes them."""
        if files:
            self.removed.append(Removal(name, what, total_size(files)))
            if not self.dry_run:
                remove_files(files, folders)

    def remove_store(self, store: StoreFiles) -> None:
        sources = some(sorted({note.place for note in store.notes()}), 3)
        self.remove(store.name, f"the whole cache of {sources or 'no source'}", store.files(), store.folders())

    def __str__(self) -> str:
        lines = [table([(one.name, byte_size(one.bytes), one.what) for one in self.removed], "<>")] * bool(self.removed)
        verb = "Would compact" if self.dry_run else "Compacted"
        lines += [f"{verb} {one.what}, in {one.name}." for one in self.compacted]
        lines += [f"Spared, as in use: {', '.join(self.in_use)}."] * bool(self.in_use)
        freed = sum(one.bytes for one in (*self.removed, *self.compacted))
        outcome = f"{'Would free' if self.dry_run else 'Freed'} {byte_size(freed)}" if freed else "Nothing to remove"
        return "\n".join([*lines, f"{outcome} in {self.folder}."])


def stores_of(folder: Path, place: str | None) -> Iterator[StoreFiles]:
    for store in StoreFiles.all_in(folder.resolve()):
        if place is None or any(note.is_of(place) for note in store.notes()):
            yield store


def list_caches(folder: Path, place: str | None) -> CacheListing:
    stores = [_store_info(store) for store in stores_of(folder, place)]
    stores.sort(key=lambda store: (store.in_use, store.last_used), reverse=True)
    files = [_side_file_info(file, what) for file, what in side_files(folder.resolve(), place)]
    return CacheListing(folder, place, stores, files, skipped_stores(folder))


def _store_info(store: StoreFiles) -> StoreInfo:
    notes, recipe, in_use = store.notes(), store.recipe, _is_in_use(store.locks())
    return StoreInfo(
        store.name,
        sorted({note.place for note in notes}),
        recipe["storage"]["name"],
        recipe["codec"]["name"],
        list(recipe["fixed"]),
        list(recipe.get("offline", ())),
        _sizes(recipe.get("offline") or recipe["fixed"]),
        total_size(store.files()),
        0 if in_use else total_size(store.dead(notes)),
        _date(store.last_used()),
        in_use,
    )


def _side_file_info(file: Path, what: str) -> SideFileInfo:
    size = total_size(parts_of_side_file(file)[0])
    return SideFileInfo(short_name(file), what, size, _date(last_changed([file])), _is_in_use([file]))


def _is_in_use(locks: Iterable[Path]) -> bool:
    with lock_if_unused(locks) as free:
        return not free


def _sizes(steps: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        step: {key: value for key, value in options.items() if _SIZE.search(key) and isinstance(value, int | list)}
        for step, options in steps.items()
    }


def skipped_stores(folder: Path) -> dict[str, str]:
    return dict.fromkeys(map(str, stores_of_later_releases(folder.resolve())), _LATER)


def short_name(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"


def remove(folder: Path, names: Sequence[str], dry_run: bool) -> CleanReport:
    """Removes the caches of these names. Raises if one is unknown or in use, before any is removed."""
    stores, report = {store.name: store for store in stores_of(folder, None)}, CleanReport(folder, dry_run)
    with contextlib.ExitStack() as locks:
        for name in (names := list(dict.fromkeys(names))):
            if name not in stores:
                hint = suggest(name, stores) if stores else "It has none."
                raise ConfigError(f"There is no cache {name!r} in {folder}. {hint}")
            if not locks.enter_context(lock_if_unused(stores[name].locks())):
                raise CacheError(f"The cache {name} is in use. Remove it when its runs have ended.")
        for name in names:
            report.remove_store(stores[name])
    return report

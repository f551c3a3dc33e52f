"""Lists and cleans the caches in a folder. `place` limits each to the caches of one source."""

import datetime
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_lazydata.cache.compact import Compaction
from lightning_lazydata.cache.inventory import (
    StoreFiles,
    last_changed,
    list_matching,
    parts_of_side_file,
    remove_files,
    side_files,
    stores_of_later_releases,
    total_size,
)
from lightning_lazydata.errors import byte_size, counted, some
from lightning_lazydata.files.atomic import PARTIAL
from lightning_lazydata.files.cache_paths import DIGESTS_NAME, CachePaths
from lightning_lazydata.files.in_use import lock_if_unused
from lightning_lazydata.tools.text import duration, table

_DAY_S = 86400
# A partial file outside the stores has no lock, so it counts as abandoned at this age.
_ABANDONED_S = 3600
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
    bytes: int
    #: The part of `bytes` that no source needs any more.
    dead_bytes: int
    last_used: datetime.datetime
    in_use: bool
    JSON_KEYS = (
        "name",
        "sources",
        "storage",
        "codec",
        "fixed",
        "offline",
        "bytes",
        "dead_bytes",
        "last_used",
        "in_use",
    )


@dataclass(frozen=True)
class SideFileInfo:
    """A file outside the stores in that report, such as a text's line offsets or an archive's unpacked copy."""

    name: str
    what: str
    bytes: int
    last_used: datetime.datetime
    in_use: bool
    JSON_KEYS = ("name", "what", "bytes", "last_used", "in_use")


@dataclass(frozen=True)
class CacheListing:
    """The report of `lazydata cache list`."""

    folder: Path
    source: str | None
    caches: list[StoreInfo]
    side_files: list[SideFileInfo]
    #: The reason for each cache that was left out, by its path.
    not_listed: dict[str, str]
    JSON_KEYS = ("folder", "source", "caches", "side_files", "not_listed")

    def __str__(self) -> str:
        everything: list[StoreInfo | SideFileInfo] = [*self.caches, *self.side_files]
        if not (everything or self.not_listed):
            return f"There is no cache{f' of {self.source}' if self.source else ''} in {self.folder}."
        caches = [
            (
                entry.name,
                byte_size(entry.bytes),
                byte_size(entry.dead_bytes) if entry.dead_bytes else "",
                _last_use(entry),
                f"{entry.storage}, {entry.codec}",
                f"offline: {', '.join(entry.offline)}" if entry.offline else ", ".join(entry.fixed),
                some(entry.sources, 3) or "(unfinished)",
            )
            for entry in self.caches
        ]
        files = [(file.name, byte_size(file.bytes), _last_use(file), file.what) for file in self.side_files]
        parts = [table([("cache", "size", "dead", "last used", "format", "fixed", "sources"), *caches], "<>>")] * bool(
            caches
        )
        parts += [table([("file", "size", "last used", "holds"), *files], "<>")] * bool(files)
        parts += [f"{path}: not listed, as {why}" for path, why in self.not_listed.items()]
        return "\n\n".join([*parts, f"{byte_size(sum(one.bytes for one in everything))} in {self.folder}"])


def _last_use(one: StoreInfo | SideFileInfo) -> str:
    return "in use" if one.in_use else f"{duration(max(0, time.time() - one.last_used.timestamp()))} ago"


def _date(timestamp: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(timestamp).astimezone()


@dataclass(frozen=True)
class Removal:
    """A group of files that `lazydata cache clean` removed."""

    name: str
    what: str
    bytes: int
    JSON_KEYS = ("name", "what", "bytes")


@dataclass
class CleanReport:
    """The report of `lazydata cache clean`."""

    folder: Path
    dry_run: bool
    removed: list[Removal] = field(default_factory=list)
    #: Caches that were spared because a run is using them.
    in_use: list[str] = field(default_factory=list)
    #: The shards that were rewritten, with about how many bytes of dead records they held.
    compacted: list[Removal] = field(default_factory=list)
    JSON_KEYS = ("folder", "dry_run", "removed", "in_use", "compacted")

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
    found = []
    for store in stores_of(folder, place):
        with lock_if_unused(store.locks()) as free:
            in_use = not free
        notes, files = store.notes(), store.files()
        found.append(
            StoreInfo(
                store.name,
                sorted({note.place for note in notes}),
                store.recipe["storage"]["name"],
                store.recipe["codec"]["name"],
                list(store.recipe["fixed"]),
                list(store.recipe.get("offline", ())),
                total_size(files),
                0 if in_use else total_size(store.dead(notes)),
                _date(store.last_used()),
                in_use,
            )
        )
    found.sort(key=lambda entry: (entry.in_use, entry.last_used), reverse=True)
    beside = []
    for file, what in side_files(folder.resolve(), place):
        with lock_if_unused([file]) as free:
            beside.append(
                SideFileInfo(
                    _short_name(file),
                    what,
                    total_size(parts_of_side_file(file)[0]),
                    _date(last_changed([file])),
                    not free,
                )
            )
    return CacheListing(folder, place, found, beside, skipped_stores(folder))


def skipped_stores(folder: Path) -> dict[str, str]:
    return dict.fromkeys(map(str, stores_of_later_releases(folder.resolve())), _LATER)


def _short_name(file: Path) -> str:
    return f"{file.parent.name}/{file.name}"


def clean(folder: Path, place: str | None, days: float, dry_run: bool) -> CleanReport:
    """Removes dead shards and what has not been used for so many days, and compacts the shards that are left."""
    report, limit = CleanReport(folder, dry_run), time.time() - days * _DAY_S
    forgotten: set[Path] = set()

    def remove(name: str, what: str, files: list[Path], folders: Sequence[Path]) -> None:
        if files:
            report.removed.append(Removal(name, what, total_size(files)))
            forgotten.update(files)
            if not dry_run:
                remove_files(files, folders)

    def is_old(changed: float) -> bool:
        return not days or changed < limit

    for store in stores_of(folder, place):
        with lock_if_unused(store.locks()) as free:
            if not free:
                report.in_use.append(store.name)
                continue
            notes = store.notes()
            old = [note for note in notes if note.is_of(place) and is_old(last_changed([note.index]))]
            names = some(sorted({note.place for note in old}), 3)
            if len(old) == len(notes) and is_old(store.last_used()):
                remove(store.name, f"the whole cache of {names or 'no source'}", store.files(), store.folders())
            else:
                current = [note for note in notes if note not in old]
                files = [*store.dead(current), *(note.file for note in old)]
                what = f"the shards of {names}, and dead ones" if old else "dead shards and leftovers"
                remove(store.name, what, files, store.folders()[:-1])
                if (compaction := Compaction(store, current)).shards:
                    what = f"{counted(compaction.shards, 'shard')}, small or partly dead"
                    report.compacted.append(Removal(store.name, what, compaction.dead_bytes))
                    if not dry_run:
                        compaction.run()
                        remove_files(store.dead(store.notes()), store.folders()[:-1])

    paths = CachePaths(root := folder.resolve())
    for file, what in side_files(root, place):
        with lock_if_unused([file]) as free:
            if not free:
                report.in_use.append(_short_name(file))
            elif is_old(last_changed([file])):
                remove(_short_name(file), what, *parts_of_side_file(file))
    if place is None:
        partial = (file for part in (paths.indexes, paths.derived) for file in list_matching(part, PARTIAL))
        abandoned = [file for file in partial if last_changed([file]) < time.time() - _ABANDONED_S]
        remove(paths.derived.name, "leftovers", abandoned, ())
    notes = [note for store in StoreFiles.all_in(root) for note in store.notes() if note.file not in forgotten]
    wanted = {file for note in notes for file in (paths.digests(note.place), paths.last_recipe(note.place))}
    unwanted = [f for f in list_matching(paths.derived, DIGESTS_NAME) if f not in wanted and is_old(last_changed([f]))]
    if not report.in_use:
        remove(paths.derived.name, "stamps of sources with no cache", unwanted, ())
    return report

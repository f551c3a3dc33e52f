"""Cleans the caches in a folder: removes what is dead or old, and compacts the rest."""

import time
from pathlib import Path

from lightning_lazydata.cache.compact import Compaction
from lightning_lazydata.cache.inventory import (
    SourceNote,
    StoreFiles,
    last_changed,
    list_matching,
    parts_of_side_file,
    remove_files,
    side_files,
)
from lightning_lazydata.errors import counted, some
from lightning_lazydata.files.atomic import PARTIAL
from lightning_lazydata.files.cache_paths import DIGESTS_NAME, CachePaths
from lightning_lazydata.files.in_use import lock_if_unused
from lightning_lazydata.tools.cache.admin import CleanReport, Removal, short_name, stores_of

_DAY_S = 86400
# A partial file outside the stores has no lock, so it counts as abandoned at this age.
_ABANDONED_S = 3600


def clean(folder: Path, place: str | None, days: float, dry_run: bool) -> CleanReport:
    """Removes dead shards and what has not been used for so many days, and compacts the shards that are left."""
    report, limit = CleanReport(folder, dry_run), time.time() - days * _DAY_S
    forgotten: list[SourceNote] = []

    def is_old(changed: float) -> bool:
        return not days or changed < limit

    for store in stores_of(folder, place):
        with lock_if_unused(store.locks()) as free:
            if not free:
                report.in_use.append(store.name)
                continue
            notes = store.notes()
            forgotten += (old := [note for note in notes if note.is_of(place) and is_old(last_changed([note.index]))])
            if len(old) == len(notes) and is_old(store.last_used()):
                report.remove_store(store)
            else:
                _clean_store(report, store, old)

    paths = CachePaths(root := folder.resolve())
    for file, what in side_files(root, place):
        with lock_if_unused([file]) as free:
            if not free:
                report.in_use.append(short_name(file))
            elif is_old(last_changed([file])):
                report.remove(short_name(file), what, *parts_of_side_file(file))
    if place is None:
        partial = (file for part in (paths.indexes, paths.derived) for file in list_matching(part, PARTIAL))
        abandoned = [file for file in partial if last_changed([file]) < time.time() - _ABANDONED_S]
        report.remove(paths.derived.name, "leftovers", abandoned)
    notes = [note for store in StoreFiles.all_in(root) for note in store.notes() if note not in forgotten]
    wanted = {file for note in notes for file in (paths.digests(note.place), paths.last_recipe(note.place))}
    unwanted = [f for f in list_matching(paths.derived, DIGESTS_NAME) if f not in wanted and is_old(last_changed([f]))]
    if not report.in_use:
        report.remove(paths.derived.name, "stamps of sources with no cache", unwanted)
    return report


def _clean_store(report: CleanReport, store: StoreFiles, old: list[SourceNote]) -> None:
    """Removes from a store what only the `old` sources need, or none, and compacts the rest."""
    current, names = [note for note in store.notes() if note not in old], some(sorted({note.place for note in old}), 3)
    what = f"the shards of {names}, and dead ones" if old else "dead shards and leftovers"
    report.remove(store.name, what, [*store.dead(current), *(note.file for note in old)], store.folders()[:-1])
    if (compaction := Compaction(store, current)).shards:
        what = f"{counted(compaction.shards, 'shard')}, small or partly dead"
        report.compacted.append(Removal(store.name, what, compaction.dead_bytes))
        if not report.dry_run:
            compaction.run()
            remove_files(store.dead(store.notes()), store.folders()[:-1])

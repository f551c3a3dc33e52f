"""Compacts a store: merges small shards, and rewrites those with records that no source needs (*dead* ones).

Records are copied, and no sample is processed again. New shards and indexes are added before the old ones are removed,
so a compaction that is killed loses nothing. The caller must hold the store's locks.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lazydata.cache.build.shards import SHARD_BYTES, TASK_SAMPLES
from lightning_lazydata.cache.inventory import SourceNote, StoreFiles
from lightning_lazydata.cache.store import ABSENT, Store
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import read_json, write_json
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.locators import CacheLocator, close_shards
from lightning_lazydata.shards.reader import ShardReader
from lightning_lazydata.shards.writer import Draft, ShardWriter
from lightning_lazydata.storage.memmap import Memmap
from lightning_lazydata.storage.parse import STORAGES
from lightning_lazydata.system import free_disk

# A shard is small below this share of a full one, and partly dead from this share of its records.
_SMALL, _DEAD = 0.25, 0.1
_JOB = "0" * 16


@dataclass(frozen=True)
class _Shard:
    name: str
    digests: Array
    #: The rows that some source needs.
    live: Array

    @property
    def dead_share(self) -> float:
        return 1 - len(self.live) / len(self.digests)


class Compaction:
    """The plan for compacting one store for these sources, which `run` carries out."""

    def __init__(self, files: StoreFiles, notes: list[SourceNote]) -> None:
        self._notes = notes
        #: Shards to be rewritten, in groups whose records can share a shard.
        self._groups: list[list[_Shard]] = []
        options = dict(files.recipe["storage"])
        name = options.pop("name")
        # A user's own storage cannot be made from its description.
        kind = Memmap if name == "none" else STORAGES.get(name)
        if kind and "class" not in options and not any(path.is_symlink() for path in files.paths.folder.iterdir()):
            self._store = Store(files.paths.folder.parent, files.recipe, kind(**options), files.paths.generation)
            # Without every source's index, there is no telling which records are dead.
            with contextlib.suppress(OSError, ValueError):
                self._groups = self._plan({name for name, data in files.shard_data().items() if data})

    @property
    def shards(self) -> int:
        return sum(map(len, self._groups))

    @property
    def dead_bytes(self) -> int:
        """About how much the dead records in those shards take."""
        return round(sum(shard.dead_share * shards.size_in(shard.name) for group in self._groups for shard in group))

    def _plan(self, present: set[str]) -> list[list[_Shard]]:
        live: dict[str, Array] = defaultdict(lambda: np.zeros(0, np.int32))
        for path in {note.index for note in self._notes}:
            Index.check_file(path)
            index = Index.load(path, check=False)
            for name, samples in _samples_by_shard(index).items():
                live[name] = np.union1d(live[name], index.columns["_row"][samples])
        groups: dict[Hashable, list[_Shard]] = defaultdict(list)
        room = free_disk(self._store.folder) / 2
        for name in (name for name in live if name in present):
            if (table := shards.load_table(self._store.paths.shard(name, shards.TABLE), name)) is None:
                continue
            shard, size = _Shard(name, table["digest"].copy(), live[name]), shards.size_in(name)
            is_small = size < _SMALL * SHARD_BYTES and len(table) < _SMALL * TASK_SAMPLES
            # Copying a damaged record would give it a sound checksum.
            if (is_small or shard.dead_share >= _DEAD) and size < room and self._store.is_intact(name):
                groups[table.dtype, *(table[f"{field}:dtype"][0] for field in shards.fields_in(table))].append(shard)
                room -= size
        return [group for group in groups.values() if len(group) > 1 or group[0].dead_share >= _DEAD]

    def run(self) -> None:
        #: The new shard and row of each old shard and row.
        moved: dict[str, dict[int, tuple[str, int]]] = defaultdict(dict)
        last_used = max(note.index.stat().st_mtime for note in self._notes)

        def commit(draft: Draft, keys: list[tuple[str, int]]) -> None:
            # Cleaning is no use of the cache, so it must not make it look younger.
            os.utime(draft.table, (last_used, last_used))
            self._store.commit(draft)
            for new_row, (name, row) in enumerate(keys):
                moved[name][row] = draft.name, new_row

        (drafts := self._store.paths.work / _JOB).mkdir(parents=True, exist_ok=True)
        try:
            for group in self._groups:
                self._copy(group, ShardWriter(drafts, self._store.storage, SHARD_BYTES, commit))
        finally:
            close_shards()
            shards.remove(drafts)
        for note in self._notes:
            if path := _with_moved_records(note.index, moved):
                os.utime(path, (note.index.stat().st_mtime,) * 2)
                write_json(note.file, read_json(note.file) | {"index": path.name})

    def _copy(self, group: list[_Shard], writer: ShardWriter[tuple[str, int]]) -> None:
        reader = ShardReader(CacheLocator(self._store.shard_folder, [one.name for one in group], self._store.storage))
        rows = ((number, shard, row) for number, shard in enumerate(group) for row in shard.live.tolist())
        for count, (number, shard, row) in enumerate(rows, 1):
            # A view would keep its shard mapped.
            record = {field: np.array(array) for field, array in reader.read(number, row).items()}
            writer.add((shard.name, row), record, shard.digests[row])
            if not count % TASK_SAMPLES:
                writer.flush()
        writer.flush()


def _samples_by_shard(index: Index) -> dict[str, Array]:
    order = np.argsort(index.columns["_shard"], kind="stable")
    starts = np.searchsorted(index.columns["_shard"][order], np.arange(len(index.meta.shards)))
    return dict(zip(index.meta.shards, np.split(order, starts)[1:], strict=True))


def _with_moved_records(path: Path, moved: dict[str, dict[int, tuple[str, int]]]) -> Path | None:
    """Writes the index as the next sync will make it, and returns its file. None if that cannot be written."""
    index = Index.load(path, check=False)
    shard, row = np.full(len(index), ABSENT, np.int32), np.array(index.columns["_row"])
    numbers: dict[str, int] = {}
    for name, samples in _samples_by_shard(index).items():
        if name in moved:
            names, row[samples] = zip(*(moved[name][old] for old in row[samples].tolist()), strict=True)
        else:
            names = (name,)
        shard[samples] = [numbers.setdefault(new, len(numbers)) for new in names]
    # A sync numbers the shards in the order of their names. The last entry stands for ABSENT.
    ranks = np.array([*np.argsort(np.argsort(list(numbers))), ABSENT], np.int32)
    placed = Index.of_columns(index.columns | {"_shard": ranks[shard], "_row": row}, index.meta)
    return placed.with_meta(shards=sorted(numbers)).shared(path.parent).path

"""Reads records from shards, wherever a locator finds them, with a bounded number of them mapped."""

import functools
import os
from typing import Any

from lightning_lazydata.errors import LazyDataError
from lightning_lazydata.shards.format import fields_in, has_offsets, placement_in, record_at, stacked_records
from lightning_lazydata.shards.locators import CacheLocator, Locator, RowReader, close_shards
from lightning_lazydata.shards.writer import Draft
from lightning_lazydata.storage.base import Record, Storage

#: Each mapped shard takes two of the 65,530 maps that Linux allows a process.
MOST_MAPPED = 8192
# The tables of files that may be evicted are copied into memory. A window of shuffle="shards" touches half as many.
_MOST_COPIED_TABLES = 256


class ShardReader:
    """Reads a record by the number of its shard and its row there. Shards are opened when they are first read."""

    def __init__(self, locator: Locator) -> None:
        self.locator = locator
        most = MOST_MAPPED if locator.files_stay else _MOST_COPIED_TABLES
        self._row_reader = functools.lru_cache(most)(functools.partial(_row_reader, locator))

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardReader, (self.locator,)

    def read(self, shard: int, row: int) -> Record:
        """The record's arrays, which may be read-only views of the shard."""
        try:
            return self._row_reader(shard)(row)
        except LazyDataError:
            raise
        except self.locator.signs_of_damage as error:
            raise self.locator.damaged(shard, error) from error


def _row_reader(locator: Locator, shard: int) -> RowReader:
    table = locator.table(shard)
    if not (fields := fields_in(table)):
        return lambda row: {}
    if not has_offsets(table):
        return locator.parser(shard, fields)
    placement = placement_in(table)
    if locator.files_stay:
        # Taking a row of an array costs a fraction of making an array from the table.
        if stacks := stacked_records(placement, data := locator.data(shard)):
            return lambda row: {field: stack[row] for field, stack in stacks}
        return functools.partial(record_at, placement, data)
    # An evicted file takes up the disk for as long as it is mapped, so this map lives no longer than its record.
    return lambda row: record_at(placement, locator.data(shard), row)


def read_once(locator: Locator, shard: int, row: int) -> Record:
    """One record, whose shard can then be moved or removed. Windows allows that only if it is not open or mapped."""
    try:
        record = ShardReader(locator).read(shard, row)
        return {field: array.copy() for field, array in record.items()} if os.name == "nt" else record
    finally:
        close_shards()


def read_draft(draft: Draft, storage: Storage, row: int) -> Record:
    """`read_once` for a draft."""
    stem = draft.data.name.removesuffix(storage.suffix)
    return read_once(CacheLocator(draft.data.parent, [draft.name], storage, stem), 0, row)

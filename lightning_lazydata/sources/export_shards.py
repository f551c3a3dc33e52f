"""Reads an export's records by their offsets. No HDF5, pickle or tar parser ever sees its files."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_lazydata.arrayfile import MOST_MAPPED, Placement, map_arrays, map_file, placement_in, record_at
from lightning_lazydata.errors import ExportError
from lightning_lazydata.sample import Array
from lightning_lazydata.sources.export_files import Files
from lightning_lazydata.sources.export_format import Manifest, size_in

# A window of shuffle="shards" touches about half as many.
_MOST_TABLES = 256


class Shards:
    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files, self._manifest, self.names = files, manifest, manifest.shards
        self.bytes = sum(map(size_in, manifest.shard_files()))
        #: Whether a file, once here, stays.
        self.fit = fit = bool(files.place.folder) or self.bytes <= files.limit
        self._layout: Callable[[int], Placement] = functools.lru_cache(MOST_MAPPED if fit else _MOST_TABLES)(
            lambda shard: files.opened(manifest.shards[shard][1], functools.partial(_layout, mapped=fit))
        )
        # An evicted file takes up the disk for as long as it is mapped, so such maps live no longer than their record.
        self._data: Callable[[int], Array] = functools.lru_cache(MOST_MAPPED if fit else 0)(
            lambda shard: files.opened(manifest.shards[shard][0], map_file)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.files, self._manifest)

    def read(self, shard: int, row: int) -> dict[str, Array]:
        """Read-only views of the shard."""
        try:
            return record_at(self._layout(shard), self._data(shard), row)
        except (ValueError, TypeError, IndexError) as error:
            raise ExportError(
                f"{self.files.place.url}: shard {shard} is not as dm.export writes one ({error}). Export it again."
            ) from error


def _layout(path: Path, mapped: bool) -> Placement:
    table: Any = map_arrays(path)[0]
    layout = placement_in(table if mapped else table.copy())
    if any(dtype.kind not in "biuf" or (offsets < 0).any() for _, dtype, _, offsets in layout):
        raise ValueError("a field is not numbers inside the shard")
    return layout

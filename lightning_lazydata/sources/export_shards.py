"""Reads an export's records by their offsets. No HDF5, pickle or tar parser ever sees its files."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.arrayfile import map_arrays, map_file
from lightning_lazydata.errors import ExportError
from lightning_lazydata.sample import Array
from lightning_lazydata.sources.export_files import Files
from lightning_lazydata.sources.export_format import Manifest, size_in

# Each shard takes two of the 65,530 maps that Linux allows a process.
_MOST_MAPPED = 8192
# A window of shuffle="shards" touches about half as many.
_MOST_TABLES = 256

#: Each field's name, dtype, shapes and offsets.
_Layout = list[tuple[str, Any, Array, Array]]


class Shards:
    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files, self._manifest, self.names = files, manifest, manifest.shards
        self.bytes = sum(map(size_in, manifest.shard_files()))
        #: Whether a file, once here, stays.
        self.fit = bool(files.place.folder) or self.bytes <= files.limit
        self._layout: Callable[[int], _Layout] = functools.lru_cache(_MOST_MAPPED if self.fit else _MOST_TABLES)(
            lambda shard: files.opened(manifest.shards[shard][1], functools.partial(_layout, mapped=fit))
        )
        # An evicted file takes up the disk for as long as it is mapped, so such maps live no longer than their record.
        self._data: Callable[[int], Array] = functools.lru_cache(_MOST_MAPPED if (fit := self.fit) else 0)(
            lambda shard: files.opened(manifest.shards[shard][0], map_file)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.files, self._manifest)

    def read(self, shard: int, row: int) -> dict[str, Array]:
        """Read-only views of the shard."""
        try:
            layout, data = self._layout(shard), self._data(shard)
            return {
                field: np.ndarray(shapes[row].tolist(), dtype, data, offsets[row])
                for field, dtype, shapes, offsets in layout
            }
        except (ValueError, TypeError, IndexError) as error:
            raise ExportError(
                f"{self.files.place.url}: shard {shard} is not as dm.export writes one ({error}). Export it again."
            ) from error


def _layout(path: Path, mapped: bool) -> _Layout:
    table: Any = map_arrays(path)[0]
    table = table if mapped else table.copy()
    fields = [column.removesuffix(":dtype") for column in table.dtype.names if column.endswith(":dtype")]
    layout = [(f, np.dtype(table[f"{f}:dtype"][0].decode()), table[f"{f}:shape"], table[f"{f}:offset"]) for f in fields]
    if any(dtype.kind not in "biuf" or (offsets < 0).any() for _, dtype, _, offsets in layout):
        raise ValueError("a field is not numbers inside the shard")
    return layout

"""The `hdf5` storage: a shard is an HDF5 file with a group for each field, holding `data`, `offsets` and `shapes`."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_lazydata import config
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.storage.base import Offsets, Record, Shard, Storage
from lightning_lazydata.storage.layouts import flatten_field


class HDF5(Storage):
    """Stores shards as HDF5 files. `compression` is gzip or lzf. Without it, records are mapped from the file."""

    suffix = ".h5"

    def __init__(self, compression: str | None = None) -> None:
        self.compression = config.one_of(compression, (None, "gzip", "lzf"), "data.storage.compression")

    def write(self, path: Path, records: Sequence[Record]) -> Offsets | None:
        offsets: Offsets = {}
        with _Unfailing(path, "w+") as raw, h5py.File(raw, "w", alignment_threshold=1, alignment_interval=16) as file:
            for field in records[0]:
                arrays = flatten_field([record[field] for record in records], path.parent)
                data = arrays.pop("data")
                group = file.create_group(field)
                group.update(arrays)
                dataset = group.create_dataset("data", data=data, **self._chunking(data, len(records)))
                offsets[field] = (dataset.id.get_offset() or 0) + arrays["offsets"][:-1] * data.itemsize
        if raw.failure:
            raise raw.failure
        return None if self.compression else offsets

    def _chunking(self, data: Array, count: int) -> dict[str, Any]:
        if not self.compression or not data.size:
            return {}
        # A random read inflates about one chunk more than it needs, so chunks are a small part of a record.
        chunk_bytes = int(np.clip(data.nbytes // count // 8, 2048, 65536))
        return {"compression": self.compression, "chunks": (min(data.size, chunk_bytes // data.itemsize),)}

    def open(self, path: Path) -> Shard:
        return _CompressedShard(path)


class _Unfailing(io.FileIO):
    """A file that only notes a failed write, as on a full disk. HDF5 would not recover from one."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.failure else super().truncate(size)


class _CompressedShard:
    def __init__(self, path: Path) -> None:
        # Shards never change, so they need no lock; shuffled reads never return to a chunk, so they need no cache.
        self._file = h5py.File(path, "r", locking=False, rdcc_nbytes=0)
        self._fields = {name: (g["data"], g["offsets"][:], g["shapes"][:]) for name, g in self._file.items()}

    def read(self, row: int, fields: Sequence[str]) -> Record:
        return {
            name: data[offsets[row] : offsets[row + 1]].reshape(shapes[row])
            for name, (data, offsets, shapes) in self._fields.items()
        }

    def close(self) -> None:
        self._file.close()

"""The `memmap` storage: a shard is one `.npy` array of bytes, with the records end to end."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.storage.base import Offsets, Record, Storage

_ALIGNMENT = 16


class Memmap(Storage):
    suffix = ".npy"

    def write(self, path: Path, records: Sequence[Record]) -> Offsets:
        size = sum(array.nbytes + -array.nbytes % _ALIGNMENT for record in records for array in record.values())
        offsets: dict[str, list[int]] = {field: [] for field in records[0]}
        with open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (size,)})
            for record in records:
                for field, array in record.items():
                    offsets[field].append(file.tell())
                    file.write(as_bytes(array).data)
                    file.write(bytes(-array.nbytes % _ALIGNMENT))
        return dict(offsets)

"""The `pt` storage: a shard is a `torch.save` file with the tensors `data`, `offsets` and `shapes` for each field."""

import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path

from lightning_lazydata.storage.base import Offsets, Record, Storage
from lightning_lazydata.storage.layouts import flatten_field


class Pt(Storage):
    suffix = ".pt"

    def write(self, path: Path, records: Sequence[Record]) -> Offsets:
        # Only here, so that `lazydata cache list` need not wait for it.
        import torch

        fields = {field: flatten_field([record[field] for record in records], path.parent) for field in records[0]}
        with open(path, "wb") as file:
            torch.save({f: {k: torch.from_numpy(a) for k, a in arrays.items()} for f, arrays in fields.items()}, file)
        # The file is an uncompressed zip whose members data/0, data/1, ... are the tensors in order.
        offsets: Offsets = {}
        with zipfile.ZipFile(path) as archive, open(path, "rb") as saved:
            headers = {member.filename.partition("/")[2]: member.header_offset for member in archive.infolist()}
            for position, (field, arrays) in enumerate(fields.items()):
                saved.seek(headers[f"data/{position * len(arrays)}"] + 26)
                name_and_extra = sum(struct.unpack("<HH", saved.read(4)))
                offsets[field] = saved.tell() + name_and_extra + arrays["offsets"][:-1] * arrays["data"].itemsize
        return offsets

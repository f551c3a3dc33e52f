"""The `webdataset` storage: a shard is a WebDataset tar file. It is read by offset, so the shuffle stays global."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.storage.base import Offsets, Record, Storage
from lightning_lazydata.storage.layouts import member_header, member_name


class WebDataset(Storage):
    suffix = ".tar"

    def write(self, path: Path, records: Sequence[Record]) -> Offsets:
        offsets: dict[str, list[int]] = {field: [] for field in records[0]}
        with open(path, "wb") as file:
            for row, record in enumerate(records):
                for field, array in record.items():
                    header = member_header(field, array)
                    member = tarfile.TarInfo(member_name(row, field))
                    member.size = len(header) + array.nbytes
                    file.write(member.tobuf() + header)
                    offsets[field].append(file.tell())
                    file.write(as_bytes(array).data)
                    file.write(bytes(-member.size % tarfile.BLOCKSIZE))
            file.write(bytes(2 * tarfile.BLOCKSIZE))
        return dict(offsets)

"""The `files` storage: a shard is a folder with a file for each field of each sample."""

import os
from collections.abc import Sequence
from pathlib import Path

from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.files.arrayfile import map_file
from lightning_lazydata.storage.base import Record, Shard, Storage
from lightning_lazydata.storage.layouts import member_header, member_name, parse_member

# A larger file is mapped, so that a patch or a clip reads only its part.
_MOST_READ_BYTES = 1 << 20


class Files(Storage):
    suffix = ".files"

    def write(self, path: Path, records: Sequence[Record]) -> None:
        path.mkdir()
        for row, record in enumerate(records):
            for field, array in record.items():
                with open(path / member_name(row, field), "wb") as file:
                    file.write(member_header(field, array))
                    file.write(as_bytes(array).data)

    def open(self, path: Path) -> Shard:
        return _FolderShard(path)


class _FolderShard:
    def __init__(self, path: Path) -> None:
        self._prefix = os.path.join(path, "")

    def read(self, row: int, fields: Sequence[str]) -> Record:
        record = {}
        for field in fields:
            with open(path := self._prefix + member_name(row, field), "rb", buffering=0) as file:
                is_large = os.fstat(file.fileno()).st_size > _MOST_READ_BYTES
                record[field] = parse_member(field, map_file(Path(path)).data if is_large else file.readall())
        return record

    def close(self) -> None:
        """No file stays open between reads."""

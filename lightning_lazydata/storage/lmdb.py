"""The `lmdb` storage: a shard is a one-file LMDB with a key for each field of each sample."""

from collections.abc import Sequence
from pathlib import Path

from lightning_lazydata import config
from lightning_lazydata.storage.base import Record, Shard, Storage
from lightning_lazydata.storage.layouts import member_header, member_name, parse_member

# A value that does not fit beside its key takes whole pages, of up to 16 kB.
_MAX_OVERHEAD_BYTES = 32768


class LMDB(Storage):
    suffix = ".lmdb"

    def __init__(self) -> None:
        config.extra("lmdb", "lmdb")

    def write(self, path: Path, records: Sequence[Record]) -> None:
        size = sum(array.nbytes + _MAX_OVERHEAD_BYTES for record in records for array in record.values()) + 2**20
        lmdb = config.extra("lmdb", "lmdb")
        with (
            lmdb.open(str(path), map_size=size, subdir=False, lock=False, sync=False, mode=0o666) as environment,
            environment.begin(write=True) as transaction,
        ):
            for row, record in enumerate(records):
                for field, array in record.items():
                    transaction.put(member_name(row, field).encode(), member_header(field, array) + array.tobytes())

    def open(self, path: Path) -> Shard:
        return _LmdbShard(path)


class _LmdbShard:
    def __init__(self, path: Path) -> None:
        self._environment = config.extra("lmdb", "lmdb").open(str(path), subdir=False, readonly=True, lock=False)

    def read(self, row: int, fields: Sequence[str]) -> Record:
        with self._environment.begin() as transaction:
            return {field: parse_member(field, transaction.get(member_name(row, field).encode())) for field in fields}

    def close(self) -> None:
        self._environment.close()

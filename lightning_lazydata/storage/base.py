"""`Storage`, the interface that every shard format implements."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

from lightning_lazydata.fields.sample import Array

#: A stored sample, as arrays by field. A field with an extension, such as `image.jpg`, holds the bytes of such a file.
Record = dict[str, Array]
#: For each field, where each record's bytes start in the shard's file.
Offsets = dict[str, Sequence[int] | Array]


class Shard(Protocol):
    """An open shard, as `Storage.open` returns it."""

    def read(self, row: int, fields: Sequence[str]) -> Record:
        """One record's arrays, as they were written. They must stay valid after `close`."""

    def close(self) -> None: ...


class Storage(ABC):
    """The file format of the cache's shards. It knows nothing of sources or transforms.

    The cache names shards, checks them, and keeps a bounded number open in each process. Changing one of a storage's
    attributes builds another cache.
    """

    #: The extension of a shard's file or folder.
    suffix: str = ".shard"

    @abstractmethod
    def write(self, path: Path, records: Sequence[Record]) -> Offsets | None:
        """Writes a shard, as a file or a folder. The records agree in their fields, dtypes and dimension counts.

        If every array lies in the file whole and in C order, return where: the cache then maps the file, and never
        calls `open`.
        """

    def open(self, path: Path) -> Shard:
        """Opens a shard for which `write` returned no offsets."""
        raise NotImplementedError(f"{type(self).__name__}.write returned no offsets, so the class needs an open().")


def schema(record: Record) -> Hashable:
    """A record's field names, dtypes and dimension counts. All the records of one shard have the same."""
    return tuple((name, array.dtype, array.ndim) for name, array in record.items())

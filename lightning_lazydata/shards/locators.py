"""A locator says where the files of numbered shards are: in a cache's folder, or in an export."""

import functools
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from lightning_lazydata.errors import CacheError, ExportError, LazyDataError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.arrayfile import map_arrays, map_file
from lightning_lazydata.shards.fetch import ExportFiles
from lightning_lazydata.shards.format import (
    TABLE,
    ShardTable,
    checksum,
    has_offsets,
    is_intact,
    is_whole,
    load_table,
    placement_in,
    size_in,
)
from lightning_lazydata.shards.manifest import ROW, SHARD, ExportManifest, checksum_in
from lightning_lazydata.shards.prefetch import prefetch_shards
from lightning_lazydata.shards.transfer import ExportLocation
from lightning_lazydata.storage.base import Record, Shard, Storage
from lightning_lazydata.storage.files import Files

#: Reads one shard's record by its row.
RowReader = Callable[[int], Record]

#: How many shards may be open through their storage's parser: a quarter of the descriptors.
MOST_OPEN = min(256, os.sysconf("SC_OPEN_MAX") // 4) if hasattr(os, "sysconf") else 64

# One registry for the process: lmdb refuses to open a file twice, even in a forked child that inherited it.
_open: OrderedDict[tuple[int, ...], Shard] = OrderedDict()


def close_shards() -> None:
    """Closes every shard that is open through a parser. The next read opens it again."""
    while _open:
        _open.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=close_shards)


class Locator(ABC):
    """Gives a `ShardReader` the table and the data of each shard. It is pickled for workers."""

    #: The columns of the index that hold each sample's shard, and its row there.
    columns: tuple[str, str]
    #: Each shard's name, which has its checksum.
    names: Sequence[str]
    #: The errors of a read that `damaged` explains.
    signs_of_damage: tuple[type[Exception], ...]
    #: False if a file may be evicted from the disk, in which case no map of it may be kept.
    files_stay: bool = True
    #: Whether records are views of mapped files.
    is_mapped: bool

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of all the shards."""
        return sum(map(size_in, self.names))

    @property
    def maps_large_arrays(self) -> bool:
        """Whether at least a scan or a video is mapped, so that a window of it can be read."""
        return self.is_mapped

    @abstractmethod
    def table(self, shard: int) -> ShardTable:
        """The shard's table, which the caller may keep."""

    @abstractmethod
    def data(self, shard: int) -> Array:
        """A map of the shard's data file."""

    @abstractmethod
    def parser(self, shard: int, fields: Sequence[str]) -> RowReader:
        """Reads a shard whose table has no offsets."""

    @abstractmethod
    def damaged(self, shard: int, cause: Exception) -> LazyDataError:
        """The error that names a damaged shard and the remedy."""

    @abstractmethod
    def files(self) -> list[tuple[Path, Path]]:
        """The paths of each shard's data and table, all in one folder. An export at a URL has none."""

    @abstractmethod
    def moved_to(self, folder: Path) -> "Locator":
        """A locator for copies of the `files` in another folder."""

    @abstractmethod
    def is_intact(self, copy: Path, name: str) -> bool:
        """Whether a copy of the file with this name passes its checksum. This reads all of it."""

    def prefetch(self, batches: Iterator[Array]) -> Generator[None, None, None]:
        """Downloads shards ahead of the batches, which give each sample's shard. Call `next` before each batch."""
        yield from ()


class CacheLocator(Locator):
    """The shards with these names in a folder of the cache. `draft_stem` is the temporary file name of a draft."""

    columns = ("_shard", "_row")
    signs_of_damage = (OSError, ValueError, TypeError)

    def __init__(self, folder: Path, names: Sequence[str], storage: Storage, draft_stem: str | None = None) -> None:
        self._folder, self.names, self._storage, self._draft_stem = folder, names, storage, draft_stem

    @functools.cached_property
    def is_mapped(self) -> bool:  # type: ignore[override]
        return bool(self.names) and has_offsets(self.table(0))

    @property
    def maps_large_arrays(self) -> bool:
        return self.is_mapped or isinstance(self._storage, Files)

    def _path(self, shard: int, suffix: str) -> Path:
        return self._folder / f"{self._draft_stem or self.names[shard]}{suffix}"

    def _whole_data(self, shard: int) -> Path:
        path = self._path(shard, self._storage.suffix)
        # Reading a map past the end of its file would kill the process with SIGBUS.
        if not (path.is_dir() or is_whole(path, self.names[shard])):
            raise self.damaged(shard)
        return path

    def table(self, shard: int) -> ShardTable:
        try:
            return map_arrays(self._path(shard, TABLE))[0]
        except (OSError, ValueError) as error:
            raise self.damaged(shard) from error

    def data(self, shard: int) -> Array:
        return map_file(self._whole_data(shard))

    def parser(self, shard: int, fields: Sequence[str]) -> RowReader:
        status = self._whole_data(shard).stat()
        identity = status.st_dev, status.st_ino, hash(self.names[shard])

        def read(row: int) -> Record:
            if identity not in _open:
                if len(_open) >= MOST_OPEN:
                    _open.popitem(last=False)[1].close()
                _open[identity] = self._storage.open(self._whole_data(shard))
            return _open[identity].read(row, fields)

        return read

    def damaged(self, shard: int, cause: Exception | None = None) -> CacheError:
        path = self._path(shard, self._storage.suffix)
        return CacheError(f"The shard {path} was removed or damaged while in use. Run again, and it is rebuilt.")

    def files(self) -> list[tuple[Path, Path]]:
        return [(self._path(at, self._storage.suffix), self._path(at, TABLE)) for at in range(len(self.names))]

    def moved_to(self, folder: Path) -> Locator:
        return CacheLocator(folder, self.names, self._storage)

    def is_intact(self, copy: Path, name: str) -> bool:
        if name.endswith(TABLE):
            return load_table(copy, name) is not None
        return is_intact(copy, name.removesuffix(self._storage.suffix))


class ExportLocator(Locator):
    """The shards of an export, read where they lie or copied here on demand.

    An export may come from anyone, so it is read by offsets alone: no HDF5, pickle or tar parser sees its files.
    """

    columns = (SHARD, ROW)
    signs_of_damage = (ValueError, TypeError, IndexError)
    is_mapped = True

    def __init__(self, files: ExportFiles, manifest: ExportManifest) -> None:
        self._files, self._manifest, self.names = files, manifest, [data for data, _ in manifest.shards]
        self.files_stay = bool(files.location.folder) or self.nbytes <= files.limit

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(map(size_in, self._manifest.shard_files()))

    def table(self, shard: int) -> ShardTable:
        table = self._files.open_with(self._manifest.shards[shard][1], map_arrays)[0]
        if table.dtype.names is None or any(
            dtype.kind not in "biuf" or (offsets < 0).any() for _, dtype, _, offsets in placement_in(table)
        ):
            raise ValueError("a field is not numbers inside the shard")
        return table if self.files_stay else table.copy()

    def data(self, shard: int) -> Array:
        return self._files.open_with(self.names[shard], map_file)

    def parser(self, shard: int, fields: Sequence[str]) -> RowReader:
        raise ValueError("its table has no offsets")

    def damaged(self, shard: int, cause: Exception) -> ExportError:
        return ExportError(
            f"{self._files.location.url}: shard {shard} is not as dm.export writes one ({cause}). Export it again."
        )

    def files(self) -> list[tuple[Path, Path]]:
        folder = self._files.location.folder
        return [(folder / data, folder / table) for data, table in self._manifest.shards] if folder else []

    def moved_to(self, folder: Path) -> Locator:
        return ExportLocator(ExportFiles(ExportLocation(str(folder), folder), folder, 0), self._manifest)

    def is_intact(self, copy: Path, name: str) -> bool:
        return checksum(copy) == checksum_in(name)

    def prefetch(self, batches: Iterator[Array]) -> Generator[None, None, None]:
        if self._manifest.shards and not self._files.location.folder:
            yield from prefetch_shards(self._files, self._manifest, self.nbytes, batches)

"""Reads arrays in HDF5, npy and npz files a row at a time. No file stays open or locked between reads."""

import contextlib
import copy
import functools
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_lazydata.errors import SourceError, suggest
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.files.npy import read_npy_header
from lightning_lazydata.sources.base import REDECODED, file_stamp, require
from lightning_lazydata.sources.derived_files import file_version

# For chunked HDF5: the most bytes of rows that are kept in memory, and how far consecutive reads are read ahead.
_MOST_BLOCK_BYTES, _READ_AHEAD_BYTES = 64 << 20, 1 << 20
_MOST_OPEN, _MOST_VIRTUAL_DEPTH = 16, 16
_ZIP_HEADER = struct.Struct("<26xHH")

#: Opens an array whose header has been read. It holds no file open itself.
Opener = Callable[[], Any]


@dataclass(frozen=True)
class ArrayLocation:
    """Where an array is on disk: an npy file, a name in an HDF5 or npz file, or the file of a user's `np.memmap`."""

    path: Path
    name: str | None = None
    #: For an `np.memmap`: its dtype, offset, shape and order.
    layout: tuple[Any, ...] | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def signature(self) -> dict[str, Any]:
        """The array's entry in the source's identity. Rewording it makes every cache hash the arrays again."""
        return {"class": "lightning_lazydata.Stored", "layout": self.layout, "name": self.name, "path": self.path}

    def rows(self, derived: DerivedFiles) -> Any:
        """Opens the array, as an object with a shape and a dtype that can be indexed by row."""
        return _opened(self, derived, self._state())

    def open(self, derived: DerivedFiles) -> Any:
        """As `rows`, but only its place in the file is remembered, so the file is closed when the result is freed."""
        return _found(self, derived, self._state())()

    def _state(self) -> tuple[int, ...]:
        """A changed file is opened again: reading an old map of one that has shrunk would kill the process."""
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def stamp(self, derived: DerivedFiles) -> int:
        rows, stamp = self.rows(derived), file_stamp(self.path)
        if not isinstance(rows, _ChunkedArray):
            return stamp
        return 0 if rows.external_data or not stamp else stamp + REDECODED * rows.converted


@functools.lru_cache(maxsize=_MOST_OPEN)
def _opened(location: ArrayLocation, derived: DerivedFiles, state: tuple[int, ...]) -> Any:
    return _found(location, derived, state)()


@functools.lru_cache(maxsize=_MOST_OPEN)
def _found(location: ArrayLocation, derived: DerivedFiles, state: tuple[int, ...]) -> Opener:
    if location.layout:
        return functools.partial(_mapped, location.path, location, *location.layout)
    if location.name is None:
        return _npy(location.path, 0, location)
    if h5py.is_hdf5(location.path):
        return _hdf5(location)
    if zipfile.is_zipfile(location.path):
        return _npz(location, derived)
    raise SourceError(
        f"{location.path} is not a whole HDF5 or npz file, so it has no array {location.name!r}. "
        "Correct data.source.root."
    )


def close_open_arrays() -> None:
    _opened.cache_clear()
    _found.cache_clear()


def _mapped(path: Path, location: ArrayLocation, dtype: Any, offset: int, shape: tuple[int, ...], order: Any) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if offset + size > os.path.getsize(path):
        raise SourceError(f"{location} is cut short. Fetch or save it again.")
    return np.asarray(np.memmap(str(path), dtype, "r", offset, shape, order)) if size else np.empty(shape, dtype)


def _npy(path: Path, start: int, location: ArrayLocation) -> Opener:
    with open(path, "rb") as file:
        file.seek(start)
        try:
            shape, order, dtype = read_npy_header(file)
        except ValueError as error:
            raise SourceError(
                f"{location} is not an npy array. For HDF5 and npz, give the file as data.source.root and "
                "name the array."
            ) from error
        offset = file.tell()
    if dtype.hasobject:
        raise SourceError(f"{location} holds pickled objects, which are never loaded. Save it as numbers or as str.")
    return functools.partial(_mapped, path, location, dtype, offset, shape, order)


def _no_such_array(location: ArrayLocation) -> SourceError:
    hint = suggest(location.name, array_names(location.path))
    return SourceError(f"{location.path} has no array {location.name!r}. {hint}")


def _npz(location: ArrayLocation, derived: DerivedFiles) -> Opener:
    with zipfile.ZipFile(location.path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if location.name not in members:
            raise _no_such_array(location)
        member = members[location.name]
        if member.compress_type != zipfile.ZIP_STORED:
            unpacked = derived.unpacked(str(location), file_version(location.path), lambda: archive.open(member))
            return _npy(unpacked, 0, location)
    with open(location.path, "rb") as file:
        file.seek(member.header_offset)
        lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return _npy(location.path, member.header_offset + _ZIP_HEADER.size + sum(lengths), location)


@contextlib.contextmanager
def _hdf5_file(path: Path) -> Iterator[Any]:
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise SourceError(f"{path} cannot be opened ({error}). Close what is writing it, or fetch it again.") from error
    with file:
        yield file


def array_names(path: Path) -> list[str]:
    """The names of the arrays in an HDF5 or npz file, or in a folder of npy files."""
    if require(path).is_dir():
        return sorted(file.name for file in path.glob("*.npy"))
    if h5py.is_hdf5(path):
        with _hdf5_file(path) as file:
            file.visit((names := list[str]()).append)
            return [name for name in names if isinstance(file[name], h5py.Dataset)]
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _hdf5(location: ArrayLocation) -> Opener:
    with _hdf5_file(location.path) as file:
        dataset = file.get(location.name)
        if not isinstance(dataset, h5py.Dataset):
            raise _no_such_array(location)
        external_data = bool(dataset.is_virtual or dataset.external or dataset.file != file)
        _check_virtual(dataset, location)
        mappable = not external_data and dataset.dtype.kind in "biuf" and not _is_converted(dataset)
        offset = dataset.id.get_offset() if mappable else None
        if offset is not None and not file.userblock_size:
            return functools.partial(_mapped, location.path, location, dataset.dtype, offset, dataset.shape, "C")
        return functools.partial(copy.copy, _ChunkedArray(location, dataset, external_data))


def _is_converted(dataset: Any) -> bool:
    """Whether its numbers are stored in a type that NumPy lacks, such as bfloat16, which HDF5 converts as it reads."""
    return dataset.dtype.kind in "biuf" and dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True)


def _check_virtual(dataset: Any, location: ArrayLocation, depth: int = 0) -> None:
    """Raises if a part of a virtual dataset is missing, since HDF5 would give zeros for it."""
    if not dataset.is_virtual:
        return
    own = Path(dataset.file.filename)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(own.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), own.parent, Path()]
    for name, array in dict.fromkeys((part.file_name, part.dset_name) for part in dataset.virtual_sources()):
        # These stand for as many numbered parts as there are.
        if "%b" in name + array:
            continue
        # Where HDF5 looks, in its order.
        path = Path(name.replace("%%", "%"))
        places = [folder / (path.name if path.is_absolute() else path) for folder in folders]
        places = [own] if name == "." else [path] * path.is_absolute() + places
        found = next((place for place in places if place.is_file()), None)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(_hdf5_file(found)) if found else {}
            if not isinstance(part := file.get(array), h5py.Dataset) or depth > _MOST_VIRTUAL_DEPTH:
                raise SourceError(
                    f"{location} is a virtual dataset, and its part {name}:{array} cannot be found. Put that file "
                    f"beside {own.name}."
                )
            _check_virtual(part, location, depth + 1)


class _ChunkedArray:
    """An HDF5 array that cannot be memory-mapped. Rows that share a chunk are read together, to inflate it once."""

    def __init__(self, location: ArrayLocation, dataset: Any, external_data: bool) -> None:
        self._location, self.shape, self.dtype = location, dataset.shape or (), dataset.dtype
        #: Whether the values lie in other files, whose changes this file's stamp does not show.
        self.external_data = external_data
        self.converted = _is_converted(dataset)
        is_packed = dataset.chunks and dataset.id.get_create_plist().get_nfilters()
        #: How much has to be inflated to read one value.
        self.packed_bytes = math.prod(dataset.chunks) * self.dtype.itemsize if is_packed else 0
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self._together = max(1, min(dataset.chunks[0] if dataset.chunks else 1, _MOST_BLOCK_BYTES // row_bytes))
        self._ahead = self._together * max(1, _READ_AHEAD_BYTES // (row_bytes * self._together))
        self._block: tuple[int, Array] = (-1, np.empty(0))

    def __getitem__(self, row: int | slice | tuple[Any, ...]) -> Any:
        if isinstance(row, slice | tuple):
            with _hdf5_file(self._location.path) as file:
                return file[self._location.name][row]
        first, block = self._block
        if not first <= row < first + len(block):
            count = self._ahead if row == first + len(block) else self._together
            first = row - row % self._together
            self._block = first, block = first, self[first : first + count]
        return block[row - first]

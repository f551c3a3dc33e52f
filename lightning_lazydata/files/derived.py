"""Derived files: results that are computed once from the user's data and kept, such as a text's line offsets.

They are in `sources/` in the cache's folder, and are made again if they are missing or fail their checksum. Each has a
`subject`, a text that says what it holds, and is valid for one `version` of that. A `.kept` file has arrays that may be
too large for memory (`DiskArrays`), a `.listing` has small ones, and an `.unpacked` file is a decompressed archive.
"""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash
from torch.utils.data import get_worker_info

from lightning_lazydata.errors import CacheError, LazyDataError, OutOfMemoryError, SourceError, log
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.files.arrayfile import CHECKED_AT_OPEN_BYTES, load_bundle, save_bundle
from lightning_lazydata.files.atomic import atomic_write, hash_file, hash_of, hash_text
from lightning_lazydata.files.cache_paths import CHECKSUM, KEPT, LISTING, LOCK, UNPACKED
from lightning_lazydata.files.in_use import mark_in_use, remove_unless_in_use
from lightning_lazydata.files.locks import locked

FORMAT = 1
#: How much of a file is read at once, to unpack or hash it.
READ_BYTES = 1 << 20

#: Adds rows to the array of this name. The first block sets its dtype and the shape of a row.
Append = Callable[[str, Array], None]


class DiskArrays:
    """Named `arrays` and a JSON `meta`, memory-mapped from one file in the cache.

    Cleaning the cache leaves the file alone while this object lives. It is pickled as its path.
    """

    def __init__(self, path: Path, check: bool = True) -> None:
        self.path = path
        mark_in_use(path, self)
        self.meta, self.arrays = load_bundle(path, check=check)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskArrays, (self.path, False)

    @classmethod
    def of(cls, folder: Path, subject: str, version: object, fill: Callable[[Append], Mapping[str, Any]]) -> Self:
        """Opens the file for this version (any JSON value) of the subject, and first makes it if need be.

        To make it, `fill` appends the arrays a block at a time and returns the `meta`. Other versions that no run is
        using are then removed.
        """
        path = folder / f"{_json_hash(subject)}-{_json_hash(version)}{KEPT}"
        with contextlib.suppress(OSError, ValueError):
            return cls(path)
        with _writing(folder / f"{_json_hash(subject)}{LOCK}", f"{folder} cannot take {subject}"):
            with contextlib.suppress(OSError, ValueError):
                return cls(path)
            with _spools(folder) as (append, arrays):
                meta = {**fill(append), "format": FORMAT, "subject": subject}
                save_bundle(path, meta, arrays())
            made = cls(path, check=False)
            for other in _versions(path):
                remove_unless_in_use(other)
            return made

    @classmethod
    def of_blocks(cls, folder: Path, subject: str, version: object, blocks: Iterable[tuple[str, Array]]) -> Self:
        """As `of`, for a file with no `meta`. Only if it has to be made are the named `blocks` gone through."""

        def fill(append: Append) -> Mapping[str, Any]:
            for name, block in blocks:
                append(name, block)
            return {}

        return cls.of(folder, subject, version, fill)

    @classmethod
    def latest(cls, folder: Path, subject: str) -> Self | None:
        """The most recently used version of the subject, if there is one. A new version may reuse parts of it."""
        with contextlib.suppress(OSError, ValueError):
            return cls(max(_versions(folder / f"{_json_hash(subject)}-{KEPT}"), key=os.path.getmtime))
        return None


class DerivedFiles:
    """A folder of derived files. Without a `folder`, it is a temporary one that lasts as long as the process."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._touched: set[Path] = set()

    @property
    def folder(self) -> Path:
        return self._folder or Path(_temporary_folder().name)

    def path(self, subject: str, suffix: str) -> Path:
        return self.folder / (hash_text(f"{FORMAT} {subject}") + suffix)

    def lock(self, subject: str) -> contextlib.AbstractContextManager[None]:
        """A lock between processes. It does nothing where the folder cannot be written."""
        return _locked(self.path(subject, LOCK))

    def load_listing(self, subject: str, version: object) -> dict[str, Array] | None:
        """The arrays that `save_listing` saved for this version, read into memory, or None."""
        try:
            meta, arrays = load_bundle(self.path(subject, LISTING))
        except (OSError, ValueError):
            return None
        return {name: np.array(array) for name, array in arrays.items()} if meta.get("version") == version else None

    def save_listing(self, subject: str, version: object, arrays: dict[str, Array]) -> None:
        with contextlib.suppress(OSError):
            save_bundle(self.path(subject, LISTING), {"version": version}, arrays)

    def unpacked(self, subject: str, version: int, opener: Callable[[], IO[bytes]]) -> Path:
        """The path of a decompressed copy of the stream that `opener` opens, which is made if need be.

        Reading the stream itself by offset would decompress it from the start for each sample.
        """
        path = self.path(subject, f"-{version:016x}{UNPACKED}")
        if path not in self._touched:
            self._touched.add(path)
            with contextlib.suppress(OSError):
                # Cleaning goes by the time stamp. A copy that it removes during a run is simply made again.
                os.utime(path)
                # A loader's workers would each read every copy, in every epoch.
                if not get_worker_info() and path.stat().st_size <= CHECKED_AT_OPEN_BYTES:
                    try:
                        check_unpacked(path)
                    except ValueError:
                        path.unlink()
        if not path.exists():
            with _writing(self.path(subject, LOCK), f"{subject} cannot be unpacked into {path.parent}"):
                if not path.exists():
                    log.info("unpacking %s into %s", subject, path.parent)
                    for old in _versions(path) + _versions(path.with_suffix(CHECKSUM)):
                        old.unlink(missing_ok=True)
                    hasher = xxhash.xxh3_64()
                    with atomic_write(path) as file, atomic_write(path.with_suffix(CHECKSUM)) as beside:
                        for block in _decompressed(subject, opener):
                            file.write(block)
                            hasher.update(block)
                        beside.write(hasher.hexdigest().encode())
        return path


def check_unpacked(path: Path) -> bool:
    """Raises ValueError if an unpacked copy fails its checksum. Returns False if it has none."""
    if not (beside := path.with_suffix(CHECKSUM)).exists():
        return False
    if beside.read_bytes() != hash_file(path).encode():
        raise ValueError(f"{path} fails its checksum")
    return True


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lazydata-")


def _json_hash(value: object) -> str:
    return hash_of([FORMAT, value])


def _versions(path: Path) -> list[Path]:
    """The files of every version of a subject, given the path of one: `<subject>-<version>.<kind>`."""
    return list(path.parent.glob(f"{path.name.partition('-')[0]}-{'?' * 16}{path.suffix}"))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path))
        yield


@contextlib.contextmanager
def _writing(lock: Path, failure: str) -> Iterator[None]:
    """Holds the lock while a derived file is made, and turns an OSError into a CacheError that starts `failure`."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with _locked(lock):
            yield
    except LazyDataError:
        raise
    except OSError as error:
        raise CacheError(f"{failure} ({error}). Set data.cache_dir to a folder with room for it.") from error


def _decompressed(subject: str, opener: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    try:
        with opener() as stream:
            while block := stream.read(READ_BYTES):
                yield block
    except MemoryError as error:
        raise OutOfMemoryError(f"Memory ran out while unpacking {subject}. Free some.") from error
    # Each decompressor has errors of its own.
    except Exception as error:
        raise SourceError(f"{subject} is damaged or cut short ({error}). Fetch it again.") from error


@contextlib.contextmanager
def _spools(folder: Path) -> Iterator[tuple[Append, Callable[[], dict[str, Array]]]]:
    """Gives an `Append`, and a function that maps all that was appended.

    Each array grows in a temporary file with no name, which a killed process does not leave behind.
    """
    spools: dict[str, tuple[IO[bytes], Array]] = {}
    counts: dict[str, int] = {}
    with contextlib.ExitStack() as stack:

        def append(name: str, block: Array) -> None:
            if name not in spools:
                spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder)), block[:0].copy()
            file, model = spools[name]
            file.write(as_bytes(block.astype(model.dtype, copy=False)).data)
            counts[name] = counts.get(name, 0) + len(block)

        def mapped(name: str) -> Array:
            file, model = spools[name]
            file.flush()
            shape = (counts[name], *model.shape[1:])
            return np.memmap(file, model.dtype, "r", shape=shape) if math.prod(shape) else np.zeros(shape, model.dtype)

        yield append, lambda: {name: mapped(name) for name in spools}

"""What a source works out from a file once, and keeps in the cache's folder: unpacked copies and listings."""

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

import filelock
import numpy as np
import xxhash

from lightning_lazydata.arrayfile import atomic_write, load_bundle, save_bundle
from lightning_lazydata.errors import CacheError, SourceError, log
from lightning_lazydata.index import Texts, encode_text
from lightning_lazydata.sample import Array
from lightning_lazydata.sources.base import Source, file_stamp

FORMAT = 1
_BLOCK = 1 << 20


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lazydata-")


def file_version(path: Path) -> int:
    """The file's stamp, or a hash of its content while it is too young to have one."""
    if stamp := file_stamp(path):
        return stamp
    hasher = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            hasher.update(block)
    return hasher.intdigest()


def pack_texts(name: str, texts: Texts) -> dict[str, Array]:
    return {name: texts.values, f"{name}:offsets": texts.offsets}


def unpack_texts(name: str, arrays: dict[str, Array]) -> Texts:
    return Texts(arrays[name], arrays[f"{name}:offsets"])


class Scratch:
    """A folder of files that can be made again. Each is about a `subject`, and is good for one `version` of it."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._used: set[Path] = set()

    @property
    def folder(self) -> Path:
        return self._folder or Path(_temporary().name)

    def _path(self, subject: str, suffix: str) -> Path:
        name = xxhash.xxh3_64_hexdigest(encode_text(f"{FORMAT} {subject}"))
        return self.folder / f"{name}{suffix}"

    @contextlib.contextmanager
    def turn(self, subject: str) -> Iterator[None]:
        """Lets one process in at a time, where the folder can be written."""
        path = self._path(subject, ".lock")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path))
            yield

    def recall(self, subject: str, version: object) -> dict[str, Array] | None:
        try:
            meta, arrays = load_bundle(self._path(subject, ".listing"))
        except (OSError, ValueError):
            return None
        return {name: np.array(array) for name, array in arrays.items()} if meta["version"] == version else None

    def remember(self, subject: str, version: object, arrays: dict[str, Array]) -> None:
        with contextlib.suppress(OSError):
            save_bundle(self._path(subject, ".listing"), {"version": version}, arrays)

    def unpacked(self, subject: str, version: int, opener: Callable[[], IO[bytes]]) -> Path:
        """A plain copy of a compressed stream. Reading the stream by offset would inflate it anew for each sample."""
        path = self._path(subject, f"-{version:016x}.unpacked")
        if path.exists():
            if path not in self._used:
                # Cleaning ages files by this. A copy that it removes during a run is only made again.
                self._used.add(path)
                with contextlib.suppress(OSError):
                    os.utime(path)
            return path
        with self.turn(subject):
            if not path.exists():
                log.info("unpacking %s into %s", subject, path.parent)
                try:
                    for old in path.parent.glob(self._path(subject, "-*.unpacked").name):
                        old.unlink(missing_ok=True)
                    with atomic_write(path) as file:
                        file.writelines(_blocks(subject, opener))
                except OSError as error:
                    raise CacheError(
                        f"{subject} cannot be unpacked into {path.parent} ({error}). Set data.cache_dir to a folder "
                        "with room for it."
                    ) from error
        return path


def _blocks(subject: str, opener: Callable[[], IO[bytes]]) -> Iterator[bytes]:
    try:
        with opener() as stream:
            while block := stream.read(_BLOCK):
                yield block
    # Each decompressor has errors of its own.
    except Exception as error:
        raise SourceError(f"{subject} is damaged or cut short ({error}). Fetch it again.") from error


class ScratchSource(Source):
    """A source that keeps files in the cache's folder, or outside a DataModule, in a temporary one."""

    scratch = Scratch()

    def keeping_files_in(self, folder: Path) -> Self:
        twin = copy.copy(self)
        twin.scratch = Scratch(folder)
        return twin

    def identity(self) -> object:
        return type(self), {name: value for name, value in vars(self).items() if name != "scratch"}

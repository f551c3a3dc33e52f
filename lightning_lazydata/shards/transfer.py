"""Reads and writes the files of an export, in a local folder or at an fsspec URL. Failed transfers are retried."""

import contextlib
import os
import posixpath
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import fsspec
import xxhash

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, ExportError, LazyDataError, MissingExtraError
from lightning_lazydata.files.atomic import atomic_write
from lightning_lazydata.shards.format import size_in
from lightning_lazydata.shards.manifest import MANIFEST, checksum_in

T = TypeVar("T")

#: The pause before each retry.
PAUSES_S = (0.25, 1.0, 3.0, 9.0)
#: How much of a file one request fetches.
PIECE_BYTES = 32 << 20

# File systems by process id and URL. Those inherited by a fork are kept: freeing one would close the parent's sockets.
_file_systems: dict[tuple[int, str], tuple[Any, str]] = {}


class _DamagedError(Exception):
    """A file's bytes do not match the size or the checksum in its name."""


@dataclass(frozen=True)
class ExportLocation:
    """The folder or URL of an export."""

    url: str
    #: Set if the export is in this machine's own file system.
    folder: Path | None

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """From a path or a URL. `where` is the argument's name, for errors."""
        if isinstance(given, str) and "://" in given and not given.startswith("file://"):
            return cls(given.rstrip("/"), None)
        folder = config.absolute(given.removeprefix("file://") if isinstance(given, str) else given, where)
        return cls(str(folder), folder)

    def _connect(self) -> tuple[Any, str]:
        """This process's fsspec file system, and the export's path in it."""
        if (key := (os.getpid(), self.url)) not in _file_systems:
            if self.url.startswith(("s3://", "s3a://")):
                config.extra("s3fs", "s3")
            try:
                _file_systems[key] = (
                    (fsspec.filesystem("file"), self.folder.as_posix()) if self.folder else fsspec.url_to_fs(self.url)
                )
            except ImportError as error:
                raise MissingExtraError(f"{self.url} needs another package: {error}") from error
            except ValueError as error:
                raise ConfigError(f"{self.url} cannot be opened ({error}). Give a path, or an fsspec URL.") from error
        return _file_systems[key]

    def _with_retries(self, doing: str, name: str, act: Callable[[Any, str], T], retry: bool = True) -> T:
        """Calls `act` with the file system and the file's path. A `FileNotFoundError` is left to the caller."""
        pauses = iter(PAUSES_S if retry and not self.folder else ())
        while True:
            try:
                system, root = self._connect()
                return act(system, posixpath.join(root, name))
            except (LazyDataError, FileNotFoundError, MemoryError):
                raise
            # Each file system has errors of its own.
            except Exception as error:
                if isinstance(error, PermissionError) or (pause := next(pauses, None)) is None:
                    raise ExportError(f"{self.url}/{name} cannot be {doing}: {self._explain(error)}") from error
            time.sleep(pause)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, _DamagedError):
            return f"{error}. Copy or export it again."
        checked = "the folder" if self.folder else "the connection and the credentials"
        return f"{type(error).__name__}: {error}. Check {checked}, and that the disk has room."

    def manifest(self) -> bytes | None:
        """The content of the manifest, or None if there is none."""
        try:
            return bytes(self._with_retries("read", MANIFEST, lambda system, path: system.cat_file(path)))
        except FileNotFoundError:
            return None

    def fetch(self, name: str, file: IO[bytes] | None, retry: bool = True) -> None:
        """Verifies a file's size and checksum, and copies it into `file` if one is given.

        A retry goes on from the last piece that arrived whole.
        """
        size, hasher, done = size_in(name), xxhash.xxh3_64(), 0
        if self.folder and (self.folder / name).is_symlink():
            raise ExportError(f"{self.url}/{name} is a link, which may lead anywhere. Copy the file itself (cp -L).")

        def rest(system: Any, path: str) -> None:
            nonlocal done
            while done < size:
                end = min(done + PIECE_BYTES, size)
                if len(piece := system.cat_file(path, start=done, end=end)) == size:
                    # A server without ranges sends the whole file, whatever it is asked for.
                    hasher.reset()
                    done, end = 0, size
                if len(piece) != end - done:
                    raise _DamagedError("it is cut short")
                if file:
                    file.seek(done)
                    file.write(piece)
                hasher.update(piece)
                done = end
            if hasher.hexdigest() != checksum_in(name):
                hasher.reset()
                done = 0
                raise _DamagedError("it fails its checksum")

        try:
            self._with_retries("read", name, rest, retry)
        except FileNotFoundError as error:
            raise self.missing_file(name) from error

    def is_intact(self, name: str) -> bool:
        """Whether the file exists and passes its checksum."""
        with contextlib.suppress(ExportError):
            self.fetch(name, None, retry=False)
            return True
        return False

    def missing_file(self, name: str) -> ExportError:
        return ExportError(
            f"{self.url} lacks {name}. If the export was replaced, start again; otherwise copy or export it again."
        )

    def list_files(self) -> dict[str, int]:
        """The size of each entry, by its name."""

        def entries(system: Any, path: str) -> dict[str, int]:
            system.invalidate_cache()
            if self.folder and self.folder.is_file():
                raise NotADirectoryError("it is a file")
            # A console makes a folder in an object store by writing an object whose name ends with a slash.
            found = {posixpath.basename(entry["name"]): entry["size"] for entry in system.ls(path, detail=True)}
            return {name: size for name, size in found.items() if name}

        try:
            return self._with_retries("listed", "", entries)
        except FileNotFoundError:
            return {}

    def put(self, file: Path, name: str) -> None:
        """Uploads or copies a local file into the export."""

        def copy(system: Any, path: str) -> None:
            if self.folder:
                with open(file, "rb") as original, atomic_write(self.folder / name) as written:
                    shutil.copyfileobj(original, written)
            else:
                system.put_file(str(file), path)

        try:
            self._with_retries("written", name, copy)
        except FileNotFoundError as error:
            raise ExportError(f"{self.url} cannot be written ({error}). Create its bucket or folder first.") from error

    def remove(self, name: str) -> None:
        self._with_retries("removed", name, lambda system, path: system.rm_file(path))

"""The folders and files below the root of an `image_folder`, on disk or in a zip."""

import functools
import os
import struct
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lightning_lazydata.errors import LazyDataError, SourceError, UnreadableError
from lightning_lazydata.sources.base import MISREAD, REDECODED, stamps_in_folder
from lightning_lazydata.sources.decoding.formats import image_bytes
from lightning_lazydata.sources.folders.base import FileOptions
from lightning_lazydata.sources.folders.paths import normalize_path
from lightning_lazydata.sources.folders.walk import MOST_DEPTH, SYSTEM_FOLDERS, by_folder, entries, holds_images
from lightning_lazydata.splits.names import SPLIT_FOLDERS

_UTF8_NAME, _UNICODE_PATH = 0x800, 0x7075
_Members = dict[str, zipfile.ZipInfo]


def is_zip(root: Path) -> bool:
    return root.suffix.lower() == ".zip" and root.is_file()


class DiskTree:
    """The files with these extensions below a folder. A `prefix` is a path from that folder, with a final `/`."""

    def __init__(self, root: Path, extensions: tuple[str, ...]) -> None:
        self.root, self.extensions = root, extensions

    def contents(self, prefix: str) -> tuple[int, list[str]]:
        """How many images lie directly in a folder, and its subfolders that hold any."""
        here = (self.root / prefix).resolve()
        files, folders = entries(os.path.join(self.root, prefix), self.extensions)
        # A link back up the tree would make a class of every image.
        inside = (entry for entry in folders if not (entry.is_symlink() and here.is_relative_to(Path(entry).resolve())))
        return len(files), [entry.name for entry in inside if holds_images(entry.path, self.extensions)]

    def first_fork(self, prefix: str) -> tuple[str, list[str]]:
        """The first folder from this one down that holds more than a single folder, and its subfolders."""
        loose, below = self.contents(prefix)
        return self.first_fork(f"{prefix}{below[0]}/") if len(below) == 1 and not loose else (prefix, below)

    def files(self, prefix: str) -> Iterator[tuple[list[str], list[int]]]:
        """For the folder and each one below it, the keys and the stamps of its images."""
        for at, files in by_folder(os.path.join(self.root, prefix), prefix, self.extensions, self.root):
            names = [entry.name for entry in files]
            yield [at + name for name in names], stamps_in_folder(os.path.join(self.root, at), names)


class ZipTree(DiskTree):
    """A `DiskTree` of a zip's members. Its keys and their order are those of the unpacked folder."""

    def __init__(self, root: Path, extensions: tuple[str, ...]) -> None:
        super().__init__(root, extensions)
        self._members = _members(root, extensions)[1]
        self._files: dict[str, list[str]] = defaultdict(list)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for key in sorted(self._members):
            prefix = ""
            for name in key.split("/")[:-1]:
                self._folders[prefix].add(name)
                prefix += f"{name}/"
            self._files[prefix].append(key)

    def contents(self, prefix: str) -> tuple[int, list[str]]:
        return len(self._files[prefix]), sorted(self._folders[prefix])

    def files(self, prefix: str) -> Iterator[tuple[list[str], list[int]]]:
        yield self._files[prefix], [_stamp(self._members[key]) for key in self._files[prefix]]
        for name in sorted(self._folders[prefix]):
            yield from self.files(f"{prefix}{name}/")


def _stamp(member: zipfile.ZipInfo) -> int:
    return ((member.file_size % 2**31 + 1) << 32 | member.CRC) ^ REDECODED * member.filename.lower().endswith(MISREAD)


def read_member(root: Path, key: str, files: FileOptions) -> bytes:
    """As `FileOptions.read`, for a file in a zip."""
    archive, members = _members(root, next(own for own in files.listings if key.lower().endswith(own)))
    try:
        if files.loader:
            with tempfile.TemporaryDirectory() as folder:
                return files.read(Path(folder), archive.extract(members[key], folder))
        with archive.open(members[key]) as file:
            return image_bytes(file, members[key].file_size, key)
    except (LazyDataError, MemoryError, ImportError):
        raise
    # Each decompressor has errors of its own.
    except Exception as error:
        raise UnreadableError(f"cannot be unpacked from {root.name} ({error})") from error


def _members(root: Path, extensions: tuple[str, ...]) -> tuple[zipfile.ZipFile, _Members]:
    status = root.stat()
    # Forked workers that shared a descriptor would move each other's offset.
    return _opened(root, extensions, os.getpid(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=4)
def _opened(root: Path, extensions: tuple[str, ...], *state: int) -> tuple[zipfile.ZipFile, _Members]:
    """The open zip, and its files with these extensions by their keys."""
    try:
        archive = zipfile.ZipFile(root)
    except (zipfile.BadZipFile, OSError) as error:
        raise SourceError(f"{root} is not a whole zip ({error}). Fetch or pack it again.") from error
    members: _Members = {}
    for member in archive.infolist():
        name = _name_of(member)
        # As unzip does, this takes off a start that leads out of the folder, as `zip -r a.zip ../photos` leaves.
        parts = normalize_path(f"/{name}").lstrip("/").split("/")
        if len(parts) > MOST_DEPTH:
            raise SourceError(f"{root}: {name[:200]} is over the limit of {MOST_DEPTH} nested folders. Pack it again.")
        hidden = any(part.startswith(".") or part.lower() in SYSTEM_FOLDERS for part in parts)
        wanted = not hidden and name.lower().endswith(extensions)
        if wanted and members.setdefault("/".join(parts), member).CRC != member.CRC:
            raise SourceError(f"{root} has two different files named {name}. Pack it again, with one.")
    return archive, _below_top(members)


def _name_of(member: zipfile.ZipInfo) -> str:
    """A member's name. Python reads the Unicode path field only from 3.12 on, so this starts from the stored name."""
    raw, fields = member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437"), member.extra
    while len(fields) >= 4:
        kind, size = struct.unpack_from("<HH", fields)
        # Its checksum of the stored name fails if a tool that does not know the field has renamed the file.
        if kind == _UNICODE_PATH and size > 5 and fields[5:9] == zlib.crc32(raw).to_bytes(4, "little"):
            return fields[9 : 4 + size].decode(errors="replace")
        fields = fields[4 + size :]
    # macOS and Linux write names in UTF-8 without saying so.
    return member.orig_filename if "\ufffd" in (text := raw.decode(errors="replace")) else text


def _below_top(members: _Members) -> _Members:
    """The members without the folder that was zipped, if a single one holds all the classes or splits."""
    tops = {"".join(key.partition("/")[:2]) for key in members}
    if len(tops) != 1 or not (top := tops.pop()).endswith("/") or top[:-1].lower() in SPLIT_FOLDERS:
        return members
    return _below_top({key.removeprefix(top): member for key, member in members.items()})

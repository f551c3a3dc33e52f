"""What this package wrote in a cache folder, told by its names. Anything else, and any link, is somebody else's."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata.arrayfile import PARTIAL, load_bundle, read_json
from lightning_lazydata.cache.store import FORMAT
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.fetch import FETCHED, NOTE, WRITTEN
from lightning_lazydata.sources.walk import STORE
from lightning_lazydata.storage.parse import STORAGES

_HASH, _UUID = "[0-9a-f]{16}", "[0-9a-f]{32}"
_SHARD = rf"{_HASH}-\d+-{_HASH}"
_MEMBER = r"\d{6,}\.\w+\.\w+"
_INDEX, MEMO = rf"{_UUID}\.index", rf"{_HASH}\.(json|stamps)"


def entries(folder: Path, pattern: str, *, folders: bool | None = False) -> list[Path]:
    """The files, the folders, or with None both, whose whole names match. No link is followed or listed."""
    if folder.is_symlink():
        return []
    try:
        with os.scandir(folder) as found:
            named = [entry for entry in found if re.fullmatch(pattern, entry.name) and not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(Path(entry) for entry in named if folders in (None, entry.is_dir()))


def _statuses(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        # A build may be renaming it.
        with contextlib.suppress(FileNotFoundError):
            yield path.lstat()


def size(files: Iterable[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def last_changed(paths: Iterable[Path]) -> float:
    return max((status.st_mtime for status in _statuses(paths)), default=0.0)


@contextlib.contextmanager
def unused(files: Iterable[Path]) -> Iterator[bool]:
    """Whether no run holds any of the files. If none does, a run that starts now waits until this is left."""
    with contextlib.ExitStack() as stack:
        try:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    _lock(file, stack)
        except OSError:
            # Also where the file system has no locks, since then there is no telling.
            free = False
            stack.close()
        else:
            free = True
        yield free


def _lock(file: Path, stack: contextlib.ExitStack) -> None:
    if sys.platform == "win32":
        # Refused while the file is open.
        os.rename(file, file)
    else:
        import fcntl

        # NFS gives an exclusive lock only on a file that is open for writing.
        descriptor = os.open(file, os.O_RDWR if os.access(file, os.W_OK) else os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@dataclass(frozen=True)
class Note:
    """Says which index a source had when it was last prepared."""

    file: Path
    place: str
    index: Path

    def is_of(self, place: str | None) -> bool:
        """A folder also stands for the sources inside it, and None for all."""
        return place in (None, self.place) or any(Path(p).is_relative_to(place or "") for p in self.place.split(" + "))


def _manifests(cache_dir: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for folder in entries(cache_dir, STORE, folders=True):
        manifest = next(map(read_json, entries(folder, r"manifest\.json")), None)
        if isinstance(manifest, dict) and isinstance(manifest.get("format"), int):
            yield folder, manifest


def of_later_releases(cache_dir: Path) -> list[Path]:
    return [folder for folder, manifest in _manifests(cache_dir) if manifest["format"] > FORMAT]


@dataclass(frozen=True)
class Stored:
    """A store, as its files stand."""

    folder: Path
    recipe: dict[str, Any]
    suffix: str

    @classmethod
    def all_in(cls, cache_dir: Path) -> Iterator["Stored"]:
        """A later release's stores are passed over: their files may have other names."""
        for folder, manifest in _manifests(cache_dir):
            if 1 <= manifest["format"] <= FORMAT and {"recipe", "suffix"} <= manifest.keys():
                yield cls(folder, manifest["recipe"], manifest["suffix"])

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"

    def indexes(self) -> list[Path]:
        return entries(self.folder / "indexes", _INDEX)

    def notes(self) -> list[Note]:
        read = ((file, read_json(file)) for file in entries(self.folder / "sources", rf"{_HASH}\.json"))
        return [
            Note(file, note["place"], self.folder / "indexes" / note["index"])
            for file, note in read
            if isinstance(note, dict) and {"place", "index"} <= note.keys()
        ]

    def locks(self) -> list[Path]:
        """The files that a run holds while it opens the store, reads it or builds it."""
        return [self.manifest, *self.indexes(), *entries(self.folder / "work", rf"{_HASH}\.lock")]

    def last_used(self) -> float:
        return last_changed([self.manifest, *self.indexes(), *self._tables()])

    def _tables(self) -> list[Path]:
        return entries(self.folder / "shards", _SHARD + re.escape(shards.TABLE))

    def shard_data(self) -> dict[str, Path | None]:
        """Each shard's file or folder, by its name; None if it has only its table."""
        data: dict[str, Path | None] = {table.name.removesuffix(shards.TABLE): None for table in self._tables()}
        for path in entries(self.folder / "shards", _SHARD + re.escape(self.suffix), folders=None):
            data[path.name.removesuffix(self.suffix)] = path
        return data

    def table(self, name: str) -> Path:
        return self.folder / "shards" / f"{name}{shards.TABLE}"

    def shard_files(self, name: str, data: Path | None) -> list[Path]:
        """The table is first: once it is gone, so is the shard."""
        table = [path for path in (self.table(name),) if path.is_file() and not path.is_symlink()]
        if data is None or not data.is_dir():
            return table + ([data] if data else [])
        own_storage = self.recipe["storage"]["name"] not in STORAGES
        return table + entries(data, ".*" if own_storage and shards.is_whole(data, name) else _MEMBER)

    def leftovers(self) -> list[Path]:
        """What writers left half done."""
        files = [f for part in ("", "shards", "indexes", "sources") for f in entries(self.folder / part, PARTIAL)]
        for job in entries(self.folder / "work", _HASH, folders=True):
            for draft in entries(job, f"{_UUID}.*", folders=None):
                files += entries(draft, _MEMBER) if draft.is_dir() else [draft]
        return files

    def files(self) -> list[Path]:
        """The manifest is last, so that a store whose removal was cut short is still known as one."""
        return [
            *(note.file for note in self.notes()),
            *(file for name, data in self.shard_data().items() for file in self.shard_files(name, data)),
            *entries(self.folder / "shards", rf"{_HASH}\.unreadable\.json"),
            *self.leftovers(),
            *reversed(self.locks()),
        ]

    def folders(self) -> list[Path]:
        """Innermost first."""
        jobs = entries(self.folder / "work", _HASH, folders=True)
        return [
            *(draft for job in jobs for draft in entries(job, f"{_UUID}.*", folders=True)),
            *jobs,
            *(data for data in self.shard_data().values() if data and data.is_dir()),
            *entries(self.folder, "shards|indexes|sources|work", folders=True),
            self.folder,
        ]

    def dead(self, current: Iterable[Note]) -> list[Path]:
        """What none of these sources needs.

        A shard that no index names is not dead: it is from a build that was stopped, and that will go on from it.
        """
        live = {note.index for note in current}
        named = {index: _shards_of(index) for index in self.indexes()}
        needed = {name for index in live for name in named.get(index, ())}
        unwanted = {name for names in named.values() for name in names} - needed
        data = self.shard_data()
        return [
            *(file for name in sorted(unwanted & data.keys()) for file in self.shard_files(name, data[name])),
            *(index for index in named if index not in live),
            *self.leftovers(),
        ]

    def is_superseded(self) -> bool:
        """Whether its recipe has a later generation, which is the only one that runs look at."""
        recipe, _, generation = self.folder.name.partition("-")
        others = entries(self.folder.parent, rf"{recipe}-\d+", folders=True)
        return any(int(other.name.partition("-")[2]) > int(generation) for other in others)


def side_files(cache_dir: Path, place: str | None) -> Iterator[tuple[Path, str]]:
    """What is kept beside the stores, each with what it is. Only some say which source they are of."""
    for file in entries(cache_dir / "sources", rf"{_HASH}-{_HASH}\.kept"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            subject = load_bundle(file)[0]["subject"]
            if place is None or re.search(rf"{re.escape(place)}($|[ /\\])", subject):
                yield file, subject
    for folder in entries(cache_dir / "sources", _HASH + re.escape(FETCHED), folders=True):
        for file in entries(folder, re.escape(NOTE)):
            if isinstance(note := read_json(file), dict) and place in (None, note.get("place")):
                yield file, f"what was fetched of the export {note.get('place')}"
    if place is None:
        for inner, pattern, what in (
            ("indexes", _INDEX, "the index of data with no storage"),
            ("sources", rf"{_HASH}\.listing", "the listing of a source"),
            ("sources", rf"{_HASH}-{_HASH}\.unpacked", "an unpacked copy of a compressed source"),
        ):
            yield from ((file, what) for file in entries(cache_dir / inner, pattern))


def with_companions(side_file: Path) -> tuple[list[Path], list[Path]]:
    """The files and the folders that stand and fall with a side file. It is the last."""
    if side_file.name != NOTE:
        return [side_file], []
    return [*entries(side_file.parent, WRITTEN), side_file], [side_file.parent]


def _shards_of(index: Path) -> list[str]:
    try:
        return list(load_bundle(index)[0]["shards"])
    except (OSError, ValueError, KeyError):
        return []

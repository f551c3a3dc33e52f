"""`lazydata cache verify`: checks every file that this package has written in a cache folder."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tqdm.auto import tqdm

from lightning_lazydata.cache.inventory import (
    StoreFiles,
    list_matching,
    parts_of_side_file,
    remove_files,
    side_files,
    store_folders,
    total_size,
)
from lightning_lazydata.cache.manifest import later_format, read_manifest
from lightning_lazydata.cache.store import read_list
from lightning_lazydata.errors import byte_size, counted
from lightning_lazydata.files import cache_paths
from lightning_lazydata.files.arrayfile import check_bundle, load_bundle
from lightning_lazydata.files.atomic import read_json
from lightning_lazydata.files.cache_paths import CachePaths, FetchedPaths
from lightning_lazydata.files.derived import check_unpacked
from lightning_lazydata.files.in_use import lock_if_unused
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards import format as shards
from lightning_lazydata.shards.manifest import NAME, checksum_in
from lightning_lazydata.tools.cache.admin import skipped_stores, stores_of

_FAILS = "it fails its checksum"

#: Lists the files that a run holds, at the moment when they are to be locked.
_Locks = Callable[[], Iterable[Path]]


@dataclass
class VerifyReport:
    """The report of `lazydata cache verify`."""

    folder: Path
    shards: int = 0
    #: The size of those shards.
    bytes: int = 0
    other_files: int = 0
    #: What is wrong with each damaged file, by its path.
    damaged: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    #: The reason for each file or folder that was left out, by its path.
    not_checked: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return len(self.removed) < len(self.damaged)

    def __str__(self) -> str:
        lines = [f"{path}: {fault}{' (removed)' * (path in self.removed)}" for path, fault in self.damaged.items()]
        lines += [f"{path}: not checked, as {why}" for path, why in self.not_checked.items()]
        checked = (
            f"Checked {counted(self.shards, 'shard')}, {byte_size(self.bytes)}, and "
            f"{counted(self.other_files, 'other file')} in {self.folder}"
        )
        if self.failed:
            advice = " While no run uses them, `lazydata cache verify --repair` removes them, to be rebuilt."
        else:
            advice = " The next run rebuilds them." * bool(self.damaged)
        return "\n".join([*lines, f"{checked}: {len(self.damaged) or 'none'} damaged.{advice}"])


def verify(folder: Path, place: str | None, repair: bool) -> VerifyReport:
    """Checks every file, or with `place` those of one source. `repair` removes the damaged ones that are not in use."""
    report, root = VerifyReport(folder, not_checked=skipped_stores(folder)), folder.resolve()

    def damaged(path: Path, fault: str, files: list[Path], locks: _Locks) -> None:
        report.damaged[str(path)] = fault
        with lock_if_unused(locks()) if repair else contextlib.nullcontext(False) as free:
            if free:
                remove_files(files, [path] if path.is_dir() else [])
                report.removed.append(str(path))

    def check(file: Path, checker: Callable[[Path], object], locks: _Locks) -> None:
        try:
            if checker(file) is False:
                report.not_checked[str(file)] = "it is from a release that wrote no checksum"
                return
        except FileNotFoundError:
            # A run has replaced it.
            return
        except (OSError, ValueError) as error:
            parts = parts_of_side_file(file)[0] if file.suffix == cache_paths.UNPACKED else [file]
            damaged(file, _unreadable(error) if isinstance(error, OSError) else _FAILS, parts, locks)
        report.other_files += 1

    # A store whose manifest is damaged is not among `stores_of`, and may be any source's.
    stores = list(stores_of(folder, place))
    for paths in store_folders(root):
        if not (later_format(paths) or read_manifest(paths)):
            report.not_checked[str(paths.folder)] = "its manifest is damaged"
            damaged(paths.manifest, _FAILS, [paths.manifest], StoreFiles(paths, {}, "").locks)
    for store in stores:
        locks = store.locks
        if store.paths.shards.is_symlink():
            report.not_checked[str(store.paths.shards)] = "it is a link"
        # A shard that has no table yet is being committed, or was never finished.
        held = {name: data for name, data in store.shard_data().items() if store.table(name).exists()}
        for name, data in tqdm(held.items(), store.name, unit="shard", delay=0.5, leave=False, disable=None):
            files = store.shard_files(name, data)
            report.shards, report.bytes = report.shards + 1, report.bytes + total_size(files)
            if fault := _shard_fault(name, data, store.table(name)):
                damaged(data or store.table(name), fault, files, locks)
        report.other_files += 1
        for file in store.indexes():
            check(file, Index.check_file, locks)
        for file in list_matching(store.paths.notes, cache_paths.NOTE_NAME):
            check(file, _check_json, locks)
        for file in list_matching(store.paths.shards, cache_paths.LIST_NAME):
            check(file, functools.partial(_check_json, read=read_list), locks)
    for file, lock in _files_outside_stores(root, place):
        check(file, _check_fetched if NAME.match(file.name) else _CHECKERS[file.suffix], [lock].copy)
    return report


def _files_outside_stores(root: Path, place: str | None) -> Iterator[tuple[Path, Path]]:
    """Each file, with the one that a run holds while it uses it."""
    paths = CachePaths(root)
    for file in list_matching(paths.derived, cache_paths.DIGESTS_NAME):
        if place is None or file.stem == paths.digests(place).stem:
            yield file, file
    for file, _ in list(side_files(root, place)):
        if file == FetchedPaths(file.parent).note:
            yield from ((part, file) for part in list_matching(file.parent, f"{NAME.pattern}|{cache_paths.INDEX_NAME}"))
        yield file, file


def _check_json(file: Path, read: Callable[[Path], object] = read_json) -> None:
    if not read(file) and file.exists():
        raise ValueError(file)


def _check_bundle(file: Path) -> bool:
    load_bundle(file, check=False)
    return check_bundle(file)


def _check_fetched(file: Path) -> None:
    if shards.checksum(file) != checksum_in(file.name):
        raise ValueError(file)


# By suffix. Each raises ValueError for a damaged file, and returns False for one that it cannot check.
_CHECKERS: dict[str, Callable[[Path], object]] = {
    **dict.fromkeys((cache_paths.KEPT, cache_paths.LISTING, ".stamps"), _check_bundle),
    cache_paths.UNPACKED: check_unpacked,
    ".index": Index.check_file,
    ".json": _check_json,
}


def _shard_fault(name: str, data: Path | None, table_file: Path) -> str | None:
    """What is wrong with a shard, or None."""
    if data is None:
        return "its shard is missing"
    try:
        if not shards.is_whole(data, name):
            return "it has the wrong size"
        if not shards.is_intact(data, name):
            return _FAILS
        if shards.load_table(table_file, name) is None:
            return "its table is damaged"
    except OSError as error:
        return _unreadable(error)
    return None


def _unreadable(error: OSError) -> str:
    return f"it cannot be read ({error.strerror})"

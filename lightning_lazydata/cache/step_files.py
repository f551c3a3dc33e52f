"""Makes the files that a step opens part of the identity of the records that it made with them.

Such a record is filed under a digest of the sample's content and of those files' content. The store lists the files
of each sample, so a later run can check them without running the step. After an edit, only the samples that used the
file are missing, and restoring the file finds their old records again.
"""

import json
import secrets
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from lightning_lazydata.cache import opened_files
from lightning_lazydata.cache.opened_files import Versions
from lightning_lazydata.cache.store import ABSENT, Store
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.cache_paths import OPENED, CachePaths
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.shards.format import DIGEST

#: Among a sample's files, this stands for the kept files of its task, which may be as many as there are samples.
_KEPT = ""


@dataclass
class TaskFiles:
    """The files that the steps used in one task of a build."""

    #: Those that they had read and kept by its end.
    kept: Versions = field(default_factory=dict)
    #: The files of each sample that has any, by its digest in hex.
    samples: dict[str, Versions] = field(default_factory=dict)
    #: The version of `_KEPT`, which tells this task's records from those that were made with other kept files.
    number: int = field(default_factory=lambda: secrets.randbits(63))

    def add(self, content: bytes, opened: Versions, kept: Versions) -> None:
        """Notes the files that were opened for a sample. `kept` has all that the steps now keep in this process."""
        self.kept |= {path: kept[path] for path in opened if path in kept and path not in self.kept}
        if files := opened | ({_KEPT: self.number} if self.kept else {}):
            self.samples[_name(content)] = files

    def record_digest(self, content: bytes) -> bytes:
        """What the record of the sample with this digest is filed under."""
        if not (files := self.samples.get(_name(content))):
            return content
        return xxhash.xxh3_128_digest(json.dumps([_name(content), sorted(files.items())]).encode())


def _name(content: bytes) -> str:
    # NumPy drops the closing zeros of a digest.
    return content.rstrip(b"\0").hex()


class StepFiles:
    """Knows, for one sync, which files the steps opened for each sample. Samples are given by their digests."""

    def __init__(self) -> None:
        #: The files behind each sample's record.
        self.used: dict[bytes, Mapping[str, int]] = {}
        #: The changed files of samples whose records are out of date.
        self.outdated: dict[bytes, list[str]] = {}
        #: The tasks of this sync. Their records hold even if a file has changed again since.
        self._built: set[int] = set()

    def commit(self, store: Store, task: TaskFiles) -> None:
        """Lists in the store the files that a task's samples were just built with."""
        if task.samples:
            self._built.add(task.number)
            store.commit_list({"format": 1, "task": vars(task)}, OPENED)

    def record_digests(self, store: Store, digests: Array) -> Array:
        """The digest of each sample's record, with the files as they are now."""
        self.used, self.outdated = {}, {}
        if not (tasks := [TaskFiles(**one["task"]) for one in store.lists(OPENED) if "task" in one]):
            return digests
        wanted = {_name(content): content for content in digests.tolist()}
        tasks = [task for task in tasks if not wanted.keys().isdisjoint(task.samples)]
        listed = (files for task in tasks for files in (task.kept, *task.samples.values()))
        now = _versions(store, {path for files in listed for path in files} - {_KEPT})

        def changed(task: TaskFiles, files: Versions) -> list[str]:
            return [] if task.number in self._built else [path for path in files if path and files[path] != now[path]]

        current: list[tuple[bytes, TaskFiles]] = []
        for task in tasks:
            changed_kept = changed(task, task.kept)[:3]
            for name in task.samples.keys() & wanted.keys():
                if paths := changed(task, task.samples[name]) or (changed_kept * (_KEPT in task.samples[name])):
                    self.outdated[wanted[name]] = paths
                else:
                    current.append((wanted[name], task))
        # A list may outlast its shard, which cleaning has removed.
        filed, found = np.array([task.record_digest(content) for content, task in current], DIGEST), {}
        for at in np.flatnonzero(store.locate(filed).shard != ABSENT) if current else ():
            content, task = current[at]
            found[content], self.used[content] = filed[at], ChainMap(task.samples[_name(content)], task.kept)
        return np.array([found.get(content, content) for content in digests.tolist()], DIGEST)


def _versions(store: Store, paths: Iterable[str]) -> Versions:
    """The versions of these files. Their hashes are kept for the next run, which then reads only what has changed."""
    derived, subject = DerivedFiles(CachePaths(store.cache_dir).derived), f"the files that {store.folder.name} opens"
    known, before = opened_files.known_hashes, {}
    if saved := derived.load_listing(subject, None):
        known |= (before := dict(saved["hashes"].tolist()))
    versions = {path: opened_files.content_version(path) for path in paths}
    hashes = {stamp: known[stamp] for stamp in map(opened_files.stamp_version, versions) if stamp and stamp in known}
    if not hashes.items() <= before.items():
        derived.save_listing(subject, None, {"hashes": np.array(list(hashes.items()), np.uint64)})
    return versions

"""Makes the files that a step opens part of the identity of the records that it made with them.

Such a record is filed under a digest of the sample's content and of those files' content. The store lists the paths
for each sample, so a later run can work that digest out again without running the step. After an edit, only the samples
that used the file are missing, and restoring the file finds their old records again.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import xxhash

from lightning_lazydata.cache import opened_files
from lightning_lazydata.cache.opened_files import Versions
from lightning_lazydata.cache.store import ABSENT, Store
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.cache_paths import OPENED, CachePaths
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.shards.format import DIGEST

_Paths = tuple[str, ...]


def record_digest(content: bytes, files: Versions) -> bytes:
    """What a record is filed under, given its sample's digest and the files that the steps opened."""
    if not files:
        return content
    return xxhash.xxh3_128_digest(content.rstrip(b"\0") + json.dumps(sorted(files.items())).encode())


class StepFiles:
    """Knows, for one sync, which files the steps opened for each sample. Samples are given by their digests."""

    def __init__(self) -> None:
        #: The files behind each sample's record, with the versions that it was made from.
        self.used: dict[bytes, Versions] = {}
        #: The files of samples whose records are out of date.
        self.outdated: dict[bytes, _Paths] = {}
        #: What this sync has built. It holds even if a file has changed again since.
        self._built: dict[bytes, Versions] = {}

    def commit(self, store: Store, built: Mapping[bytes, Versions]) -> None:
        """Lists in the store the files that these samples were just built with."""
        groups: dict[_Paths, list[str]] = defaultdict(list)
        for content, files in built.items():
            self._built[content.rstrip(b"\0")] = files
            groups[tuple(sorted(files))].append(content.hex())
        if groups:
            store.commit_list({"format": 1, "groups": list(groups.items())}, OPENED)

    def record_digests(self, store: Store, digests: Array) -> Array:
        """The digest of each sample's record, with the files as they are now."""
        listed = {
            (bytes.fromhex(content).rstrip(b"\0"), tuple(paths))
            for one in store.lists(OPENED)
            for paths, contents in one.get("groups", ())
            for content in contents
        }
        self.used, self.outdated = {}, {}
        if not listed:
            return digests
        wanted = set(digests.tolist()) - self._built.keys()
        candidates = sorted((content, paths) for content, paths in listed if content in wanted)
        now = _versions(store, {path for _, paths in candidates for path in paths})
        versions = functools.cache(lambda paths: {path: now[path] for path in paths})
        filed = np.array([record_digest(content, versions(paths)) for content, paths in candidates], DIGEST)
        for (content, paths), shard in zip(candidates, store.locate(filed).shard if candidates else (), strict=True):
            if shard == ABSENT:
                self.outdated[content] = paths
            else:
                self.used[content] = versions(paths)
        self.used |= self._built
        return np.array([record_digest(content, self.used.get(content, {})) for content in digests.tolist()], DIGEST)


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

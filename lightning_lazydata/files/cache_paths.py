"""The name of every folder and file under `cache_dir`. docs/formats.md draws the layout.

Writers take their paths from here. The cleaner takes the patterns, and touches nothing that does not match one.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from lightning_lazydata import config
from lightning_lazydata.files.atomic import hash_text

#: Suffixes of the derived files of sources.
KEPT, LISTING, UNPACKED, LOCK = ".kept", ".listing", ".unpacked", ".lock"
#: The suffix of the file beside an unpacked copy that holds its checksum.
CHECKSUM = ".checksum"
#: The suffix of the folder, among the derived files, that holds what was fetched of an export.
FETCHED = ".export"
#: The suffix of a file there that is still being fetched.
FETCHING = ".partial"
#: The suffix of the temporary folder of an export that is being written.
EXPORTING = ".exporting"
#: The suffix of a list of undecodable samples, among a store's shards.
UNREADABLE = ".unreadable.json"
#: The suffix of a list there of the files that steps opened for samples.
OPENED = ".opened.json"

# Patterns of whole names.
_HASH, _UUID = "[0-9a-f]{16}", "[0-9a-f]{32}"
STORE_NAME = rf"{_HASH}-\d+"
#: Without the suffix of its data or its table.
SHARD_NAME = rf"{_HASH}-\d+-{_HASH}"
#: A file in a shard that is a folder.
MEMBER_NAME = r"\d{6,}\.\w+\.\w+"
LIST_NAME = f"{_HASH}({re.escape(UNREADABLE)}|{re.escape(OPENED)})"
INDEX_NAME = rf"{_UUID}\.index"
NOTE_NAME = rf"{_HASH}\.json"
JOB_NAME = _HASH
JOB_LOCK_NAME = _HASH + re.escape(LOCK)
DRAFT_NAME = f"{_UUID}.*"
#: A source's digests, or the recipe that it last used.
DIGESTS_NAME = rf"{_HASH}\.(json|stamps)"
KEPT_NAME = f"{_HASH}-{_HASH}{re.escape(KEPT)}"
LISTING_NAME = _HASH + re.escape(LISTING)
UNPACKED_NAME = f"{_HASH}-{_HASH}{re.escape(UNPACKED)}"
FETCHED_NAME = _HASH + re.escape(FETCHED)
#: Every file in such a folder but its note.
FETCHED_FILE_NAME = rf"{_HASH}-\d+\.[\w.]+|{INDEX_NAME}|([0-9a-f]{{2}}|room)\.lock|used"


def cache_folder(given: Any) -> Path:
    """The `cache_dir` argument as an absolute path, or its default."""
    default = os.environ.get("LAZYDATA_CACHE") or platformdirs.user_cache_dir("lightning-lazydata", appauthor=False)
    return config.absolute(default if given is None else given, "data.cache_dir")


@dataclass(frozen=True)
class CachePaths:
    """The paths in `cache_dir` itself."""

    folder: Path

    @property
    def indexes(self) -> Path:
        """The folder of large indexes of data that has no store."""
        return self.folder / "indexes"

    @property
    def derived(self) -> Path:
        """The folder of what can be worked out again from each source."""
        return self.folder / "sources"

    def digests(self, place: str) -> Path:
        """The stamps and digests of the source at this place."""
        return self.derived / f"{hash_text(place)}.stamps"

    def last_recipe(self, place: str) -> Path:
        return self.digests(place).with_suffix(".json")

    def store(self, recipe_hash: str, generation: int) -> "StorePaths":
        return StorePaths(self.folder / f"{recipe_hash}-{generation}")

    def generations(self, recipe_hash: str) -> list[int]:
        """Those that the recipe has a store of, the latest first."""
        found = (path for path in self.folder.glob(f"{recipe_hash}-*") if re.fullmatch(STORE_NAME, path.name))
        return sorted((StorePaths(path).generation for path in found), reverse=True)


@dataclass(frozen=True)
class StorePaths:
    """The paths in a store, which is the folder of one recipe."""

    folder: Path

    @property
    def recipe_hash(self) -> str:
        return self.folder.name.partition("-")[0]

    @property
    def generation(self) -> int:
        return int(self.folder.name.partition("-")[2])

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"

    @property
    def shards(self) -> Path:
        return self.folder / "shards"

    @property
    def indexes(self) -> Path:
        return self.folder / "indexes"

    @property
    def notes(self) -> Path:
        """The folder of the files that name each source's current index."""
        return self.folder / "sources"

    @property
    def work(self) -> Path:
        """The folder of running builds: for each job, a lock and a folder of drafts."""
        return self.folder / "work"

    def shard(self, name: str, suffix: str) -> Path:
        """A shard's data or its table, by the suffix."""
        return self.shards / f"{name}{suffix}"

    def note(self, source_hash: str) -> Path:
        return self.notes / f"{source_hash}.json"

    def job_lock(self, job: str) -> Path:
        return self.work / f"{job}{LOCK}"

    @property
    def sync_lock(self) -> Path:
        """Held by every run that is syncing the store. Unlike the manifest, it is never replaced."""
        return self.job_lock("f" * 16)


@dataclass(frozen=True)
class FetchedPaths:
    """The locks and notes in a folder of local copies of shards. The copies keep their original names."""

    folder: Path

    @property
    def note(self) -> Path:
        """Says which export this is. A run holds it while it uses the folder."""
        return self.folder / "place.json"

    @property
    def bytes_used(self) -> Path:
        return self.folder / "used"

    @property
    def eviction_lock(self) -> Path:
        return self.folder / f"room{LOCK}"

    def fetch_lock(self, name: str) -> Path:
        # Files share 256 locks, since a lock's file can never be removed safely.
        return self.folder / f"{name[:2]}{LOCK}"

    def checked(self, name: str, stamp: str) -> Path:
        """An empty file, which says that a shard's file passed its checksum when it had this stamp."""
        return self.folder / f"{name}.{stamp}.checked"

"""Remembers the digest of each sample's content, so that unchanged files need not be read to find their records.

A digest is trusted while the sample's stamp, such as its file's size and times, is unchanged, and so are the stamps of
the other files that the user's code opened to read it. This is only a short cut: without it, files are read again.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.cache.opened_files import Versions, stamp_version
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, digest
from lightning_lazydata.files.arrayfile import load_bundle, save_bundle
from lightning_lazydata.files.atomic import hash_of, read_json, write_json
from lightning_lazydata.files.cache_paths import CachePaths
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.hashing import mix, nearest
from lightning_lazydata.index.index import Index
from lightning_lazydata.shards.format import DIGEST
from lightning_lazydata.sources.inputs import DEPTHS

_READERS, _ROWS_A_TASK = 4, 64
# A file that was opened for a sample: the sample's name, the number of the file's path, and the file's stamp then.
_OPENED = np.dtype([("name", "<u8"), ("path", "<i8"), ("stamp", "<u8")])
_EVERY_SAMPLE = 0


class DigestCache:
    """The stamps and digests of one source's samples as of its last sync, and the recipe that it last used."""

    def __init__(self, cache_dir: Path, preprocessor: Preprocessor, index: Index) -> None:
        self._place, self._keeps_pixels = preprocessor.source.place(), preprocessor.keeps_pixels
        paths = CachePaths(cache_dir)
        self._path, self._recipe_path = paths.digests(self._place), paths.last_recipe(self._place)
        self._names = mix(index.hashes, index.columns.get("_part", 0))
        self._own_stamps = stamps = index.columns.get("_stamp", np.zeros(len(index), np.uint64))
        # The source's options and code are mixed in, since others may read something else from the same file.
        describe = Fingerprinter()
        identity = describe(preprocessor.source.identity()) if stamps.any() else None
        #: Identifies the code that reads samples, if that may open other files than the stamps are of.
        self.code_to_watch = hash_of([identity, "watched"]) if describe.has_unknown_code else ""
        self.holders = describe.holders
        reading = int(self.code_to_watch or hash_of(identity), 16)
        self._stamps = np.where(stamps == 0, np.uint64(0), mix(stamps, reading))
        self._paths: dict[str, int] = {}
        self._opened = np.zeros(0, _OPENED)
        self._newly_opened: list[tuple[int, int, int]] = []
        #: Each sample's digest when it was last seen, or empty if its key is new.
        self.previous: Array = np.zeros(len(index), DIGEST)
        #: The hashes of each sample's inputs if it has been read for its digest, and else zeros.
        self.inputs = np.zeros((len(index), len(DEPTHS)), np.uint64)
        self._unchanged = np.zeros(len(index), bool)
        self._count = 0
        with contextlib.suppress(OSError, ValueError):
            meta, old = load_bundle(self._path)
            at = nearest(old["names"], self._names)
            known = old["names"][at] == self._names
            self.previous[known] = old["digests"][at[known]]
            self._unchanged = known & (old["stamps"][at] == self._stamps)
            self._count = len(old["names"])
            if meta.get("paths"):
                self._check_opened(meta["paths"], old["opened"])

    def _check_opened(self, paths: list[str], opened: Array) -> None:
        """Distrusts the digests of the samples for which a file was opened that has changed since."""
        now = np.array([stamp_version(path) for path in paths], np.uint64)[opened["path"]]
        is_changed = (now != opened["stamp"]) | (now == 0)
        changed = opened["name"][is_changed]
        self._unchanged &= ~np.isin(self._names, changed) & (_EVERY_SAMPLE not in changed)
        is_needed = np.isin(opened["name"], self._names[self._unchanged]) | (opened["name"] == _EVERY_SAMPLE)
        self._opened = opened[is_needed & ~is_changed]
        needed, self._opened["path"] = np.unique(self._opened["path"], return_inverse=True)
        self._paths = {paths[old]: new for new, old in enumerate(needed.tolist())}

    def note_opened(self, row: int | None, opened: Versions) -> None:
        """Notes the files that were opened to read this row. With None, every sample may depend on them."""
        for path, stamp in opened.items():
            if row is None or stamp != self._own_stamps[row]:
                name = _EVERY_SAMPLE if row is None else self._names[row]
                self._newly_opened.append((name, self._paths.setdefault(path, len(self._paths)), stamp))

    def digests(self) -> Array:
        """Each sample's digest if its stamp is unchanged, and otherwise an empty one."""
        return np.asarray(np.where(self._unchanged & (self._stamps != 0), self.previous, b""), DIGEST)

    def save(self, digests: Array) -> None:
        is_same = self._count == len(digests) and self._unchanged.all() and np.array_equal(digests, self.previous)
        opened = np.concatenate([self._opened, np.array(self._newly_opened, _OPENED)])
        if is_same and (not self._newly_opened or len(np.unique(opened)) == len(self._opened)):
            return
        order = np.argsort(self._names)
        arrays = {"names": self._names[order], "stamps": self._stamps[order], "digests": digests[order]}
        with contextlib.suppress(OSError):
            save_bundle(self._path, {"format": 1, "paths": list(self._paths)}, arrays | {"opened": np.unique(opened)})

    def last_recipe(self) -> Any:
        """The recipe of the source's last sync, to say what has changed. None if that is not known."""
        # A search for unreadable samples builds no cache, so it neither reads the recipe nor replaces it.
        return (read_json(self._recipe_path) or {}).get("recipe") if self._keeps_pixels else None

    def save_recipe(self, recipe: Any) -> None:
        if self._keeps_pixels and recipe != self.last_recipe():
            with contextlib.suppress(OSError):
                write_json(self._recipe_path, {"format": 1, "place": self._place, "recipe": recipe})

    def read(self, preprocessor: Preprocessor, index: Index, rows: Array) -> tuple[Array, dict[int, str]]:
        """Reads and hashes these samples. One that cannot be read gets an empty digest, and a reason under its row."""
        reasons: dict[int, str] = {}
        opened: dict[int, Versions] = {}

        def one(row: int) -> bytes:
            if isinstance(sample := preprocessor.read_or_error(index, row, opened), UnreadableError):
                reasons[row] = str(sample)
                return b""
            self.inputs[row] = preprocessor.hash_inputs(index.row(row), sample)
            return digest(sample)

        def several(first: int) -> Array:
            return np.array([one(row) for row in rows[first : first + _ROWS_A_TASK].tolist()], DIGEST)

        found = [np.zeros(0, DIGEST)]
        with ThreadPoolExecutor(_READERS) as threads, progress("checking", len(rows)) as advance:
            run = threads.map if preprocessor.source.thread_safe else map
            for part in run(several, range(0, len(rows), _ROWS_A_TASK)):
                found.append(part)
                advance(len(part))
        for row, files in opened.items():
            self.note_opened(row, files)
        return np.concatenate(found), reasons

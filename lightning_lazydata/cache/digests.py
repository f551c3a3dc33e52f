"""Remembers the digest of each sample's content, so that unchanged files need not be read to find their records.

A digest is trusted while the sample's stamp, such as its file's size and times, is unchanged. This is only a short cut:
without it, files are read again.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.cache.build.progress import progress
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

_READERS, _ROWS_A_TASK = 4, 64


class DigestCache:
    """The stamps and digests of one source's samples as of its last sync, and the recipe that it last used."""

    def __init__(self, cache_dir: Path, preprocessor: Preprocessor, index: Index) -> None:
        self._place, self._keeps_pixels = preprocessor.source.place(), preprocessor.keeps_pixels
        paths = CachePaths(cache_dir)
        self._path, self._recipe_path = paths.digests(self._place), paths.last_recipe(self._place)
        self._names = mix(index.hashes, index.columns.get("_part", 0))
        stamps = index.columns.get("_stamp", np.zeros(len(index), np.uint64))
        # The source's options and code are mixed in, since others may read something else from the same file.
        reading = int(hash_of(Fingerprinter()(preprocessor.source.identity())), 16) if stamps.any() else 0
        self._stamps = np.where(stamps == 0, np.uint64(0), mix(stamps, reading))
        #: Each sample's digest when it was last seen, or empty if its key is new.
        self.previous: Array = np.zeros(len(index), DIGEST)
        self._unchanged = np.zeros(len(index), bool)
        self._count = 0
        with contextlib.suppress(OSError, ValueError):
            old = load_bundle(self._path)[1]
            at = nearest(old["names"], self._names)
            known = old["names"][at] == self._names
            self.previous[known] = old["digests"][at[known]]
            self._unchanged = known & (old["stamps"][at] == self._stamps)
            self._count = len(old["names"])

    def digests(self) -> Array:
        """Each sample's digest if its stamp is unchanged, and otherwise an empty one."""
        return np.asarray(np.where(self._unchanged & (self._stamps != 0), self.previous, b""), DIGEST)

    def save(self, digests: Array) -> None:
        if self._count == len(digests) and self._unchanged.all() and np.array_equal(digests, self.previous):
            return
        order = np.argsort(self._names)
        arrays = {"names": self._names[order], "stamps": self._stamps[order], "digests": digests[order]}
        with contextlib.suppress(OSError):
            save_bundle(self._path, {"format": 1}, arrays)

    def last_recipe(self) -> Any:
        """The recipe of the source's last sync, to say what has changed. None if that is not known."""
        # A search for unreadable samples builds no cache, so it neither reads the recipe nor replaces it.
        return (read_json(self._recipe_path) or {}).get("recipe") if self._keeps_pixels else None

    def save_recipe(self, recipe: Any) -> None:
        if self._keeps_pixels and recipe != self.last_recipe():
            with contextlib.suppress(OSError):
                write_json(self._recipe_path, {"format": 1, "place": self._place, "recipe": recipe})


def read_digests(preprocessor: Preprocessor, index: Index, rows: Array) -> tuple[Array, dict[int, str]]:
    """Reads and hashes these samples. One that cannot be read gets an empty digest, and a reason under its row."""
    reasons: dict[int, str] = {}

    def one(row: int) -> bytes:
        try:
            return digest(preprocessor.read(index.row(row)))
        except UnreadableError as error:
            reasons[row] = str(error)
            return b""

    def several(first: int) -> Array:
        return np.array([one(row) for row in rows[first : first + _ROWS_A_TASK].tolist()], DIGEST)

    found = [np.zeros(0, DIGEST)]
    threads = ThreadPoolExecutor(_READERS)
    try:
        with progress("checking", len(rows)) as advance:
            run = threads.map if preprocessor.source.thread_safe else map
            for part in run(several, range(0, len(rows), _ROWS_A_TASK)):
                found.append(part)
                advance(len(part))
    finally:
        threads.shutdown(cancel_futures=True)
    return np.concatenate(found), reasons

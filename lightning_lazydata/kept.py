"""Arrays too large for memory, which are worked out in blocks, kept in the cache's folder, and mapped from there."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import filelock
import numpy as np
import xxhash

from lightning_lazydata.arrayfile import hold, load_bundle, save_bundle
from lightning_lazydata.errors import CacheError, LazyDataError
from lightning_lazydata.sample import Array, as_bytes

FORMAT = 1
SUFFIX = ".kept"

#: Adds rows to the array of this name. The first block sets its dtype and the shape of a row.
Append = Callable[[str, Array], None]


class Kept:
    """A mapped file: `meta` and `arrays`. It counts as in use while it lives, and is pickled as its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        hold(path, self)
        self.meta, self.arrays = load_bundle(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, (self.path,)

    @classmethod
    def of(cls, folder: Path, subject: str, version: object, fill: Callable[[Append], Mapping[str, Any]]) -> Self:
        """The file for this version (any JSON value) of the subject. If there is none, `fill` appends its arrays and
        returns its `meta`; other versions that no run is using are then removed.
        """
        path = folder / f"{_name(subject)}-{_name(version)}{SUFFIX}"
        with contextlib.suppress(OSError, ValueError):
            return cls(path)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / f"{_name(subject)}.lock"):
                with contextlib.suppress(OSError, ValueError):
                    return cls(path)
                with _spools(folder) as (append, arrays):
                    meta = {**fill(append), "format": FORMAT, "subject": subject}
                    save_bundle(path, meta, arrays())
                made = cls(path)
                for other in _versions(folder, subject):
                    _remove_unless_held(other)
                return made
        except LazyDataError:
            raise
        except OSError as error:
            raise CacheError(
                f"{folder} cannot take {subject} ({error}). Set data.cache_dir to a folder with room for it."
            ) from error

    @classmethod
    def latest(cls, folder: Path, subject: str) -> Self | None:
        """The version of the subject that was last used, of which a new one may reuse parts."""
        with contextlib.suppress(OSError, ValueError):
            return cls(max(_versions(folder, subject), key=os.path.getmtime))
        return None


def _name(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([FORMAT, value]).encode())


def _versions(folder: Path, subject: str) -> list[Path]:
    return list(folder.glob(f"{_name(subject)}-{'?' * 16}{SUFFIX}"))


def _remove_unless_held(path: Path) -> None:
    # Windows refuses by itself to remove a file that is open.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


@contextlib.contextmanager
def _spools(folder: Path) -> Iterator[tuple[Append, Callable[[], dict[str, Array]]]]:
    """Each array grows in a nameless file, which a killed process does not leave behind."""
    spools: dict[str, tuple[IO[bytes], Array]] = {}
    counts: dict[str, int] = {}
    with contextlib.ExitStack() as stack:

        def append(name: str, block: Array) -> None:
            if name not in spools:
                spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder)), block[:0].copy()
            file, model = spools[name]
            file.write(as_bytes(block.astype(model.dtype, copy=False)).data)
            counts[name] = counts.get(name, 0) + len(block)

        def mapped(name: str) -> Array:
            file, model = spools[name]
            file.flush()
            shape = (counts[name], *model.shape[1:])
            return np.memmap(file, model.dtype, "r", shape=shape) if math.prod(shape) else np.zeros(shape, model.dtype)

        yield append, lambda: {name: mapped(name) for name in spools}

"""Locks between processes, which the system releases when their holder dies."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from lightning_lazydata.errors import CacheError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _check_has_locks(path: Path) -> None:
    """Raises if the file system has no locks.

    filelock would wait for ever, or fall back on a marker file, which a job that is killed on another node never frees.
    """
    try:
        import fcntl

        with open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        if getattr(error, "errno", None) in _NO_LOCKS:
            raise CacheError(
                f"The file system of {path.parent} has no locks (flock), which writing a cache needs. Mount it with "
                "them (Lustre: -o flock; NFS: with its lock service running), or set data.cache_dir to another disk. "
                "A finished cache can be copied here and read without locks."
            ) from error


@contextlib.contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Holds the lock of this file. Raises TimeoutError if another has it for `timeout` seconds; -1 waits for ever."""
    _check_has_locks(path)
    with filelock.FileLock(path, timeout):
        yield

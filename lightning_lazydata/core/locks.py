"""Locks between processes, which the system releases when their holder dies."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

from lightning_lazydata.errors import CacheError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _check_is_held(path: Path) -> None:
    """Raises if a lock was refused for want of locks, which older releases of filelock take for another's hold."""
    try:
        import fcntl

        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise


@contextlib.contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Holds the lock of this file. Raises TimeoutError if another has it for `timeout` seconds; -1 waits for ever."""
    with contextlib.ExitStack() as stack:
        try:
            try:
                stack.enter_context(filelock.FileLock(path, 0))
            except TimeoutError:
                _check_is_held(path)
                stack.enter_context(filelock.FileLock(path, timeout))
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            raise CacheError(
                f"The file system of {path.parent} has no locks (flock), which writing a cache needs. Mount it with "
                "them (Lustre: -o flock; NFS: with its lock service running), or set data.cache_dir to another disk. "
                "A finished cache can be copied here and read without locks."
            ) from error
        yield

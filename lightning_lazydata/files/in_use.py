"""Keeps cache cleaning away from running jobs. A run holds a shared lock on a file, and a cleaner needs it alone.

A lock belongs to a file and not to its name, so both sides check that the name still leads to the file that they hold.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path


def mark_in_use(path: Path, user: object) -> bool:
    """Protects a file from cache cleaning: sets its time stamp to now, and takes a shared lock while `user` lives.

    It waits for a cleaner that has the file locked, and returns False if the file is gone. Where the system allows no
    lock or time stamp, it goes on without.
    """
    with contextlib.suppress(OSError):
        os.utime(path)
    try:
        while True:
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(user, os.close, descriptor)
            # On Windows, an open file cannot be deleted anyway.
            if sys.platform == "win32" or _lock(descriptor, path, shared=True):
                return True
    except (OSError, ImportError) as error:
        return not isinstance(error, FileNotFoundError)


@contextlib.contextmanager
def lock_if_unused(files: Iterable[Path]) -> Iterator[bool]:
    """Tries to lock the files in turn, and gives False if a run holds any. A run that starts meanwhile waits."""
    with contextlib.ExitStack() as stack:
        try:
            free = all(_lock_alone(file, stack) for file in files)
        except OSError:
            # Also where the file system has no locks, since then there is no telling.
            free = False
        if not free:
            stack.close()
        yield free


def remove_unless_in_use(path: Path) -> None:
    with contextlib.suppress(OSError), lock_if_unused([path]) as free:
        if free:
            path.unlink()


def _lock_alone(file: Path, stack: contextlib.ExitStack) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if sys.platform == "win32":
            # Refused while the file is open.
            os.rename(file, file)
            return True
        # NFS gives an exclusive lock only on a file that is open for writing.
        descriptor = os.open(file, os.O_RDWR if os.access(file, os.W_OK) else os.O_RDONLY)
        stack.callback(os.close, descriptor)
        return _lock(descriptor, file, shared=False)
    return True


def _lock(descriptor: int, path: Path, shared: bool) -> bool:
    """Takes the lock, and returns whether `path` is still that file. Only a shared lock is waited for."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    return os.path.samestat(os.fstat(descriptor), os.stat(path))

"""Marks the cache's files that a run is using, so that cleaning the cache leaves them alone."""

import contextlib
import os
import sys
import weakref
from pathlib import Path


def mark_in_use(path: Path, user: object) -> None:
    """Protects a file from cache cleaning: sets its time stamp to now, and takes a shared lock while `user` lives.

    It waits for a cleaner that has the file locked. It does what the system allows, and never fails.
    """
    with contextlib.suppress(OSError):
        os.utime(path)
    with contextlib.suppress(OSError, ImportError):
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        # On Windows, an open file cannot be deleted anyway.
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unless_in_use(path: Path) -> None:
    # Windows refuses by itself to remove a file that is open.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()

"""Makes Linux refuse what Windows does: to delete, rename or replace a file that this process has open or mapped.

Only the package is refused. A test may still damage the files of a module that it holds.
"""

import contextlib
import errno
import os
import sys
import types

from lightning_lazydata.files import atomic, in_use


def held_files():
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        held = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return held


def called_by_package():
    frame = sys._getframe(2)  # noqa: SLF001
    while (name := frame.f_globals["__name__"].partition(".")[0]) in ("pathlib", "shutil"):
        frame = frame.f_back
    return name == "lightning_lazydata"


def refusing(function):
    def checked(*paths, **options):
        if called_by_package():
            start = os.readlink(f"/proc/self/fd/{options['dir_fd']}") if options.get("dir_fd") else ""
            files = held_files()
            for path in (os.path.realpath(os.path.join(start, path)) for path in paths):
                if any(held == path or held.startswith(f"{path}/") for held in files):
                    raise PermissionError(errno.EACCES, "The file is being used by another process", path)
        return function(*paths, **options)

    return checked


def imitate(monkeypatch):
    for name in ("unlink", "remove", "rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    # These have branches of their own for Windows.
    for module in (atomic, in_use):
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(platform="win32"))

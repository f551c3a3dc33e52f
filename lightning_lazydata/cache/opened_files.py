"""Notices the data files that the user's code opens for a sample, such as a calibration table or a JSON sidecar.

The cache must not outlive a change to one of them. Python reports each `open` to an audit hook, so this sees what goes
through Python, and not what a C library such as OpenCV opens by itself.
"""

import contextlib
import copy
import functools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

from lightning_lazydata.files.atomic import hash_file
from lightning_lazydata.fingerprint.ownership import OWN_PACKAGE, is_installed
from lightning_lazydata.sources.base import file_stamp

T = TypeVar("T")
#: Files by their paths as the code gave them, each with a number that changes when the file does.
Versions = dict[str, int]
#: The place in the code that opened a file: the file and line of each call that led there.
_Site = tuple[tuple[str, int], ...]

#: The version of a file that the code tried to open, but that is not there.
ABSENT = 1
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Code counts by its fingerprint.
_CODE = (".py", ".pyc")
_SYSTEM = ("/proc/", "/sys/", "/dev/")

#: The hash of each file's content by its stamp, so that an unchanged file is read once.
known_hashes: dict[int, int] = {}
_watching = threading.local()


def stamp_version(path: str) -> int:
    """A file's version by its size and times. It is 0 if they cannot tell."""
    return file_stamp(path) if os.path.isfile(path) else ABSENT


def content_version(path: str) -> int:
    """A file's version by its content."""
    if (stamp := stamp_version(path)) == ABSENT:
        return ABSENT
    if not stamp or stamp not in known_hashes:
        try:
            known_hashes[stamp] = int(hash_file(path), 16)
        except OSError:
            return ABSENT
    return known_hashes[stamp]


@dataclass
class _Learned:
    """What a process has learned about one piece of code."""

    #: Whether each place opens its file on every call. If not, it keeps what it read, as under `lru_cache`.
    reopens: dict[_Site, bool] = field(default_factory=dict)
    kept: Versions = field(default_factory=dict)


# For the process, since what the user's code keeps in a global outlives each copy of a watcher.
_learned: defaultdict[str, _Learned] = defaultdict(_Learned)


@dataclass(frozen=True)
class FileWatcher:
    """Runs code and reports the files that it opens. Without a `name`, which identifies that code, it only runs it."""

    name: str = ""
    version: Callable[[str], int] = stamp_version
    #: Folders whose files do not count, each with a closing separator.
    ignored: tuple[str, ...] = ()

    @property
    def kept(self) -> Versions:
        """The files that the code has read once and kept in this process. Any later result may depend on them."""
        return _learned[self.name].kept

    def run(self, function: Callable[[Any], T], argument: Any, opened: Versions | None) -> T:
        """Returns `function(argument)`, and adds the files that it opened to `opened`."""
        if not self.name:
            return function(argument)
        learned = _learned[self.name]
        result, sites = _watched(function, argument)
        sites = {path: site for path, site in sites.items() if self._is_data(path)}
        if unknown := [path for path, site in sites.items() if site not in learned.reopens]:
            # A second call tells whether they are kept. It may write into what the first one returned.
            result = copy.deepcopy(result)
            again = _watched(function, argument)[1]
            learned.reopens |= {sites[path]: path in again for path in unknown}
        versions = {path: self.version(path) for path in sites}
        learned.kept.update({path: versions[path] for path, site in sites.items() if not learned.reopens[site]})
        if opened is not None:
            opened |= versions
        return result

    def _is_data(self, path: str) -> bool:
        whole = os.path.abspath(path)
        if whole.endswith(_CODE) or whole.startswith((*_SYSTEM, *self.ignored)) or os.path.isdir(whole):
            return False
        return not is_installed(os.path.join(os.path.dirname(whole), "file"))


UNWATCHED = FileWatcher()


def _watched(function: Callable[[Any], T], argument: Any) -> tuple[T, dict[str, _Site]]:
    """The result, and the files that the call read. Those that it wrote, or that this package opened, are left out."""
    _install_hook()
    opens: dict[str, _Site] = {}
    outer, _watching.opens = getattr(_watching, "opens", None), opens
    try:
        return function(argument), {path: site for path, site in opens.items() if site}
    finally:
        _watching.opens = outer


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or (opens := getattr(_watching, "opens", None)) is None:
        return
    # A descriptor has no path.
    with contextlib.suppress(TypeError):
        path, frame = os.fsdecode(arguments[0]), sys._getframe(1)  # noqa: SLF001
        is_own = str(frame.f_globals.get("__name__")).startswith(f"{OWN_PACKAGE}.")
        if is_own or (event == "open" and arguments[2] & _WRITING):
            opens[path] = ()
        else:
            opens.setdefault(path, _site(frame))


def _site(frame: FrameType | None) -> _Site:
    calls = []
    while frame and frame.f_code is not _watched.__code__:
        calls.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(calls)

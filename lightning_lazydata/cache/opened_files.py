"""Notices the data files that the user's code opens for a sample, such as a calibration table or a JSON sidecar.

The cache must not outlive a change to one of them. Python reports each `open` to an audit hook, so this sees what goes
through Python, and not what a C library such as OpenCV opens by itself.
"""

import contextlib
import copy
import functools
import gc
import io
import itertools
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lightning_lazydata.files.atomic import hash_file
from lightning_lazydata.fingerprint.ownership import OWN_PACKAGE, is_installed, is_library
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
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")

#: The hash of each file's content by its stamp, so that an unchanged file is read once.
known_hashes: dict[int, int] = {}
#: What each watched call has opened so far, by the thread that it runs in.
_watched_calls: dict[int, dict[str, _Site]] = {}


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
    #: The `lru_cache` functions, each with a key of its cache, whose files are in `kept`.
    repeated: set[tuple[Any, Any]] = field(default_factory=set)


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
        learned, opens = _learned[self.name], dict[str, _Site]()
        try:
            result = _watched(function, argument, opens)
            is_repeated = any(site not in learned.reopens for site in self._data_files(opens).values())
            # A second call may write into what the first one returned.
            return copy.deepcopy(result) if is_repeated else result
        finally:
            # Also after an error, since the next sample may use what this call has kept.
            sites = self._data_files(opens)
            if unknown := [path for path, site in sites.items() if site not in learned.reopens]:
                # A second call tells whether they are kept.
                again = _opened_by(function, argument)
                learned.reopens |= {sites[path]: path in again for path in unknown}
            versions = {path: self.version(path) for path in sites}
            learned.kept.update({path: versions[path] for path, site in sites.items() if not learned.reopens[site]})
            if opened is not None:
                opened |= versions

    def keep_files_of(self, holders: Iterable[Any]) -> None:
        """Adds to `kept` the files behind a `Fingerprinter`'s holders, which may have been opened before any watch.

        The calls that an `lru_cache` remembers are repeated beside it. Clearing it could lose the user's edits of
        what it returned.
        """
        learned, paths = _learned[self.name], list[str]()
        for holder in holders if self.name else ():
            if not isinstance(holder, io.IOBase):
                for key in [key for key in _cache_of(holder) if (holder, key) not in learned.repeated]:
                    learned.repeated.add((holder, key))
                    paths += self._data_files(_opened_by(functools.partial(_call_with_key, holder.__wrapped__), key))
            elif not (holder.closed or holder.writable()) and isinstance(name := getattr(holder, "name", None), str):
                paths.append(name)
        learned.kept |= {path: self.version(path) for path in paths if self._is_data(path) and path not in learned.kept}

    def _data_files(self, opens: dict[str, _Site]) -> dict[str, _Site]:
        return {path: site for path, site in opens.copy().items() if site and self._is_data(path)}

    def _is_data(self, path: str) -> bool:
        whole = os.path.abspath(path)
        if whole.endswith(_CODE) or whole.startswith((*_SYSTEM, *self.ignored)) or os.path.isdir(whole):
            return False
        return not is_installed(os.path.join(os.path.dirname(whole), "file"))


UNWATCHED = FileWatcher()


def _cache_of(function: Any) -> list[Any]:
    """The keys in an `lru_cache`, which only the garbage collector shows. Their table comes after any results."""
    tables = [one for one in gc.get_referents(function) if type(one) is dict and one is not vars(function)]
    return list(tables[-1]) if tables else []


def _call_with_key(function: Callable[..., Any], key: Any) -> None:
    """Makes the call that an `lru_cache` has under `key`: its arguments, then a marker and pairs of name and value."""
    parts = key if type(key) is tuple else (key,)
    marker = next((at for at, part in enumerate(parts) if type(part) is object), len(parts))
    function(*parts[:marker], **dict(zip(parts[marker + 1 :: 2], parts[marker + 2 :: 2], strict=True)))


def _watched(function: Callable[[Any], T], argument: Any, opens: dict[str, _Site]) -> T:
    """Makes the call, and notes in `opens` what it opens. A file that it writes, or this package opens, has no site."""
    _install_hook()
    _watched_calls[threading.get_ident()] = opens
    try:
        return function(argument)
    finally:
        _watched_calls.pop(threading.get_ident(), None)


def _opened_by(function: Callable[[Any], Any], argument: Any) -> dict[str, _Site]:
    """What a call opens, whether or not it fails."""
    opens: dict[str, _Site] = {}
    with contextlib.suppress(Exception):
        _watched(function, argument, opens)
    return opens


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    # A descriptor has no path.
    if event not in ("open", "sqlite3.connect") or not _watched_calls or isinstance(arguments[0], int):
        return
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001
    frames = list(itertools.takewhile(lambda frame: frame.f_code is not _watched.__code__, stack))
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    is_ours = [name.startswith(f"{OWN_PACKAGE}.") for name in modules]
    if (own := _watched_calls.get(threading.get_ident())) is not None:
        calls = [own]
    elif not any(is_ours) and any(name in _THREAD_POOLS or not is_library(name) for name in modules):
        # A thread of the user's, which may be working for any of the calls.
        calls = list(_watched_calls.values())
    else:
        return
    for opens in calls:
        if any(is_ours[:1]) or (event == "open" and arguments[2] & _WRITING):
            opens[os.fsdecode(arguments[0])] = ()
        else:
            opens.setdefault(os.fsdecode(arguments[0]), tuple((one.f_code.co_filename, one.f_lineno) for one in frames))

"""Opens and reads the user's files, so that a pipe or a huge file gives a quick error that names it."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lightning_lazydata.errors import OutOfMemoryError, SourceError, byte_size

#: The most characters in a line of a table, a list or a label file.
MOST_LINE = 64_000_000
#: The most bytes in a text file that is parsed whole, such as XML or YAML.
MOST_WHOLE = 256_000_000


def _regular(path: str, flags: int) -> int:
    # Without O_NONBLOCK, opening a pipe waits for a writer. For a regular file, the flag does nothing.
    descriptor = os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is a pipe or a device, not a file", path)
    return descriptor


def open_file(path: str | Path) -> IO[bytes]:
    """Opens a file for unbuffered reading. A pipe or a device is an OSError."""
    return open(path, "rb", buffering=0, opener=_regular)


@contextlib.contextmanager
def parsing(path: object) -> Iterator[None]:
    """Names the file in a MemoryError or RecursionError from the block, which parses it."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"Memory ran out while reading {path}. Check the file, or free some memory.") from error
    except RecursionError as error:
        raise SourceError(f"{path} is nested too deeply to be read. Check the file.") from error


def read_whole(path: str | Path) -> bytes:
    """The content of a text file that is parsed whole."""
    with open_file(path) as file, parsing(path):
        if (size := os.fstat(file.fileno()).st_size) > MOST_WHOLE:
            raise SourceError(
                f"{path} has {byte_size(size)}, over the limit of {byte_size(MOST_WHOLE)} for such a file. Check that "
                "it is the right one."
            )
        return file.read()


def text_lines(path: str | Path, encoding: str = "utf-8-sig", newline: str | None = None) -> Iterator[str]:
    """The lines of a text file, each with its line end. That is `\\n` unless `newline` is given, as for `open`."""
    with open(path, encoding=encoding, newline=newline, opener=_regular) as file, parsing(path):
        for number, line in enumerate(iter(functools.partial(file.readline, MOST_LINE + 1), ""), 1):
            if len(line) > MOST_LINE:
                raise SourceError(
                    f"{path}, line {number:,} is over the limit of {MOST_LINE:,} characters. Break it up, or check "
                    "that this is the right file."
                )
            yield line

"""The package's errors, warnings and log, and helpers for their text. An error gives the cause, then the fix."""

import difflib
import logging
import re
import warnings
from collections.abc import Iterable

# What a terminal would obey and not show: control codes but tab and newline, and marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udc9f]")


def printable(text: str) -> str:
    """The text with its control codes written out, as `\\x1b`. Names in the user's data may hold any."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class LazyDataError(Exception):
    """The base of every error that this package raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(LazyDataError, ValueError):
    """An argument or config value cannot be used."""


class RandomStepError(ConfigError):
    """A step in `fixed` is random."""


class SourceError(LazyDataError, ValueError):
    """The data is not laid out as its source expects."""


class MissingFileError(LazyDataError, FileNotFoundError):
    """A file or folder that the user named is absent or empty."""


class MissingExtraError(LazyDataError, ImportError):
    """An optional dependency is not installed."""


class UnreadableError(LazyDataError, OSError):
    """A sample cannot be read or decoded."""


class OutOfMemoryError(LazyDataError, MemoryError):
    """Memory ran out while a file was read or decoded. The file may be sound."""


class StepError(LazyDataError, RuntimeError):
    """A pipeline step failed on a sample."""


class BatchError(LazyDataError, ValueError):
    """Samples cannot be put into one batch."""


class CacheError(LazyDataError, OSError):
    """The cache cannot be written or read."""


class ExportError(LazyDataError, OSError):
    """An export cannot be written or read."""


class WorkerError(LazyDataError, RuntimeError):
    """A worker process died or did not answer."""


class LazyDataWarning(UserWarning):
    """The category of every warning that this package gives."""


def warn(message: str) -> None:
    warnings.warn(printable(message), LazyDataWarning, stacklevel=2)


def suggest(name: object, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to a misspelt name, or else lists the options."""
    by_folded = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(str(name).lower(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {some(list(by_folded.values()), 25)}." if by_folded else "It takes none."


def some(items: list[str], most: int = 5) -> str:
    """The first few of a list, and how many more there are."""
    return printable(", ".join(items[:most])) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as `1 sample` or `1,200 samples`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    """A number of bytes in decimal units, such as `1.5 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _make_printable(record: logging.LogRecord) -> bool:
    if _CONTROL.search(message := record.getMessage()):
        record.msg, record.args = printable(message), ()
    return True


log = logging.getLogger("lightning_lazydata")
log.addFilter(_make_printable)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
# This handler prints only until the program sets up logging, as Hydra does, so that no line appears twice.
_terminal = logging.StreamHandler()
_terminal.setFormatter(logging.Formatter("lazydata: %(message)s"))
_terminal.addFilter(lambda record: not logging.getLogger().handlers)
log.addHandler(_terminal)

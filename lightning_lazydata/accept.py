"""The checks that refuse wrong or ambiguous data, and the `accept` argument, which passes one of them on purpose.

A refusal names the setting that resolves it. Where a natural one exists, such as `classes`, it is an ordinary error.
The others are listed here, and their setting is `accept=[name]`.

`accept` is no part of a cache's identity. So make a check where every run passes: while a source is listed, while data
is prepared, or in a live step. One that is made only while the cache is built would be skipped by the next run.
"""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, LazyDataError, SourceError, log


@enum.unique
class Check(enum.StrEnum):
    """A check, by the name that `accept` takes. docs/troubleshooting.md says what each finds."""

    ABSENT_CLASS = "absent_class"
    ALPHA_DRAWINGS = "alpha_drawings"
    CHANGED_SPLIT = "changed_split"
    COPIES = "copies"
    FLOAT_RANGE = "float_range"
    FORMATTED_NUMBERS = "formatted_numbers"
    HEADER_ROW = "header_row"
    LARGE_CODES = "large_codes"
    LARGE_GROUP = "large_group"
    LOW_BIT_DEPTH = "low_bit_depth"
    MASK_SIZE = "mask_size"
    MASKS_AS_IMAGES = "masks_as_images"
    MASK_PALETTES = "mask_palettes"
    MISSING_LABELS = "missing_labels"
    MISSING_SEGMENTATION = "missing_segmentation"
    NEW_FEATURES = "new_features"
    NO_OBJECTS = "no_objects"
    OUTSIDE_BOXES = "outside_boxes"
    REPEATED_CLASS_NAME = "repeated_class_name"
    ROTATED_BOXES = "rotated_boxes"
    TOTAL_ROW = "total_row"
    TRAINED_SAMPLES = "trained_samples"
    UNLABELLED_VAL = "unlabelled_val"
    UNUSED_SPLITS = "unused_splits"
    UNEVEN_RANKS = "uneven_ranks"

    def refuse(self, finding: str, accept: "Accepted | None" = None, error: type[LazyDataError] = SourceError) -> None:
        """Raises `error`, unless the user accepts this check. Then it logs the finding, once in each process.

        Args:
            finding: what was found, and how to mend it. The sentence on `accept` is added.
            accept: by default, that of the enclosing `accepting` block. Code that runs in workers must pass it.
            error: the class of the error.
        """
        if self not in (_current.get() if accept is None else accept):
            raise error(f"{finding} To go on with things as they are, set data.accept=[{self}].")
        _log_once(f"accepting {self}: {finding}")


#: The checks that the user passes on purpose.
Accepted: TypeAlias = frozenset[Check]

_current = contextvars.ContextVar[Accepted]("accept", default=frozenset())


def parse_accept(given: Any) -> Accepted:
    """Parses the `accept` argument: None, a check's name, or a list of names."""
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple):
        raise ConfigError(f"data.accept cannot be {given!r}. Give a list of the names that errors offer.")
    return frozenset(Check(config.one_of(name, list(Check), "data.accept")) for name in names)


@contextlib.contextmanager
def accepting(accept: Accepted) -> Iterator[None]:
    """In this block and thread, these checks pass. It is for code that gets no settings, such as `Source.scan`."""
    token = _current.set(accept)
    try:
        yield
    finally:
        _current.reset(token)


@functools.lru_cache(maxsize=256)
def _log_once(line: str) -> None:
    log.info("%s", line)

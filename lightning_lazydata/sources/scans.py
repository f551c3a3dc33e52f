"""Finds out from a source's file names whether its samples are NIfTI scans, which are volumes without being declared.

The kinds of fields are settled before the data is listed, so this looks at a few names only. It looks again in
`prepare_data`, where files may have been downloaded.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_lazydata.errors import LazyDataError
from lightning_lazydata.files.user_files import read_whole
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.decoding.volumes import NIFTI
from lightning_lazydata.sources.folders.base import ImageSource
from lightning_lazydata.sources.joined import Joined

_MOST_NAMES = 1000


def holds_scans(source: Source, default: bool = False) -> bool:
    """Whether the source has NIfTI files, and no images that it would read in their place. With neither, `default`."""
    first = source.parts[0][0] if isinstance(source, Joined) else source
    if not isinstance(first, ImageSource) or first.files.loader:
        return False
    listed, found = first.files.listings[0], default
    # Listing the data reports what is wrong with it.
    with contextlib.suppress(OSError, LazyDataError):
        for name in map(str.lower, itertools.islice(_names_below(first.some_paths()), _MOST_NAMES)):
            if name.endswith(NIFTI):
                found = True
            elif name.endswith(listed):
                return False
    return found


def _names_below(paths: Iterable[str | os.PathLike[str]]) -> Iterator[str]:
    """The names of these files or folders, and of all that is in them. No folder is listed further than is asked."""
    for path in paths:
        yield os.path.basename(path)
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                yield from _names_below(entry for entry in entries if not entry.name.startswith("."))


def decathlon_classes(root: Path) -> list[str] | None:
    """The classes that a `dataset.json` gives the masks of scans, as the Medical Segmentation Decathlon writes it.

    Without it, only a few masks would be read to find them, since each is large, and a rare class could be missed.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        described = json.loads(read_whole(root / "dataset.json"))
        if described["tensorImageSize"]:
            names = [str(described["labels"][str(number)]) for number in range(len(described["labels"]))]
            return names if len(set(names)) == len(names) else None
    return None

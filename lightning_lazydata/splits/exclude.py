"""The `exclude` argument: samples that are left out after the split is drawn, so that no other one moves."""

import numbers
import os
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.index.index import Index
from lightning_lazydata.splits import named
from lightning_lazydata.splits.assign import load_whole

WHERE = "data.exclude"


def parse_exclude(given: Any) -> tuple[str, ...]:
    """The keys, patterns and list files. A number is a key, since YAML reads a table's keys as numbers."""
    is_one = isinstance(given, str | os.PathLike | numbers.Integral) or not hasattr(given, "__iter__")
    entries = () if given is None else [given] if is_one else list(given)
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, str | os.PathLike | numbers.Integral) or entry == "":
            raise ConfigError(f"{WHERE} cannot hold {entry!r}. Give keys, patterns such as 'dog/*', or a list file.")
    return tuple(map(str, entries))


def excluded_rows(index: Index, entries: tuple[str, ...], folder: Path | None) -> frozenset[int]:
    """The rows that the entries name. Each entry must name some, but for a list file that is empty."""
    if not entries:
        return frozenset()
    keys = load_whole(index, WHERE, "Remove the lines from the file, or leave them out with dm.select.").keys
    chosen = np.zeros(len(keys), bool)
    for entry, row in zip(entries, named.find_rows(keys, entries, folder), strict=True):
        if row == named.AMBIGUOUS:
            raise ConfigError(f"{WHERE}: several samples are named {entry!r}. Give the whole key.")
        if row is not None:
            chosen[row] = True
        elif path := named.find_list(entry, folder, WHERE):
            if any(map(str.strip, lines := named.read_list(path, WHERE))):
                chosen |= named.match_list(keys, lines, folder, f"{WHERE}: {path}")
        elif named.has_wildcard(entry):
            chosen |= named.match_pattern(keys, entry, WHERE)
        else:
            raise ConfigError(f"{WHERE} has {entry!r}, which is no sample and no file. Give keys such as {keys[0]!r}.")
    return frozenset(np.flatnonzero(chosen).tolist())

"""Finds image files that are in two splits, as happens when several rows of a table, sources or links name them."""

import itertools
import os
from collections.abc import Iterable, Mapping

import numpy as np

from lightning_lazydata.errors import counted, warn
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.sources.table.source import Table
from lightning_lazydata.splits.names import split_of


def warn_of_shared_files(source: Source, index: Index, splits: Mapping[str, Array]) -> None:
    """Warns if one file is in two of train, val and test. `splits` has the rows of each set."""
    parts = [part for part, _ in source.parts] if isinstance(source, Joined) else [source]
    if index.is_lazy:
        return
    # Rows whose file is not looked at keep 0.
    files, suspects = np.zeros(len(index), np.uint64), _suspects(parts)
    owners = index.columns["_part"] if isinstance(source, Joined) else np.zeros(len(index), np.int16)
    for number, part in enumerate(parts):
        rows = np.flatnonzero(owners == number)
        # The keys of arrays and archives are no files.
        if part.in_place or not part.anchor or not any(map(os.path.isfile, _paths(part, index, rows[:1]))):
            continue
        if number in suspects:
            files[rows] = hash_texts(_paths(part, index, rows))
        elif (stamps := index.columns.get("_stamp")) is not None:
            # Links to one file have its stamp, so only rows whose stamp is repeated are followed.
            ordered = np.sort(stamps[stamps != 0])
            rows = rows[np.isin(stamps[rows], ordered[1:][ordered[1:] == ordered[:-1]])]
            files[rows] = hash_texts(map(os.path.realpath, _paths(part, index, rows)))
    if not files.any():
        return
    for one, other in itertools.combinations([name for name in splits if name != "predict"], 2):
        shared = np.setdiff1d(np.intersect1d(files[splits[one]], files[splits[other]]), [np.uint64(0)])
        if len(shared) and split_of(one) != split_of(other):
            rows = np.flatnonzero(files == shared[0])[:1]
            part = parts[owners[rows[0]]]
            group = "data.source.group to the image's column" if isinstance(part, Table) else "data.split.group"
            warn(
                f"Both {one} and {other} have {counted(len(shared), 'file')}, such as "
                f"{next(iter(_paths(part, index, rows)))}, so {other}'s scores will be too good. To keep a file's "
                f"samples in one split, set {group}; or take it out of one of the source's own splits."
            )


def _suspects(parts: list[Source]) -> list[int]:
    """The sources whose files may be named twice. Others are skipped, since a path for each sample takes time."""
    folders = {n: part.anchor.resolve() for n, part in enumerate(parts) if part.anchor and not part.in_place}
    # A table's paths may lead anywhere.
    if any(
        isinstance(part := parts[number], Table) and (part.key or part.field_kinds or len(parts) > 1)
        for number in folders
    ):
        return list(folders)
    nested = (pair for pair in itertools.permutations(folders, 2) if folders[pair[0]].is_relative_to(folders[pair[1]]))
    return sorted(set(itertools.chain.from_iterable(nested)))


def _paths(part: Source, index: Index, rows: Array) -> Iterable[str]:
    """The files of rows that all come from `part`."""
    folder = os.path.realpath(part.anchor or "")
    names = index.columns["_image" if isinstance(part, Table) else "key"].take(rows)
    if "_own_key" in index.columns and not isinstance(part, Table):
        names = (own or key for own, key in zip(index.columns["_own_key"].take(rows), names, strict=True))
    return (os.path.normpath(os.path.join(folder, name)) for name in names)

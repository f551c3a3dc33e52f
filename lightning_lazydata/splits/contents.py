"""Compares sets of samples by content, and takes copies of held-out samples out of `train`.

A sample's content is a 64-bit hash of its inputs. It is odd for images and texts, where equal inputs mean a copy, and
even for rows of features, which may repeat by chance. Everything here goes a block at a time, so memory stays flat.
"""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import CacheError, ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import DiskArrays
from lightning_lazydata.index.hashing import among, checksum, mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.splits.assign import Splits


def is_copyable(contents: Array) -> Array:
    """Which contents are of images or texts."""
    return np.asarray(contents & np.uint64(1) == 1)


@dataclass(frozen=True)
class SampleSet:
    """Some rows of an index. `contents` has an entry for every row of the index."""

    index: Index
    contents: Any
    rows: Array

    def blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """The rows, their contents and the hashes of their keys, a block at a time."""
        for block in blocks(len(self.rows)):
            rows = np.asarray(self.rows[block])
            yield rows, self.contents[rows], self.index.hashes[rows]

    def fingerprint(self, keys: bool = True) -> int:
        """A hash of the contents, and by default the keys, that does not depend on their order."""
        return sum(int(mix(contents, hashes if keys else 0).sum()) for _, contents, hashes in self.blocks()) % 2**64

    def some_rows(self, most: int) -> Array:
        """All the rows or, if there are more than `most`, a fixed random sample of nearly so many."""
        if len(self.rows) <= most:
            return np.asarray(self.rows)
        limit = np.uint64(0.99 * most / len(self.rows) * 2**64)
        return np.concatenate([rows[mix(contents, hashes) < limit] for rows, contents, hashes in self.blocks()])


def scratch_array(splits: Splits, length: int, dtype: Any) -> Array:
    """Zeros to work in. For data so large that its splits are in a file, they are in a temporary one beside it."""
    if splits.kept and length:
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=splits.kept.path.parent) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=length))
    return np.zeros(length, dtype)


def gathered(splits: Splits, parts: Iterable[Array], most: int, dtype: Any) -> Array:
    """The parts, which have at most so many values, one after another in a `scratch_array`."""
    whole, count = scratch_array(splits, most, dtype), 0
    for part in parts:
        whole[count : count + len(part)], count = part, count + len(part)
    return whole[:count]


def without_copies(index: Index, contents: Any, splits: Splits, elsewhere: Sequence[SampleSet], place: str) -> Splits:
    """The splits with no image or text in `train` that val or test has too. Raises if that is most of `train`.

    Args:
        elsewhere: sets that another module holds out. A row of features leaves too if one has its content and its key.
        place: where the data is, which tells what is stored for it from that of other data.
    """
    own = [SampleSet(index, contents, splits.rows[name]) for name in splits.held_out]
    train, left = SampleSet(index, contents, splits["train"]), None

    if splits.kept:
        # The name of the splits' file is a hash of the data's place and `split`, and then one of the keys.
        drawn, folder = splits.kept.path.name, splits.kept.path.parent
        version = [drawn, *map(checksum, (contents, *splits.rows.values())), *(one.fingerprint() for one in elsewhere)]
        with contextlib.suppress(CacheError):
            subject = f"the training samples of {place} ({drawn.partition('-')[0]})"
            originals = (("train", rows) for rows in _originals(train, own, elsewhere, splits))
            left = DiskArrays.of_blocks(folder, subject, version, originals).arrays["train"]
    if left is None:
        left = np.concatenate(list(_originals(train, own, elsewhere, splits)))
    if 2 * len(left) < len(train.rows):
        example = train.rows[np.append(train.rows[: len(left)] != left, True).argmax()]
        Check.COPIES.refuse(
            f"{len(train.rows) - len(left):,} of the {len(train.rows):,} training samples of {place}, such as "
            f"{index.keys[int(example)]!r}, are copies of samples in val or test, so most of train would be left out. "
            "Remove the copies, make each set of them a group, or hold out other samples.",
            error=ConfigError,
        )
    return splits if len(left) == len(train.rows) else dataclasses.replace(splits, rows=splits.rows | {"train": left})


def _originals(
    train: SampleSet, own: Sequence[SampleSet], elsewhere: Sequence[SampleSet], splits: Splits
) -> Iterator[Array]:
    """The rows of `train` that are no copies, a block at a time."""

    def marks(contents: Array, hashes: Array) -> Array:
        return np.where(is_copyable(contents), contents, mix(contents, hashes))

    ours = (contents[is_copyable(contents)] for one in own for _, contents, _ in one.blocks())
    theirs = (marks(contents, hashes) for one in elsewhere for _, contents, hashes in one.blocks())
    held = gathered(splits, itertools.chain(ours, theirs), sum(len(one.rows) for one in (*own, *elsewhere)), np.uint64)
    held.sort()
    for rows, contents, hashes in train.blocks():
        yield rows[~among(held, marks(contents, hashes))]

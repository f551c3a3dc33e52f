"""Splits an index of any length in blocks, and keeps the rows in the cache's folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lightning_lazydata.computed import blocks
from lightning_lazydata.errors import log
from lightning_lazydata.index import Index
from lightning_lazydata.kept import Append, Kept
from lightning_lazydata.sample import Array, as_bytes
from lightning_lazydata.splits import shares
from lightning_lazydata.splits.spec import SplitSpec
from lightning_lazydata.splits.streamed import Block, Choice, Stream

#: Raise this when a change in this package puts samples in other splits.
_VERSION = 1


def has_target(index: Index, rows: slice = slice(None)) -> Array:
    # Masks and boxes are not labels in the index, so their sources say which samples have them.
    return np.asarray(index.columns["_annotated"][rows] if "_annotated" in index.columns else index.labelled(rows))


class _Tally:
    """What one pass tells: how many samples each of the source's splits has, and a hash of all that decides."""

    def __init__(self, index: Index, spec: SplitSpec) -> None:
        self._index, self._seed = index, spec.seed
        self._labels = index.class_ids if spec.stratify else None
        self.names: list[str] = index.meta.splits or ["train"]
        #: For each split, the samples without a target and those with one.
        self.sizes = np.zeros((len(self.names), 2), np.int64)
        self.lacks_targets = False
        hasher = xxhash.xxh3_64()
        for rows in blocks(len(index)):
            kinds = 2 * self._codes(rows) + has_target(index, rows)
            # A sample in no split has the code -1.
            self.sizes += np.bincount(kinds[kinds >= 0], minlength=self.sizes.size).reshape(-1, 2)
            self.lacks_targets |= not (kinds & 1).all()
            for array in (index.hashes[rows], kinds, self._strata(rows)):
                hasher.update(as_bytes(array).data)
        self.digest = hasher.hexdigest()

    def _codes(self, rows: slice) -> Array:
        own = self._index.meta.splits
        return self._index.columns["_split"][rows] if own else np.zeros(rows.stop - rows.start, np.int16)

    def _strata(self, rows: slice) -> Array:
        return np.zeros(rows.stop - rows.start, np.int64) if self._labels is None else self._labels[rows] + 1

    def members(self, name: str, rows: slice) -> Array:
        """Among labelled samples, one without a label could be neither trained on nor scored."""
        code = self.names.index(name)
        inside = self._codes(rows) == code
        return np.asarray(
            inside & has_target(self._index, rows) if name != "predict" and self.sizes[code].all() else inside
        )

    def pool(self) -> Iterator[Block]:
        for rows in blocks(len(self._index)):
            inside: Any = self.members("train", rows)
            numbers = rows.start + np.flatnonzero(inside)
            inside = slice(None) if len(numbers) == len(inside) else inside
            yield Block(numbers, self._index.hashes[rows][inside], self._strata(rows)[inside], self._seed)

    def stream(self) -> Stream:
        counts = np.zeros(1, np.int64)
        for block in self.pool():
            more = np.bincount(block.strata, minlength=len(counts))
            more[: len(counts)] += counts
            counts = more
        return Stream(self.pool, counts)


def assign(index: Index, spec: SplitSpec, from_source: tuple[str, ...], folder: Path, place: str) -> Kept:
    """An array of rows for each split. The shares are fractions and counts, and there are no groups."""
    tally = _Tally(index, spec)
    pool = int(tally.sizes[tally.names.index("train")].sum()) if "train" in tally.names else 0
    wanted = shares.settled(spec, from_source, pool) if pool else {}
    dtype = np.int32 if len(index) < 2**31 else np.int64

    def fill(append: Append) -> Mapping[str, Any]:
        log.info("splitting %s samples", f"{len(index):,}")
        chosen: dict[str, Choice] = shares.drawn(tally.stream(), wanted, spec) if pool else {}
        own = [name for name in tally.names if name != "train"]
        shares.check_asked_for(spec, [*chosen, *own], from_source)
        for block in tally.pool() if pool else ():
            for name, choice in chosen.items():
                append(name, block.rows[choice.has(block)].astype(dtype))
        for rows in blocks(len(index)):
            masks = {name: tally.members(name, rows) for name in own}
            if "predict" not in from_source and tally.lacks_targets:
                masks["predict"] = ~has_target(index, rows)
            for name, mask in masks.items():
                append(name, (rows.start + np.flatnonzero(mask)).astype(dtype))
        return {}

    subject = f"the split of {place} ({', '.join(f'{name}={value}' for name, value in vars(spec).items())})"
    return Kept.of(folder, subject, [_VERSION, tally.digest, tally.names], fill)

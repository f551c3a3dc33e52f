"""Finds the samples whose split is decided before any draw, and the pool that is left to draw from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xxhash

from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.splits.names import split_of

_NO_SPLIT = -1


class Partition:
    """An index divided by the source's own splits, and by patterns and lists. Its `train` part is the pool.

    It reads the index a block at a time, so its memory does not grow with the index.

    Args:
        names: the parts' names.
        codes: each sample's part, as a position in `names` or -1 for none. With None, all are in the first part.
        stratify: whether each class is a stratum of the pool.
    """

    def __init__(self, index: Index, names: Sequence[str], codes: Array | None, stratify: bool) -> None:
        self.index, self.names, self._codes, self._stratify = index, list(names), codes, stratify
        # For each part, how many samples lack a target and how many have one.
        counts = np.zeros((len(names), 2), np.int64)
        self._lacks_targets = False
        hasher = xxhash.xxh3_64()
        for block in blocks(len(index)):
            cells = 2 * self._codes_of(block) + self._has_target(block)
            counts += np.bincount(cells[cells >= 0], minlength=counts.size).reshape(-1, 2)
            self._lacks_targets |= not (cells & 1).all()
            for array in (index.hashes[block], cells, self._strata(block)):
                hasher.update(as_bytes(array).data)
        self._counts = dict(zip(names, counts, strict=True))
        #: A hash of everything in the index that decides the split. Stored splits are named by it.
        self.digest = hasher.hexdigest()

    @classmethod
    def of_source(cls, index: Index, stratify: bool) -> Self:
        """The source's own splits. Where it has none, the whole index is the pool."""
        if index.meta.splits:
            return cls(index, index.meta.splits, index.columns["_split"], stratify)
        return cls(index, ["train"], None, stratify)

    def with_parts(self, parts: Mapping[str, Array]) -> Self:
        """A partition in which the pool is divided into these rows, by split. Its other rows are in no split."""
        names = list(dict.fromkeys([*self.names, *parts]))
        codes = np.array(self._codes_of(slice(0, len(self.index))))
        codes[codes == names.index("train")] = _NO_SPLIT
        for name, rows in parts.items():
            codes[rows] = names.index(name)
        return type(self)(self.index, names, codes, self._stratify)

    @property
    def pool_size(self) -> int:
        """How many samples the pool has, with a target or without."""
        return int(self._counts["train"].sum()) if "train" in self._counts else 0

    def rows(self, name: str) -> Array:
        """All the rows of a part, with a target or without."""
        if name not in self.names:
            return np.arange(0)
        return np.flatnonzero(self._codes_of(slice(0, len(self.index))) == self.names.index(name))

    def pool_blocks(self) -> Iterator[tuple[Array, Array, Array]]:
        """The pool's usable samples, a block at a time: their rows, the hashes of their keys, and their strata."""
        for block in blocks(len(self.index) if self.pool_size else 0):
            mask = self._members("train", block)
            # A slice copies nothing.
            inside: Any = slice(None) if mask.all() else mask
            yield block.start + np.flatnonzero(mask), self.index.hashes[block][inside], self._strata(block)[inside]

    def decided_blocks(self) -> Iterator[tuple[str, Array]]:
        """The rows of every split that is not drawn, a block at a time."""
        for block in blocks(len(self.index)):
            masks = {name: self._members(name, block) for name in self.names if name != "train"}
            if self._lacks_targets and "predict" not in map(split_of, self.names):
                masks["predict"] = ~self._has_target(block)
            for name, mask in masks.items():
                yield name, block.start + np.flatnonzero(mask)

    def _members(self, name: str, block: slice) -> Array:
        inside = self._codes_of(block) == self.names.index(name)
        # Among samples that have targets, one without could be neither trained on nor scored.
        is_mixed = name != "predict" and self._counts[name].all()
        return np.asarray(inside & self._has_target(block) if is_mixed else inside)

    def _codes_of(self, block: slice) -> Array:
        return np.zeros(block.stop - block.start, np.int16) if self._codes is None else self._codes[block]

    def _has_target(self, block: slice) -> Array:
        # Masks and boxes are not labels in the index, so their sources say which samples have them.
        columns = self.index.columns
        return np.asarray(columns["_annotated"][block] if "_annotated" in columns else self.index.labelled(block))

    def _strata(self, block: slice) -> Array:
        labels = self.index.class_ids if self._stratify else None
        return np.zeros(block.stop - block.start, np.int64) if labels is None else labels[block] + 1

"""Assigns each sample to a split: by the source's own splits first, then by patterns and lists, then by a draw."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import CacheError, ConfigError, log, suggest
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import DiskArrays
from lightning_lazydata.index.groups import DRAW_GROUP, merge_groups
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks, rows_with, without_rows
from lightning_lazydata.splits import named
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, SPLITS, split_of
from lightning_lazydata.splits.partition import Partition
from lightning_lazydata.splits.pools import BlockwisePool, InMemoryPool
from lightning_lazydata.splits.shares import SplitPool, check_requested, draw_shares, resolve_shares
from lightning_lazydata.splits.spec import Share, SplitSpec

#: The largest index that is split by sorting, at about 150 bytes a sample. A larger one is split in blocks.
MAX_SORTED_SAMPLES = 1 << 17
# Raise this when a change in this package puts samples in other splits, so that stored splits are made again.
_DRAW_VERSION = 1


@dataclass(frozen=True)
class Splits:
    """Each split's rows of the index, in evaluation order. A split with several sets has `val/a`, `val/b`."""

    rows: dict[str, Array]
    #: The splits that the source itself defines.
    from_source: tuple[str, ...]
    #: The file that the rows are mapped from, if any. Holding it keeps the cache's cleaner from removing it.
    kept: DiskArrays | None = field(default=None, compare=False)

    def sets(self, kind: str) -> list[str]:
        """The names of a split's sets: `["val"]`, `["val/a", "val/b"]`, or none."""
        return [name for name in self.rows if split_of(name) == kind]

    @property
    def held_out(self) -> list[str]:
        """The names of the val and test sets."""
        return [name for name in self.rows if split_of(name) in HELD_OUT_SPLITS]

    def drawn(self, spec: SplitSpec) -> list[str]:
        """The val and test sets that were drawn at random, and not given by the source, a pattern or a list."""
        return [name for name in self.held_out if split_of(name) not in (*self.from_source, *spec.by_key)]

    def fingerprints(self, index: Index) -> dict[str, str]:
        """For each set, a hash of its keys that does not depend on their order."""
        return {
            name: f"{sum(int(mix(index.hashes[rows[block]], 0).sum()) for block in blocks(len(rows))) % 2**64:016x}"
            for name, rows in self.rows.items()
        }

    def __getitem__(self, name: str) -> Array:
        if name in self.rows:
            return self.rows[name]
        if sets := self.sets(name):
            raise ConfigError(f"There are several {name} sets. Ask for one of: {', '.join(sets)}.")
        if name not in SPLITS:
            raise ConfigError(f"There is no split named {name!r}. {suggest(name, self.rows)}")
        source = f"source={{'train': ..., '{name}': ...}}"
        if name == "predict":
            raise ConfigError(
                f"There is no predict split. Give it a source: {source}, or after training, load_from_checkpoint(path, "
                "source={'predict': ...}). To predict another split, pass the Trainer dm.dataloader('test')."
            )
        carve = f"Set data.split.{name} to a fraction such as 0.1, or give" if name in HELD_OUT_SPLITS else "Give"
        raise ConfigError(f"There is no {name} split. {carve} it a source: {source}.")

    def without(self, dropped: Collection[int], if_empty: Callable[[str], Exception]) -> "Splits":
        """These splits less the rows in `dropped`. `if_empty` gives the error for a split that has no other."""
        gone = np.fromiter(dropped, np.int64)
        rows: dict[str, Any] = {name: without_rows(rows, rows_with(gone, rows)) for name, rows in self.rows.items()}
        rows = rows if self.kept else {name: np.asarray(left) for name, left in rows.items()}
        for name in rows:
            if not len(rows[name]):
                raise if_empty(name)
        return Splits(rows, self.from_source, self.kept)


def assign(
    index: Index, spec: SplitSpec, folder: Path | None = None, store_in: Path | None = None, place: str = ""
) -> Splits:
    """Divides the index into the splits that `spec` asks for.

    Args:
        folder: where list files are looked for, besides the working folder.
        store_in: the folder in which the split of a large index is stored. Without it, any index is split in memory.
        place: where the data is, which tells its stored split from those of other data.
    """
    if index.meta.unused_splits and not spec.by_key:
        Check.UNUSED_SPLITS.refuse(index.meta.unused_splits)
    # The options that need every key in memory.
    by_key = spec.by_key + ["group"] * bool(spec.group or index.columns.keys() & {"_group", DRAW_GROUP})
    if by_key:
        fix = "Give fractions or counts, or give each split its own files: source={'train': ..., 'val': ...}."
        index = named.load_whole(index, f"data.split.{by_key[0]}", fix)
    from_source = tuple(name for name in SPLITS if name in map(split_of, index.meta.splits))
    partition = Partition.of_source(index, spec.stratify)
    groups = groups_of(index, spec.group, partition.rows("predict")) if by_key else None
    shares = resolve_shares(spec, from_source, partition.pool_size) if partition.pool_size else {}
    partition = _take_named(partition, shares, folder)
    is_drawn = spec.folds or any(isinstance(shares.get(name), int | float) and shares[name] for name in HELD_OUT_SPLITS)
    units = _with_found_groups(partition, groups, place) if is_drawn and DRAW_GROUP in index.columns else groups

    def row_blocks(pool: SplitPool[Any]) -> Iterator[tuple[str, Array]]:
        """Draws from the pool, and yields the rows of every split, a block at a time."""
        unit_name = "samples" if units is None else "groups"
        chosen = draw_shares(pool, shares, spec, unit_name) if partition.pool_size else {}
        check_requested(spec, [*chosen, *(name for name in partition.names if name != "train")], from_source)
        for name, rows in itertools.chain(partition.decided_blocks(), pool.row_blocks(chosen)):
            yield name, rows.astype(np.int32 if len(index) < 2**31 else np.int64)

    def in_blocks() -> Iterator[tuple[str, Array]]:
        log.info("splitting %s samples", f"{len(index):,}")
        yield from row_blocks(BlockwisePool(partition, spec.seed))

    if store_in and not by_key and len(index) > MAX_SORTED_SAMPLES:
        # Where the cache cannot be written, an index that is in memory can be split there too.
        with contextlib.suppress(*(() if index.is_lazy else (CacheError,))):
            subject = f"the split of {place} ({spec.to_stored()})"
            version = [_DRAW_VERSION, partition.digest, partition.names]
            kept = DiskArrays.of_blocks(store_in, subject, version, in_blocks())
            return Splits(_in_split_order(kept.arrays), from_source, kept)
    parts = defaultdict(list)
    for name, rows in row_blocks(InMemoryPool(partition, spec.seed, units)):
        parts[name].append(rows)
    splits = {name: np.concatenate(rows) for name, rows in parts.items()}
    if groups is not None:
        _check_groups(index, groups, splits)
    return Splits(_in_split_order(splits), from_source)


def _in_split_order(rows: dict[str, Array]) -> dict[str, Array]:
    return {name: rows[name] for name in sorted(rows, key=lambda name: SPLITS.index(split_of(name)))}


def _take_named(partition: Partition, shares: dict[str, Share], folder: Path | None) -> Partition:
    """Takes the samples that patterns and lists name out of the pool. Those named for `train` become the pool."""
    names = {name: share for name, share in reversed(shares.items()) if isinstance(share, str | tuple)}
    if not names:
        return partition
    pool = partition.rows("train")
    keys = partition.index.keys.take(pool)
    masks: dict[str, Array] = {}
    for name, share in names.items():
        where = f"data.split.{name}"
        if isinstance(share, tuple):
            mask = named.match_list(keys, share, folder, where)
        elif path := named.find_list(share, folder, where):
            mask = named.match_list(keys, named.read_list(path, where), folder, f"{where}: {path}")
        else:
            mask = named.match_pattern(keys, share, where)
            if name == "train":
                mask &= ~np.any(list(masks.values()), axis=0)
        for other, taken in masks.items():
            if (both := mask & taken).any():
                raise ConfigError(f"{keys[int(both.argmax())]!r} is in both {where} and {other}. Take it out of one.")
        masks[name] = mask
    masks.setdefault("train", ~np.any(list(masks.values()), axis=0))
    return partition.with_parts({name: pool[mask] for name, mask in masks.items()})


def groups_of(index: Index, pattern: re.Pattern[str] | None, exempt: Array | None) -> Array | None:
    """A hash of each sample's group, or None if there are no groups.

    The group is what `pattern` matches in the key or, without a pattern, what the source gave. The keys of the rows in
    `exempt` need not match.
    """
    if pattern is None:
        return index.columns.get("_group")

    def group(key: str) -> str:
        if not (match := pattern.search(key)):
            raise ConfigError(f"data.split.group={pattern.pattern!r} does not match {key!r}. It must match every key.")
        return "\0".join(match.groups("")) if pattern.groups else match[0]

    grouped = np.ones(len(index), bool)
    grouped[[] if exempt is None else exempt] = False
    return hash_texts(group(key) if wanted else key for key, wanted in zip(index.keys, grouped, strict=True))


def _with_found_groups(partition: Partition, groups: Array | None, place: str) -> Array | None:
    """The groups that a draw keeps together: the user's, merged with those that the source found."""
    index, pool = partition.index, partition.rows("train")
    found = index.columns[DRAW_GROUP]
    names, sizes = np.unique(found[pool][found[pool] != 0], return_counts=True)
    if 2 * sizes.max(initial=0) > len(pool) > 1:
        first, second = index.keys.take(pool[found[pool] == names[sizes.argmax()]][:2])
        Check.LARGE_GROUP.refuse(
            f"{place}: {sizes.max():,} of {len(pool):,} samples, such as {first!r} and {second!r}, share files, a "
            "video or a `group`, so no random split can keep them together. Give each split its own samples, by lists "
            "or sources, or have them split without these groups."
        )
        return groups
    return np.where(found == 0, index.hashes, found) if groups is None else merge_groups(groups, [found])


def _check_groups(index: Index, groups: Array, rows: dict[str, Array]) -> None:
    """Refuses a group that has samples in two splits, as lists and the source's own splits can cause."""
    names = [name for name in rows if name != "predict"]
    for position, name in enumerate(names):
        for other in names[:position]:
            if split_of(name) == split_of(other):
                continue
            both, here, there = np.intersect1d(groups[rows[name]], groups[rows[other]], return_indices=True)
            if len(both):
                raise ConfigError(
                    f"One group has {index.keys[rows[name][here[0]]]!r} in {name} and "
                    f"{index.keys[rows[other][there[0]]]!r} in {other}. Move one of them, or change the grouping."
                )

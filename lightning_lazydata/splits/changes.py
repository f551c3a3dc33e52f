"""Keeps a split through a new listing, and tells whether a split is still the one that a model was trained with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lightning_lazydata.errors import counted, warn
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.splits.assign import Splits
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, split_of
from lightning_lazydata.splits.spec import SplitSpec

# How many training samples a checkpoint names, by which to tell data that has only grown from other data.
_WITNESSES = 128


def _is_given(name: str, splits: Splits) -> bool:
    """Whether the source says which samples this set has. `train` is only what the drawn sets leave."""
    return name == "predict" or (name != "train" and split_of(name) in splits.from_source)


@dataclass(frozen=True)
class KeptSplits(Splits):
    """Splits that were carried over from an earlier listing."""

    #: The fingerprints that the drawn val and test sets had. They can only have lost samples since.
    drawn_as: Mapping[str, str] = field(default_factory=dict)


def carried_over(
    index: Index, splits: Splits, old_index: Index, old: Splits, old_fingerprints: Mapping[str, str]
) -> tuple[Index, Splits]:
    """A new listing, with the samples of `old` in `train` and in the drawn sets, and with no other new ones.

    It is left as it is if there is no training split to keep apart, or if a set has lost all of its samples.
    """
    drawn = [name for name in splits.rows if not _is_given(name, splits)]
    if "train" not in old.rows or index.is_lazy or old_index.is_lazy:
        return index, splits
    given = np.zeros(len(index), bool)
    for name in splits.rows.keys() - drawn:
        given[splits.rows[name]] = True
    rows = dict(splits.rows)
    for name in drawn:
        rows[name] = np.flatnonzero(~given & np.isin(index.hashes, old_index.hashes[old.rows.get(name, [])]))
    if not all(map(len, rows.values())):
        return index, splits
    if lost := sum(len(old[name]) - len(rows[name]) for name in drawn):
        warn(f"The split has lost {counted(lost, 'sample')} since it was drawn. The rest stay where they were.")
    # Unreadable samples are noted by their rows, which must then stay as they are.
    used = given | np.isin(index.hashes, old_index.hashes) | bool(index.meta.unreadable)
    renumbered = (np.cumsum(used) - 1).astype(np.int32 if len(index) < 2**31 else np.int64)
    return index if used.all() else index.take(np.flatnonzero(used)), KeptSplits(
        {name: renumbered[own] for name, own in rows.items()},
        splits.from_source,
        drawn_as={name: old_fingerprints[name] for name in drawn if name != "train"},
    )


def fingerprints(index: Index, splits: Splits) -> dict[str, str]:
    """For each set, a hash of its keys that does not depend on their order."""
    return {
        name: f"{sum(int(mix(index.hashes[rows[block]], 0).sum()) for block in blocks(len(rows))) % 2**64:016x}"
        for name, rows in splits.rows.items()
    }


def record(index: Index, splits: Splits, now: Mapping[str, str], spec: SplitSpec) -> dict[str, str]:
    """What a checkpoint holds of the split that a model trains with, whose fingerprints are `now`."""
    rows = splits["train"]
    witnesses = index.hashes[rows[np.linspace(0, len(rows) - 1, min(_WITNESSES, len(rows))).astype(int)]]
    return {
        **now,
        "spec": spec.to_stored() if spec.stable else "",
        "witnesses": witnesses.astype(">u8").tobytes().hex(),
    }


def changed_sets(
    index: Index, splits: Splits, now: Mapping[str, str], spec: SplitSpec, trained: Mapping[str, str]
) -> list[str]:
    """The val and test sets that may have taken in samples of the training split whose `record` is `trained`."""
    train_changed = now.get("train") not in (None, trained.get("train"))
    changed = [
        name
        for name in now
        if split_of(name) in HELD_OUT_SPLITS
        and now[name] != trained.get(name)
        # A source's own set is other data, such as a second benchmark, unless the training files changed too.
        and (train_changed or not _is_given(name, splits))
    ]
    if not changed or "witnesses" not in trained:
        return changed
    witnesses = np.frombuffer(bytes.fromhex(trained["witnesses"]), ">u8").astype(np.uint64)
    # With no training split, they can only be among the samples that are scored.
    searched = [splits["train"]] if "train" in now else splits.rows.values()
    found = sum(
        int(np.isin(index.hashes[rows[block]], witnesses).sum()) for rows in searched for block in blocks(len(rows))
    )
    only_grown = found == len(witnesses) and spec.to_stored() == trained["spec"]
    other_data = "train" not in now and 2 * found < len(witnesses)
    return [] if only_grown or other_data else changed

"""The split of a checkpoint from an earlier release, which has only a `record`: a hash of each set's keys."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import rows_with
from lightning_lazydata.splits.assign import Splits
from lightning_lazydata.splits.names import split_of
from lightning_lazydata.splits.spec import SplitSpec

# How many training samples a record names, by which to tell the same data from other data.
_WITNESSES = 128


def record(index: Index, splits: Splits, spec: SplitSpec) -> dict[str, str]:
    """All that earlier releases kept of a model's split, and can read."""
    rows = splits["train"]
    witnesses = index.hashes[rows[np.linspace(0, len(rows) - 1, min(_WITNESSES, len(rows))).astype(int)]]
    return {
        **splits.fingerprints(index),
        "spec": spec.to_stored() if spec.stable else "",
        "witnesses": witnesses.astype(">u8").tobytes().hex(),
    }


def is_recorded(index: Index, splits: Splits, trained: Mapping[str, str]) -> bool:
    """Whether these train, val and test sets are those of the record `trained`."""
    now = splits.fingerprints(index)
    return all(now.get(name) == trained.get(name) for name in {*now, *trained} - {"predict", "spec", "witnesses"})


def recorded_splits(index: Index, trained: Mapping[str, str], draw: Callable[[Index], Splits]) -> Splits | None:
    """The splits of the record `trained`, or None if `draw` cannot make them again.

    Earlier releases drew by keys alone and kept copies, and they used fewer of the data's own groups and splits.
    """
    columns = {name: column for name, column in index.columns.items() if name != DRAW_GROUP}
    ungrouped = Index.of_columns(columns, index.meta).with_meta(unused_splits=None)
    for variant in (ungrouped, ungrouped.with_meta(splits=[])):
        with contextlib.suppress(ConfigError):
            if is_recorded(index, splits := draw(variant), trained):
                return splits
    return None


def changed_sets(index: Index, splits: Splits, trained: Mapping[str, str]) -> list[str]:
    """The val and test sets that may have taken in samples of the training split of the record `trained`."""
    now = splits.fingerprints(index)
    train_changed = now.get("train") not in (None, trained.get("train"))
    # A source's own set is other data, such as a second benchmark, unless the training files changed too.
    suspects = [name for name in splits.held_out if train_changed or split_of(name) not in splits.from_source]
    if not (changed := [name for name in suspects if now[name] != trained.get(name)]) or "train" in now:
        return changed
    # With no training split, it is other data too unless it has most of the witnesses.
    witnesses = np.frombuffer(bytes.fromhex(trained.get("witnesses", "")), ">u8").astype(np.uint64)
    return changed if 2 * len(rows_with(witnesses, index.hashes)) >= len(witnesses) else []

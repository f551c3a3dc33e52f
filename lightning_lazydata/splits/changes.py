"""Tells whether a split is still the one that a model was trained with."""

from collections.abc import Mapping

from lightning_lazydata.core.index import Index, mix
from lightning_lazydata.core.lazy_columns import blocks
from lightning_lazydata.splits.assign import Splits
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, split_of


def fingerprints(index: Index, splits: Splits) -> dict[str, str]:
    """For each set, a hash of its keys that does not depend on their order. Checkpoints hold these."""
    return {
        name: f"{sum(int(mix(index.hashes[rows[block]], 0).sum()) for block in blocks(len(rows))) % 2**64:016x}"
        for name, rows in splits.rows.items()
    }


def changed_sets(splits: Splits, now: Mapping[str, str], trained: Mapping[str, str]) -> list[str]:
    """The val and test sets that may have taken in samples of the old training split, given both fingerprints."""
    train_changed = now.get("train") not in (None, trained.get("train"))
    return [
        name
        for name in now
        if split_of(name) in HELD_OUT_SPLITS
        and now[name] != trained.get(name)
        # A source's own set is other data, such as a second benchmark, unless the training files changed too.
        and (train_changed or split_of(name) not in splits.from_source)
    ]

"""Tells whether a split is still the one in a checkpoint of an earlier release, or in saved lists of row numbers."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.files.atomic import read_json, write_json
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.splits.assign import Splits
from lightning_lazydata.splits.contents import SampleSet
from lightning_lazydata.splits.names import split_of
from lightning_lazydata.splits.spec import SplitSpec

# How many training samples a record names, by which to tell the same data from other data.
_WITNESSES = 128
#: Beside a list of positional keys lies a file with this after its name, which has a hash of the rows' contents.
_ROWS, _ROWS_FORMAT = ".rows", 1


def fingerprints(index: Index, splits: Splits) -> dict[str, str]:
    """For each set, a hash of its keys that does not depend on their order."""
    return {
        name: f"{sum(int(mix(index.hashes[rows[block]], 0).sum()) for block in blocks(len(rows))) % 2**64:016x}"
        for name, rows in splits.rows.items()
    }


def record(index: Index, splits: Splits, now: Mapping[str, str], spec: SplitSpec) -> dict[str, str]:
    """All that earlier releases kept of a model's split, and can read. `now` has the sets' fingerprints."""
    rows = splits["train"]
    witnesses = index.hashes[rows[np.linspace(0, len(rows) - 1, min(_WITNESSES, len(rows))).astype(int)]]
    return {
        **now,
        "spec": spec.to_stored() if spec.stable else "",
        "witnesses": witnesses.astype(">u8").tobytes().hex(),
    }


def is_recorded(now: Mapping[str, str], trained: Mapping[str, str]) -> bool:
    """Whether the train, val and test sets with the fingerprints `now` are those of the `record` called `trained`."""
    names = {*now, *trained} - {"predict", "spec", "witnesses"}
    return all(now.get(name) == trained.get(name) for name in names)


def changed_sets(index: Index, splits: Splits, now: Mapping[str, str], trained: Mapping[str, str]) -> list[str]:
    """The val and test sets that may have taken in samples of the training split whose `record` is `trained`."""
    train_changed = now.get("train") not in (None, trained.get("train"))
    # A source's own set is other data, such as a second benchmark, unless the training files changed too.
    suspects = [name for name in splits.held_out if train_changed or split_of(name) not in splits.from_source]
    if not (changed := [name for name in suspects if now[name] != trained.get(name)]) or "train" in now:
        return changed
    # With no training split, it is other data too unless it has most of the witnesses.
    witnesses = np.frombuffer(bytes.fromhex(trained.get("witnesses", "")), ">u8").astype(np.uint64)
    found = sum(int(np.isin(index.hashes[block], witnesses).sum()) for block in blocks(len(index)))
    return changed if 2 * found >= len(witnesses) else []


def _rows_note(listed: SampleSet) -> dict[str, int]:
    keys = SampleSet(listed.index, listed.index.hashes, listed.rows).fingerprint(keys=False)
    return {"format": _ROWS_FORMAT, "keys": keys, "contents": listed.fingerprint()}


def note_rows(path: Path, listed: SampleSet) -> None:
    """Notes beside a saved list which contents its keys stand for."""
    write_json(path.with_name(path.name + _ROWS), _rows_note(listed))


def check_rows(path: Path, listed: SampleSet) -> None:
    """Raises if the keys of a saved list now stand for other contents. A list that was edited since is not checked."""
    if not (saved := read_json(path.with_name(path.name + _ROWS))) or saved.get("format") != _ROWS_FORMAT:
        return
    if saved.get("keys") == (now := _rows_note(listed))["keys"] and saved.get("contents") != now["contents"]:
        Check.CHANGED_SPLIT.refuse(
            f"{path} lists rows by their numbers, and other samples are in those rows than when it was saved. Restore "
            "the data. To keep a split while rows come and go, give a table a key column, or set data.split.stable.",
            error=ConfigError,
        )

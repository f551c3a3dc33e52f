"""`HeldOut`: which samples a model was trained on, and which were held out from it. Checkpoints hold it.

It keeps the held-out samples in their sets when the data changes, and finds trained samples in a set to be scored.
"""

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.hashing import among, mix
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.splits.assign import Splits, groups_of
from lightning_lazydata.splits.contents import SampleSet, gathered, is_copyable, scratch_array
from lightning_lazydata.splits.spec import SplitSpec

FORMAT = 1
#: The most samples that are kept of `train`, and of each held-out set. Of a larger one, a random sample is kept.
MOST_KEPT = 1 << 20
#: Data that has less than this share of a held-out set is other data, which has those few samples by chance.
_LEAST_SHARED = 0.1
#: How many rows beyond twice the expected number may equal trained ones by chance.
_CHANCE_MARGIN = 4
#: A held-out sample: its content, and short hashes of its key and its label.
_MEMBER = np.dtype([("content", "<u8"), ("key", "<u4"), ("label", "<u2")])


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The samples of the split that a model was trained with, known by their contents."""

    #: The `split` argument, as text.
    spec: str
    #: Where the data was.
    place: str
    #: The fingerprint of each val and test set, and under "" that of the whole index.
    fingerprints: Mapping[str, int]
    #: The samples of each set that was drawn.
    members: Mapping[str, Array]
    #: The sorted contents of the samples that were trained on, in this fit and those that it resumes.
    trained: Array

    @classmethod
    def of(
        cls, data: SampleSet, train: SampleSet, splits: Splits, spec: SplitSpec, place: str, before: "HeldOut | None"
    ) -> Self:
        """The record for a model that now trains on `train`, with these splits of `data`, and has trained `before`."""
        sets = {name: dataclasses.replace(data, rows=splits[name]) for name in splits.held_out}
        trained = np.sort(data.contents[train.some_rows(MOST_KEPT)])
        if before:
            trained = np.sort(np.concatenate([trained, before.trained[~among(trained, before.trained)]]))
        return cls(
            spec.to_stored(),
            place,
            {"": data.fingerprint()} | {name: one.fingerprint() for name, one in sets.items()},
            {name: _members(data, sets[name].some_rows(MOST_KEPT)) for name in splits.drawn(spec)},
            trained[np.linspace(0, len(trained) - 1, min(len(trained), MOST_KEPT)).round().astype(int)],
        )

    def keep(self, data: SampleSet, positions: Array, splits: Splits, spec: SplitSpec, place: str) -> Splits:
        """Today's `splits` with the model's held-out samples back in their sets, and no others in the drawn sets.

        They are returned as they are for another `split`, and for other data, where a drawn set would shrink to nearly
        nothing. `positions` says which rows' keys are positions, and not names.
        """
        drawn = {name: dataclasses.replace(data, rows=splits[name]) for name in splits.drawn(spec)}
        if spec.to_stored() != self.spec or not drawn.keys() <= self.members.keys():
            return splits
        if all(one.fingerprint() == self.fingerprints[name] for name, one in drawn.items()):
            return splits
        pool = [splits.rows.get("train", np.arange(0)), *(one.rows for one in drawn.values())]
        # A held-out sample may be in the pool or in no split. Samples with no label may be in `predict` besides.
        decided = [rows for name, rows in splits.rows.items() if name not in drawn]
        free = _mask(splits, data, ([data.rows], True), (decided, False), (pool, True))
        members = np.concatenate([self.members[name] for name in drawn])
        found = self._find(members, data, free, positions, place)
        sets = np.split(found, np.cumsum([len(self.members[name]) for name in drawn])[:-1])
        rows = {name: np.sort(own[own >= 0]).astype(pool[0].dtype) for name, own in zip(drawn, sets, strict=True)}
        if any(len(rows[name]) < _LEAST_SHARED * min(len(self.members[name]), len(splits[name])) for name in drawn):
            return splits
        if "train" in splits.rows:
            # A `train` that is a subset stays one.
            takes_rest = sum(map(len, splits.rows.values())) >= len(data.rows)
            held = [*rows.values(), self._new_group_mates(data, spec, splits, found[found >= 0])]
            trains = _mask(splits, data, (pool if takes_rest else pool[:1], True), (held, False))
            marked = (block.start + np.flatnonzero(trains[block]) for block in blocks(len(trains)))
            rows["train"] = gathered(splits, marked, int(np.count_nonzero(trains)), pool[0].dtype)
        return dataclasses.replace(splits, rows=splits.rows | rows) if all(map(len, rows.values())) else splits

    def _find(self, members: Array, data: SampleSet, free: Array, positions: Array, place: str) -> Array:
        """The row that each member is in now, or -1."""
        contents, keys = np.sort(members["content"]), np.sort(members["key"])
        likely = (
            rows[free[rows] & (among(contents, own) | among(keys, hashes.astype(np.uint32)))]
            for rows, own, hashes in data.blocks()
        )
        now = _members(data, rows := np.concatenate(list(likely)))
        untrained = ~among(self.trained, now["content"])
        # Other data may have the same names, so names count only where it is plainly the same data.
        is_same = place == self.place or among(contents, now["content"]).any() or not untrained.all()
        found, taken = np.full(len(members), -1), np.zeros(len(rows), bool)
        # Rows of features may repeat, so the closest match comes first.
        for fields, allowed in (
            (("content", "key", "label"), True),
            (("content", "label"), True),
            (("content",), untrained | is_copyable(now["content"])),
            (("key",), untrained & ~positions[rows] & is_same),
        ):
            lost, left = np.flatnonzero(found < 0), np.flatnonzero(~taken & allowed)
            marks = _numbered(members[lost], fields), _numbered(now[left], fields)
            _, ours, theirs = np.intersect1d(*marks, assume_unique=True, return_indices=True)
            found[lost[ours]], taken[left[theirs]] = rows[left[theirs]], True
        return found

    def _new_group_mates(self, data: SampleSet, spec: SplitSpec, splits: Splits, held: Array) -> Array:
        """The untrained rows that are in a group with one of the rows `held`, and so may not join `train`."""
        index, mates = data.index.whole() if spec.group else data.index, [np.arange(0)]
        for groups in (groups_of(index, spec.group, splits.rows.get("predict")), index.columns.get(DRAW_GROUP)):
            if groups is not None:
                mates.append(np.flatnonzero(np.isin(groups, groups[held]) & (groups != 0)))
        rows = np.concatenate(mates)
        return np.asarray(rows[~among(self.trained, data.contents[rows])])

    def trained_rows(self, data: SampleSet, name: str, splits: Splits, spec: SplitSpec, may_repeat: bool) -> Array:
        """The rows of a val or test set that the model was trained on.

        With `may_repeat`, images and texts are judged as rows of features are.
        """
        scored = dataclasses.replace(data, rows=splits[name])
        rows = np.concatenate([rows[among(self.trained, contents)] for rows, contents, _ in scored.blocks()])
        copyable = is_copyable(data.contents[rows]) & (not may_repeat)
        if copyable.all() or scored.fingerprint() == self.fingerprints.get(name):
            return np.asarray(rows[copyable])
        # Rows of features may repeat, so those that were held out prove nothing, and neither do a few others.
        features = _members(data, rows[~copyable])
        held = np.concatenate([np.zeros(0, _MEMBER), *self.members.values()])
        fields = ("content",) if spec.to_stored() == self.spec else ("content", "key")
        suspect = ~np.isin(_numbered(features, fields), _numbered(held, fields))
        if data.fingerprint() != self.fingerprints[""]:
            contents, counts = np.unique(self.trained, return_counts=True)
            suspect &= among(contents[counts == 1], features["content"])
            # A fresh row repeats a row that training had once about as often as a trained row had one twin.
            chance = 2 * np.count_nonzero(counts == 2) / len(self.trained)
            suspect &= suspect.sum() > 2 * chance * len(scored.rows) + min(_CHANCE_MARGIN, len(scored.rows) / 2)
        return np.concatenate([rows[copyable], rows[~copyable][suspect]])

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints."""
        return {
            "format": FORMAT,
            "spec": self.spec,
            "place": self.place,
            "fingerprints": {name: f"{value:016x}" for name, value in self.fingerprints.items()},
            "members": {name: base64.b64encode(own.tobytes()).decode() for name, own in self.members.items()},
            "trained": base64.b64encode(self.trained.astype("<u8").tobytes()).decode(),
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        if stored["format"] > FORMAT:
            raise ConfigError("The checkpoint's held-out samples are from a later release. Upgrade this package.")
        return cls(
            stored["spec"],
            stored["place"],
            {name: int(value, 16) for name, value in stored["fingerprints"].items()},
            {name: np.frombuffer(base64.b64decode(own), _MEMBER) for name, own in stored["members"].items()},
            np.frombuffer(base64.b64decode(stored["trained"]), "<u8"),
        )


def _members(data: SampleSet, rows: Array) -> Array:
    members = np.zeros(len(rows), _MEMBER)
    members["content"], members["key"] = data.contents[rows], data.index.hashes[rows]
    if "label" in data.index.columns and len(rows):
        bits = np.asarray(data.index.columns["label"][rows], np.float32).view(np.uint32).reshape(len(rows), -1)
        members["label"] = mix(bits, np.arange(bits.shape[1]), 0).sum(axis=1)
    return members


def _numbered(members: Array, fields: tuple[str, ...]) -> Array:
    """A hash of these fields of each member. Equal members are told apart by their order, to match in pairs."""
    marks = mix(np.zeros(len(members)), *(members[field] for field in fields))
    order, repeats = np.argsort(marks, kind="stable"), np.empty(len(marks), np.int64)
    repeats[order] = np.arange(len(marks)) - np.searchsorted(marks[order], marks[order])
    return mix(marks, repeats)


def _mask(splits: Splits, data: SampleSet, *marks: tuple[list[Array], bool]) -> Array:
    """A mask of the data's rows, in which each of the `marks` in turn gives some sets of rows a value."""
    mask = scratch_array(splits, len(data.index), bool)
    for sets, value in marks:
        for rows in sets:
            for block in blocks(len(rows)):
                mask[rows[block]] = value
    return mask

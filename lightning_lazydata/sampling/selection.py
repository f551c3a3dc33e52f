"""What `dm.select` chose of the training split, and the search for keys in a split."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import torch
import xxhash

from lightning_lazydata.errors import ConfigError, counted, log
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import MOST_IN_MEMORY, blocks
from lightning_lazydata.sampling.batch_sampler import Position


@dataclass(frozen=True, eq=False)
class Selected:
    """Some training samples, by the hashes of their keys, and their weights. With no hashes, it is the whole split."""

    hashes: Array | None = None
    weights: Array | None = None

    @classmethod
    def of(cls, index: Index, rows: Array, keys: Iterable[str] | None, weights: Any) -> Self:
        """Checks the arguments of `dm.select` against the training split, which is `rows` of the index."""
        if keys is None and weights is None:
            return cls()
        if keys is None and index.is_lazy and len(rows) > MOST_IN_MEMORY:
            raise ConfigError(
                f"select holds its samples in memory, so it takes up to {MOST_IN_MEMORY:,} lines, not {len(rows):,}. "
                "Give the keys of fewer."
            )
        chosen = np.asarray(rows) if keys is None else rows[positions_of(keys, index, rows, "train")]
        order = np.argsort(chosen)
        if len(twice := np.flatnonzero(np.diff(chosen[order]) == 0)):
            raise ConfigError(
                f"select: keys has {index.keys[chosen[order[twice[0]]]]!r} twice. List each once; to draw one more "
                "often, give weights."
            )
        if weights is not None:
            weights = _as_floats(weights, len(chosen), "dm.keys('train')" if keys is None else "keys")
            check_weights(weights, index, chosen, "select")
        return cls(index.hashes[chosen[order]], None if weights is None else weights[order])

    @functools.cached_property
    def digest(self) -> str:
        arrays = (array for array in (self.hashes, self.weights) if array is not None)
        return " ".join(xxhash.xxh3_64_hexdigest(as_bytes(array).data) for array in arrays)

    def within(self, index: Index, rows: Array) -> tuple[Array | None, Array | None]:
        """The samples' positions in the training split, in its order, and their weights."""
        if self.hashes is None:
            return None, None
        positions = _locate(self.hashes, len(rows), lambda block: index.hashes[rows[block]])
        missing = int((positions < 0).sum())
        order = np.argsort(positions)[missing:]
        weights = None if self.weights is None else self.weights[order]
        if not len(order) or (weights is not None and not weights.any()):
            raise ConfigError("None of the selected samples is in the training split any more. Call dm.select again.")
        if missing:
            log.info("the training split has lost %s of those selected; using the rest", counted(missing, "sample"))
        return positions[order].astype(rows.dtype), weights

    def drawn_rows(self, index: Index, rows: Array) -> Array:
        """The rows of the training split that can be drawn: those selected, less any with a weight of 0."""
        positions, weights = self.within(index, rows)
        if positions is None:
            return rows
        return np.asarray(rows[positions if weights is None else positions[weights > 0]])

    def to_stored(self) -> dict[str, torch.Tensor | None]:
        """Its form in checkpoints, which hold tensors but no arrays."""
        return {
            "hashes": None if self.hashes is None else torch.tensor(self.hashes.view(np.int64)),
            "weights": None if self.weights is None else torch.tensor(self.weights),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, torch.Tensor | None]) -> Self:
        hashes, weights = stored["hashes"], stored["weights"]
        return cls(
            None if hashes is None else hashes.cpu().numpy().view(np.uint64),
            None if weights is None else weights.cpu().numpy(),
        )


@dataclass
class OrderState:
    """What the training sampler is made from, besides the module's arguments. A checkpoint holds it."""

    #: What the current pass draws from. None if `select` has never been called.
    selected: Selected | None = None
    #: What `select` has chosen for the next epoch.
    pending: Selected | None = None
    #: The epoch of the current pass, for which a sampler that is a function was called.
    epoch: int = 0
    #: Outside a fit, the next batch of a module that is a later part of a `Combined`.
    cycled: Position = field(default_factory=Position)

    @property
    def has_selection(self) -> bool:
        return bool(self.selected or self.pending)

    def take_up(self, position: Position) -> Position:
        """Puts the pending selection in force. Returns where to go on: a pass over other samples starts anew."""
        old, self.selected, self.pending = self.selected or Selected(), self.pending or self.selected, None
        changed = self.selected is not None and self.selected.digest != old.digest
        return Position(position.epoch + 1) if changed and position.consumed else position

    def to_stored(self) -> dict[str, Any]:
        return {
            "selected": self.selected and self.selected.to_stored(),
            "pending": self.pending and self.pending.to_stored(),
            "epoch": self.epoch,
            "cycled": asdict(self.cycled),
        }

    def load(self, stored: dict[str, Any] | None) -> None:
        """Restores a checkpoint's state. If that has no selection, the module's own holds from the next epoch."""
        own, stored = self.pending or self.selected, stored or OrderState().to_stored()
        self.selected = stored["selected"] and Selected.from_stored(stored["selected"])
        self.pending = stored["pending"] and Selected.from_stored(stored["pending"])
        self.epoch, self.cycled = stored["epoch"], Position(**stored["cycled"])
        if (restored := self.pending or self.selected) is None:
            self.pending = own
        elif own and own.digest != restored.digest:
            log.info("the checkpoint's selection replaces the module's; to change it, call select in on_train_start")


def positions_of(keys: Iterable[str], index: Index, rows: Array, split: str) -> Array:
    """Where each of the keys stands in a split, which is `rows` of the index."""
    try:
        texts = None if isinstance(keys, str) else Texts.of(keys)
    except (AttributeError, TypeError):
        texts = None
    if texts is None or not len(texts):
        raise ConfigError(
            f"keys must be a list of one or more of dm.keys({split!r}). For a batch's `index` value i, the key is "
            "dm.keys()[i]."
        )

    # The index's own hashes will not do, since those of lines are not made from their keys.
    def key_hashes(block: slice) -> Array:
        return hash_texts(index.keys.take(rows[block]) if isinstance(index.keys, Texts) else index.keys[rows[block]])

    positions = _locate(hash_texts(texts), len(rows), key_hashes)
    if positions.min() < 0:
        raise ConfigError(
            f"keys has {texts[int(positions.argmin())]!r}, which is not in the {split} split. Give only keys from "
            f"dm.keys({split!r}), such as {index.keys[int(rows[0])]!r}."
        )
    return positions


def _locate(wanted: Array, count: int, hashes_of: Callable[[slice], Array]) -> Array:
    """The position of each wanted hash among `count` others, which are read a block at a time, or -1."""
    distinct, back = np.unique(wanted, return_inverse=True)
    positions = np.full(len(distinct), -1)
    for block in blocks(count):
        hashes = hashes_of(block)
        nearest = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
        hits = np.flatnonzero(distinct[nearest] == hashes)
        positions[nearest[hits]] = block.start + hits
    return np.asarray(positions[back])


def _as_floats(weights: Any, count: int, keys: str) -> Array:
    try:
        array = np.array(weights.detach().cpu().double().numpy() if torch.is_tensor(weights) else weights, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"select: weights are not numbers ({error}). Give one for each of {keys}.") from error
    if array.shape != (count,):
        raise ConfigError(f"select: weights has the shape {array.shape}. Give one for each of the {count:,} {keys}.")
    return array


def check_weights(weights: Array, index: Index, rows: Array, where: str) -> None:
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any() or not weights.any():
        at = int(bad.argmax())
        raise ConfigError(
            f"{where}: {index.keys[rows[at]]} has the weight {weights[at]}. Weights must be 0 or more, and not all 0."
        )

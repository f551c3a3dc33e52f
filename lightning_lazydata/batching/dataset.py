"""What `dm.dataset(split)` returns."""

import dataclasses
import mmap
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.pipeline.schedule import in_force
from lightning_lazydata.sampling import distributed
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sampling.selection import Selected

# Items of a larger split share counters, which only makes them skip some epochs' draws.
_MOST_COUNTERS = 1 << 24


class SplitDataset(Dataset[Any]):
    """A split as a map-style Dataset.

    Through the `train` stage, the first read of an item has the pixels that the loader gives it in epoch 0, the next
    those of epoch 1, and so on, whichever worker reads it. One that is made during a fit starts from the
    Trainer's epoch. After `set_epoch`, every read has those of that epoch.
    """

    def __init__(self, collators: Mapping[int, Collator], rows: Array, image_format: ImageFormat, seed: int) -> None:
        """`collators` has the one to use from each epoch on. Without a schedule, that is only the one of epoch 0."""
        self.collators, self.rows, self.image_format, self._seed = collators, rows, image_format, seed
        self._selection = Selected().digest
        self._trains, self._rank = self.collator.stage.name == "train", distributed.rank_and_world(None)[0]
        #: Whether an epoch is chosen, that epoch or else the first, and then how often each item has been read.
        self._state = _shared_with_workers(2 + min(len(rows), _MOST_COUNTERS) * self._trains)
        self._state[1] = distributed.fit_epoch()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._state.is_shared():  # type: ignore[no-untyped-call]
            self._state = _shared_with_workers(len(self._state)).copy_(self._state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("transform", "transforms", "target_transform"):
            raise ConfigError(f"Setting dataset.{name} would change nothing. Assign a new dm.pipeline.")
        super().__setattr__(name, value)

    @property
    def collator(self) -> Collator:
        """The collator of epoch 0."""
        return self.collators[0]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose augmentation the `train` stage draws. Evaluation always draws as epoch 0."""
        self._state.numpy()[:2] = True, operator.index(epoch)

    def follow_selection(self, selected: Selected) -> bool:
        """Has steps such as Mosaic take their partners from these samples alone. Returns whether that is a change."""
        if selected.digest == self._selection or not any(one.partners for one in self.collators.values()):
            return False
        self._selection = selected.digest
        self.collators = {epoch: with_partners_of(one, selected, self.rows) for epoch, one in self.collators.items()}
        return True

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Any:
        return self._items([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[Any]:
        """The items at these positions, made together. A DataLoader calls it for each batch."""
        return self._items(positions)

    def _items(self, positions: Sequence[int]) -> list[Any]:
        places = np.array([range(len(self))[operator.index(position)] for position in positions], np.intp)
        epochs = np.array([self._next_epoch(place) for place in places.tolist()])
        items: dict[int, Any] = {}
        # Each rank counts its own reads, so the rank keeps their draws apart.
        repeat = self._rank if self._trains and not self._state[0] else 0
        for epoch in set(epochs.tolist()):
            chosen, collator = np.flatnonzero(epochs == epoch), self.collators[in_force(self.collators, epoch)]
            request = BatchRequest(self.rows[places[chosen]], np.full(len(chosen), repeat), self._seed, epoch)
            made = collator.items(request, self.image_format)
            items.update(zip(chosen.tolist(), map(collator.output.format, made), strict=True))
        return [items[at] for at in range(len(places))]

    def _next_epoch(self, position: int) -> int:
        """The epoch whose draws this read of an item gets."""
        state = self._state.numpy()
        if not self._trains or state[0]:
            return int(state[1]) * self._trains
        counter = 2 + position % _MOST_COUNTERS
        state[counter] += 1
        return int(state[1] + state[counter]) - 1


def with_partners_of(collator: Collator, selected: Selected, rows: Array) -> Collator:
    """The collator, with any partners drawn from what is selected of these training rows."""
    if not (partners := collator.partners):
        return collator
    return dataclasses.replace(
        collator, partners=partners._replace(rows=selected.drawn_rows(partners.samples.index, rows))
    )


def _shared_with_workers(count: int) -> torch.Tensor:
    """Zeros that take no memory until they are used. A forked worker inherits them, and torch sends a spawned one."""
    return torch.frombuffer(mmap.mmap(-1, 8 * count), dtype=torch.int64)

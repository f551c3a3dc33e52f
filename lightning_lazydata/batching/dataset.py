"""A split as a plain map-style Dataset."""

import operator
from typing import Any

from torch.utils.data import Dataset

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.images import Layout
from lightning_lazydata.core.sample import Array
from lightning_lazydata.sampling.batch_sampler import Draw


class SplitDataset(Dataset[Any]):
    """Item i is sample i of the split, with the pixels that the loader gives it in the same epoch."""

    def __init__(self, maker: Collator, rows: Array, layout: Layout, seed: int) -> None:
        self.maker, self.rows, self.layout, self._seed = maker, rows, layout, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose augmentation the `train` stage draws. Evaluation always draws as epoch 0."""
        self._epoch = operator.index(epoch) if self.maker.stage.name == "train" else 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Any:
        draw = Draw.once(self.rows[[operator.index(position)]], self._seed, self._epoch)
        return self.maker.output.format(self.maker.items(draw, self.layout)[0])

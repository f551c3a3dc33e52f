"""What `dm.dataset(split)` returns."""

import operator
from typing import Any

from torch.utils.data import Dataset

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.core.sample import Array
from lightning_lazydata.sampling.batch_sampler import BatchRequest


class SplitDataset(Dataset[Any]):
    """A split as a map-style Dataset. An item has the pixels that the loader gives it in the same epoch."""

    def __init__(self, collator: Collator, rows: Array, image_format: ImageFormat, seed: int) -> None:
        self.collator, self.rows, self.image_format, self._seed = collator, rows, image_format, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose augmentation the `train` stage draws. Evaluation always draws as epoch 0."""
        self._epoch = operator.index(epoch) if self.collator.stage.name == "train" else 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> Any:
        request = BatchRequest.once(self.rows[[operator.index(position)]], self._seed, self._epoch)
        return self.collator.output.format(self.collator.items(request, self.image_format)[0])

"""Samples that are held in memory, so that a collator can batch them without a cache."""

from collections.abc import Mapping, Sequence

from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.index import Index
from lightning_lazydata.samples.stored import Samples


class InMemorySamples(Samples):
    """Samples after `fixed`, in a list or a mapping by their rows in the index."""

    lazy = True

    def __init__(self, index: Index, samples: Mapping[int, Sample] | Sequence[Sample]) -> None:
        super().__init__(index)
        self._samples = samples

    def maps_pixels(self, axes: int) -> bool:
        return True

    def read(self, row: int, seed: int | None = None) -> Sample:
        return dict(self._samples[row])

"""The training loader of a `Combined`."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from lightning_lazydata.loading.loader import Loader
from lightning_lazydata.loading.rebuilt import check_collate_fn


class CombinedLoader(DataLoader[Any]):
    """Yields a dict with a batch of each part's loader. To Lightning and Fabric, it looks like the first part's."""

    def __init__(self, loaders: Mapping[str, Loader]) -> None:
        self.loaders = {name: _as_part(loader, number) for number, (name, loader) in enumerate(loaders.items())}
        first = next(iter(self.loaders.values()))
        super().__init__(
            first.dataset, batch_sampler=first.batch_sampler, num_workers=first.num_workers, collate_fn=first.collate_fn
        )
        self.__dict__.update(sampler=first.sampler, batch_size=first.batch_size, drop_last=first.drop_last)
        self.set_epoch = first.set_epoch

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning clears `_iterator` to stop a loader's workers.
        for loader in self.loaders.values() if name == "_iterator" else ():
            setattr(loader, name, value)
        super().__setattr__(name, value)

    def state_dict(self) -> dict[str, Any]:
        """See `Loader.state_dict`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `Loader.state_dict`."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        check_collate_fn(self)
        first, *others = self.loaders.values()
        with contextlib.ExitStack() as stack:
            parts = [stack.enter_context(contextlib.closing(part)) for part in (iter(first), *map(_cycled, others))]
            # zip asks the first part first, so no batch of another is drawn in vain.
            for batches in zip(*parts, strict=False):
                yield dict(zip(self.loaders, batches, strict=True))


def _as_part(loader: Loader, number: int) -> Loader:
    sampling = dataclasses.replace(loader.config.sampling, part=number)
    return Loader(loader.dataset, dataclasses.replace(loader.config, sampling=sampling))


def _cycled(loader: Loader) -> Generator[Any, None, None]:
    while True:
        yield from loader

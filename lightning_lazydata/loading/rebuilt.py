"""Stops a plain DataLoader that another library has built from the parts of one of ours.

Shuffling, the division among ranks, collating and the `batch` stage all happen in our loaders' `__iter__`. A loader
made from their `dataset`, `sampler` and `collate_fn`, as by accelerate's `prepare`, would lose them in silence.
"""

from typing import Any, NoReturn

from torch.utils.data import DataLoader

from lightning_lazydata.errors import ConfigError


def refuse_rebuilt(*_: Any) -> NoReturn:
    raise ConfigError(
        "This DataLoader was rebuilt from the parts of a LazyDataModule's loader, as accelerator.prepare does. It "
        "would lose the shuffling, the division among processes and the batch stage. Iterate over the module's loader "
        "itself, which gives each process its share, and move its batches to the device. For a loader of your own, "
        "use dm.dataset(split)."
    )


def check_collate_fn(loader: DataLoader[Any]) -> None:
    """Raises if the `collate_fn` of one of our loaders, which they never call, has been replaced."""
    if loader.collate_fn is not refuse_rebuilt:
        raise ConfigError("Setting a loader's collate_fn would change nothing. Pass it to LazyDataModule.")

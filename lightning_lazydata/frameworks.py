"""Base classes for both of Lightning's names: `lightning.pytorch` and `pytorch_lightning`.

These are two copies of the same code, which are installed together. Each Trainer takes only its own copy's classes.
"""

from typing import TYPE_CHECKING

import lightning.fabric
import lightning.pytorch
import lightning_fabric
import pytorch_lightning
from lightning_utilities.core.overrides import is_overridden

_COPIES = (lightning.pytorch, pytorch_lightning)
TRAINERS = tuple(copy.Trainer for copy in _COPIES)
FABRICS = (lightning.fabric.Fabric, lightning_fabric.Fabric)
#: The strategies under which each rank holds a part of the model.
SHARDING_STRATEGIES = tuple(
    getattr(copy.strategies, name)
    for copy in _COPIES
    for name in ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
)


if TYPE_CHECKING:
    # To a type checker, the copies' hooks contradict each other.
    DataModule = lightning.pytorch.LightningDataModule
    Callback = lightning.pytorch.Callback
else:

    class DataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):
        """A DataModule that either Trainer takes."""

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either Trainer takes."""


def overrides(owner: object, hook: str) -> bool:
    """Whether a model or a DataModule has its own version of a hook that a LightningModule has."""
    return owner is not None and all(is_overridden(hook, owner, copy.LightningModule) for copy in _COPIES)

"""A base for callbacks that a DataModule adds to its Trainer, for one call of fit, validate, test or predict."""

from typing import Self

from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata.frameworks import Callback


class RunCallback(Callback):
    """A callback that takes itself off the Trainer when the run ends, however it ends."""

    #: Whether it goes before the user's callbacks, or after them.
    goes_first = False

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """The Trainer's callback of this class, which is added if it has none."""
        callbacks = vars(trainer)["callbacks"]
        if (own := next((one for one in callbacks if isinstance(one, cls)), None)) is None:
            own = cls()
            # A new list, since the Trainer may be going through the old one.
            vars(trainer)["callbacks"] = [own, *callbacks] if cls.goes_first else [*callbacks, own]
        return own

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer)["callbacks"] = [one for one in vars(trainer)["callbacks"] if one is not self]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

"""A base for callbacks that a DataModule adds to its Trainer, for one call of fit, validate, test or predict."""

import functools
from collections.abc import Callable
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata.frameworks import Callback


class RunCallback(Callback):
    """A callback that leaves the Trainer as it found it when the run ends."""

    def __init__(self) -> None:
        #: For each replaced method, by its object and name: what that object had in place of its class's, or None.
        self.replaced: dict[tuple[object, str], Any] = {}

    @classmethod
    def find(cls, trainer: Trainer) -> Self | None:
        return next((one for one in vars(trainer)["callbacks"] if isinstance(one, cls)), None)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """The Trainer's callback of this class, which is added if it has none."""
        if (own := cls.find(trainer)) is None:
            # Programs and the Tuner count on the user's callbacks coming first, and on the checkpoints coming last.
            callbacks = vars(trainer)["callbacks"]
            place = len(callbacks) - len(trainer.checkpoint_callbacks)
            # A new list, since the Trainer may be going through the old one.
            vars(trainer)["callbacks"] = [*callbacks[:place], own := cls(), *callbacks[place:]]
        return own

    def replace(self, owner: object, name: str, function: Callable[..., Any], *args: Any) -> None:
        """Where Lightning has no hook: has `function(*args, method, ...)` called in place of a method of `owner`."""
        self.replaced[owner, name] = vars(owner).get(name)
        # Not a closure, with which the Trainer, and so its DataModule, could not be pickled or copied.
        vars(owner)[name] = functools.partial(function, *args, getattr(owner, name))

    def put_back(self) -> None:
        """Undoes every `replace`."""
        for (owner, name), before in self.replaced.items():
            vars(owner).pop(name, None)
            if before is not None:
                vars(owner)[name] = before
        self.replaced = {}

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.put_back()
        vars(trainer)["callbacks"] = [one for one in vars(trainer)["callbacks"] if one is not self]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

"""A base for callbacks that a DataModule adds to its Trainer, for one call of fit, validate, test or predict."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer

from lightning_lazydata.frameworks import Callback


class RunCallback(Callback):
    """A callback that goes before the user's, and leaves the Trainer as it found it when the run ends."""

    def __init__(self) -> None:
        #: Closing it puts back what `replace` has replaced.
        self.undo = contextlib.ExitStack()

    @classmethod
    def find(cls, trainer: Trainer) -> Self | None:
        return next((one for one in vars(trainer)["callbacks"] if isinstance(one, cls)), None)

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        """The Trainer's callback of this class, which is added if it has none."""
        if (own := cls.find(trainer)) is None:
            # A new list, since the Trainer may be going through the old one.
            vars(trainer)["callbacks"] = [own := cls(), *vars(trainer)["callbacks"]]
        return own

    def replace(self, owner: object, name: str, function: Callable[..., Any], once: bool = False) -> None:
        """Where Lightning has no hook: has `function(method, ...)` called in place of one of `owner`'s methods."""
        method, attributes = getattr(owner, name), vars(owner)
        before = {name: method} if name in attributes else {}

        def put_back() -> None:
            attributes.pop(name, None)
            attributes.update(before)

        def call(*args: Any, **kwargs: Any) -> Any:
            if once:
                put_back()
            return function(method, *args, **kwargs)

        attributes[name] = call
        self.undo.callback(put_back)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.close()
        vars(trainer)["callbacks"] = [one for one in vars(trainer)["callbacks"] if one is not self]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

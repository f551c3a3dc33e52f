"""The part of the training order that changes as training goes, and that a checkpoint therefore holds."""

from dataclasses import dataclass, field
from typing import Any

from lightning_lazydata.errors import log
from lightning_lazydata.sampling.batch_sampler import Position
from lightning_lazydata.sampling.selection import Selected


@dataclass
class OrderState:
    """What the training sampler is made from, besides the module's arguments."""

    #: What the current pass draws from. None if `select` has never been called.
    selected: Selected | None = None
    #: What `select` has chosen for the next epoch.
    pending: Selected | None = None
    #: The epoch of the current pass, for which a sampler that is a function was called.
    epoch: int = 0
    #: Outside a fit, the next batch of a module that is a later part of a `Combined`.
    cycled: Position = field(default_factory=Position)

    @property
    def has_selection(self) -> bool:
        return bool(self.selected or self.pending)

    def take_up(self, position: Position) -> Position:
        """Puts the pending selection in force. Returns where to go on: a pass over other samples starts anew."""
        old, self.selected, self.pending = self.selected or Selected(), self.pending or self.selected, None
        changed = self.selected is not None and self.selected.digest != old.digest
        return Position(position.epoch + 1) if changed and position.consumed else position

    def to_stored(self) -> dict[str, Any]:
        return {
            "selected": self.selected and self.selected.to_stored(),
            "pending": self.pending and self.pending.to_stored(),
            "epoch": self.epoch,
            "cycled": {"epoch": self.cycled.epoch, "consumed": self.cycled.consumed, "step": self.cycled.step},
        }

    def load(self, stored: dict[str, Any] | None) -> None:
        """Restores a checkpoint's state. If that has no selection, the module's own holds from the next epoch."""
        own, stored = self.pending or self.selected, stored or OrderState().to_stored()
        self.selected, self.pending = (stored[key] and Selected.from_stored(stored[key]) for key in _SELECTIONS)
        self.epoch, self.cycled = stored["epoch"], Position(**stored["cycled"])
        if (restored := self.pending or self.selected) is None:
            self.pending = own
        elif own and own.digest != restored.digest:
            log.info("the checkpoint's selection replaces the module's; to change it, call select in on_train_start")


_SELECTIONS = ("selected", "pending")

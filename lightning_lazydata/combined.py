"""`Combined`, a DataModule that trains on several `LazyDataModule`s at once."""

import inspect
from typing import Any

from lightning.pytorch import Trainer

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.datamodule import LazyDataModule
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.frameworks import DataModule, overrides
from lightning_lazydata.loading.combined import CombinedLoader
from lightning_lazydata.state import checkpoint
from lightning_lazydata.state.checks import guards

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Combined(checkpoint.RestoredAnywhere, DataModule):
    """Several training sets, as in `Combined(labelled=dm1, unlabelled=dm2)`. A batch is a dict with one of each.

    The first part sets the length of an epoch, and gives validation, test and prediction. The others go through whole
    passes, one after another, wherever an epoch ends. None trains on what the first holds out. A part is a
    `LazyDataModule`, or a mapping of its arguments. `parts` has each by its name.
    """

    def __init__(self, **parts: LazyDataModule | dict[str, Any]) -> None:
        checkpoint.check_restored(parts)
        #: Each part by its name.
        self.parts = {name: _parse_part(config.plain(part), name) for name, part in parts.items()}
        if len(set(map(id, self.parts.values()))) < max(2, len(parts)):
            raise ConfigError("Combined takes two or more different modules: Combined(labelled=dm1, unlabelled=dm2).")
        for name, part in self.parts.items():
            for hook in (hook for hook in _TRANSFER_HOOKS if overrides(part, hook) and not overrides(self, hook)):
                raise ConfigError(
                    f"Combined's {name} has its own {hook}, which Lightning would never call. Move it to the model, "
                    f"or to a subclass of Combined, where it gets the batches of all parts."
                )
        self._first, *self._others = self.parts.values()
        for part in self._others:
            part.module_state.scored = self._first.module_state
            part.module_state.split_again()
        self._folders = config.start_folders()
        super().__init__()
        self._log_hyperparams = True

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep values of its own under these names.
        if type(self) is Combined and name in inspect.signature(LazyDataModule).parameters:
            raise ConfigError(f"Setting {name} on a Combined would change nothing. Each of its `parts` has its own.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={part!r}' for name, part in self.parts.items())})"

    __str__ = __repr__

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer, which all parts share."""
        return self._first.trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for part in self.parts.values():
            part.trainer = trainer

    @property
    def hparams(self) -> Any:
        """Each part's arguments. A subclass of either class cannot be made again from those."""
        if type(self) is not Combined:
            return super().hparams
        parts = {
            name: dict(part.hparams) if type(part) is LazyDataModule else part for name, part in self.parts.items()
        }
        return checkpoint.storable(parts)

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: each part's settings, under names such as `data/labelled.batch_size`."""
        return dict(super().hparams_initial) | {
            key.replace("data/", f"data/{name}.", 1): value
            for name, part in self.parts.items()
            for key, value in part.hparams_initial.items()
        }

    def _in_use(self) -> list[LazyDataModule]:
        epochs = self._first.module_state.epochs
        return [self._first] if epochs.trainer and not epochs.fitting else list(self.parts.values())

    def prepare_data(self) -> None:
        for part in self._in_use():
            part.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        for part in self._in_use():
            part.setup(stage)

    def teardown(self, stage: str) -> None:
        for part in self._in_use():
            part.teardown(stage)

    def train_dataloader(self) -> CombinedLoader:
        return CombinedLoader({name: part.train_dataloader() for name, part in self.parts.items()})

    def val_dataloader(self) -> Any:
        self._check_untrained("val")
        return self._first.val_dataloader()

    def test_dataloader(self) -> Any:
        self._check_untrained("test")
        return self._first.test_dataloader()

    def _check_untrained(self, split: str) -> None:
        """Raises if another part has trained on samples that the first now has in this split."""
        if (scored := self._first.module_state).is_prepared:
            for state in (part.module_state for part in self._others):
                if Check.COPIES not in state.settings.accept:
                    guards.check_other_part(scored.settings, scored.listing(), split, state.trained)

    def predict_dataloader(self) -> Any:
        return self._first.predict_dataloader()

    def batch_at(self, epoch: int, batch_idx: int, *, rank: int | None = None) -> dict[str, Any]:
        """Each part's `batch_at`, for a step that a Trainer has run."""
        return {name: part.batch_at(epoch, batch_idx, rank=rank) for name, part in self.parts.items()}

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return {"format": 1, "folders": list(self._folders), "parts": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.check_format(state_dict, "parts", "Combined", 1)
        if list(saved := state_dict["parts"]) != list(self.parts):
            raise ConfigError(
                f"The checkpoint has the parts {list(saved)}, and this Combined has {list(self.parts)}. Give the same "
                "names in the same order, or load only the model's weights."
            )
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])


def _parse_part(part: Any, name: str) -> LazyDataModule:
    if isinstance(part, dict):
        arguments = {key: value for key, value in part.items() if not key.startswith("_")}
        part = config.call(config.locate(part.get("_target_", LazyDataModule), name), arguments, name)
    if not isinstance(part, LazyDataModule):
        raise ConfigError(f"Combined's {name} cannot be a {type(part).__name__}. Give a LazyDataModule.")
    if "train" in part.module_state.settings.streams:
        raise ConfigError(
            f"Combined's {name} trains on a stream, which has no place to go on from in the next epoch. Give a source "
            "with random access."
        )
    return part

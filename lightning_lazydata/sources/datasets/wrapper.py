"""The base of the `dataset` source and of streams, which both wrap a user's dataset."""

from abc import ABC, abstractmethod
from typing import Any

from lightning_lazydata import config


class DatasetWrapper(ABC):
    """A holder of a user's dataset: the object, or its `{_target_: ...}` config.

    From a config, each process instantiates the dataset when it first needs it.
    """

    def __init__(self, dataset: Any, version: str | int | None) -> None:
        dataset = config.plain(dataset)
        self._config = dataset if isinstance(dataset, dict) and "_target_" in dataset else None
        self._made = None if self._config else self._checked(dataset)
        self.version = None if version is None else str(version)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None} if self._config else dict(vars(self))

    @abstractmethod
    def _checked(self, dataset: Any) -> Any:
        """Returns the dataset, or raises if it is not of the kind that this source reads."""

    def _make(self) -> Any:
        return self._checked(config.instantiate(self._config, "data.source.dataset"))

    @property
    def dataset(self) -> Any:
        if self._made is None:
            self._made = self._make()
        return self._made

    @property
    def _name(self) -> str:
        return str(self._config["_target_"]).rpartition(".")[2] if self._config else type(self._made).__name__

"""What the `dataset` and `stream` sources share."""

from abc import abstractmethod
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.sources.base import Source


class Wrapping(Source):
    """Holds a user's dataset, or its `{_target_: ...}`, from which each process makes it when it is first needed."""

    def __init__(self, dataset: Any, version: str | int | None) -> None:
        dataset = config.plain(dataset)
        self._config = dataset if isinstance(dataset, dict) and "_target_" in dataset else None
        self._made = None if self._config else self._checked(dataset)
        self.version = None if version is None else str(version)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": None} if self._config else dict(vars(self))

    @abstractmethod
    def _checked(self, dataset: Any) -> Any:
        """The dataset, if it is of the kind that this source reads."""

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

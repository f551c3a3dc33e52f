"""An IterableDataset: samples that can be read only in order, so that there is no index and no cache."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, suggest
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.sources.base import class_names
from lightning_lazydata.sources.datasets.items import ItemForm, entries_of, parts_of
from lightning_lazydata.sources.datasets.wrapper import DatasetWrapper
from lightning_lazydata.sources.decoding.channels import place_in_items

SHARDED_BY = (None, "workers", "ranks", "both")


class Stream(DatasetWrapper):
    """`dataset` is an IterableDataset, or its `{_target_: ...}`, which is not made until it is read.

    Each worker of each rank reads all of it and keeps its own share, whether or not it looks at `get_worker_info`.
    `sharded_by` says that it divides itself, among `workers`, `ranks` or `both`, so that each reads only its share.
    `fields` gives each field's key or position in an item, where items are not in a usual form.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        version: str | int | None = None,
        shuffle_buffer: int = 1000,
        sharded_by: str | None = None,
        fields: Mapping[str, str | int] | None = None,
        classes: Sequence[str] | None = None,
        color: str = "unchanged",
        channels: str = "auto",
    ) -> None:
        super().__init__(dataset, version)
        self.shuffle_buffer = config.whole_number(shuffle_buffer, "data.source.shuffle_buffer")
        self.sharded_by = config.one_of(sharded_by, SHARDED_BY, "data.source.sharded_by")
        self.classes = class_names(classes) or []
        self._ids = {name: number for number, name in enumerate(self.classes)}
        self.form = _StreamForm(self.place(), fields, color, channels)

    def _checked(self, dataset: Any) -> Any:
        once = isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset)
        if once or not isinstance(dataset, Iterable) or isinstance(dataset, str | bytes | Mapping):
            raise ConfigError(
                f"data.source.dataset cannot be {dataset!r:.80}. Give an IterableDataset, whose __iter__ starts afresh "
                "for each pass, or its {_target_: ...}."
            )
        return dataset

    def with_kinds(self, kinds: Mapping[str, str]) -> "Stream":
        if kinds.items() <= self.form.kinds.items():
            return self
        stream = copy.copy(self)
        stream.form = self.form.with_kinds(kinds)
        return stream

    def place(self) -> str:
        return f"{self._name}(version={self.version})" if self.version else self._name

    def items(self, epoch: int) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        yield from self.dataset

    def sample(self, item: Any, number: int) -> Sample:
        sample = self.form.sample(item, number)
        if isinstance(label := sample.get("label"), str):
            if label not in self._ids:
                hint = suggest(label, self.classes) if self.classes else ""
                raise SourceError(
                    f"Item {number} of {self.place()} has the label {label!r}. A stream's classes cannot be found "
                    f"beforehand, so list each in data.source.classes. {hint}".strip()
                )
            sample["label"] = np.int64(self._ids[label])
        return {name: value[()] if getattr(value, "ndim", None) == 0 else value for name, value in sample.items()}


class _StreamForm(ItemForm):
    """Converts a stream's items, which may also be text: `{"text": ...}`, a string, or `(text, label)`."""

    def _channel_place(self, name: str, usual: str, shape: Sequence[int]) -> str:
        # A stream cannot be looked at beforehand, so its items must all agree with the first.
        place, self.places = place_in_items(shape, usual=usual), self.places or {}
        if self.places.setdefault((name, usual), place) != place:
            raise SourceError(
                f"An item of {self.place} has the {name} {tuple(shape)}, whose channels seem to come {place}, unlike "
                "those of an earlier one. Set data.source.channels to first or last."
            )
        return place

    def _named(self, item: Any) -> dict[str, Any]:
        if not self.fields and isinstance(item, Mapping) and ("text" in item or "input_ids" in item):
            return entries_of(item)
        parts = parts_of(item)
        if not self.fields and len(parts) in (1, 2) and isinstance(parts[0], str):
            return dict(zip(("text", "label"), parts, strict=False))
        return super()._named(item)

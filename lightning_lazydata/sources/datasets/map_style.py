"""The `dataset` source: any map-style Dataset. It has no files to watch, so changes are found by hashing items."""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, OutOfMemoryError, SourceError, UnreadableError, log
from lightning_lazydata.fields.sample import BOX_FIELDS, Array, Sample, digest
from lightning_lazydata.index.columns import Ragged, Texts
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import NO_LABEL, Index
from lightning_lazydata.sources import inputs
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.datasets import hugging_face
from lightning_lazydata.sources.datasets.items import ItemForm, image_id_of
from lightning_lazydata.sources.datasets.wrapper import DatasetWrapper
from lightning_lazydata.sources.decoding.formats import is_out_of_memory
from lightning_lazydata.sources.derived_files import DerivedFilesSource, pack_texts, unpack_texts
from lightning_lazydata.sources.labels.classes import Classes, ClassSource
from lightning_lazydata.sources.labels.parse import BACKGROUND, parse_label_array
from lightning_lazydata.sources.paired.masks import MaskOptions
from lightning_lazydata.splits.names import SPLIT_CELLS

_PROBED, _REPEATS = 8, 4
# Small values that go into the index, so that a change in them redoes no pixels.
_INDEXED = ("label", "_image_id")


def is_dataset(value: Any) -> bool:
    sized = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    plain = isinstance(value, str | bytes | Mapping | list | tuple | type | np.ndarray | torch.Tensor)
    return isinstance(value, torch.utils.data.Dataset) or (sized and not plain)


class Dataset(DatasetWrapper, DerivedFilesSource, ClassSource):
    """A map-style Dataset as a source.

    Args:
        dataset: the Dataset, or its `{_target_: ...}`, which is not instantiated until the data is listed.
        version: without it, every run reads every item to see what has changed. With it, only a few are read, until the
            version changes.
        fields: each field's key or position in an item, where items are not in a usual form.
        ignore_index: the id of a mask's pixels that have no class, which masks are padded with.
    """

    positional_keys = True

    def __init__(
        self,
        dataset: Any,
        *,
        version: str | int | None = None,
        fields: Mapping[str, str | int] | None = None,
        classes: Classes = None,
        color: str = "unchanged",
        channels: str = "auto",
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(dataset, version)
        if self._config and isinstance(root := self._config.get("root"), str) and "://" not in root:
            # After Hydra's chdir, a relative root would be downloaded into each run's folder.
            self._config = {**self._config, "root": str(config.absolute(root, "data.source.dataset.root"))}
        self._set_classes(classes)
        self._mask_options = MaskOptions(None, ignore_index, None)
        self.form = ItemForm(self.place(), fields, color, channels)

    def _checked(self, dataset: Any) -> Any:
        indexed = not isinstance(dataset, torch.utils.data.IterableDataset | str | Mapping | type)
        if not (indexed and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise ConfigError(
                f"data.source.dataset cannot be {type(dataset).__name__} {dataset!r:.80}. Give a map-style Dataset, "
                "with __len__ and __getitem__, or its {_target_: ...}."
            )
        return dataset

    def _make(self) -> Any:
        # Ranks that ask for the classes at once must not download into one folder together.
        with self.derived.lock(self.place()):
            return super()._make()

    def with_kinds(self, kinds: Mapping[str, str]) -> "Dataset":
        if (source := super().with_kinds(kinds)) is not self:
            source.form = self.form.with_kinds(kinds)
        return source

    def as_held_out(self) -> "Dataset":
        # A copy would instantiate the Dataset a second time.
        return self

    def identity(self) -> object:
        # A stamp here is a hash of the item itself, so no option or code can make it stale.
        return None

    def place(self) -> str:
        options = self._config or getattr(self._made, "__dict__", {})
        # The cache remembers digests by place, so the train and test sets of one Dataset class need different ones.
        shown = {key: options.get(key) for key in ("root", "train", "split")}
        shown["len"] = None if self._config else len(self.dataset)
        plain = (f"{key}={value}" for key, value in shown.items() if isinstance(value, str | int | os.PathLike))
        return f"{self._name}({', '.join(plain)})"

    @property
    def has_label_names(self) -> bool:
        """Whether its classes are the names that a Hugging Face Dataset gives its ids."""
        return not (self.classes or self.class_map) and bool(hugging_face.label_names(self.dataset, self.form.fields))

    def read(self, row: Mapping[str, Any]) -> Sample:
        return self._without_indexed(self._item(int(row["key"])))

    def _item(self, number: int) -> Sample:
        """The item as a sample, with the fields that go into the index too."""
        if self.form.places is None:
            self.form.decide_channels(self._probed_items().values())
        item = self.form.sample(raw := self._raw_item(number), number)
        item |= image_id_of(raw) if "boxes" in item else {}
        if "boxes" not in item or "image" not in item or len(item["boxes"]) or not self._empty_rows:
            return item
        # For an image with no objects, Datasets leave these out or give them any shape.
        item = {name: value for name, value in item.items() if name not in BOX_FIELDS} | self._empty_rows
        return item | ({"masks": array_fields.as_instances((), 0, item["image"].shape[:2])} if "masks" in item else {})

    @functools.cached_property
    def _empty_rows(self) -> Sample:
        """Empty box fields, for an item with no objects, shaped like those of the first item that has some."""
        for number in range(len(self.dataset)):
            with contextlib.suppress(UnreadableError):
                if len((item := self.form.sample(self._raw_item(number), number)).get("boxes", ())):
                    return {name: np.atleast_1d(item[name])[:0].copy() for name in BOX_FIELDS if name in item}
        return {}

    def _probed_items(self) -> dict[int, Any]:
        """A few evenly spaced items by their numbers, less those that cannot be read."""
        items = {}
        for number in _evenly_spaced(len(self.dataset)):
            with contextlib.suppress(UnreadableError):
                items[number] = self._raw_item(number)
        return items

    def _raw_item(self, number: int) -> Any:
        dataset = self.dataset
        try:
            item = dataset[number]
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError(f"Memory ran out while reading item {number} of {self.place()}.") from error
            raise UnreadableError(f"the Dataset raised {type(error).__name__}: {error}") from error
        self.form.fields = self.form.fields or hugging_face.usual_fields(dataset)
        return item

    def _without_indexed(self, item: Sample) -> Sample:
        """The item without its labels and texts, which the index holds."""
        listed = {*_INDEXED, *["labels"] * ("boxes" in item)} - self.field_kinds.keys()
        return {name: value for name, value in item.items() if name not in listed and not isinstance(value, str)}

    @staticmethod
    def _group_field(item: Sample) -> set[str]:
        """`{"group"}` if the item has one value under that name, and otherwise no name."""
        return {"group"} if np.size(item.get("group", ())) == 1 else set()

    def scan(self) -> Index:
        self._made = None if self._config else self._made
        vars(self).pop("_empty_rows", None)
        count = len(self.dataset)
        if not count:
            return Index([])
        self.form.decide_channels((probed := self._probed_items()).values())
        self.form.check_color(probed)
        subject = f"{self.place()} {self._config} {self.form.fields} {count} {self._probe(count)}"
        subject += f" {self.field_kinds}" if self.field_kinds else ""
        listing = self.derived.load_listing(subject, self.version) if self.version else None
        if listing is None:
            listing = self._list(count)
            if self.version and listing["stamps"].all():
                self.derived.save_listing(subject, self.version, listing)
        index = self._finished(self._index(listing))
        if "image" not in self.field_kinds.values():
            return index
        return index.with_meta(image_name=self.form.image_name(self._raw_item(int(listing["stamps"].argmax()))))

    def _probe(self, count: int) -> list[str]:
        """Hashes a few items, to tell apart Datasets of one class. Raises if an item changes between reads."""
        hashes: list[str] = []
        failure = None
        for number in _evenly_spaced(count):
            try:
                items = [self._item(number) for _ in range(_REPEATS)]
            except UnreadableError as error:
                failure = error
                continue
            if len(seen := {digest(item).hex() for item in items}) > 1:
                raise SourceError(
                    f"Item {number} of {self.place()} is different each time that it is read, so the cache would keep "
                    "one outcome for ever. Take the random transform off the Dataset, and put it in "
                    "data.pipeline.train, or give it to Pipeline.from_compose."
                )
            # A listing that an earlier release saved lacks the groups.
            hashes += [*seen, *self._group_field(items[0])]
        if not hashes:
            raise SourceError(f"No item of {self.place()} can be read: {failure}") from failure
        return hashes

    def _list(self, count: int) -> dict[str, Array]:
        """Reads every item, for its stamp, the hash of its inputs, and the fields that go into the index."""
        (stamps, contents), targets = np.zeros((2, count), np.uint64), np.ones(count, bool)
        images = [name for name, kind in self.field_kinds.items() if kind == "image"]
        values: dict[str, list[Any]] = {}
        first_with_channels: dict[int, int] = {}
        with tqdm(range(count), desc="listing", unit="sample", delay=2, leave=False) as numbers:
            for number in numbers:
                try:
                    item = self._item(number)
                except UnreadableError:
                    # The build reports it, with the others that cannot be read.
                    continue
                read = self._without_indexed(item)
                if "image" in read:
                    first_with_channels.setdefault(read["image"].shape[-1], number)
                stamps[number] = int.from_bytes(digest(read)[:8]) or 1
                own = {name: read[name] for name in inputs.input_names(item, images) if name in read}
                contents[number] = inputs.hash_fields(own, images)[0]
                targets[number] = "mask" in item or "boxes" in item
                # A `group` that is a number is also a field of the cached sample.
                for name in item.keys() - read.keys() | self._group_field(item):
                    if name not in values:
                        values[name] = [None] * count
                    values[name][number] = item[name]
        if len(first_with_channels) > 1:
            kinds = " and ".join(f"item {number} has {count}" for count, number in first_with_channels.items())
            log.info("the images of %s differ in their channels: %s. See data.source.color", self.place(), kinds)
        listing = {"stamps": stamps, "targets": targets, "_inputs": contents}
        for name in sorted(values):
            listing |= self._packed(name, values[name])
        return listing

    def _packed(self, name: str, values: list[Any]) -> dict[str, Array]:
        """One field of all items as arrays for the listing. A value is None where an item lacks the field."""
        first = next(value for value in values if value is not None)
        if name == "labels":
            rows = [np.zeros(0, np.int64) if row is None else row.reshape(-1) for row in values]
            return {"labels": np.concatenate(rows), "box_counts": np.array(list(map(len, rows)))}
        if len({getattr(value, "shape", None) for value in values if value is not None}) > 1:
            raise SourceError(
                f"The items of {self.place()} differ in the kind or shape of their {name}. Make them alike."
            )
        if isinstance(first, str):
            blank = first if name == "label" else ""
            return pack_texts(f"text {name}", Texts.of(blank if value is None else value for value in values))
        none = np.full(first.shape, np.nan if first.dtype.kind == "f" else 0 if first.size > 1 else NO_LABEL)
        return {name: np.stack([none.astype(first.dtype) if value is None else value for value in values])}

    def _own_splits(self, columns: Mapping[str, Any], readable: Array) -> list[str] | None:
        """Each item's split, if one of the items' texts is always a split's name, and not always the same."""
        for name, column in columns.items():
            if not isinstance(column, Texts) or column[int(readable.argmax())].lower() not in SPLIT_CELLS:
                continue
            splits = [SPLIT_CELLS.get(text.lower(), "") for text in column.take(np.flatnonzero(readable))]
            if all(splits) and len(set(splits)) > 1:
                log.info("%s: the items' %s gives the splits", self.place(), name)
                return [SPLIT_CELLS.get(text.lower(), splits[0]) for text in column]
        return None

    def _index(self, listing: dict[str, Array]) -> Index:
        texts = (name for name in listing if name.startswith("text ") and not name.endswith(":offsets"))
        columns: dict[str, Any] = {name.removeprefix("text "): unpack_texts(name, listing) for name in texts}
        columns |= {name: listing[name] for name in ("_image_id", "_inputs") if name in listing}
        labels, classes = listing.get("label"), self.classes or []
        if "label" in columns:
            labels = np.array(list(columns.pop("label")), object)
        if labels is not None:
            names = hugging_face.label_names(self.dataset, self.form.fields) or _own_classes(self.dataset)
            labels, classes = self._parse_labels(labels, self.place(), names)
        if "labels" in listing:
            ids, classes = parse_label_array(listing["labels"], self.classes, self.place())
            classes = self.classes or [BACKGROUND, *classes[1:]]
            columns["_box_labels"] = Ragged.of_lengths(ids, listing["box_counts"])
        if (groups := columns.get("group", listing.get("group"))) is not None:
            columns[DRAW_GROUP] = hash_texts(map(str, groups))
            log.info("%s: a random split keeps the items of each group together", self.place())
        stamps = listing["stamps"]
        keys, splits = map(str, range(len(stamps))), self._own_splits(columns, readable := stamps != 0)
        index = Index(keys, splits=splits, labels=labels, classes=classes, stamps=stamps, columns=columns)
        if listing["targets"].any():
            known = index.labelled() | (listing["targets"] & readable)
            # An unreadable item counts as annotated if the others are, so that it keeps its place in the splits.
            index.columns["_annotated"] = np.where(readable, known, known.any())
        return index


def _evenly_spaced(count: int) -> list[int]:
    """The numbers of the items that are probed."""
    return list(dict.fromkeys(np.linspace(0, count - 1, _PROBED).astype(int).tolist()))


def _own_classes(dataset: Any) -> list[str]:
    """The `classes` attribute of a torchvision Dataset, unless a target_transform may have changed the ids."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    usable = isinstance(names, list | tuple) and getattr(dataset, "target_transform", None) is None
    names = [str(name) for name in names or ()] if usable else []
    return names if len(set(names)) == len(names) else []

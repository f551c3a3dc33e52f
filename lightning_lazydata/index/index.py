"""`Index`: the samples' keys, labels and groups in packed arrays, with no Python object per sample."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
import xxhash

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.sample import Array, as_bytes
from lightning_lazydata.files.arrayfile import check_bundle, load_bundle, save_bundle
from lightning_lazydata.index.columns import Column, ColumnWriter, Ragged, Texts, as_column, packed
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.lazy_columns import LazyColumn

FORMAT = 1
NO_LABEL = -1
#: In the column `_box_iscrowd`, a box that is no training target. 1 is a difficult object, or any crowd of COCO's.
IGNORED_BOX = 2
#: With several named labels, the main one is the column `label`, and the others are `label.<name>`.
LABEL_PREFIX = "label."
#: The column with a hash of each sample's inputs, which an index in the cache or in an export has.
CONTENT = "_content"

CategoryId = int | str | None


class FeatureColumns(TypedDict):
    """The columns of a table that make up its `features`, and the source's options for them."""

    names: list[str]
    #: `number` or `category`, or None for a column whose values are all missing.
    kinds: list[str | None]
    standardize: bool
    missing: str | float


def category_ids_of(
    classes: Iterable[str], categories: Iterable[tuple[str | None, CategoryId]]
) -> tuple[CategoryId, ...]:
    """`IndexMeta.category_ids` for these classes, from pairs of a class and an id. It is empty if there are none."""
    found: dict[str | None, CategoryId] = {}
    for name, number in categories:
        found[name] = number if found.get(name, number) == number else None
    return tuple(map(found.get, classes)) if found else ()


@dataclass(frozen=True)
class IndexMeta:
    """An index's metadata: everything that is not a column."""

    classes: list[str] = field(default_factory=list)
    #: The splits that the codes in the column `_split` stand for, if the source decides them.
    splits: list[str] = field(default_factory=list)
    #: For each unreadable row, the reason.
    unreadable: dict[int, str] = field(default_factory=dict)
    #: The files whose lines are the samples.
    files: list[str] = field(default_factory=list)
    features: FeatureColumns | None = None
    #: What cached tokens are padded with.
    pad_id: int = 0
    #: The user's name for the field `image`, if it is another, as with `before` and `after`.
    image_name: str | None = None
    #: For a COCO source, the id that its files give each of `classes`: None where they give none, or several.
    category_ids: tuple[CategoryId, ...] = ()
    #: The id of each class in the files that number them otherwise. See `categories.py`.
    own_category_ids: list[dict[str, CategoryId]] = field(default_factory=list)
    #: For several named labels, the classes of each. The main one has None, since its own are `classes`.
    labels: dict[str, list[str] | None] = field(default_factory=dict)
    #: The cache's store that holds the records, and its shards, which the column `_shard` indexes.
    store: str | None = None
    shards: list[str] = field(default_factory=list)
    #: A message on splits that the data seems to have, and the source does not use. It is not stored.
    unused_splits: str | None = None

    @property
    def categories(self) -> list[tuple[str, CategoryId]]:
        """Each class with its category id, if there are any."""
        return list(zip(self.classes, self.category_ids, strict=False))

    @property
    def label_fields(self) -> dict[str, str]:
        """The column of each of several named labels."""
        return {name: "label" if own is None else LABEL_PREFIX + name for name, own in self.labels.items()}

    @property
    def label_classes(self) -> dict[str, list[str]]:
        return {name: list(self.classes if own is None else own) for name, own in self.labels.items()}

    def to_stored(self) -> dict[str, Any]:
        """The metadata as an index file holds it. Its hash names the file, so the keys keep their order."""
        unreadable = {"unreadable": sorted([row, reason] for row, reason in self.unreadable.items())}
        return {
            "classes": self.classes,
            "splits": self.splits,
            **({**unreadable, "files": self.files} if self.files else {}),
            **({"features": self.features} if self.features else {}),
            **({"pad_id": self.pad_id} if self.pad_id else {}),
            **({"image_name": self.image_name} if self.image_name else {}),
            **({"category_ids": list(self.category_ids)} if self.category_ids else {}),
            **({"own_category_ids": self.own_category_ids} if self.own_category_ids else {}),
            **({"labels": list(self.labels.items())} if self.labels else {}),
            **({"store": self.store, "shards": self.shards} if self.store else {}),
            **(unreadable if self.store or self.unreadable else {}),
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        # JSON has neither tuples nor whole numbers as keys, so these are stored as lists.
        forms: dict[str, Any] = {"unreadable": dict, "labels": dict, "category_ids": tuple}
        names = stored.keys() & cls.__dataclass_fields__ | {"classes", "splits"}
        return cls(**{name: forms[name](stored[name]) if name in forms else stored[name] for name in names})


class Index:
    """A table of a source's samples, with one row for each. `Source.scan` returns it.

    Args:
        keys: each sample's stable, unique name.
        labels: class ids (-1 for none), or floats for regression and multi-label rows (NaN for none).
        classes: the names that class ids stand for.
        splits: each sample's `train`, `val`, `test` or `predict`, where the source decides it.
        groups: each sample's group; a group never straddles splits.
        stamps: for each sample, a 64-bit number that changes whenever its content may have, or 0 if that is not
            known. Samples without one are read and hashed each time that the cache is opened.
        columns: extra values for each sample. `read` gets them all, and those whose name does not start with an
            underscore become fields of the sample.
    """

    def __init__(
        self,
        keys: Iterable[str],
        *,
        labels: Any = None,
        classes: Sequence[str] = (),
        splits: Iterable[str] | None = None,
        groups: Iterable[object] | None = None,
        stamps: Any = None,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        texts = keys if isinstance(keys, Texts) else Texts.of(keys)
        self.columns: dict[str, Any] = {"key": texts, "_hash": hash_texts(texts)}
        self.meta = IndexMeta(list(classes))
        self.path: Path | None = None
        if labels is not None:
            labels = np.asarray(labels)
            self.columns["label"] = labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)
        if splits is not None:
            codes: dict[str, int] = {}
            self.columns["_split"] = np.fromiter((codes.setdefault(name, len(codes)) for name in splits), np.int16)
            self.meta = IndexMeta(list(classes), list(codes))
        if groups is not None:
            self.columns["_group"] = hash_texts(map(str, groups))
        if stamps is not None:
            self.columns["_stamp"] = np.asarray(stamps).astype(np.uint64)
        self.columns.update({name: as_column(values) for name, values in (columns or {}).items()})
        for name, column in self.columns.items():
            if len(column) != len(texts):
                raise SourceError(f"The index has {len(texts)} keys but {len(column)} of {name!r}. Give one for each.")

    @classmethod
    def of_columns(cls, columns: Mapping[str, Column], meta: IndexMeta) -> Self:
        index = cls.__new__(cls)
        index.columns, index.meta, index.path = dict(columns), meta, None
        return index

    def with_meta(self, **changes: Any) -> Self:
        """The same columns, with these fields of `meta` replaced. Category ids follow their classes by name."""
        if "classes" in changes:
            changes.setdefault("category_ids", category_ids_of(changes["classes"], self.meta.categories))
        return self.of_columns(self.columns, replace(self.meta, **changes))

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def keys(self) -> Texts:
        keys: Texts = self.columns["key"]
        return keys

    @property
    def hashes(self) -> Array:
        """A 64-bit hash of each key, from which the sample's split and augmentation are drawn."""
        hashes: Array = self.columns["_hash"]
        return hashes

    @property
    def classes(self) -> list[str]:
        return list(self.meta.classes)

    @property
    def class_ids(self) -> Array | None:
        """The labels if each is a single class id, or else None."""
        labels: Array | None = self.columns.get("label")
        return labels if labels is not None and labels.ndim == 1 and labels.dtype.kind == "i" else None

    @property
    def box_labels(self) -> Ragged | None:
        """For detection data, the class ids of each sample's boxes."""
        labels: Ragged | None = self.columns.get("_box_labels")
        return labels

    @property
    def is_lazy(self) -> bool:
        """Whether its columns are `LazyColumn`, so that it may be far larger than memory."""
        return isinstance(self.columns["key"], LazyColumn)

    def whole(self) -> Self:
        """This index, with any computed columns as packed arrays."""
        if not self.is_lazy:
            return self
        return self.of_columns({name: packed(column) for name, column in self.columns.items()}, self.meta)

    def labelled(self, rows: Array | slice = slice(None), column: str | None = None) -> Array:
        """Whether each of these rows has a label: in `column`, or by default in any label column."""
        if column is None and self.meta.labels:
            return np.asarray(np.any([self.labelled(rows, own) for own in self.meta.label_fields.values()], axis=0))
        if (column := column or "label") not in self.columns:
            return np.zeros(len(range(len(self))[rows] if isinstance(rows, slice) else rows), bool)
        labels = self.columns[column][rows]
        absent = np.isnan(labels) if labels.dtype.kind == "f" else labels == NO_LABEL
        return np.asarray(~absent.all(axis=tuple(range(1, labels.ndim))))

    def row(self, row: int) -> dict[str, Any]:
        return {name: column[row] for name, column in self.columns.items()}

    def take(self, rows: Array) -> Self:
        return self.of_columns(
            {name: c.take(rows) if isinstance(c, Ragged) else packed(c[rows]) for name, c in self.columns.items()},
            self.meta,
        )

    def _arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        write = ColumnWriter(arrays.__setitem__)
        for name, column in self.whole().columns.items():
            write(name, column)
        return arrays

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def shared(self, folder: Path) -> Self:
        """This index, mapped from a file in the folder, so that workers and ranks share one copy.

        Where the folder cannot be written, the index stays in memory.
        """
        path = folder / self.file_name()
        try:
            self.check_file(path)
            return self.load(path, check=False)
        except (OSError, ValueError):
            try:
                save_bundle(path, {**self.meta.to_stored(), "format": FORMAT}, self._arrays())
            except OSError:
                return self
        return self.load(path, check=False)

    def file_name(self) -> str:
        """The name that `shared` gives its file: a hash of the content."""
        hasher = xxhash.xxh3_128(json.dumps(self.meta.to_stored()).encode())
        for name, array in self._arrays().items():
            hasher.update(f"{name} {array.dtype.str} {array.shape}".encode())
            hasher.update(as_bytes(array).data)
        return f"{hasher.hexdigest()}.index"

    @classmethod
    def check_file(cls, path: Path) -> None:
        """Raises ValueError if an index file is damaged. An old one has no checksum, but its name is its hash."""
        with contextlib.suppress(KeyError, TypeError):
            if check_bundle(path) or cls.load(path, check=False).file_name() == path.name:
                return
        raise ValueError(f"{path} fails its checksum")

    @classmethod
    def load(cls, path: Path, check: bool = True) -> Self:
        meta, arrays = load_bundle(path, check=check)
        columns: dict[str, Column] = {}
        for label, array in arrays.items():
            kind, name = label.split(":", 1)
            if kind == "array":
                columns[name] = array
            elif kind != "offsets":
                columns[name] = (Texts if kind == "text" else Ragged)(array, arrays[f"offsets:{name}"])
        index = cls.of_columns(columns, IndexMeta.from_stored(meta))
        index.path = path
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a mapped array would copy it into every spawned worker.
        return (self.load, (self.path, False)) if self.path else (self.of_columns, (self.columns, self.meta))

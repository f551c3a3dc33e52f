"""The `lmdb` source: the user's own LMDB, with a key for each field of each sample."""

import contextlib
import itertools
import os
import re
import string
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, UnreadableError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import REDECODED, file_stamp, require
from lightning_lazydata.sources.containers.records import RecordSource, as_text
from lightning_lazydata.sources.decoding.formats import TIFF
from lightning_lazydata.sources.labels.classes import Classes

# lmdb refuses a second open of a file, in a forked child too. So it is open for one read, in one thread, and never
# across a fork.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Pattern:
    """A pattern of keys: `image-{index:09d}`, where `index` is a number, or `{key}.jpg`, where `key` is any text."""

    def __init__(self, text: Any, field: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
            (self.variable,) = (name for _, name, _, _ in parts if name is not None)
            text.format(**{self.variable: {"index": 0, "key": ""}[self.variable]})
        except (ValueError, TypeError, KeyError) as error:
            raise ConfigError(
                f"data.source.{field} cannot be {text!r}. Give a key pattern with one {{index}} or {{key}} in it, such "
                f"as '{field}-{{index:09d}}'."
            ) from error
        self.text: str = text
        value = "( *[0-9]+)" if self.variable == "index" else "(.+)"
        self._regex = re.compile("".join(re.escape(fixed) + (value if name else "") for fixed, name, _, _ in parts))
        self.prefix = parts[0][0].encode()

    def key(self, value: int | str) -> bytes:
        return self.text.format(**{self.variable: value}).encode(errors="surrogateescape")

    def value(self, key: bytes) -> int | str | None:
        """The `index` or `key` in a database key, or None if it does not fit the pattern."""
        if not (match := self._regex.fullmatch(key.decode(errors="surrogateescape"))):
            return None
        value = int(match[1]) if self.variable == "index" else match[1]
        return value if self.key(value) == key else None


class LMDB(RecordSource):
    """Samples in an LMDB, whose folder or file is `root`. Each field is a key pattern, such as `image-{index:09d}`."""

    def __init__(
        self,
        root: str | Path,
        *,
        image: str,
        mask: str | None = None,
        label: str | None = None,
        extra: Mapping[str, str] | None = None,
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        channels: str = "auto",
        mask_values: Mapping[Any, Any] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        config.extra("lmdb", "lmdb")
        self.root = config.absolute(root, "data.source.root")
        fields = {"image": image, "mask": mask, "label": label}
        super().__init__(fields, extra, classes, color, bands, channels, mask_values, ignore_index)
        self._patterns = {field: _Pattern(text, field) for field, text in {"image": image, **self.fields}.items()}
        if len({pattern.variable for pattern in self._patterns.values()}) > 1:
            raise ConfigError("data.source has key patterns with {index} and others with {key}. Use one of the two.")

    def keys_are_positions(self, index: Index) -> Array:
        return np.broadcast_to(self._patterns["image"].variable == "index", len(index))

    @property
    def _file(self) -> Path:
        return self.root / "data.mdb" if self.root.is_dir() else self.root

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Any]:
        lmdb, file = config.extra("lmdb", "lmdb"), self._file
        try:
            # Without a lock file, nothing is written beside the data.
            with _lock, lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False) as environment:
                # Reading a page past the end of the file would kill the process with SIGBUS.
                if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > os.path.getsize(file):
                    raise SourceError(f"{file} is cut short. Fetch it again.")
                with environment.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            fix = "Close it there first." if "already open" in str(error) else "Check data.source.root."
            raise SourceError(f"{file} cannot be read as an LMDB ({error}). {fix}") from error

    def _contents(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        value = self._patterns["image"].value(row["key"].encode(errors="surrogateescape"))
        with self._transaction() as transaction:
            return {field: self._get(transaction, field, value) for field in self._pixel_fields}

    def _get(self, transaction: Any, field: str, value: Any) -> bytes:
        if (data := transaction.get(key := self._patterns[field].key(value))) is None:
            raise UnreadableError(f"{self.root} has no key {key!r} for data.source.{field}")
        return bytes(data)

    def scan(self) -> Index:
        stamp, images = file_stamp(require(self._file)), self._patterns["image"]
        with self._transaction() as transaction:
            values = self._values(transaction)
            keys = Texts.of(images.key(value).decode(errors="surrogateescape") for value in values)
            try:
                texts = {
                    field: Texts.of(
                        as_text(self._get(transaction, field, value), f"{self.root}: the {field} of {key}")
                        for key, value in zip(keys, values, strict=True)
                    )
                    for field in self.fields
                    if field not in self._pixel_fields
                }
                first = [transaction.get(self._patterns[f].key(values[0]), b"") for f in self._pixel_fields]
                stamp += REDECODED * bool(stamp and any(data.startswith(TIFF) for data in first))
                # A writer that maps the file may leave its time stamps as they were.
                stamps = np.full(len(keys), stamp and stamp ^ transaction.id(), np.uint64)
                return self._index(keys, texts, stamps, {}, lambda row: self._get(transaction, "mask", values[row]))
            except UnreadableError as error:
                raise SourceError(f"{error}. Correct the pattern, or add the key.") from error

    def _values(self, transaction: Any) -> list[Any]:
        """The `index` or `key` of each image in the database, sorted."""
        images, cursor = self._patterns["image"], transaction.cursor()
        keys = cursor.iternext(values=False) if cursor.set_range(images.prefix) else ()
        # A pattern such as `{key}` also matches the keys of other fields, whose patterns are longer.
        narrower = [other for other in self._patterns.values() if len(other.text) > len(images.text)]
        values = [
            value
            for key in itertools.takewhile(lambda key: key.startswith(images.prefix), keys)
            if (value := images.value(key)) is not None and all(other.value(key) is None for other in narrower)
        ]
        if not values:
            first = list(itertools.islice(transaction.cursor().iternext(values=False), 3))
            raise SourceError(
                f"No key of {self.root} matches data.source.image={images.text!r}. Its first keys are {first}. "
                "Correct the pattern."
            )
        return sorted(values)

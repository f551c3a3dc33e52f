"""The columns of an index. Each is one or two flat arrays, so that workers share it and it can be memory-mapped."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.lazy_columns import LazyColumn


def encode_text(text: str) -> bytes:
    """UTF-8 that also takes lone surrogates, which Python makes of a file name that is not valid UTF-8."""
    return text.encode("utf-8", "surrogatepass")


class Ragged:
    """A column whose rows differ in length: row i is `values[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values, self.offsets = values, offsets

    @classmethod
    def of_lengths(cls, values: Array, lengths: Any) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Any:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def take(self, rows: Array) -> Self:
        starts, lengths = self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]
        shift = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return self.of_lengths(self.values[shift + np.arange(len(shift))], lengths)


class Texts(Ragged):
    """A column of strings."""

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        buffer, rest, sizes = io.BytesIO(), iter(texts), [np.zeros(0, np.int64)]
        while block := list(itertools.islice(rest, 4096)):
            buffer.write(encode_text(joined := "".join(block)))
            sizes.append(np.fromiter(map(len, block if joined.isascii() else map(encode_text, block)), np.int64))
        lengths = np.concatenate(sizes)
        return cls.of_lengths(np.frombuffer(buffer.getvalue(), np.uint8), lengths)

    def __getitem__(self, row: int) -> str:
        return bytes(super().__getitem__(row)).decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (str(text, "utf-8", "surrogatepass") for text in self.encoded())

    def encoded(self) -> Iterator[memoryview]:
        """The bytes of each row."""
        buffer = self.values.data
        for first in range(0, len(self), 65536):
            bounds = self.offsets[first : first + 65537].tolist()
            for start, end in itertools.pairwise(bounds):
                yield buffer[start:end]


Column = Array | Ragged


def as_column(values: Any) -> Column:
    """A sequence of strings, numbers or arrays as a column."""
    if isinstance(values, Ragged):
        return values
    if len(values) and isinstance(values[0], str):
        return Texts.of(values)
    return np.asarray(values)


def packed(values: Any) -> Any:
    """A column in packed form: a lazy one is computed, and Python strings become `Texts`."""
    if not isinstance(values, LazyColumn | np.ndarray):
        return values
    return Texts.of(values) if values.dtype == object else np.asarray(values)


class ColumnWriter:
    """Writes columns a block at a time, by calling `append` with the named arrays that `Index.load` reads."""

    def __init__(self, append: Callable[[str, Array], None]) -> None:
        self._append = append
        #: For each column written so far, the offset at which its next ragged block starts.
        self.ends: dict[str, int] = {}

    def __call__(self, name: str, block: Column) -> None:
        begun, end = name in self.ends, self.ends.setdefault(name, 0)
        if isinstance(block, Ragged):
            self._append(f"{'text' if isinstance(block, Texts) else 'ragged'}:{name}", block.values)
            self._append(f"offsets:{name}", block.offsets[1:] + end if begun else block.offsets)
            self.ends[name] += len(block.values)
        else:
            self._append(f"array:{name}", block)


class Selection(Sequence[Any]):
    """A read-only sequence of some rows of a column, as `dm.keys` and `dm.labels` return. It copies nothing."""

    def __init__(self, column: Column, rows: Array | range) -> None:
        self._column, self._rows = column, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return Selection(self._column, self._rows[position])
        value = self._column[int(self._rows[position.__index__()])]
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self[:3]))}{f', ... ({len(self):,} in all)' if len(self) > 3 else ''}]"

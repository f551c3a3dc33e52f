"""Volumes and clips as stacks of planes: the slices of a scan, or the frames of a video.

Their image is depth (or time) x height x width x channels, and every field that moves with it has that first axis too.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan, Sample, as_bytes

if TYPE_CHECKING:
    # It imports torch, which `lazydata cache list` should not wait for.
    from lightning_lazydata.fields.kinds import Schema

#: A stack of more bytes than this is collected in a temporary file.
MOST_IN_MEMORY = 4 << 20


class FrameCodec(Protocol):
    """What `storage.Codec` does for one plane."""

    def encode(self, image: Array) -> Array: ...

    def decode(self, stored: Array) -> Array: ...


@dataclass(frozen=True)
class Video(Encoded):
    """A video that stays in its files. `data` is a hash of them, and `frames` reads it as a sample for each frame."""

    frames: Callable[[], Iterator[Sample]]

    def decode(self, resize: ResizePlan | None = None) -> Array:
        raise TypeError("a video is decoded a frame at a time")

    def signature(self) -> str:
        return "video 1"


@dataclass(frozen=True)
class Frames:
    """A volume or a clip whose planes are each encoded, as JPEG say. Only those that are asked for are decoded."""

    codec: FrameCodec
    #: The encoded planes, joined along their first axis.
    stored: Array
    #: For each plane, where it starts and ends in `stored`.
    spans: Array
    #: A stack of no planes, with the shape and dtype that decoded ones have.
    empty: Array
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.empty.shape[1:]

    @property
    def dtype(self) -> Any:
        return self.empty.dtype

    def __len__(self) -> int:
        return len(self.spans)

    def encoded(self) -> Iterator[Array]:
        return (self.stored[start:end] for start, end in self.spans.tolist())

    def __iter__(self) -> Iterator[Array]:
        return map(self.codec.decode, self.encoded())

    def __getitem__(self, key: Any) -> Any:
        """A number gives a plane, and a tuple of slices a window. A slice or an array picks planes, still encoded."""
        if isinstance(key, int):
            return self.codec.decode(self.stored[slice(*self.spans[key])])
        if not isinstance(key, tuple):
            return replace(self, spans=self.spans[key])
        planes = self[key[0]]
        window = np.empty((len(planes), *self.empty[:, *key[1:]].shape[1:]), self.dtype)
        for out, plane in zip(window, planes, strict=True):
            out[...] = plane[key[1:]]
        return window

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:, :], dtype)


class StackWriter:
    """Collects planes one by one. A `codec` encodes each. With a `folder`, memory does not grow with their number."""

    def __init__(self, codec: FrameCodec | None = None, folder: Path | None = None) -> None:
        self._codec, self._most = codec, MOST_IN_MEMORY if folder else sys.maxsize
        # The system's own temporary folder is the second choice, since it is often in RAM.
        place = str(folder) if folder and os.access(folder, os.W_OK) else None
        self._file = tempfile.SpooledTemporaryFile(self._most, dir=place)  # noqa: SIM115
        self._ends = [0]

    def add(self, plane: Array) -> None:
        stored = plane[None] if self._codec is None else self._codec.encode(plane)
        if len(self._ends) == 1:
            self._form, self._first = (plane.dtype.name, plane.shape), stored
        if (form := (plane.dtype.name, plane.shape)) != self._form:
            raise UnreadableError(f"its frame {len(self._ends) - 1} is {form}, and its first is {self._form}")
        self._file.write(as_bytes(stored).data)
        self._ends.append(self._ends[-1] + len(stored))

    def finish(self) -> Array | Frames:
        shape, dtype = (self._ends[-1], *self._first.shape[1:]), self._first.dtype
        with self._file as file:
            is_small = file.tell() <= self._most
            file.seek(0)
            data = np.frombuffer(file.read(), dtype) if is_small else np.memmap(file, dtype, "r")
        stored = np.asarray(data).reshape(shape)
        if self._codec is None:
            return stored
        spans = np.column_stack([self._ends[:-1], self._ends[1:]]).astype(np.int64)
        return Frames(self._codec, stored, spans, self._codec.decode(self._first)[None][:0].copy())


def is_stack(sample: Sample) -> bool:
    """Whether a decoded sample is a volume or a clip. Its kind has decided that, and given its image four axes."""
    return getattr(sample.get("image"), "ndim", 0) == 4


def planes_of(sample: Sample, schema: "Schema") -> Iterator[Sample]:
    """Each slice or frame as a sample of its own, with the fields that belong to all of them."""
    names = list(schema.motions(sample))
    planes = zip(*(sample[name] for name in names), strict=True)
    return (sample | dict(zip(names, arrays, strict=True)) for arrays in planes)


def first_frame(decoded: Sample) -> Sample:
    """A `Video`'s first frame, which stands for it where one look is enough. Any other sample as it is."""
    return next(video.frames()) if isinstance(video := decoded.get("image"), Video) else decoded


def stacked(frames: Iterable[Sample], schema: "Schema", writer: Callable[[str], StackWriter] | None = None) -> Sample:
    """The inverse of `planes_of`. `writer` makes what collects a field, by its name."""
    writers: dict[str, StackWriter] = {}
    for number, frame in enumerate(frames):
        if not number:
            first, names = frame, schema.motions(frame).keys()
            writers = {name: writer(name) if writer else StackWriter() for name in names}
        if odd := sorted(names ^ schema.motions(frame).keys()):
            raise UnreadableError(f"only some of its frames have a {odd[0]}")
        for name in names:
            writers[name].add(frame[name])
    return first | {name: writers[name].finish() for name in names}

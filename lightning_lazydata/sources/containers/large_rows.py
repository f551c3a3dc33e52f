"""Reads a large image or mask by window, where it is a row of an array in an HDF5, npy or npz file."""

import os
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lightning_lazydata.errors import UnreadableError, warn
from lightning_lazydata.fields import scene
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.containers.array_files import ArrayLocation, close_open_arrays
from lightning_lazydata.sources.decoding.channels import channel_place
from lightning_lazydata.sources.decoding.formats import decoding


@dataclass(frozen=True)
class LargeRow(Encoded):
    """One row of an array, which decodes to a `Scene`. `data` holds its file's size and time, not its content."""

    location: ArrayLocation
    derived: DerivedFiles
    number: int
    shape: tuple[int, ...]
    channels_first: bool
    field: str
    kind: str

    @classmethod
    def of(
        cls, location: ArrayLocation, derived: DerivedFiles, number: int, field: str, kind: str, channels: str
    ) -> Self | None:
        """The row as a `LargeRow`, or None if it is small or cannot be read by window."""
        rows = location.rows(derived)
        shape = tuple(rows.shape[1:])
        if not array_fields.has_pixels(kind) or len(shape) not in (2, 3):
            return None
        if kind == "mask" and len(shape) == 3:
            place = "last" if shape[2] == 1 else "first" if shape[0] == 1 else None
        else:
            place = channel_place(shape) if channels == "auto" or len(shape) == 2 else channels
        if place is None or not scene.is_large((*shape[1:], shape[0]) if place == "first" else shape, rows.dtype):
            return None
        if getattr(rows, "packed_bytes", 0) > scene.LARGE_BYTES:
            warn(
                f"{location} is compressed in chunks that are too large to read by window, so each {field} is read "
                "whole. Save it in chunks of about 256 x 256 pixels."
            )
            return None
        close_open_arrays()
        status = os.stat(location.path)
        state = f"{location.path.name!a} {location.name!a} {number} {status.st_size} {status.st_mtime_ns}"
        return cls(state.encode(), location, derived, number, shape, place == "first", field, kind)

    def signature(self) -> str:
        return f"large row 1 {self.shape} {self.channels_first}"

    def decode(self, resize: ResizePlan | None = None) -> Any:
        name = f"{self.location} {self.location.layout} row {self.number}"
        return scene.Scene(self.shape[self.channels_first :][:2], self._window, name, self._stamp)

    def _stamp(self) -> int:
        stamp = self.location.stamp(self.derived)
        close_open_arrays()
        return stamp

    def _window(self, rows: slice, columns: slice) -> Array:
        with decoding(columns.stop - columns.start, rows.stop - rows.start):
            # Opened for each window, since a map that stays would come to hold every page that was read.
            array = self.location.open(self.derived)
            if array.shape[1:] != self.shape or array.shape[0] <= self.number:
                raise UnreadableError(f"{self.location} {scene.RESHAPED}")
            if self.channels_first:
                window = np.moveaxis(array[self.number, :, rows, columns], 0, 2)
            else:
                window = array[self.number, rows, columns]
            return array_fields.as_field(self.field, window, "last", self.kind)

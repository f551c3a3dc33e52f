"""Run lengths, and the painting of an image's objects into one mask of class ids or a plane for each class."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.kinds import PLANE_ON
from lightning_lazydata.fields.sample import Array, Encoded, ResizePlan
from lightning_lazydata.index.index import NO_LABEL
from lightning_lazydata.sources.annotated.instances import Shapes
from lightning_lazydata.sources.decoding.mask_files import id_dtype


class RunCode(NamedTuple):
    """How runs are counted: a source's or a writer's `rle_order` and `rle_start`. The default is Kaggle's usual one."""

    order: str = "columns"
    start: int | str = 1

    @classmethod
    def of(cls, order: Any, start: Any, where: str) -> "RunCode":
        order = config.one_of(order, ("columns", "rows"), f"{where}.rle_order")
        return cls(order, config.one_of(start, (1, 0, "previous"), f"{where}.rle_start"))

    def encode(self, plane: Array) -> str:
        flat = plane.ravel("F" if self.order == "columns" else "C")
        edges = np.flatnonzero(np.diff(flat, prepend=False, append=False))
        numbers = np.diff(edges, prepend=0)
        if self.start != "previous":
            numbers[::2] = edges[::2] + int(self.start)
        return " ".join(map(str, numbers.tolist()))

    def decode(self, line: bytes, width: int, height: int) -> Array:
        starts, lengths = np.array(line.split(), np.int64).reshape(-1, 2).T
        starts = np.cumsum(starts + lengths) - lengths if self.start == "previous" else starts - int(self.start)
        edges = np.stack([starts, starts + lengths], axis=1)[np.lexsort((lengths, starts))].ravel()
        spans = np.diff(edges, prepend=0, append=width * height)
        if spans[0] < 0:
            raise UnreadableError("a run starts at pixel 0; if runs count from there, set data.source.rle_start=0")
        if (spans[:-1] < 0).any():
            raise UnreadableError(
                "the runs of one cell overlap; if each counts from the end of the one before, set "
                "data.source.rle_start=previous"
            )
        if spans[-1] < 0:
            raise UnreadableError(
                f"a run ends at pixel {edges[-1]:,}, but its image is {width}x{height}; give the images in the size "
                "that they were annotated in"
            )
        flat = np.repeat(np.arange(len(spans)) % 2 == 1, spans)
        return flat.reshape(height, width, order="F" if self.order == "columns" else "C")


@dataclass(frozen=True)
class RunLengths(Shapes):
    """A line of `start length start length ...` for each object, as Kaggle's tables have them."""

    code: RunCode

    def signature(self) -> str:
        return f"runs {self.canvas} {self.code.order} {self.code.start}"

    def _parsed(self) -> list[bytes]:
        return self.data.splitlines()

    def _plane(self, shape: bytes) -> Array:
        return self.code.decode(shape, *self.canvas[:2])


@dataclass(frozen=True)
class ClassMask(Encoded):
    """The objects of an image, which decode to height x width class ids, or with `overlap="planes"` to planes.

    Args:
        shapes: where each object is.
        labels: each one's class. `NO_LABEL` paints `ignore_index`, or clears every plane.
        classes: the number of classes.
        overlap: `planes`, `last` to paint in order, or None to refuse a pixel that has two classes.
        ignore_index: the id of pixels that have no class.
    """

    shapes: Shapes
    labels: tuple[int, ...]
    classes: int
    overlap: str | None
    ignore_index: int | None

    def signature(self) -> str:
        return f"{self.shapes.signature()} as {list(self.labels)} of {self.classes} {self.overlap} {self.ignore_index}"

    def decode(self, resize: ResizePlan | None = None) -> Array:
        size = self.shapes.canvas.upright_shape
        objects = ((label, plane.view(bool)) for label, plane in zip(self.labels, self.shapes.planes(), strict=True))
        if self.overlap == "planes":
            planes = np.zeros((*size, self.classes), np.uint8)
            for label, plane in objects:
                if label == NO_LABEL:
                    planes[plane] = 0
                else:
                    planes[plane, label] = PLANE_ON
            return planes
        mask = np.zeros(size, id_dtype(self.classes, self.ignore_index))
        for label, plane in objects:
            if self.overlap is None and not np.isin(mask[plane], (0, label)).all():
                raise UnreadableError(
                    "two of its classes overlap; set data.source.overlap=planes for a plane for each class, or "
                    "data.source.overlap=last to let the later row win"
                )
            mask[plane] = (self.ignore_index or 0) if label == NO_LABEL else label
        return mask

"""The images of a batch: their dtype and memory order, and the array that they are written into."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.errors import BatchError
from lightning_lazydata.fields.kinds import IMAGE, Kind, Mismatch
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.store import Scaling, write_image, write_stack
from lightning_lazydata.pipeline.normalize import UNIT, Normalization


@dataclass(frozen=True)
class ImageFormat:
    """How the images of a batch are normalized, and ordered in memory."""

    normalization: Normalization | None
    channels_last: bool
    #: Whether uint8 images and masks are left as they are, to be normalized and widened on the device.
    finish_later: bool = False

    def allocate(self, allocator: Allocator, count: int, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array of (count, channels, *size), for images, volumes or clips that have this shape and dtype now."""
        if len(shape) not in (3, 4):
            raise BatchError(f"An image has the shape {shape}. Leave it as height x width x channels.")
        dtype = np.float32 if self.normalization_for(dtype) else dtype
        if self.channels_last or (self.finish_later and dtype == np.uint8):
            return allocator.empty((count, *shape), dtype).transpose(0, -1, *range(1, len(shape)))
        return allocator.empty((count, shape[-1], *shape[:-1]), dtype)

    def write(self, image: Array, out: Array) -> None:
        (write_image if image.ndim == 3 else write_stack)(image, out, self.scaling(image.dtype, image.shape[-1]))

    def scaling(self, dtype: Any, channels: int) -> Scaling | None:
        """The numbers by which such an image is normalized as it is written. None if it is only copied."""
        normalization = self.normalization_for(dtype)
        if normalization is None or (dtype == np.float32 and normalization in (UNIT, _AS_FLOATS)):
            return None
        return normalization.scaling(dtype, channels)

    def normalization_for(self, dtype: Any) -> Normalization | None:
        """What is applied to an image of this dtype as it is written."""
        return None if self.finish_later and dtype == np.uint8 else self.normalization

    def for_kind(self, kind: Kind) -> "ImageFormat | None":
        """The format of a field of this kind, or None if it is no image and no map."""
        return self if kind == IMAGE else _MAP_FORMAT if kind.has_channels else None

    def tensor(self, allocator: Allocator, image: Array | list[Array]) -> Any:
        """One sample's image as a tensor, or its views as a list of tensors."""
        if isinstance(image, list):
            return [self.tensor(allocator, view) for view in image]
        out = self.allocate(allocator, 1, image.shape, image.dtype)[0]
        self.write(image, out)
        return torch.from_numpy(out)


class _MapFormat(ImageFormat):
    """Maps are float32: uint8 becomes 0-1, and other values stay."""

    def normalization_for(self, dtype: Any) -> Normalization | None:
        return UNIT if dtype == np.uint8 else self.normalization


_AS_FLOATS = Normalization(scale=1.0)
_MAP_FORMAT = _MapFormat(_AS_FLOATS, channels_last=False)


class ImageList:
    """Collects a batch's images as a list of tensors, which may differ in size."""

    def __init__(self, image_format: ImageFormat, allocator: Allocator) -> None:
        self._image_format, self._allocator = image_format, allocator
        self._tensors: list[Any] = []

    def __len__(self) -> int:
        return len(self._tensors)

    def append(self, image: Any) -> None:
        self._tensors.append(self._image_format.tensor(self._allocator, image))

    def result(self) -> Any:
        return self._tensors


class ImageStack:
    """Collects a batch's images in one tensor, or in one for each view.

    Each image is written as soon as it is made, while it is still in the CPU's cache.
    """

    def __init__(self, name: str, image_format: ImageFormat, allocator: Allocator, count: int) -> None:
        self._name, self._image_format, self._allocator, self._count = name, image_format, allocator, count
        #: For each view, the shape and dtype of the first sample's image, and the array for all of them.
        self._views: list[tuple[Any, Array]] = []
        self._has_views, self._length = False, 0

    def __len__(self) -> int:
        return self._length

    def append(self, image: Any) -> None:
        position, views = self._length, image if type(image) is list else (image,)
        if not position:
            self._has_views = views is image
            for form in ((view.shape, view.dtype) for view in views):
                self._views.append((form, self._image_format.allocate(self._allocator, self._count, *form)))
        if len(views) != len(self._views):
            raise Mismatch("number of views", position, len(self._views), len(views))
        for view, (first, array) in zip(views, self._views, strict=True):
            if (form := (view.shape, view.dtype)) != first:
                raise Mismatch(f"{self._name} size", position, _describe(*first), _describe(*form))
            self._image_format.write(view, array[position])
        self._length = position + 1

    def result(self) -> Any:
        tensors = [torch.from_numpy(array) for _, array in self._views]
        return tensors if self._has_views else tensors[0]


def _describe(shape: tuple[int, ...], dtype: Any) -> str:
    return f"{'x'.join(map(str, shape))} {dtype}"

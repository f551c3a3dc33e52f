"""How images are laid out in a batch, and written into it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.pipeline.fast import Move
from lightning_lazydata.pipeline.normalize import Normalization, write_image
from lightning_lazydata.sample import Array, Sample


@dataclass(frozen=True)
class Layout:
    """How images end up in a batch."""

    normalization: Normalization | None
    channels_last: bool
    #: Whether uint8 images are left as they are, for the loader to finish on the device.
    finish_later: bool = False

    def allocate(self, memory: Memory, count: int, image: Array) -> Array:
        """Room for images like this one, as (count, channels, height, width)."""
        height, width, channels = image.shape
        dtype = np.float32 if self._applied_to(image) else image.dtype
        if self.channels_last or (self.finish_later and dtype == np.uint8):
            return memory.empty((count, height, width, channels), dtype).transpose(0, 3, 1, 2)
        return memory.empty((count, channels, height, width), dtype)

    def write(self, image: Array, out: Array) -> None:
        write_image(image, out, self._applied_to(image))

    def _applied_to(self, image: Array) -> Normalization | None:
        return None if self.finish_later and image.dtype == np.uint8 else self.normalization

    def tensor(self, memory: Memory, image: Array) -> torch.Tensor:
        out = self.allocate(memory, 1, image)[0]
        self.write(image, out)
        return torch.from_numpy(out)


class ImageStack:
    """A batch of images that fills as they are made, so that each is written while it is still in the CPU's cache."""

    def __init__(self, layout: Layout, memory: Memory, count: int, first: Array) -> None:
        self._layout, self.form = layout, (first.shape, first.dtype)
        self.array = layout.allocate(memory, count, first)
        interleaved = self.array.transpose(0, 2, 3, 1)
        direct = interleaved.flags.c_contiguous and interleaved.dtype == np.uint8 and first.shape[2] <= 4
        # Reshaped, because a grey image's view is contiguous with a channel stride that OpenCV refuses.
        self._direct = interleaved.reshape(-1).reshape(interleaved.shape) if direct else None
        self._scratch = np.empty(first.shape, np.uint8)
        self._offered: Array | None = None

    def offer(self, position: int) -> Array:
        """Where the stage may leave the image: its final place, or else one array that is used again and again."""
        self._offered = None if self._direct is None else self._direct[position]
        return self._scratch if self._offered is None else self._offered

    def takes(self, position: int, sample: Sample) -> bool:
        """Moves the sample's image into the batch if it is one like the first, and leaves False in its place."""
        image = sample["image"]
        if image is not self._offered:
            if type(image) is list or (image.shape, image.dtype) != self.form:
                return False
            self.put(position, image)
        sample["image"] = False
        return True

    def fill(self, work: Sequence[tuple[Array, Sequence[Move]]]) -> None:
        """Puts each image in its place, after moves that are known to give it the stack's shape."""
        places = itertools.repeat(self._scratch) if self._direct is None else self._direct
        for position, ((image, moves), place) in enumerate(zip(work, places, strict=False)):
            for move in moves:
                image = move(image, place)
            if image is not place or self._direct is None:
                self.put(position, image)

    def put(self, position: int, image: Array) -> None:
        if self._direct is not None:
            # Twice as fast as NumPy, for a crop that is not in the CPU's cache.
            cv2.copyTo(image, None, self._direct[position])
        else:
            self._layout.write(image, self.array[position])


def stacked_views(stacks: list[ImageStack], has_views: bool) -> torch.Tensor | list[torch.Tensor]:
    views = [torch.from_numpy(stack.array) for stack in stacks]
    return views if has_views else views[0]

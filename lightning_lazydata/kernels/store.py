"""Copies images into their final arrays: in any orientation, in either memory order, and normalized on the way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import available
from lightning_lazydata.kernels.warp import whole_table

#: OpenCV's code for reversing the rows, the columns or both.
FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
_FLOAT_SOURCES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32")))
_OPENCV_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "int32", "float32")))
# A smaller batch may still be in the CPU's cache when it is used.
_LEAST_STREAMED_BYTES = 2 << 20
_WIDENING = np.dtype(np.uint8), np.dtype(np.int64)


class Scaling(NamedTuple):
    """The numbers of `(x / white - mean) / std` in float32, with a mean and a std for each channel."""

    white: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, pixels: Array) -> Array:
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.asarray((pixels.astype(np.float32) / np.float32(self.white) - mean) / std)


def with_dense_rows(array: Array) -> Array:
    """The array if the pixels of its rows lie side by side, as in a crop, and else a contiguous copy."""
    if array.flags.c_contiguous or (array.strides[0] > 0 and array[0].flags.c_contiguous):
        return array
    return copy_to(np.empty(array.shape, array.dtype), array)


def copy_to(out: Array, array: Array, streaming: bool = False) -> Array:
    """Copies a view in any orientation to a contiguous array. For a flipped or turned one, NumPy is ten times slower.

    `streaming` writes past the CPU's cache, which suits an array that no step will read.
    """
    source, target = array.squeeze(), out.squeeze()
    keeps_bits = array.dtype == out.dtype and array.itemsize <= 4
    # The kernel works along the last axis, so colour pixels are left to OpenCV.
    has_long_rows = 1 <= source.ndim <= 4 and source.shape[-1] > 4 and target.strides[-1] == target.itemsize
    if has_long_rows and (keeps_bits or (array.dtype, out.dtype) == _WIDENING) and not available.why_absent():
        available.native.copy(source, target, streaming)
        return out
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
    if not (is_image and keeps_bits) or array.dtype not in _OPENCV_DTYPES or min(array.shape[:2]) < 2:
        out[...] = array
        return out
    if array.ndim == 3 and array.shape[2] > 1 and array.strides[2] != array.itemsize:
        # Its channels lie apart, as a tensor's do.
        cv2.merge(list(map(with_dense_rows, array.transpose(2, 0, 1))), out)
        return out
    down, across = array.strides[:2]
    unflipped = array[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    if abs(down) < abs(across):
        cv2.transpose(unflipped.swapaxes(0, 1), out)
    else:
        # Memory is read fastest in order, and a flip in place then costs little.
        cv2.copyTo(unflipped, None, out)
    if down < 0 or across < 0:
        cv2.flip(out, FLIP_CODES[down < 0, across < 0], out)
    return out


def with_channels_in(image: Array, out: Array | None, order: Sequence[int]) -> Array:
    """The image with these of its channels, in this order."""
    made = np.empty((*image.shape[:2], len(order)), image.dtype)
    cv2.mixChannels([with_dense_rows(image)], [made], [at for new, old in enumerate(order) for at in (old, new)])
    return made


@functools.lru_cache(maxsize=16)
def _tables(scaling: Scaling) -> tuple[list[Array], Array]:
    """Lookup tables from uint8 to normalized floats: one for each channel, and the same interleaved."""
    table = scaling(np.arange(256)[:, None])
    return list(np.ascontiguousarray(table.T)), table[None]


@functools.lru_cache(maxsize=16)
def kernel_constants(scaling: Scaling | None) -> tuple[float, list[float], list[float]] | None:
    """A scaling as the kernels take it, with four values for the mean and the std."""
    return scaling and (scaling.white, np.resize(scaling.mean, 4).tolist(), np.resize(scaling.std, 4).tolist())


def write_image(image: Array, out: Array, scaling: Scaling | None, streaming: bool = True) -> None:
    """Writes an image into `out`, which is channels x height x width in either memory order.

    `streaming` writes past the CPU's cache, which suits an image that no step will read.
    """
    channels, interleaved = image.shape[2], out.transpose(1, 2, 0)
    if image.size and max(image.shape) <= available.MOST_SIDE and not available.why_absent():
        if image.dtype == np.uint8 and channels in available.CHANNELS:
            return _write_bytes(image, out, scaling, streaming)
        if image.dtype in _FLOAT_SOURCES and out.dtype == np.float32 and image.flags.aligned:
            white, *numbers = scaling or (1, [0] * channels, [1] * channels)
            # h5py's dtypes spell out the machine's byte order, which the kernel takes for another.
            planes, out = image.view(image.dtype.type).transpose(2, 0, 1), out.view(np.float32)
            terms = np.array(numbers, np.float32)
            return available.native.store_floats(planes, out, white, terms, streaming)  # type: ignore[no-any-return]
    if image.dtype != np.uint8 or channels > 4:
        interleaved[...] = scaling(image) if scaling else image
    elif interleaved.flags.c_contiguous:
        # With one channel, the view has a stride that OpenCV refuses.
        interleaved = interleaved.reshape(-1).reshape(image.shape)
        if scaling:
            cv2.LUT(with_dense_rows(image), _tables(scaling)[1], interleaved)
        else:
            copy_to(interleaved, image)
    elif scaling:
        for plane, table, target in zip(cv2.split(with_dense_rows(image)), _tables(scaling)[0], out, strict=True):
            cv2.LUT(plane, table, target)
    else:
        cv2.split(with_dense_rows(image), list(out))


def write_stack(stack: Array, out: Array, scaling: Scaling | None) -> None:
    """As `write_image`, for a volume or a clip. `out` has its channels first, and then its depth or time."""
    if stack.dtype == out.dtype and out.flags.c_contiguous and (stack.dtype != np.uint8 or len(out) == 1):
        copy_to(out, stack.transpose(3, 0, 1, 2), streaming=scaling is None)
        if scaling:
            mean, std = np.array([scaling.mean, scaling.std], np.float32)[..., None, None, None]
            out /= np.float32(scaling.white)
            out -= mean
            out /= std
        return
    # With one channel, a turned volume is put in order faster at once than plane by plane.
    for plane, own in zip(with_dense_rows(stack) if len(out) == 1 else stack, out.swapaxes(0, 1), strict=True):
        write_image(plane, own, scaling)


def _write_bytes(image: Array, out: Array, scaling: Scaling | None, streaming: bool) -> None:
    """The kernel reverses rows as it stores them, so only a transposed image is copied first."""
    is_flipped = image.strides[1] < 0
    if not (source := image[:, ::-1] if is_flipped else image)[0].flags.c_contiguous:
        source, is_flipped = with_dense_rows(image), False
    table = whole_table(image.shape[:2], is_flipped)
    available.native.warp_images([source], [out], table, available.NO_FILL, kernel_constants(scaling), streaming)


def stacked_masks(masks: Sequence[Array], dtype: Any, empty: Callable[[tuple[int, ...], Any], Array]) -> Array:
    """Masks of one shape, in any orientation, as one array."""
    out = empty((len(masks), *masks[0].shape), dtype)
    for own, mask in zip(out, masks, strict=True):
        copy_to(own, mask, streaming=out.nbytes >= _LEAST_STREAMED_BYTES)
    return out

"""The files that depth and optical flow are published in, and what their values mean."""

import re
import struct

import numpy as np

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.sources.decoding.formats import decoding

# How Middlebury's `.flo` and Sintel's `.dpt` start, and a `.pfm` of three channels. Pillow reads that of one.
_FLO, _COLOR_PFM = b"PIEH", (b"PF\n", b"PF\r", b"PF ")
_PFM_HEADER = re.compile(rb"PF\s+(\d{1,9})\s+(\d{1,9})\s+(-?)[\d.eE+-]+\r?\s")
# Middlebury marks unknown flow by a value above this.
_UNKNOWN_FLOW = 1e9
# KITTI's 16-bit PNG has x and y in 64ths of a pixel, around this value, and then whether they are known.
_KITTI_ZERO, _KITTI_STEPS = 2**15, 64


def is_float_file(data: bytes) -> bool:
    return data.startswith((_FLO, *_COLOR_PFM))


def float_pixels(data: bytes) -> Array:
    """The height x width x channels of a file for which `is_float_file` holds."""
    with decoding(0, 0):
        if header := _PFM_HEADER.match(data):
            values = np.frombuffer(data, "<f4" if header[3] else ">f4", offset=header.end())
            # Its rows run from the bottom up.
            return values.reshape(int(header[2]), int(header[1]), 3)[::-1].astype(np.float32)
        width, height = struct.unpack_from("<ii", data, len(_FLO))
        return np.frombuffer(data, "<f4", offset=len(_FLO) + 8).reshape(height, width, -1).astype(np.float32)


def as_flow(pixels: Array) -> Array:
    """A file's pixels as steps of x and y in float32, with NaN where the file says that they are unknown."""
    channels = pixels.shape[2]
    if pixels.dtype == np.uint16 and channels == 3 and pixels[:, :, 2].max() <= 1:
        steps = (pixels[:, :, :2].astype(np.float32) - _KITTI_ZERO) / _KITTI_STEPS
        return np.where(pixels[:, :, 2:] > 0, steps, np.float32("nan"))
    # A PFM has no form with two channels, so the third is zero.
    if pixels.dtype.kind == "f" and (channels == 2 or (channels == 3 and not pixels[:, :, 2].any())):
        steps = pixels[:, :, :2]
        return np.where((np.abs(steps) > _UNKNOWN_FLOW).any(axis=2, keepdims=True), np.float32("nan"), steps)
    raise UnreadableError(
        f"{channels} channels of {pixels.dtype} are no flow, which is two of floats or KITTI's PNG; if it is no "
        "picture of the flow, read it with a loader"
    )


def as_depth(pixels: Array) -> Array:
    """A file's pixels as one channel. Some tools save depth as three equal ones."""
    if pixels.shape[2] > 1 and not (pixels.shape[2] > 2 and (pixels[:, :, :3] == pixels[:, :, :1]).all()):
        raise UnreadableError("its channels differ, so it is a picture of depth or a code; read it with a loader")
    return pixels[:, :, :1]

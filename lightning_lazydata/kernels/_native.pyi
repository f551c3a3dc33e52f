"""The compiled module. An array that a kernel cannot take raises NotImplementedError, and a wrong one ValueError."""

from collections.abc import Sequence

from lightning_lazydata.fields.sample import Array

def warp_images(
    sources: list[Array],
    outs: list[Array],
    warps: Array,
    fill: Sequence[int],
    normalization: tuple[float, Sequence[float], Sequence[float]] | None,
    streaming: bool,
    /,
) -> None:
    """Writes each height x width x channels uint8 source through its warp to a channels x height x width output.

    Outputs are uint8, or float32 given a normalization's white, mean and std. `fill`, mean and std have four values.
    `streaming` writes past the CPU's cache, which is done anyway if the outputs are large.
    """

def warp_masks(sources: list[Array], outs: list[Array], warps: Array, fill: int, centred: bool, /) -> None:
    """Writes each uint8 mask through its warp to an int64 output. `centred` is OpenCV's INTER_NEAREST_EXACT."""

def uniforms(seeds: Array, out: Array, /) -> None:
    """Fills each row of the float64 `out` with what `random.Random(seed).random()` gives for its uint64 seed."""

def cut_jpeg(jpeg: Array, top: int, bottom: int, left: int, right: int, /) -> tuple[bytes, int, int] | None:
    """A smaller JPEG that has the same pixels in this box, with its top and left. None if it has no tiles."""

# The rest take contiguous height x width x 3 uint8 images. `out` has the image's size, and may be the image itself.
# `filter` is one of Pillow's, and `opencv` chooses OpenCV's arithmetic over Pillow's.

def resample(image: Array, out: Array, filter: int, vertical_first: bool, /) -> None:
    """Pillow's resize to the size of `out`, which must be another array. The image may be a crop."""

def affine(image: Array, out: Array, matrix: Sequence[float], filter: int, fill: Sequence[int], /) -> None:
    """Pillow's affine transform."""

def sharpen(image: Array, out: Array, factor: float, /) -> None:
    """Pillow's `ImageEnhance.Sharpness`."""

def convolve(padded: Array, out: Array, estimates: Array, down: Array, across: Array, /) -> None:
    """torch's convolution of a padded image, given the float32 result of filtering one axis after the other."""

def look_up(image: Array, out: Array, tables: bytes, /) -> None:
    """Replaces each level by its entry in a table of 256. There is one table, or one for each channel."""

def saturate(image: Array, out: Array, factor: float, opencv: bool, /) -> None:
    """Blends the image with its grey."""

def shift_hue(image: Array, out: Array, shift: int, group: int, /) -> None:
    """Goes to 8-bit HSV, adds to the hue, and goes back: as OpenCV does in groups of pixels, or with 0, as Pillow."""

def sum_grey(image: Array, opencv: bool, /) -> int:
    """The sum of the pixels' grey levels."""

def count_levels(image: Array, /) -> bytes:
    """Each channel's histogram, as 3 x 256 int64."""

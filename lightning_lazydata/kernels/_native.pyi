"""The compiled module. An array that a kernel cannot take raises NotImplementedError, and a wrong one ValueError."""

from collections.abc import Sequence

from lightning_lazydata.fields.sample import Array

#: "AVX2", "NEON" or "plain C".
INSTRUCTIONS: str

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

def warp_masks(sources: list[Array], outs: list[Array], warps: Array, fill: int, nearest: int, /) -> None:
    """Writes each uint8 mask through its warp to a uint8 or int64 output.

    `nearest` is 0 for OpenCV's INTER_NEAREST, 1 for its INTER_NEAREST_EXACT, and 2 for torch's nearest.
    """

def store_floats(image: Array, out: Array, white: float, means_and_stds: Array, streaming: bool, /) -> None:
    """Writes `(image / white - mean) / std` as float32. Both are channels x height x width, with any strides."""

def copy(source: Array, out: Array, streaming: bool, /) -> None:
    """Copies an array of up to four axes, with any strides, to one whose last axis is dense. They must not overlap.

    Values of 1, 2 or 4 bytes are copied bit for bit, and uint8 may be widened to int64.
    """

def uniforms(seeds: Array, out: Array, torch: bool = False, /) -> None:
    """Fills each row of the float64 `out` with what `random.Random(seed).random()` gives for its uint64 seed.

    With `torch`, they are the 32-bit numbers of torch's generator.
    """

def cut_jpeg(jpeg: Array, top: int, bottom: int, left: int, right: int, /) -> tuple[bytes, int, int] | None:
    """A smaller JPEG that has the same pixels in this box, with its top and left. None if it has no tiles."""

# The rest take contiguous height x width x 3 uint8 images. `out` has the image's size, and may be the image itself.
# The first four take one channel too. `filter` is one of Pillow's, and `library` says whose arithmetic, as
# `available.PILLOW` does.

def resample(
    image: Array,
    out: Array,
    size: Sequence[int],
    corner: Sequence[int],
    filter: int,
    library: int,
    vertical_first: bool,
    /,
) -> None:
    """Pillow's or torch's resize to `size`. `out`, which must be another array, gets the part from `corner` on."""

def resize_by_area(image: Array, out: Array, /) -> None:
    """OpenCV's INTER_AREA to the size of `out`, which must be another array."""

def affine(
    image: Array, out: Array, matrix: Sequence[float], filter: int, library: int, fill: Sequence[int], /
) -> None:
    """Pillow's affine transform, or torch's nearest."""

def sharpen(image: Array, out: Array, factor: float, library: int, rounds: bool = False, /) -> None:
    """Blends the image with a smoothed copy. `rounds` is for a Pillow that rounds a blend, and does not truncate it."""

def convolve(padded: Array, out: Array, estimates: Array, down: Array, across: Array, /) -> None:
    """torch's convolution of a padded image, given the float32 result of filtering one axis after the other."""

def look_up(image: Array, out: Array, tables: bytes, /) -> None:
    """Replaces each level by its entry in a table of 256. Each channel has its own."""

def saturate(image: Array, out: Array, factor: float, library: int, rounds: bool = False, /) -> None:
    """Blends the image with its grey. `rounds` is as for `sharpen`."""

def shift_hsv(image: Array, out: Array, turns: float, shifts: Sequence[int], library: int, group: int, /) -> None:
    """Goes to HSV and back. torch adds `turns` to the hue, and the others `shifts` to 8-bit hue, saturation and value.

    OpenCV works in groups of so many pixels.
    """

def sum_grey(image: Array, library: int, /) -> int:
    """The sum of the pixels' grey levels."""

def count_levels(image: Array, /) -> bytes:
    """Each channel's histogram, as 3 x 256 int64."""

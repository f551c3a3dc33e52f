"""The compiled module. An array that a kernel cannot take raises NotImplementedError, and a wrong one ValueError."""

from collections.abc import Sequence

from lightning_lazydata.core.sample import Array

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

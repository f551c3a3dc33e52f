"""Decodes a batch's JPEGs with torchcodec, which uses nvJPEG on NVIDIA's GPUs, and checks the first batches."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg
import torch

from lightning_lazydata import config
from lightning_lazydata.errors import CacheError, ConfigError

_CPU = torch.device("cpu")
# The second and third are decoded while the device works on the one before.
_CHECKED_BATCHES = 3
# The mean difference in grey levels that another decoder's rounding may add to an image.
_ROUNDING = 2.0
_decoded_batches: collections.Counter[torch.device] = collections.Counter()
_fill_lock = threading.Lock()


def load_decoder() -> Any:
    return config.extra("torchcodec.decoders", "gpu").decode_jpeg


def decode_jpegs(jpegs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Images of channels x height x width. They are on the CPU unless the device has a decoder."""
    # ROCm's devices are called cuda too.
    device = device if device.type == "cuda" and not torch.version.hip else _CPU
    try:
        with _without_fill():
            images: list[torch.Tensor] = load_decoder()(jpegs, mode="UNCHANGED", device=device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if not all(map(_is_whole, jpegs)):
            raise CacheError(f"A cached JPEG is damaged: {error}. Run `lazydata cache verify`.") from error
        raise ConfigError(
            f"data.decode=device: {device} failed to decode JPEGs that are whole: {error}. If it is short of memory, "
            "lower data.batch_size. Otherwise set data.decode=workers."
        ) from error
    if _decoded_batches[device] < _CHECKED_BATCHES:
        for jpeg, image in zip(jpegs, images, strict=True):
            _check_pixels(jpeg, image)
        _decoded_batches[device] += 1
    return images


@contextlib.contextmanager
def _without_fill() -> Iterator[None]:
    """In deterministic mode torch fills each new tensor. On our stream, that would race with nvJPEG on its own."""
    settings: Any = torch.utils.deterministic
    with _fill_lock:
        fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
        try:
            yield
        finally:
            settings.fill_uninitialized_memory = fills


def _is_whole(jpeg: torch.Tensor) -> bool:
    try:
        simplejpeg.decode_jpeg(jpeg.numpy())
    except ValueError:
        return False
    return True


def _check_pixels(jpeg: torch.Tensor, image: torch.Tensor) -> None:
    """nvJPEG repeats subsampled chroma where libjpeg interpolates it. The CPU can do both, which gives the limit."""
    colours = "GRAY" if len(image) == 1 else "RGB"
    expected, repeated = (simplejpeg.decode_jpeg(jpeg.numpy(), colours, fastupsample=way) for way in (False, True))
    found, by_chroma = (
        np.abs(np.subtract(pixels, expected, dtype=np.int16)).mean()
        for pixels in (image.permute(1, 2, 0).cpu().numpy(), repeated)
    )
    if found > by_chroma + _ROUNDING:
        raise ConfigError(
            f"data.decode=device: an image that {image.device} decoded is {found:.1f} grey levels from the CPU's on "
            f"average, of which chroma explains {by_chroma:.1f}. Set data.decode=workers."
        )

"""Decodes image files to upright arrays. Pillow reads the header and most formats; OpenCV is faster on JPEG."""

import contextlib
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL import ImageFile as pillow_files

from lightning_lazydata.core.sample import Array, Encoded, ResizePlan, with_channels
from lightning_lazydata.errors import UnreadableError

COLORS = ("rgb", "gray", "unchanged")
# HEIC is listed so that such photos are reported as unreadable, and not passed over in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
MAX_PIXELS = 500_000_000

# A JPEG of this many pixels is decoded at 1/2, 1/4 or 1/8 scale, if that is still twice the size it is resized to.
_REDUCE_FROM = 1_000_000
_REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
_PNG_COLOR_TYPE, _GREY_WITH_ALPHA = 25, 4


@dataclass(frozen=True)
class ImageFile(Encoded):
    """The bytes of an image file, in any format, to be decoded as `color` says: rgb, gray or unchanged."""

    color: str = "rgb"

    def decode(self, resize: ResizePlan | None = None) -> Array:
        with opened(self.data) as image:
            if image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L"):
                pixels = _jpeg(self.data, image, resize)
            else:
                pixels = _any_format(self.data, image, keep_depth=self.color == "unchanged")
        return _in_color(with_channels(pixels), self.color)

    def signature(self) -> str:
        # A user's subclass counts by its own name, and by the attributes that it adds.
        name = "ImageFile" if type(self) is ImageFile else type(self).__name__
        added = {key: value for key, value in vars(self).items() if key not in ImageFile.__dataclass_fields__}
        return f"{name} { {'color': self.color, **added} }"


class _PillowSettings:
    """A context that sets Pillow's global options for decoding.

    It lifts the size limit, which is below what phones and scanners make, and silences warnings about metadata. It
    refuses truncated files whatever the program has set, since other programs share the cache. The options belong to
    the whole process, so the first thread to enter changes them and the last to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
                self._undo.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                self._undo.callback(setattr, pillow_files, "LOAD_TRUNCATED_IMAGES", pillow_files.LOAD_TRUNCATED_IMAGES)
                Image.MAX_IMAGE_PIXELS, pillow_files.LOAD_TRUNCATED_IMAGES = None, False
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_pillow_settings = _PillowSettings()


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Opens an image with Pillow, which reads only its header. Any error in the block becomes an UnreadableError."""
    if not data:
        raise UnreadableError("the file is empty")
    try:
        with _pillow_settings, Image.open(io.BytesIO(data)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (UnreadableError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise UnreadableError("it is a HEIC photo; convert it to JPEG") from error
        raise UnreadableError(f"not in an image format that can be read; it starts with {data[:16]!r}") from error
    except Exception as error:
        raise UnreadableError(f"truncated or damaged ({error})") from error


def exif_orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. One that is invalid or cannot be parsed means upright."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def upright(pixels: Array, orientation: int) -> Array:
    """The stored pixels, rotated and flipped as this EXIF orientation says."""
    if orientation == 1:
        return pixels
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.ascontiguousarray(
        pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    )


def _jpeg(data: bytes, image: Image.Image, resize: ResizePlan | None) -> Array:
    orientation = exif_orientation(image)
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else cv2.IMREAD_GRAYSCALE)
    height, width = image.size if orientation > 4 else image.size[::-1]
    target = resize(height, width) if resize and height * width >= _REDUCE_FROM else None
    scale = target and next((s for s in _REDUCED if height >= 2 * s * target[0] and width >= 2 * s * target[1]), None)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags | (_REDUCED[scale] if scale else 0))
    if pixels is None:
        raise UnreadableError("truncated or damaged JPEG")
    pixels = upright(pixels, orientation)
    # The size comes from the full dimensions: from the reduced ones it would often be a pixel off.
    return np.asarray(cv2.resize(pixels, target[1::-1], interpolation=target[2]) if target and scale else pixels)


def _any_format(data: bytes, image: Image.Image, keep_depth: bool) -> Array:
    if keep_depth and image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF"):
        # Pillow cuts 16-bit colour down to 8 bits silently.
        deep = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if deep is not None and deep.dtype == np.uint16 and deep.ndim == 3:
            grey = image.format == "PNG" and data[_PNG_COLOR_TYPE] == _GREY_WITH_ALPHA
            deep = deep[:, :, [0, 3] if grey else [2, 1, 0, 3][: len(image.mode)]]
            return upright(deep, 1 if image.format == "TIFF" else exif_orientation(image))
    # Pillow turns a TIFF upright as it loads it, and then drops the tag.
    image.load()
    orientation = exif_orientation(image)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "I", "F") and not image.mode.startswith("I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = upright(np.asarray(image), orientation)
    if image.format == "PPM" and image.mode == "I":
        return pixels.astype(np.uint16)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _in_color(pixels: Array, color: str) -> Array:
    if color == "unchanged":
        return np.ascontiguousarray(pixels)
    # Alpha is dropped, as torchvision's ImageFolder drops it.
    pixels = _eight_bits(pixels[:, :, : 3 if pixels.shape[2] >= 3 else 1])
    if pixels.shape[2] == (3 if color == "rgb" else 1):
        return np.ascontiguousarray(pixels)
    return with_channels(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if color == "rgb" else cv2.COLOR_RGB2GRAY))


def _eight_bits(pixels: Array) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.asarray(np.rint(pixels * 255), np.uint8)
    raise UnreadableError(f"its {pixels.dtype} values have no known white point; set data.source.color=unchanged")

"""The decoders of image files. Pillow reads the header and most formats; OpenCV is faster on JPEG."""

import contextlib
import io
import logging
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL import ImageFile as pillow_files

from lightning_lazydata.errors import LazyDataError, OutOfMemoryError, UnreadableError, byte_size
from lightning_lazydata.fields.sample import DECLARE_STACK, Array, ResizePlan, with_channels
from lightning_lazydata.files.npy import NPY, read_npy_header
from lightning_lazydata.files.user_files import parsing
from lightning_lazydata.sources.decoding.channels import place_in_files
from lightning_lazydata.sources.decoding.tiff import Tiff

# HEIC is listed so that such photos are reported as unreadable, and not skipped in silence.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".svs", ".heic", ".heif"),
)
MAX_PIXELS = 500_000_000
_MOST_BAND_PIXELS = 4 * MAX_PIXELS
_BY_WINDOW = (
    "an upright, tiled TIFF of any size is read by window if data.patches is set and data.pipeline has no fixed or "
    "offline steps"
)
#: How the files of these formats start.
JPEG, TIFF = b"\xff\xd8", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The groups are all before the highest value, and that value. Comments may stand between the numbers.
_PNM_HEADER = re.compile(rb"(P[2356](?:(?:\s|#[^\r\n]*+)++\d++){2}(?:\s|#[^\r\n]*+)++)(\d{1,5})(?!\d)")
# A file larger than the first is read only if a header within the second describes an image to match.
_CHECKED_FROM, _HEADER_BYTES = 256_000_000, 1 << 22
# About the most that a pixel takes, in a file or in a decoder's memory.
_PIXEL_BYTES = 24
_NO_MEMORY = re.compile(r"out of memory|insufficient memory|bad_alloc|can(no|')t allocate memory", re.IGNORECASE)

# A JPEG of this many pixels is decoded at 1/2, 1/4 or 1/8 scale, if that is still twice the size it is resized to.
_REDUCE_FROM = 1_000_000
_REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
_PNG_DEPTH, _TIFF_DEPTHS, _PNG_COLOR_TYPE, _GREY_WITH_ALPHA = 24, 258, 25, 4


def stored_npy(data: bytes) -> Array:
    """A view of the image or mask in an npy file, as it is stored."""
    with decoding(0, 0):
        shape, order, dtype = read_npy_header(file := io.BytesIO(data))
        if len(shape) not in (2, 3) or dtype.kind not in "biuf" or 0 in shape:
            many = f"; {DECLARE_STACK}" * (len(shape) > 3)
            raise UnreadableError(f"{dtype} of shape {shape} is not one image; for many, use data/source=arrays{many}")
        return np.ndarray(shape, dtype, data, file.tell(), order=order)


def npy_array(data: bytes, channels: str = "auto") -> Array:
    """The same view, as height x width x channels. `channels` says where they are stored."""
    array = stored_npy(data)
    place = place_in_files(array.shape) if channels == "auto" or array.ndim == 2 else channels
    return array.transpose(1, 2, 0) if place == "first" else with_channels(array)


def unscaled(data: bytes) -> bytes:
    """A PGM or PPM file whose header claims the full range of its type, since Pillow would stretch its values to that.

    Any other file is returned as it is.
    """
    if not (header := _PNM_HEADER.match(data)) or int(header[2]) in (255, 65535):
        return data
    return b"%b%d%b" % (header[1], 255 if int(header[2]) < 256 else 65535, data[header.end() :])


def tiff_header(data: bytes, pages_are_bands: bool = False) -> Tiff | None:
    """A TIFF's header. None for another format, or if tifffile cannot parse it, which leaves the file to Pillow."""
    if data.startswith(TIFF):
        with contextlib.suppress(UnreadableError), pillow_settings, decoding(0, 0):
            return Tiff(io.BytesIO(data), pages_are_bands)
    return None


def over_limit(height: int, width: int, bands: int = 1) -> str | None:
    """Why an image of this size is not decoded whole, or None if it is."""
    if width * height * bands > _MOST_BAND_PIXELS and bands > 1:
        return f"{width}x{height}x{bands} is over the limit of {_MOST_BAND_PIXELS:,} values; {_BY_WINDOW}"
    if width * height > MAX_PIXELS:
        return f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels; {_BY_WINDOW}"
    return None


def tiff_pixels(tiff: Tiff, unchanged: bool) -> Array:
    if reason := over_limit(tiff.height, tiff.width, tiff.bands):
        raise UnreadableError(reason)
    with pillow_settings, decoding(tiff.width, tiff.height):
        return upright(tiff.pixels(unchanged), tiff.orientation)


def decoder_mark(data: bytes, unchanged: bool, has_bands: bool = False) -> str:
    """A suffix for a file's signature, so that records which an earlier release decoded wrongly are not reused."""
    if data.startswith(NPY):
        return " npy"
    if unchanged and (header := _PNM_HEADER.match(data)):
        return "" if int(header[2]) == 255 or (int(header[2]) == 65535 and data[:2] in (b"P2", b"P5")) else " unscaled"
    if tiff := tiff_header(data):
        return " tifffile" * (not tiff.suits_pillow(unchanged)) + " pages" * (tiff.drops_pages and not has_bands)
    return ""


def with_palette_alpha(image: Image.Image) -> Image.Image:
    """A palette image that has transparency as RGBA, since an array of its indices would not show that."""
    return image.convert("RGBA") if image.mode in ("P", "PA") and image.has_transparency_data else image


def is_drawn_in_alpha(pixels: Array) -> bool:
    """Whether an image is all one colour, and only its transparency varies."""
    has_alpha = pixels.ndim == 3 and pixels.shape[2] in (2, 4)
    return bool(has_alpha and np.ptp(pixels[:, :, -1]) and (pixels[:, :, :-1] == pixels[0, 0, :-1]).all())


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
                tiff_log = logging.getLogger("tifffile")
                self._undo.callback(setattr, tiff_log, "disabled", tiff_log.disabled)
                tiff_log.disabled = True
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


pillow_settings = _PillowSettings()


def image_bytes(file: IO[bytes], size: int, name: str) -> bytes:
    """The next `size` bytes of a file, which hold an image. If they are many, its header must account for them."""
    if size > _CHECKED_FROM:
        head = file.read(_HEADER_BYTES)
        file.seek(-len(head), io.SEEK_CUR)
        # These two may have any number of bands.
        if not head.startswith((NPY, *TIFF)):
            with opened(head) as image:
                if size > _CHECKED_FROM + _PIXEL_BYTES * image.width * image.height:
                    raise UnreadableError(f"{byte_size(size)} is too much for an image of {image.width}x{image.height}")
    with parsing(name):
        # One read of an unbuffered file gives at most 2 GB.
        return data if len(data := file.read(size)) == size else data + file.read()


@contextlib.contextmanager
def decoding(width: int, height: int, pixel_bytes: int = _PIXEL_BYTES) -> Iterator[None]:
    """A block that decodes an image of this size. An error in it becomes an UnreadableError, or an OutOfMemoryError.

    The cache remembers an UnreadableError, so a lack of memory must never become one.
    """
    if reason := over_limit(height, width):
        raise UnreadableError(reason)
    try:
        yield
    except LazyDataError:
        raise
    except Exception as error:
        # libjpeg and others report a failed allocation as they report damage, so the memory is asked for again.
        if is_out_of_memory(error) or not _can_allocate(width * height * pixel_bytes):
            raise OutOfMemoryError(f"Memory ran out while decoding an image of {width}x{height}") from error
        raise UnreadableError(f"truncated or damaged ({error})") from error


def is_out_of_memory(error: Exception) -> bool:
    """Whether this is a MemoryError, or what OpenCV, Pillow, torch or the system raise in its place."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _can_allocate(size: int) -> bool:
    try:
        return np.empty(size, np.uint8) is not None
    except MemoryError:
        return False


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Opens an image with Pillow, which reads only its header. Errors in the block are those of `decoding`."""
    if not data:
        raise UnreadableError("the file is empty")
    with pillow_settings:
        with decoding(*_webp_size(data)):
            try:
                image = Image.open(io.BytesIO(data))
            except UnidentifiedImageError as error:
                if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
                    raise UnreadableError("it is a HEIC photo; convert it to JPEG") from error
                raise UnreadableError(
                    f"not in an image format that can be read; it starts with {data[:16]!r}"
                ) from error
        with image, decoding(*image.size):
            yield image


def _webp_size(data: bytes) -> tuple[int, int]:
    """The width and height of a WebP, for which Pillow allocates as it opens it. Any other file gives zeros."""
    bits = int.from_bytes(data[21:30], "little")
    sizes = {
        b"WEBPVP8 ": (bits >> 40 & 0x3FFF, bits >> 56 & 0x3FFF),
        b"WEBPVP8L": ((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1),
        b"WEBPVP8X": ((bits >> 24 & 0xFFFFFF) + 1, (bits >> 48) + 1),
    }
    return sizes.get(bytes(data[8:16]), (0, 0))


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


def jpeg_pixels(data: bytes, image: Image.Image, resize: ResizePlan | None) -> Array:
    orientation = exif_orientation(image)
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else cv2.IMREAD_GRAYSCALE)
    height, width = image.size if orientation > 4 else image.size[::-1]
    target = resize(height, width) if resize and height * width >= _REDUCE_FROM else None
    scale = target and next((s for s in _REDUCED if height >= 2 * s * target[0] and width >= 2 * s * target[1]), None)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags | (_REDUCED[scale] if scale else 0))
    if pixels is None:
        raise ValueError("the JPEG decoder gave up")
    pixels = upright(pixels, orientation)
    # The size comes from the full dimensions: from the reduced ones it would often be a pixel off.
    return np.asarray(cv2.resize(pixels, target[1::-1], interpolation=target[2]) if target and scale else pixels)


def has_deep_channels(image: Image.Image, data: bytes) -> bool:
    """Whether it has several channels of 16 bits, of which Pillow keeps only the high bytes."""
    if len(image.getbands()) == 1:
        return False
    if header := _PNM_HEADER.match(data):
        return int(header[2]) > 255
    return data[_PNG_DEPTH] == 16 if image.format == "PNG" else 16 in getattr(image, "tag_v2", {}).get(_TIFF_DEPTHS, ())


def pillow_pixels(data: bytes, image: Image.Image, keep_depth: bool) -> Array:
    if keep_depth and image.mode in ("RGB", "RGBA") and has_deep_channels(image, data):
        deep = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if deep is None:
            raise ValueError("the 16-bit decoder gave up")
        if deep.dtype == np.uint16 and deep.ndim == 3:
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

"""Codecs, which encode a sample's image for a shard. Instance masks are run-length encoded, and the rest is raw."""

from typing import Any, ClassVar

import cv2
import numpy as np
import simplejpeg

from lightning_lazydata import config
from lightning_lazydata.errors import CacheError, ConfigError
from lightning_lazydata.fields.frames import Frames, StackWriter
from lightning_lazydata.fields.sample import Array, Sample, with_channels
from lightning_lazydata.storage.base import Record

# A field of text is held as the bytes of a UTF-8 file.
_TEXT = ".txt"
# The masks of boxes are held as int32: their shape, each run's value, and each run's length.
_RUNS = "masks_runs"
#: The planes of a volume or a clip are encoded one by one, and joined. This field has where each starts and ends, and
#: an empty array under the second name has their shape and dtype.
SPANS, _EMPTY = "image_spans_1", "image_empty"
# By the number of channels, the width of the units that OpenCV codes a JPEG in; and the usual width of a tile.
_JPEG_UNIT, _JPEG_TILE = {1: 8, 3: 16}, 32

_DAMAGED = "A cached image is damaged. Delete its shard, and the next run rebuilds it."


class Codec:
    """The `raw` codec, which stores the image's array unchanged. Subclasses override `encode` and `decode`."""

    #: The image's name in a record. With an extension, it holds the bytes of such a file.
    field: ClassVar[str] = "image"
    lossy: ClassVar[bool] = False

    def encode(self, image: Array) -> Array:
        return image

    def decode(self, stored: Array) -> Array:
        return stored

    def to_record(self, sample: Sample) -> Record:
        """The sample as a storage takes it, with the image encoded and text as bytes."""
        record: Record = {}
        for name, value in sample.items():
            if name == "image" and type(self) is not Codec and getattr(value, "ndim", 0) == 4:
                frames = self._frames(value)
                record |= {self.field: frames.stored, SPANS: frames.spans, _EMPTY: frames.empty}
                continue
            is_text = isinstance(value, str)
            array = np.frombuffer(value.encode("utf-8", "surrogatepass"), np.uint8) if is_text else np.asarray(value)
            if array.dtype.kind not in "biuf" or not (name.isascii() and name.isidentifier()):
                raise ConfigError(
                    f"The field {name!r} ({type(value).__name__}) cannot be cached. After data.pipeline.fixed, each "
                    "field must be numbers or text, under a name of letters, digits and underscores."
                )
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            if name == "masks" and "boxes" in sample and array.dtype == np.uint8 and array.ndim == 3:
                name, array = _RUNS, _to_runs(array)
            record[self.field if name == "image" else name + _TEXT * is_text] = (
                self.encode(array) if name == "image" else array
            )
        return record

    def _frames(self, stack: Array | Frames) -> Any:
        if isinstance(stack, Frames) and stack.codec is self:
            return stack
        writer = StackWriter(self)
        for plane in stack:
            writer.add(plane)
        return writer.finish()

    def to_sample(self, record: Record) -> Sample:
        """The inverse of `to_record`. It changes `record` in place, and returns it."""
        sample: Sample = record
        if SPANS in record:
            sample["image"] = Frames(self, record.pop(self.field), record.pop(SPANS), record.pop(_EMPTY))
        elif self.field in record:
            record["image"] = self.decode(record.pop(self.field))
            if len(record) == 1:
                return record
        if _RUNS in record:
            sample["masks"] = _from_runs(record.pop(_RUNS))
        for name in [name for name in record if name.endswith(_TEXT)]:
            sample[name.removesuffix(_TEXT)] = record.pop(name).tobytes().decode("utf-8", "surrogatepass")
        return sample


def _to_runs(masks: Array) -> Array:
    values, lengths = [], []
    # Plane by plane, so that no run is too long for int32.
    for plane in masks.reshape(len(masks), masks.shape[1] * masks.shape[2]):
        starts = np.concatenate([[0], np.flatnonzero(plane[1:] != plane[:-1]) + 1])
        values.append(plane[starts])
        lengths.append(np.diff(starts, append=len(plane)))
    return np.concatenate([masks.shape, *values, *lengths]).astype(np.int32)


def _from_runs(runs: Array) -> Array:
    values, lengths = runs[3:].reshape(2, -1)
    return np.repeat(values.astype(np.uint8), lengths).reshape(runs[:3].tolist())


class _FileCodec(Codec):
    """A codec that stores the bytes of an image file, in the format that the extension of `field` names."""

    dtypes: ClassVar[tuple[str, ...]]
    channels: ClassVar[tuple[int, ...]]

    def _options(self, image: Array) -> list[int]:
        return []

    def encode(self, image: Array) -> Array:
        if image.ndim == 3 and image.dtype.name in self.dtypes and image.shape[2] in self.channels:
            done, data = cv2.imencode(
                f".{self.field.partition('.')[2]}", _swap_red_and_blue(image), self._options(image)
            )
            if done:
                return np.asarray(data).reshape(-1)
        raise ConfigError(
            f"data.codec={type(self).__name__.lower()} cannot hold a {image.dtype} image of shape {image.shape}. It "
            f"takes {' or '.join(self.dtypes)} with {' or '.join(map(str, self.channels))} channels. Use codec=raw."
        )

    def decode(self, stored: Array) -> Array:
        image = cv2.imdecode(stored, cv2.IMREAD_UNCHANGED)
        if image is None:
            raise CacheError(_DAMAGED)
        return _swap_red_and_blue(with_channels(image))


def _swap_red_and_blue(image: Array) -> Array:
    if image.shape[2] == 1:
        return image
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2BGR if image.shape[2] == 3 else cv2.COLOR_RGBA2BGRA))


class Png(_FileCodec):
    """Stores the image as a lossless PNG."""

    field = "image.png"
    dtypes = ("uint8", "uint16")
    channels = (1, 3, 4)


class Jpeg(_FileCodec):
    """Stores the image as a JPEG, with a `quality` from 1 to 100."""

    field = "image.jpg"
    lossy = True
    dtypes = ("uint8",)
    channels = (1, 3)

    def __init__(self, quality: int = 90) -> None:
        self.quality = config.whole_number(quality, "data.codec.quality", 1, 100)

    def _options(self, image: Array) -> list[int]:
        # Restart markers make it a grid of tiles, so that a crop needs only some decoded. They change no pixel. A row
        # has to be whole tiles, and a tile is 32 pixels wide where it can be, since each marker takes about 3 bytes.
        unit = _JPEG_UNIT[image.shape[2]]
        units = -(-image.shape[1] // unit)
        interval = next(count for count in (_JPEG_TILE // unit, 3, 2, 1) if units % count == 0)
        return [cv2.IMWRITE_JPEG_QUALITY, self.quality, cv2.IMWRITE_JPEG_RST_INTERVAL, interval]

    def decode(self, stored: Array) -> Array:
        # The same pixels as OpenCV's, in a fifth less time.
        try:
            return np.asarray(simplejpeg.decode_jpeg(stored, "GRAY" if jpeg_shape(stored)[2] == 1 else "RGB"))
        except ValueError as error:
            raise CacheError(_DAMAGED) from error


def jpeg_shape(stored: Array) -> tuple[int, int, int]:
    """The height, width and channels that a JPEG decodes to. Raises ValueError if its header is damaged."""
    height, width, colors, _ = simplejpeg.decode_jpeg_header(stored)
    return height, width, 1 if colors == "Gray" else 3


class Float16(Codec):
    """Stores float images as float16, and integer images unchanged."""

    lossy = True

    def encode(self, image: Array) -> Array:
        if image.dtype.kind != "f":
            return image
        with np.errstate(over="ignore"):
            halved = image.astype(np.float16)
        if (np.isinf(halved) & np.isfinite(image)).any():
            raise ConfigError("data.codec=float16 cannot hold values past 65,504. Scale them, or use codec=raw.")
        return halved

    def decode(self, stored: Array) -> Array:
        return stored.astype(np.float32) if stored.dtype == np.float16 else stored

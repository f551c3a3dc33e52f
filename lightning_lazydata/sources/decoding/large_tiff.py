"""Reads a large TIFF file by window.

Only the tiles or strips under a window are decoded. The window is then written as a small TIFF in memory, and decoded
as any file is, so palettes, bands, colour and a mask's values mean what they mean in a whole image.
"""

import dataclasses
import functools
import io
import itertools
import os
from typing import IO, Self, cast

import numpy as np
import tifffile

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields import scene
from lightning_lazydata.fields.sample import Array, Encoded
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.sources.base import file_stamp
from lightning_lazydata.sources.decoding import formats
from lightning_lazydata.sources.decoding.tiff import NODATA_TAG, Tiff

_RGB, _YCBCR, _JPEGS = 2, 6, (6, 7, 34892, 33007)
_MOST_HEADERS = 32


class _Tiles:
    """Where the tiles of a TIFF's image are, and how to decode them. A strip is a tile as wide as the image."""

    def __init__(self, tiff: Tiff) -> None:
        page, pages = tiff.page, tiff.pages()
        self.shape, self.dtype, self.drops_pages = (tiff.height, tiff.width, tiff.bands), page.dtype, tiff.drops_pages
        self._tile = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, tiff.width)
        grid = len(pages) * page.shaped[0], -(-tiff.height // self._tile[0]), -(-tiff.width // self._tile[1])
        self._starts = np.array([one.dataoffsets for one in pages], np.int64).reshape(grid)
        self._sizes = np.array([one.databytecounts for one in pages], np.int64).reshape(grid)
        ends = self._starts + self._sizes
        #: How long the file has to be.
        self.end = int(ends.max())
        self._in_a_page, self._blank = len(page.dataoffsets), page.nodata
        self._decode = functools.partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        # Plain rows that lie end to end are read in part, however large their strips are.
        is_raw = not page.is_tiled and (page.compression, page.predictor, page.fillorder) == (1, 1, 1)
        is_raw &= bool(page.bitspersample >= 8 and self._sizes.all() and (self._starts[:, 1:] == ends[:, :-1]).all())
        self._raw_dtype = self.dtype.newbyteorder(page.parent.byteorder) if is_raw else None
        self.has_packed_strips = not (is_raw or page.is_tiled)
        self.has_large_tiles = not is_raw and scene.is_large((*self._tile, tiff.bands // grid[0]), self.dtype)
        self.has_codecs = (
            page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS
        )
        self._tags = {
            # The JPEG decoder gives RGB.
            "photometric": _RGB if page.photometric == _YCBCR else page.photometric,
            "planarconfig": "contig" if tiff.bands > 1 else None,
            "extrasamples": page.extrasamples or None,
            "colormap": page.colormap,
            "extratags": [] if tiff.nodata is None else [(NODATA_TAG, "s", 0, repr(tiff.nodata))],
        }

    def window(self, file: IO[bytes], rows: slice, columns: slice) -> bytes:
        """A TIFF file of these rows and columns."""
        pixels = np.full((rows.stop - rows.start, columns.stop - columns.start, self.shape[2]), self._blank, self.dtype)
        for plane, out in enumerate(np.split(pixels, len(self._starts), axis=2)):
            (self._read_tiles if self._raw_dtype is None else self._read_rows)(file, plane, rows, columns, out)
        small = io.BytesIO()
        tifffile.imwrite(small, pixels if self.shape[2] > 1 else pixels[:, :, 0], metadata=None, **self._tags)
        return small.getvalue()

    def _read_rows(self, file: IO[bytes], plane: int, rows: slice, columns: slice, out: Array) -> None:
        first, pixel_bytes = int(self._starts[plane, 0, 0]), out[0, 0].nbytes
        parts = []
        for row in range(rows.start, rows.stop):
            file.seek(first + (row * self.shape[1] + columns.start) * pixel_bytes)
            parts.append(file.read(out.shape[1] * pixel_bytes))
        out[...] = np.frombuffer(b"".join(parts), self._raw_dtype).reshape(out.shape)

    def _read_tiles(self, file: IO[bytes], plane: int, rows: slice, columns: slice, out: Array) -> None:
        height, width = self._tile
        downs, acrosses = (
            range(part.start // side, -(-part.stop // side)) for part, side in ((rows, height), (columns, width))
        )
        for place in itertools.product([plane], downs, acrosses):
            # A sparse file leaves out its blank tiles.
            if self._sizes[place]:
                file.seek(self._starts[place])
                number = int(np.ravel_multi_index(place, self._starts.shape)) % self._in_a_page
                tile = self._decode(file.read(self._sizes[place]), number)[0][0]
                top, left = place[1] * height - rows.start, place[2] * width - columns.start
                part = tile[max(0, -top) : len(out) - top, max(0, -left) : out.shape[1] - left]
                out[max(0, top) : top + height, max(0, left) : left + width] = part


def _can_be_cut(tiff: Tiff) -> bool:
    page = tiff.page
    plain = page.bitspersample in (1, 8, 16, 32, 64) and page.dtype is not None and page.imagedepth == 1
    return (
        plain
        and tiff.orientation == 1
        and (page.photometric != _YCBCR or (page.compression in _JPEGS and page.planarconfig == 1))
        and bool(tiff.pages())
    )


@functools.lru_cache(maxsize=_MOST_HEADERS)
def _header(path: str, pages_are_bands: bool, state: tuple[int, ...]) -> _Tiles | None:
    """The file's tiles, or None if it is small or cannot be read by window. `state` only keys the cache."""
    with open_file(path) as file:
        try:
            with formats.pillow_settings, formats.decoding(0, 0):
                tiff = Tiff(file, pages_are_bands)
                is_large = scene.is_large((tiff.height, tiff.width, tiff.bands), tiff.page.dtype)
                tiles = _Tiles(tiff) if is_large and _can_be_cut(tiff) else None
        except UnreadableError:
            # Reading it whole either works, or says what is wrong.
            return None
    return None if tiles is None or tiles.has_large_tiles else tiles


def _tiles_of(file: IO[bytes], path: str, pages_are_bands: bool) -> _Tiles | None:
    status = os.fstat(file.fileno())
    tiles = _header(path, pages_are_bands, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if tiles and tiles.end > status.st_size:
        raise UnreadableError(f"{os.path.basename(path)} is truncated")
    return tiles


class LargeTiff(bytes):
    """A stand-in for the bytes of a large TIFF, which is never read whole. It holds the file's name, size and time."""

    path: str
    pages_are_bands: bool
    #: The height, width and bands.
    shape: tuple[int, ...]
    drops_pages: bool

    @classmethod
    def of(cls, file: IO[bytes], path: str, pages_are_bands: bool, mask: bool) -> Self | None:
        """The stand-in for this file, or None if the file is small or cannot be read by window."""
        is_tiff = file.read(4) in formats.TIFF
        file.seek(0)
        if not is_tiff or not (tiles := _tiles_of(file, path, pages_are_bands)):
            return None
        if formats.over_limit(*tiles.shape):
            if not tiles.has_codecs:
                config.extra("imagecodecs", "tiff")
        # Pillow has codecs of its own. And a window would inflate whole rows of strips, which only a mask does quickly.
        elif not tiles.has_codecs or (tiles.has_packed_strips and not (mask and tiles.shape[2] == 1)):
            return None
        status = os.fstat(file.fileno())
        large = cls(f"large TIFF 1 {os.path.basename(path)!a} {status.st_size} {status.st_mtime_ns}".encode())
        vars(large).update(path=path, pages_are_bands=pages_are_bands, shape=tiles.shape, drops_pages=tiles.drops_pages)
        return large

    def scene(self, encoded: Encoded) -> Array:
        """The file as a `Scene`, which acts as its array. Each window is decoded with the options of `encoded`."""
        read, stamp = functools.partial(self._decoded, encoded), functools.partial(file_stamp, self.path)
        return cast(Array, scene.Scene(self.shape[:2], read, f"{self.path} {encoded.signature()}", stamp))

    def _decoded(self, encoded: Encoded, rows: slice, columns: slice) -> Array:
        return dataclasses.replace(encoded, data=self.window(rows, columns)).decode()

    def window(self, rows: slice, columns: slice) -> bytes:
        """A TIFF file of these rows and columns."""
        with formats.decoding(columns.stop - columns.start, rows.stop - rows.start), open_file(self.path) as file:
            tiles = _tiles_of(file, self.path, self.pages_are_bands)
            if tiles is None or tiles.shape != self.shape:
                raise UnreadableError(f"{os.path.basename(self.path)} {scene.RESHAPED}")
            return tiles.window(file, rows, columns)

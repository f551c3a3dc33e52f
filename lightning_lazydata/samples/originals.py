"""The id and the size of each image in the source, which detection targets and predictions need.

The cache's records hold neither, so that they depend on pixels alone.
"""

import contextlib
import mmap
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.fields.frames import first_frame, is_stack
from lightning_lazydata.fields.sample import Array, Encoded, Sample
from lightning_lazydata.files.derived import DerivedFiles
from lightning_lazydata.index.hashing import hash_texts, mix, nearest
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.decoding.images import ImageFile, ImageHeader, SourceImage
from lightning_lazydata.sources.decoding.mask_files import MaskFile
from lightning_lazydata.sources.decoding.volumes import HEADER_BYTES, VolumeData
from lightning_lazydata.sources.exported import Exported

#: The columns in which an export's index has each sample's `OriginalSize`, or each scan's NIfTI header.
ORIGINAL_SIZE, SCAN_HEADER = "_frame", "_scan_header"
_FORMAT, _THREADS, _BLOCK = 1, 8, 256


class OriginalSize(NamedTuple):
    """An image's height and width in the source, and the EXIF orientation that the decoder applies after that.

    The size is usually the upright one, with the orientation 1. It is the stored one if the annotations were drawn on a
    photo's pixels before its EXIF rotation.
    """

    height: int
    width: int
    orientation: int = 1


UNKNOWN = OriginalSize(-1, -1)


def read_original_size(source: Source, row: Mapping[str, Any]) -> OriginalSize:
    """The original size of a sample, for which no more than its files' headers are decoded."""
    if ORIGINAL_SIZE in row:
        return OriginalSize(*row[ORIGINAL_SIZE].tolist())
    if isinstance(source, Exported) and source.manifest.fixed:
        return UNKNOWN
    raw: Sample = first_frame(source.read(row))
    if type(image := raw.get("image")) not in (ImageFile, SourceImage):
        pixels = image.decode() if isinstance(image, Encoded) else image
        return UNKNOWN if pixels is None else OriginalSize(*np.shape(pixels)[is_stack(raw) :][:2])
    width, height, orientation = ImageHeader.of(raw["image"].data, getattr(raw["image"], "channels", "auto"))
    is_sideways, is_drawn_on_stored = orientation > 4, bool(row.get("_on_stored"))
    if is_sideways and width != height and isinstance(mask := raw.get("mask"), MaskFile):
        # A mask that has the photo's stored size, and no orientation of its own, was drawn on the stored pixels.
        is_drawn_on_stored |= ImageHeader.of(mask.data) == (height, width, 1)
    if not is_drawn_on_stored:
        return OriginalSize(height, width)
    return OriginalSize(width, height, orientation) if is_sideways else OriginalSize(height, width, orientation)


def read_scan(source: Source, row: Mapping[str, Any]) -> VolumeData | None:
    """A volume's NIfTI file, if it has one. An export has only its header."""
    if isinstance(source, Exported):
        return VolumeData(row[SCAN_HEADER]) if np.any(row.get(SCAN_HEADER)) else None
    data = getattr(source.read(row)["image"], "data", None)
    return data if isinstance(data, VolumeData) and data.is_nifti else None


def scan_headers(source: Source, index: Index, splits: Iterable[Array]) -> Array:
    """The column SCAN_HEADER, with the headers of the rows in these splits."""
    headers = np.zeros((len(index), HEADER_BYTES), np.uint8)
    for row in np.unique(np.concatenate(list(splits))).tolist():
        # A cache can outlive its source.
        with contextlib.suppress(OSError):
            if scan := read_scan(source, index.row(row)):
                headers[row] = np.frombuffer(scan.grid_header(), np.uint8)
    return headers


class OriginalSizes:
    """The original sizes of an index's samples, as an array's rows. Each is read when first asked for."""

    def __init__(self, source: Source, index: Index) -> None:
        self._source, self._index = source, index
        # Zeros stand for what has yet to be read. Forked workers share the memory, so each file is read once a run.
        self.known = np.frombuffer(mmap.mmap(-1, 12 * len(index)), np.int32).reshape(-1, 3)

    def __getitem__(self, rows: Array) -> Array:
        for row in rows[self.known[rows, 2] == 0].tolist():
            self._read(row)
        return np.asarray(self.known[rows])

    def _read(self, row: int) -> None:
        try:
            self.known[row] = read_original_size(self._source, self._index.row(row))
        except OSError:
            # A cache can outlive its source.
            self.known[row] = UNKNOWN

    def all(self, derived: DerivedFiles) -> Array:
        """Every size. Those of cached samples are kept among the derived files, by the place of their records."""
        index, subject = self._index, f"the image sizes of {self._source.place()} in {self._index.meta.store}"
        if ORIGINAL_SIZE in index.columns:
            return np.asarray(index.columns[ORIGINAL_SIZE])
        self.known[list(index.meta.unreadable)] = UNKNOWN
        if not index.meta.store:
            self._read_missing()
            return self.known
        places = mix(hash_texts(index.meta.shards)[index.columns["_shard"]], index.columns["_row"])
        with derived.lock(subject):
            if (kept := derived.load_listing(subject, _FORMAT)) and len(kept["places"]):
                at = nearest(kept["places"], places)
                found = (kept["places"][at] == places) & (self.known[:, 2] == 0)
                self.known[found] = kept["frames"][at[found]]
            if self._read_missing():
                rows = np.argsort(places)
                rows = rows[self.known[rows, 0] > 0]
                derived.save_listing(subject, _FORMAT, {"places": places[rows], "frames": self.known[rows]})
        return self.known

    def _read_missing(self) -> int:
        """Reads the sizes that are not known yet, and returns their number."""
        rows = np.flatnonzero(self.known[:, 2] == 0).tolist()
        with progress("measuring images", len(rows)) as advance, ThreadPoolExecutor(_THREADS) as threads:
            each: Any = threads.map if self._source.thread_safe else map
            for first in range(0, len(rows), _BLOCK):
                advance(len(list(each(self._read, rows[first : first + _BLOCK]))))
        return len(rows)


def original_sizes(source: Source, index: Index, derived: DerivedFiles) -> OriginalSizes | Array | None:
    """For detection data, a table whose rows start with each image's height and width.

    Annotation files give most. Any others are read now if there is a cache, so that its loaders never need the source.
    """
    if index.box_labels is None:
        return None
    if "_size" in index.columns and index.columns["_size"].all():
        return np.asarray(index.columns["_size"][:, ::-1])
    sizes = OriginalSizes(source, index)
    return sizes.all(derived) if index.meta.store or ORIGINAL_SIZE in index.columns else sizes


def images_of(index: Index, rows: Any) -> Any:
    """The rows of the whole images that these samples are patches of, or else the rows themselves."""
    return index.columns["_image"][rows] if "_window" in index.columns else rows


def image_ids(index: Index, rows: Array) -> list[Any]:
    """Each sample's `image_id`: the one that its source gives, or else its image's place in the index."""
    own = index.columns.get("_image_id", index.columns.get("image_id"))
    ids = [-1 if own is None else np.asarray(own[row]).tolist() for row in rows.tolist()]
    return [image if given == -1 else given for given, image in zip(ids, images_of(index, rows).tolist(), strict=True)]

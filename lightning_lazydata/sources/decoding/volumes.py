"""Decodes the file of a volume: NIfTI, npy, HDF5 or a stack of TIFF pages.

A NIfTI scan is turned so that depth runs towards the head, rows to the front, and columns to the patient's right.
"""

import contextlib
import gzip
import io
import itertools
import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
import tifffile

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.files.npy import NPY, read_npy_header
from lightning_lazydata.sources.containers.array_fields import as_stack
from lightning_lazydata.sources.decoding.formats import TIFF, decoding, pillow_settings

NIFTI = (".nii", ".nii.gz")
#: The other files that hold a volume, if its kind is declared.
STACKS = (".npy", ".tif", ".tiff", ".h5", ".hdf5")
MOST_VALUES = 2_000_000_000
_GZIP, _HDF5 = b"\x1f\x8b", b"\x89HDF"
# In voxels. Programs round an affine when they save a mask.
_MOST_OFFSET = 0.1
#: The length of a NIfTI-2 header, the longer kind, with the flag that says it has no extensions.
HEADER_BYTES = 544
_MILLIMETRES = {"meter": 1000, "micron": 0.001}


class VoxelGrid(NamedTuple):
    """A volume's size, and the matrix that takes the indices of a voxel, and a 1, to millimetres."""

    size: tuple[int, ...]
    affine: Array


class VolumeData(bytes):
    """The bytes of a file that is to be decoded as a volume."""

    @property
    def is_nifti(self) -> bool:
        return not self.startswith((NPY, _HDF5, *TIFF))

    @property
    def size(self) -> tuple[int, ...]:
        """The depth, height and width."""
        return self.grids()[1].size if self.is_nifti else self.voxels().shape[:3]

    def voxels(self) -> Array:
        """Depth x height x width x channels, in the file's dtype. For a mask, that gives its class ids."""
        voxels = self._voxels()
        # nibabel saves float ids under a scan's int16 header with a slope, and they come back a little off.
        is_scaled = self.is_nifti and voxels.dtype.kind == "f" and self.header().get_data_dtype().kind in "iu"
        return whole if is_scaled and np.abs((whole := voxels.round()) - voxels).max() < 0.05 else voxels

    def _voxels(self) -> Array:
        if not self.is_nifti:
            with pillow_settings, decoding(0, 0):
                return as_stack(*self._array())
        with self._nifti() as (scan, stream):
            _check_size(scan.shape)
            array = np.asanyarray(scan.dataobj).reshape(*_size(scan), -1, order="F")
            # gzip checks its sum at the end.
            stream.read(1)
            turned = config.extra("nibabel", "nifti").apply_orientation(array, _turn(scan))
        return as_stack(turned.transpose(2, 1, 0, 3), "last")

    def image(self) -> Array:
        """The voxels as steps take them. A scan's are float32, since their dtype says nothing of their range."""
        voxels = self._voxels()
        stays = not self.is_nifti and voxels.dtype.name in ("uint8", "uint16")
        image = np.array(voxels, voxels.dtype.name if stays else np.float32, order="C")
        if self.is_nifti:
            # SPM and others write NaN where a scan has no data.
            image[np.isnan(image)] = 0
        return image

    def header(self) -> Any:
        """The header of a NIfTI file."""
        with self._nifti() as (scan, _):
            return scan.header

    def grid_header(self) -> bytes:
        """The start of a NIfTI file with the same grid. It has none of the text, which may name the patient."""
        header = self.header()
        for name in {"descrip", "aux_file", "db_name", "intent_name"}.intersection(header):
            header[name] = b""
        return bytes(header.binaryblock).ljust(HEADER_BYTES, b"\0")

    def in_millimetres(self, affine: Array) -> Array:
        """One of the file's affines, which are in the unit that its header names."""
        unit = config.extra("nibabel", "nifti").nifti1.unit_codes.label.get(int(self.header()["xyzt_units"]) % 8)
        return np.asarray(np.diag([*[_MILLIMETRES.get(unit, 1)] * 3, 1]) @ affine)

    def grids(self) -> tuple[VoxelGrid, VoxelGrid]:
        """The grid of a NIfTI file as it is stored, and that of its `voxels`."""
        with self._nifti() as (scan, _):
            size, turn = _size(scan), _turn(scan)
            affine = scan.affine @ config.extra("nibabel", "nifti").orientations.inv_ornt_aff(turn, size)
        turned = tuple(size[axis] for axis in np.argsort(turn[:, 0])[::-1])
        return VoxelGrid(size, scan.affine), VoxelGrid(turned, affine[:, [2, 1, 0, 3]])

    @contextlib.contextmanager
    def _nifti(self) -> Iterator[tuple[Any, IO[bytes]]]:
        nibabel = config.extra("nibabel", "nifti")
        stream: Any = gzip.GzipFile(fileobj=io.BytesIO(self)) if self.startswith(_GZIP) else io.BytesIO(self)
        with decoding(0, 0):
            start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
            stream.seek(0)
            for kind in (nibabel.Nifti1Image, nibabel.Nifti2Image):
                if kind.header_class.may_contain_header(start):
                    yield kind.from_stream(stream), stream
                    return
        raise UnreadableError(f"not a NIfTI, npy, HDF5 or TIFF volume; it starts with {self[:16]!r}")

    def _array(self) -> tuple[Array, str]:
        """The array in any other file, and where it has its channels."""
        file = io.BytesIO(self)
        if self.startswith(NPY):
            shape, order, dtype = read_npy_header(file)
            return np.ndarray(shape, dtype, self, file.tell(), order=order), "auto"
        if self.startswith(_HDF5):
            with h5py.File(file) as arrays:
                if len(names := list(arrays)) != 1:
                    raise UnreadableError(f"it holds {names}; choose one in a function, given as data.source.loader")
                _check_size(arrays[names[0]].shape)
                return arrays[names[0]][...], "auto"
        with tifffile.TiffFile(file) as tiff:
            stack = tiff.series[0]
            _check_size(stack.shape)
            # Pages that were written one by one are each a series.
            if len(tiff.series) == len(tiff.pages) > 1 and all(one.shape == stack.shape for one in tiff.series):
                _check_size((len(tiff.pages), *stack.shape))
                return tiff.asarray(slice(None), maxworkers=1), "last"
            array, channels = stack.asarray(maxworkers=1), max(map(stack.axes.find, "CS"))
        return (np.moveaxis(array, channels, -1), "last") if channels >= 0 and array.ndim == 4 else (array, "auto")


def _size(scan: Any) -> tuple[int, ...]:
    return (*scan.shape, 1, 1)[:3]


def _turn(scan: Any) -> Array:
    turn = np.asarray(config.extra("nibabel", "nifti").io_orientation(scan.affine))
    if np.isnan(turn).any():
        raise UnreadableError("its affine gives one of its axes no direction")
    return turn


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise UnreadableError(f"{shape} is over the limit of {MOST_VALUES:,} values for a volume")


def nifti_bytes(ids: Array, scan: VolumeData | None) -> bytes:
    """A compressed NIfTI file of a mask that lies in the grid of this scan. Without one, its axes stay as they are."""
    nibabel = config.extra("nibabel", "nifti")
    header = None if scan is None else scan.header()
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    mask = kind(ids, np.eye(4) if header is None else header.get_best_affine(), header, dtype=ids.dtype)
    # A viewer would show the mask in the scan's range of values.
    mask.header["cal_min"] = mask.header["cal_max"] = 0
    return gzip.compress(mask.to_bytes(), 1, mtime=0)


def affine_of(raw: Sample) -> Array:
    """The affine of a volume, from its undecoded fields. Raises if one of them lies elsewhere than the image."""
    files = {name: data for name in raw if isinstance(data := getattr(raw[name], "data", None), VolumeData)}
    grids = {name: data.grids()[1] for name, data in files.items() if data.is_nifti}
    if not grids:
        return np.asarray(raw.get("affine", np.eye(4)), np.float64)
    if plain := sorted(files.keys() - grids.keys()):
        raise UnreadableError(f"its {plain[0]} has no affine to tell how it lies in the scan; save it as NIfTI")
    size, affine = grids["image"]
    corners = np.array(list(itertools.product(*((0, length) for length in size), [1]))).T
    for name, grid in grids.items():
        if (offset := np.abs(np.linalg.inv(affine) @ grid.affine @ corners - corners).max()) > _MOST_OFFSET:
            raise UnreadableError(
                f"the affine of its {name} differs from the scan's, by up to {offset:.3g} voxels; resample it to the "
                "scan's grid, or if the voxels do match, save it with the scan's affine"
            )
    return files["image"].in_millimetres(affine)

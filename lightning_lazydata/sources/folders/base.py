"""The base of the sources of image files, and its options: which files are listed, and how they are read."""

import io
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import numpy as np
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, OutOfMemoryError, UnreadableError
from lightning_lazydata.fields.sample import Encoded
from lightning_lazydata.files.user_files import open_file, parsing
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.containers import array_fields
from lightning_lazydata.sources.decoding import formats, images
from lightning_lazydata.sources.decoding.channels import channels_of
from lightning_lazydata.sources.decoding.large_tiff import LargeTiff
from lightning_lazydata.sources.decoding.video import VIDEOS
from lightning_lazydata.sources.decoding.volumes import NIFTI, STACKS, VolumeData
from lightning_lazydata.sources.folders.walk import walk

#: A user's function that reads the file at a path, and returns an array, a tensor or a PIL image.
Loader = Callable[[str], Any]
ARRAYS = (".npy",)
#: The files of depth and flow, which are never listed as images.
FLOAT_MAPS = (".flo", ".pfm", ".dpt")
# What a loader's PIL images are converted to, since an array cannot say that it has alpha or a palette.
_PLAIN_MODES = {"1": "L", "LA": "L", "P": "RGB", "RGBA": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}


@dataclass(frozen=True)
class FileOptions:
    """A source's `bands`, `extensions`, `loader` and `mask_loader`, checked."""

    bands: tuple[int, ...] | None = None
    extensions: tuple[str, ...] | None = None
    loader: Loader | None = None
    mask_loader: Loader | None = None
    usual: ClassVar[list[tuple[str, ...]]] = [formats.EXTENSIONS, ARRAYS]

    @property
    def listings(self) -> list[tuple[str, ...]]:
        """The sets of extensions to try in turn. npy files count as images only where there are no others."""
        return [self.extensions] if self.extensions else self.usual

    @property
    def any_extension(self) -> tuple[str, ...]:
        return (*(self.extensions or ()), *itertools.chain(*self.usual), *FLOAT_MAPS)

    def images_in(self, folder: Path) -> list[str]:
        """The paths of the images at any depth below a folder, relative to it."""
        found = (list(walk(folder, extensions)) for extensions in self.listings)
        return next(filter(None, found), [])

    def stem(self, path: str) -> str:
        """The path without its extension, which may be one such as `.nii.gz`."""
        given = [extension for extension in (*(self.extensions or ()), *NIFTI) if path.lower().endswith(extension)]
        return path[: -max(map(len, given))] if given else path.rpartition(".")[0]

    def read(self, folder: Path, path: str, mask: bool = False) -> bytes:
        """The bytes of an image or mask file. What a loader makes of the file is given as an npy array."""
        file = os.path.normpath(os.path.join(folder, path))
        with open_file(file) as opened:
            if loader := self.mask_loader if mask else self.loader:
                return _loaded(loader, file, mask)
            large = self._large(opened, file, mask)
            return large or formats.image_bytes(opened, os.fstat(opened.fileno()).st_size, path)

    def _large(self, opened: IO[bytes], file: str, mask: bool) -> LargeTiff | None:
        return None


class SceneFiles(FileOptions):
    """The same options, for a source that reads scenes: a large TIFF is left in its file."""

    def _large(self, opened: IO[bytes], file: str, mask: bool) -> LargeTiff | None:
        return LargeTiff.of(opened, file, bool(self.bands) and not mask, mask)


class VolumeFiles(FileOptions):
    """The same options, for a source in which each file is a volume."""

    usual: ClassVar[list[tuple[str, ...]]] = [NIFTI, STACKS]

    def read(self, folder: Path, path: str, mask: bool = False) -> bytes:
        if self.mask_loader if mask else self.loader:
            return VolumeData(super().read(folder, path, mask))
        with open_file(os.path.normpath(os.path.join(folder, path))) as opened, parsing(path):
            return VolumeData(opened.read())


class VideoFiles(FileOptions):
    """The same options, for a source of videos. Images count as frames only where there are no video files."""

    usual: ClassVar[list[tuple[str, ...]]] = [VIDEOS, *FileOptions.usual]


class ImageSource(Source):
    """A source of encoded images."""

    color: str
    files = FileOptions()

    def _set_files(
        self, color: str, bands: Any = None, extensions: Any = None, loader: Any = None, mask_loader: Any = None
    ) -> None:
        self.color = config.one_of(color, images.COLORS, "data.source.color")
        files = FileOptions(
            _bands(config.plain(bands), color),
            parse_extensions(config.plain(extensions)),
            config.function(config.plain(loader), "data.source.loader"),
            config.function(config.plain(mask_loader), "data.source.mask_loader"),
        )
        self._set_options(files=files)
        if files.loader or files.mask_loader:
            self.thread_safe = False

    def with_kinds(self, kinds: Mapping[str, str]) -> Self:
        source = super().with_kinds(kinds)
        files = {"volume": VolumeFiles, "clip": VideoFiles}.get(source.field_kinds.get("image", ""))
        return source._with_options(files=files(**vars(self.files))) if files else source  # noqa: SLF001

    def some_paths(self) -> Iterable[str | Path]:
        """Some of its image files, or the folders that hold them, as far as they are known without a listing."""
        return ()

    def with_scenes(self, wanted: bool) -> Self:
        if wanted == self.reads_scenes:
            return self
        files = (SceneFiles if wanted else FileOptions)(**vars(self.files))
        return self._with_options(reads_scenes=wanted, files=files)

    def decoding(self) -> dict[str, Any]:
        options = {"bands": self.files.bands, "loader": self.files.loader, "mask_loader": self.files.mask_loader}
        return {"color": self.color, **{name: value for name, value in options.items() if value is not None}}

    def images_of(self, row: Mapping[str, Any]) -> Mapping[str, Encoded]:
        """A sample's images, maps and masks, not yet decoded."""
        files = {field: getattr(value, "file", value) for field, value in self.read(row).items()}
        return {field: file for field, file in files.items() if isinstance(file, Encoded)}

    def _image(self, data: bytes, row: Mapping[str, Any]) -> images.ImageFile:
        return images.SourceImage(data, self.color, self.files.bands, channels_of(row, "image"))


def _bands(bands: Any, color: str) -> tuple[int, ...] | None:
    if bands is None:
        return None
    if not isinstance(bands, Sequence) or isinstance(bands, str) or not bands:
        raise ConfigError(f"data.source.bands cannot be {bands!r}. Give a list of numbers from 0, such as [3, 2, 1].")
    if color != "unchanged" and len(bands) not in (1, 3):
        raise ConfigError(
            f"data.source.bands has {len(bands)} bands, which are no {color} image. Set data.source.color=unchanged."
        )
    return tuple(config.whole_number(band, "A band in data.source.bands", 0) for band in bands)


def parse_extensions(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str) and n.strip("*.") for n in names):
        raise ConfigError(f"data.source.extensions cannot be {given!r}. Give a list such as ['.dcm'].")
    return tuple(f".{name.lstrip('*.').lower()}" for name in names)


def _loaded(loader: Loader, file: str, mask: bool) -> bytes:
    option = "data.source.mask_loader" if mask else "data.source.loader"
    try:
        value = loader(file)
        is_picture = isinstance(value, Image.Image) and not mask
        value = formats.with_palette_alpha(value) if is_picture else value
        array = array_fields.to_numpy(value)
        if is_picture and value.mode in _PLAIN_MODES and not formats.is_drawn_in_alpha(array):
            array = np.asarray(value.convert(_PLAIN_MODES[value.mode]))
    except ImportError:
        raise
    except Exception as error:
        if formats.is_out_of_memory(error):
            raise OutOfMemoryError(f"Memory ran out in {option}, for {file}.") from error
        raise UnreadableError(f"{option} raised {type(error).__name__}: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UnreadableError(f"{option} returned a {type(value).__name__}, not an array of numbers or a PIL image")
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()

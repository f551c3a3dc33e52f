"""The base of the sources that keep derived files, such as listings and unpacked copies, in the cache's folder."""

import copy
from pathlib import Path
from typing import Self

import xxhash

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.derived import READ_BYTES, DerivedFiles
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.sources.base import Source, file_stamp


def file_version(path: Path) -> int:
    """A number that changes with the file: its stamp, or a hash of its content while it is too new to have one."""
    if stamp := file_stamp(path):
        return stamp
    hasher = xxhash.xxh3_64()
    with open_file(path) as file:
        while block := file.read(READ_BYTES):
            hasher.update(block)
    return hasher.intdigest()


def pack_texts(name: str, texts: Texts) -> dict[str, Array]:
    """A column of strings as two named arrays, for a listing. `unpack_texts` reverses it."""
    return {name: texts.values, f"{name}:offsets": texts.offsets}


def unpack_texts(name: str, arrays: dict[str, Array]) -> Texts:
    return Texts(arrays[name], arrays[f"{name}:offsets"])


class DerivedFilesSource(Source):
    """A source with derived files. A DataModule keeps them in its cache; otherwise they go to a temporary folder."""

    derived = DerivedFiles()

    def keeping_files_in(self, folder: Path) -> Self:
        """A copy of the source that keeps its derived files in this folder."""
        twin = copy.copy(self)
        twin.derived = DerivedFiles(folder)
        return twin

    def identity(self) -> object:
        return type(self), {name: value for name, value in vars(self).items() if name != "derived"}

"""Turns a table's cells into the paths of images, masks and maps."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from lightning_lazydata.errors import MissingFileError, SourceError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.sources.folders.base import FileOptions
from lightning_lazydata.sources.folders.paths import normalize_path, stem
from lightning_lazydata.sources.folders.walk import entries, walk
from lightning_lazydata.sources.table.delimited import NAME_COLUMNS
from lightning_lazydata.sources.table.file import TableChunk, TableFile
from lightning_lazydata.splits.named import without_decimal_zero

# Not `str.format`, which would take a column named `file.name` for an attribute.
_PLACEHOLDER = re.compile(r"\{([^{}]+?)(?::0(\d{1,2})d?)?\}")
_SEARCHED_FILES = 100_000


class Template:
    """How a row names its file: by one column, or by a path with columns in braces, such as `images/{id}.jpg`.

    `{id:06d}` pads with zeros. `option` is the argument that it came from, for errors.
    """

    def __init__(self, text: str, option: str) -> None:
        pieces = _PLACEHOLDER.split(os.path.expanduser(text)) if _PLACEHOLDER.search(text) else ["", text, None, ""]
        self._option = option
        self.columns: list[str] = [str(name) for name in pieces[1::3]]
        self._texts, self._widths = [str(piece) for piece in pieces[::3]], [int(width or 0) for width in pieces[2::3]]

    @property
    def option(self) -> str:
        return self._option

    @property
    def ending(self) -> str:
        """The text after its last column."""
        return self._texts[-1]

    def paths(self, chunk: TableChunk, resolve: "PathResolver") -> list[str]:
        """Each row's file, relative to the table's folder. An empty cell gives "", or for an image an error."""
        optional = self._option != "image"
        rows = zip(*(chunk.column(name).each_row(optional) for name in self.columns), strict=True)
        return [self._path(cells, resolve) if all(cells) else "" for cells in rows]

    def _path(self, cells: tuple[str, ...], resolve: "PathResolver") -> str:
        path, whole = resolve(self._filled(cells)), tuple(map(without_decimal_zero, cells))
        return path if whole == cells or resolve.exists(path) else resolve(self._filled(whole))

    def check_any_exists(self, table: TableFile, folder: Path, paths: Texts, lines: Array) -> None:
        """Raises if no row's file exists. A few missing ones are reported when they are read, and can be skipped."""
        if any(paths) and not any(os.path.exists(os.path.join(folder, path)) for path in paths if path):
            row = next(row for row, path in enumerate(paths) if path)
            advice = self._advice(folder, paths[row])
            if re.fullmatch(r"[\d ]+ \d+", paths[row]) and not table.is_list:
                advice = f"For run lengths, set data.source.rle={self.columns[-1]!r} in place of {self._option}."
            elif table.is_list and len(paths[row].split()) > 1 and not advice.startswith("There is"):
                advice = (
                    f"The list has no header, and seems to have other columns than a path and a label. {NAME_COLUMNS}"
                )
            raise MissingFileError(
                f"{table.path}, row {lines[row]}: {folder / paths[row]} does not exist, nor does the {self._option} "
                f"of any other row. {advice}"
            )

    def _filled(self, cells: Iterable[str]) -> str:
        path = self._texts[0]
        for cell, width, after in zip(cells, self._widths, self._texts[1:], strict=True):
            path += cell.zfill(width) + after
        return path

    def _advice(self, folder: Path, path: str) -> str:
        """Suggests a template, from where a file with this path's name is, if there is one."""
        name, fix = path.rpartition("/")[2], f"Set data.source.{self._option} to a template such as"
        for key in itertools.islice(walk(folder), _SEARCHED_FILES):
            if name in (own := key.rpartition("/")[2], stem(own)):
                return f"There is {key}. {fix} '{key.removesuffix(own)}{{{self.columns[-1]}}}'."
        return f"Paths start at the table's folder. {fix} 'images/{{{self.columns[-1]}}}.jpg'."


class PathResolver:
    """Normalizes paths relative to a folder, and looks up the extension of one that lacks it."""

    def __init__(self, folder: Path, files: FileOptions) -> None:
        self._folder, self._prefix, self._files = folder, f"{folder.as_posix()}/", files
        self._extensions = files.any_extension
        self._stems: dict[str, dict[str, list[str]]] = {}

    def exists(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._folder, path))

    def __call__(self, written: str) -> str:
        path = normalize_path(written).removeprefix(self._prefix)
        if path.lower().endswith(self._extensions):
            return path
        parent, slash, name = path.rpartition("/")
        if parent not in self._stems:
            stems = self._stems[parent] = {}
            here = str(self._folder / parent)
            for entry in entries(here, self._extensions)[0] if os.path.isdir(here) else ():
                stems.setdefault(self._files.stem(entry.name), []).append(entry.name)
        found = self._stems[parent].get(name, [name])
        if len(found) > 1:
            found = [file for file in found if file.lower().endswith(self._files.listings[0])] or found
        if len(found) > 1:
            raise SourceError(f"{self._folder / path} could be {' or '.join(found)}. Put the extension in a template.")
        return f"{parent}{slash}{found[0]}"

"""The files that predictions are written to: tables, masks and COCO results."""

import contextlib
import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from lightning_lazydata.sources.decoding.formats import EXTENSIONS
from lightning_lazydata.sources.decoding.volumes import NIFTI
from lightning_lazydata.sources.folders.base import FileOptions

CLASSES, MASKS, RESULTS, SEGMENTATIONS = "classes.csv", "masks.csv", "results.json", "segmentations.json"
RUN_LENGTHS, MASK_FOLDER = "rle.csv", "masks"
_LONGEST_NAME = 200
# What some file system refuses or gives a meaning: signs, a closing dot or space (so `..` too), and Windows' devices.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"\\|?*%\ud800-\udfff]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.IGNORECASE
)
# In a folder's name, this would clash with the mask of another key.
_MASK_SUFFIX = re.compile(r"\.(?=(png|tif|nii\.gz)$)", re.IGNORECASE)


class MaskImage(NamedTuple):
    """The extension and the content of a mask's file."""

    suffix: str
    data: bytes


class PredictionFiles:
    """Writes one run's files into an empty folder. `check` gets each file's name before it is started."""

    def __init__(self, folder: Path, check: Callable[[str], None], escape: bool) -> None:
        self._escape = escape
        self.folder, self._check, self._stack = folder, check, contextlib.ExitStack()
        self._files: dict[str, IO[str]] = {}
        self._mask_names: Counter[str] = Counter()
        self._results: Counter[str] = Counter()

    def _file(self, name: str, head: str) -> IO[str]:
        if name not in self._files:
            self._check(name)
            file = (self.folder / name).open("w", newline="", encoding="utf-8", errors="backslashreplace")
            self._files[name] = self._stack.enter_context(file)
            file.write(head)
        return self._files[name]

    def add_row(self, header: Sequence[str], row: Sequence[Any], name: str = CLASSES) -> None:
        rows = [row] if name in self._files else [header, row]
        writer = csv.writer(self._file(name, ""), quoting=csv.QUOTE_NONNUMERIC)
        for cells in rows:
            writer.writerow([_as_text(cell) if self._escape and isinstance(cell, str) else cell for cell in cells])

    def add_results(self, results: Iterable[dict[str, Any]]) -> None:
        """Masks go into a file of their own, since pycocotools takes a result's area from its box if it has one."""
        self._file(RESULTS, "[")
        for result in results:
            self._add_result(RESULTS, result, without=("segmentation",))
            if "segmentation" in result:
                self._add_result(SEGMENTATIONS, result, without=("bbox", "keypoints"))

    def _add_result(self, name: str, result: dict[str, Any], without: tuple[str, ...]) -> None:
        text = json.dumps({key: value for key, value in result.items() if key not in without})
        self._file(name, "[").write(f"{',' if self._results[name] else ''}\n{text}")
        self._results[name] += 1

    def add_mask(self, key: str, mask: MaskImage | dict[str, str]) -> None:
        """Adds a mask's file, or the run lengths of each class."""
        if isinstance(mask, dict):
            for own in mask.items():
                self.add_row(["key", "class", "rle"], [key, *own], RUN_LENGTHS)
            return
        name = stem = _file_stem(key)
        while self._mask_names[_folded(name)]:
            self._mask_names[_folded(stem)] += 1
            name = f"{stem}~{self._mask_names[_folded(stem)]}"
        self._mask_names[_folded(name)] = 1
        self.add_row(["key", "file"], [key, file := f"{MASK_FOLDER}/{name}{mask.suffix}"], MASKS)
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / file).write_bytes(mask.data)

    def close(self) -> list[str]:
        """Completes the files, and returns their names."""
        with self._stack:
            for name in self._files.keys() & {RESULTS, SEGMENTATIONS}:
                self._files[name].write("\n]\n")
        names, self._files = list(self._files), {}
        return names


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula. To undo it, drop a leading apostrophe."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def _folded(name: str) -> str:
    """Some file systems do not tell letter cases apart, nor the two ways to write an accent."""
    return unicodedata.normalize("NFC", name).casefold()


def _file_stem(key: str) -> str:
    """A relative path for a key, less an image's extension. What a name may not hold is written as in a URL."""

    def escaped(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))

    stem = FileOptions().stem(key) if key.lower().endswith((*EXTENSIONS, ".npy", *NIFTI)) else key
    parts = (_UNSAFE.sub(escaped, part) for part in stem.split("/") if part not in ("", "."))
    *folders, name = [part.encode()[:_LONGEST_NAME].decode(errors="ignore") for part in parts] or ["_"]
    return "/".join([*(_MASK_SUFFIX.sub(escaped, folder) for folder in folders), name])

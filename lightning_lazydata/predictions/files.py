"""The files that predictions are written to: tables, masks and COCO results."""

import contextlib
import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources.decoding.formats import EXTENSIONS

CLASSES, MASKS, RESULTS = "classes.csv", "masks.csv", "results.json"
_MASK_FOLDER, _PARTIAL, _LONGEST_NAME = "masks", ".partial", 200
#: How each file begins, which tells it from one of the user's own.
_STARTS: dict[str, Any] = {CLASSES: b'"key",', MASKS: b'"key","file"', RESULTS: (b'[\n{"image_id"', b"[\n]")}
# What some file system refuses or gives a meaning: signs, a closing dot or space (so `..` too), and Windows' devices.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"\\|?*%\ud800-\udfff]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.IGNORECASE
)


class PredictionFiles:
    """The files in one folder. Each is started when it is first needed, and gets its name in `finish`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._stack = folder, contextlib.ExitStack()
        self._files: dict[str, IO[str]] = {}
        self._mask_names: set[str] = set()
        self._results = 0

    def _file(self, name: str, head: str) -> IO[str]:
        if name not in self._files:
            path, old = self.folder / f"{name}{_PARTIAL}", self.folder / name
            if old.exists():
                with old.open("rb") as earlier:
                    if not earlier.read(100).startswith(_STARTS[name]):
                        raise ConfigError(f"{old} is a file that no PredictionWriter wrote. Give it another folder.")
            file = self._stack.enter_context(path.open("w", newline="", encoding="utf-8", errors="backslashreplace"))
            self._files[name] = file
            # It would pass for this run's, and list masks that are about to be replaced.
            old.unlink(missing_ok=True)
            file.write(head)
        return self._files[name]

    def add_row(self, header: Sequence[str], row: Sequence[Any], name: str = CLASSES) -> None:
        rows = [row] if name in self._files else [header, row]
        writer = csv.writer(self._file(name, ""), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)

    def add_results(self, results: Iterable[dict[str, Any]]) -> None:
        file = self._file(RESULTS, "[")
        for result in results:
            file.write(f"{',' if self._results else ''}\n{json.dumps(result)}")
            self._results += 1

    def add_mask(self, key: str, png: bytes) -> None:
        masks, lists = self.folder / _MASK_FOLDER, (self.folder / MASKS, self.folder / f"{MASKS}{_PARTIAL}")
        if not self._mask_names and any(masks.glob("*")) and not any(map(Path.exists, lists)):
            raise ConfigError(f"{masks} holds files that no PredictionWriter wrote. Give it another folder.")
        stem, number = _file_stem(key), 1
        name = f"{stem}.png"
        # Some file systems do not tell cases apart.
        while name.casefold() in self._mask_names:
            name = f"{stem}~{(number := number + 1)}.png"
        self._mask_names.add(name.casefold())
        self.add_row(["key", "file"], [key, f"{_MASK_FOLDER}/{name}"], MASKS)
        (masks / name).parent.mkdir(parents=True, exist_ok=True)
        (masks / name).write_bytes(png)

    def finish(self) -> list[str]:
        """Completes the files, and returns their names."""
        if RESULTS in self._files:
            self._files[RESULTS].write("\n]\n")
        self.close()
        for name in self._files:
            (self.folder / f"{name}{_PARTIAL}").replace(self.folder / name)
        return list(self._files)

    def close(self) -> None:
        self._stack.close()


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula. To undo it, drop a leading apostrophe."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell


def _file_stem(key: str) -> str:
    """A relative path for a key, less an image's extension. What a name may not hold is written as in a URL."""

    def escaped(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))

    stem = key.rpartition(".")[0] if key.lower().endswith((*EXTENSIONS, ".npy")) else key
    parts = (_UNSAFE.sub(escaped, part) for part in stem.split("/") if part not in ("", "."))
    return "/".join(part.encode()[:_LONGEST_NAME].decode(errors="ignore") for part in parts) or "_"

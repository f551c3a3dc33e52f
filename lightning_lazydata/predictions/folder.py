"""The folder of a `PredictionWriter`, where only a complete run replaces an earlier one's files.

A run writes into a subfolder of its own, and moves its files up once it has predicted every sample. If a move fails,
the earlier files are put back. A note in the folder says which samples its files are of.
"""

import contextlib
import csv
import os
import shutil
import sys
import uuid
from pathlib import Path

from lightning_lazydata.errors import ConfigError, log
from lightning_lazydata.files.atomic import read_json, write_json
from lightning_lazydata.predictions.files import (
    CLASSES,
    MASK_FOLDER,
    MASKS,
    RESULTS,
    RUN_LENGTHS,
    SEGMENTATIONS,
    PredictionFiles,
)

_NOTE, _UNFINISHED = ".predictions.json", "unfinished-{}.partial"
_JSON = (b'[\n{"image_id"', b"[\n]")
#: How each file begins, which tells it from one of the user's own.
_STARTS = {CLASSES: (b'"key",',), MASKS: (b'"key","file"',), RESULTS: _JSON, SEGMENTATIONS: _JSON}
_STARTS[RUN_LENGTHS] = (b'"key","class","rle"',)


class OutputFolder:
    """Holds the folder for one run, until `close`. `keys` is a hash of the keys of that run's samples."""

    def __init__(self, path: Path, keys: str, overwrite: bool, escape: bool) -> None:
        self._path, self._keys, self._overwrite = path, keys, overwrite
        with contextlib.ExitStack() as stack:
            path.mkdir(parents=True, exist_ok=True)
            is_alone = _lock(path, stack)
            self._outdated()
            for earlier in path.glob(_UNFINISHED.format("[0-9a-f]" * 8)) if is_alone else ():
                shutil.rmtree(earlier, ignore_errors=True)
            (draft := path / _UNFINISHED.format(uuid.uuid4().hex[:8])).mkdir()
            self.files, self._lock = PredictionFiles(draft, self._check_replaceable, escape), stack.pop_all()

    def _is_ours(self, name: str) -> bool:
        with contextlib.suppress(OSError), (self._path / name).open("rb") as file:
            return file.read(100).startswith(_STARTS[name])
        return False

    def _outdated(self) -> list[str]:
        """The files of other samples than this run's. Raises if there are any, and they may not be overwritten."""
        if read_json(self._path / _NOTE).get("keys") == self._keys:
            return []
        if (names := list(filter(self._is_ours, _STARTS))) and not self._overwrite:
            raise ConfigError(
                f"{self._path / names[0]} may hold the predictions for other samples. Give PredictionWriter another "
                "folder, or overwrite=True."
            )
        return names

    def _check_replaceable(self, name: str) -> None:
        if self._is_ours(name):
            return
        if (self._path / name).exists():
            raise ConfigError(f"{self._path / name} is a file that no PredictionWriter wrote. Give it another folder.")
        if name == MASKS and (masks := self._path / MASK_FOLDER).exists() and (masks.is_file() or any(masks.iterdir())):
            raise ConfigError(f"{masks} holds files that no PredictionWriter wrote. Give it another folder.")

    def publish(self) -> None:
        """Moves the run's files into the folder."""
        if not (names := self.files.close()):
            return
        draft, old = self.files.folder, {*self._outdated(), *filter(self._is_ours, names)}
        if RESULTS in names and self._is_ours(SEGMENTATIONS):
            old.add(SEGMENTATIONS)
        write_json(draft / _NOTE, {"format": 1, "keys": self._keys})
        masks = [str(mask.relative_to(draft)) for mask in draft.glob(f"{MASK_FOLDER}/**/*") if mask.is_file()]
        old_masks = self._listed_masks() if MASKS in old else []
        with contextlib.ExitStack() as undo:
            # `masks.csv` leaves first and arrives last, so that it never lists the masks of another run. Any other
            # table stays until the new one takes its place, in one step.
            for name in (*old, *old_masks):
                stays = name in names and name != MASKS
                _move(self._path / name, draft / "replaced" / name, undo, stays)
            for new in (*masks, *names, _NOTE):
                _move(draft / new, self._path / new, undo)
            undo.pop_all()
        shutil.rmtree(draft)
        for folder in {(self._path / mask).parent for mask in old_masks}:
            with contextlib.suppress(OSError):
                os.removedirs(folder)
        log.info("wrote %s in %s", " and ".join(names), self._path)

    def _listed_masks(self) -> list[str]:
        """The files in the masks' folder that `masks.csv` lists."""
        with (self._path / MASKS).open(newline="", encoding="utf-8") as file:
            listed = {row[-1] for row in csv.reader(file) if row}
        present = (path.relative_to(self._path).as_posix() for path in self._path.glob(f"{MASK_FOLDER}/**/*"))
        return [name for name in present if name in listed]

    def close(self) -> None:
        """Lets go of the folder. What has not been published stays in the run's subfolder, until the next run."""
        with self._lock, contextlib.suppress(OSError):
            if self.files.close():
                log.info("not every sample was predicted, so the files stay in %s", self.files.folder)
            self.files.folder.rmdir()


def _move(source: Path, target: Path, undo: contextlib.ExitStack, copies: bool = False) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if copies:
        shutil.copy2(source, target)
    else:
        source.replace(target)
    undo.callback(target.replace, source)


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Locks the folder until the stack is closed. Returns False where the system cannot lock one."""
    if sys.platform == "win32":
        return False
    import fcntl

    stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise ConfigError(f"Another PredictionWriter is writing to {folder}. Give each its own folder.") from error
    except OSError:
        return False
    # Closing is not enough, since forked workers have the descriptor too.
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
    return True

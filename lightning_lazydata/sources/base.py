"""`Source`, the base class of every kind of data, and the file stamps and class lists that sources share."""

import contextlib
import copy
import os
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, some, suggest
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.files.user_files import read_whole
from lightning_lazydata.index.index import Index

# Some file systems keep time to 2 s, so a file that young can change again and keep its stamp.
SETTLED_NS = 2_000_000_000
#: Mixed into the stamps of content that an earlier release may have misread, such as TIFF, so that it is hashed again.
REDECODED = 3
#: The extensions of such files.
MISREAD = (".tif", ".tiff", ".pgm", ".ppm", ".pnm")


class Source(ABC):
    """A user's data. A source lists its samples (`scan`) and reads one (`read`), and never writes to the data.

    It is pickled for workers, so it keeps options only: what `scan` learns of each sample goes into the index.
    """

    #: The pipeline that is used when none is given.
    preset: str = "plain"
    #: The file or folder that holds the data, if there is one.
    root: Path | None = None
    #: Whether `read` may be called from several threads at once, which hides a slow disk's latency.
    thread_safe: bool = False
    #: Whether it needs no cache unless `fixed` has steps: `read` is quick, and `scan` finds every unreadable sample.
    in_place: bool = False
    #: The kind of each field whose name does not imply one, such as `{"target": "map"}`.
    field_kinds: Mapping[str, str] = {}
    #: Whether `read` leaves large images, maps and masks in their files, to be decoded as a `Scene`.
    reads_scenes: bool = False
    #: Set while it is listed as `val`, `test` or `predict`, which may lack labels or have only some of the classes.
    held_out: bool = False
    #: Whether its keys are row or line numbers, which name other samples once a row is added, deleted or moved.
    positional_keys: bool = False

    @abstractmethod
    def scan(self) -> Index:
        """Lists the samples, in an order that does not depend on the file system."""

    @abstractmethod
    def read(self, row: Mapping[str, Any]) -> Sample:
        """Reads one sample, given its row of the index: `key` and the columns. It leaves out what the index holds.

        A field is an array, or an `ImageFile` that is decoded only when the cache lacks the result.
        """

    def read_many(self, index: Index, rows: Array) -> dict[str, list[Any]]:
        """For a source that is read in place: each field of these rows. Override it if that can be done faster."""
        samples = [self.read(index.row(row)) for row in rows.tolist()]
        return {name: [sample[name] for sample in samples] for name in samples[0]}

    def image_files(self, row: Mapping[str, Any]) -> dict[str, Path]:
        """The path of each of the sample's input images, by field, if all are plain files. They are hashed cheaply."""
        return {}

    def keys_are_positions(self, index: Index) -> Array:
        """For each row of the index, whether its key is positional."""
        return np.broadcast_to(self.positional_keys, len(index))

    def with_kinds(self, kinds: Mapping[str, str]) -> Self:
        """The source, told the kinds that the user declared, so that it decodes a mask as a mask, for example."""
        if kinds.items() <= self.field_kinds.items():
            return self
        source = copy.copy(self)
        # Not by assignment, which a frozen dataclass refuses.
        vars(source)["field_kinds"] = {**self.field_kinds, **kinds}
        return source

    def with_scenes(self, wanted: bool) -> Self:
        """The source with `reads_scenes` as wanted, if it can read scenes."""
        return self

    def for_trained(self, classes: Sequence[str]) -> Self:
        """The source to use for a model that was trained on these classes. An earlier release may have named others."""
        return self

    def as_held_out(self) -> Self:
        """The source with `held_out` set, if it makes use of that."""
        return self

    def image_paths(self, index: Index) -> list[Iterable[str]]:
        """Where rows may share image files, as in a table: for each image field, the absolute path in each row."""
        return []

    def _set_options(self, **options: Any) -> None:
        """Sets attributes that have a default in the class, and leaves out those that equal it.

        An instance's attributes make up its `identity`. So a new option costs those who do not use it no new hashing.
        """
        for name, value in options.items():
            vars(self).pop(name, None)
            if value != getattr(type(self), name):
                setattr(self, name, value)

    def _with_options(self, **options: Any) -> Self:
        """A copy of the source, after `_set_options`."""
        source = copy.copy(self)
        Source._set_options(source, **options)
        return source

    def flip_pairs(self) -> list[tuple[int, int]] | None:
        """The positions of each left keypoint and its right one, or None if the source does not know them."""
        return None

    def decoding(self) -> dict[str, Any]:
        """The options that change how files become pixels, to be named in the cache's recipe."""
        return {}

    def identity(self) -> Any:
        """What decides how samples are read: by default, its options and code. A change has them hashed again."""
        return self

    def place(self) -> str:
        """Where the data is, for messages, and to find what was last built from it."""
        return str(self.root or type(self).__name__)

    @property
    def anchor(self) -> Path | None:
        """The folder from which the data's relative paths start."""
        root = None if self.root is None else Path(self.root)
        return root.parent if root and root.is_file() else root


def file_stamp(file: str | os.PathLike[str]) -> int:
    """A number that changes whenever the file may have, or 0 if its time stamps cannot tell."""
    try:
        status = os.stat(file)
    except OSError:
        return 0
    if abs(time.time_ns() - status.st_ctime_ns) < SETTLED_NS:
        return 0
    # ctime and the inode give away an edit that restores the size and mtime, as `cp -p` and rsync do.
    state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return hash((*state, REDECODED) if str(file).lower().endswith(MISREAD) else state) % 2**63 or 1


def stamps_in_folder(folder: str, names: list[str]) -> list[int]:
    """The `file_stamp` of each of these files in a folder, in half the time: the folder is looked up only once."""
    joined = "/".join(names).lower()
    if names and os.stat in os.supports_dir_fd and not any(extension in joined for extension in MISREAD):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            now, statuses = time.time_ns(), (os.stat(name, dir_fd=descriptor) for name in names)
            # What `file_stamp` does, without a call for each file.
            return [
                hash((s.st_size, s.st_mtime_ns, ctime, s.st_ino)) % 2**63 or 1
                if abs(now - (ctime := s.st_ctime_ns)) >= SETTLED_NS
                else 0
                for s in statuses
            ]
    return [file_stamp(os.path.join(folder, name)) for name in names]


def require(path: Path, where: str = "data.source.root") -> Path:
    """Returns the path, or raises if it is neither a file nor a folder."""
    if path.is_file() or path.is_dir():
        return path
    if path.exists():
        raise SourceError(f"{where}: {path} is a pipe or a device. Save what it gives as a file.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, siblings) if siblings else ""
    raise MissingFileError(f"{where}: {path} does not exist. {hint if hint.endswith('?') else 'Correct the path.'}")


def class_names(classes: Iterable[Any] | Path | None) -> list[str] | None:
    """The `classes` argument, checked: a list of names, or the path of a file that has one on each line."""
    if classes is None:
        return None
    names = config.plain(classes)
    if isinstance(names, str | os.PathLike) and (path := config.absolute(names, "data.source.classes")).is_file():
        try:
            names = [line.strip() for line in read_whole(path).decode("utf-8-sig").splitlines() if line.strip()]
        except UnicodeDecodeError as error:
            raise ConfigError(f"data.source.classes: {path} is not UTF-8 text. Save it as UTF-8.") from error
        if not names:
            raise ConfigError(f"data.source.classes: {path} is empty. Put a class's name on each line.")
    if isinstance(names, Mapping):
        raise ConfigError(
            "data.source.classes cannot be a mapping here. Give a list of names; for masks, data.source.mask_values "
            "merges and renames."
        )
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise ConfigError(
            f"data.source.classes cannot be {names!r}. Give a list of names, or the path of a file of names, from the "
            "working folder."
        )
    names = list(names)
    if any(isinstance(name, bool | None) for name in names):
        raise ConfigError(f"data.source.classes was read as {names}. Put quotes around names such as 'no' and 'on'.")
    if twice := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        raise ConfigError(f"data.source.classes has {twice[0]!r} twice. List each class once.")
    return [str(name) for name in names]


def settle_classes(
    found: Mapping[str, Iterable[str]], given: Sequence[str] | None, place: object, mapped: bool = False
) -> list[str]:
    """The classes in id order: those given, else the sorted ones of train. `found` has each split's classes.

    A class that train lacks is an error, unless the names are yet to be `mapped` by the `classes` argument.
    """
    names = {split: set(classes) for split, classes in found.items()}
    if mapped:
        names = {"the data": set().union(*names.values())}
    known = list(given) if given is not None else sorted(names.get("train") or set().union(*names.values()))
    for split, classes in names.items():
        if not (unknown := sorted(classes - set(known))):
            continue
        lacking = "train" if given is None else "data.source.classes"
        hint = suggest(unknown[0], known)
        if given is not None and unknown[0].isdecimal() and unknown[0].startswith("0"):
            hint = f"YAML reads {unknown[0]} as a number: did you mean '{unknown[0]}', in quotes?"
        raise SourceError(
            f"{place}: {split} has the class {some([repr(name) for name in unknown])}, which {lacking} lacks. "
            f"{hint + ' ' if hint.endswith('?') else ''}Rename or remove it, or list every class in "
            "data.source.classes, where a mapping merges or drops classes."
        )
    return known

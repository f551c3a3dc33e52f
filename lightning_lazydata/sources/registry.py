"""Turns the `source` argument (a path, a config, a Dataset, a list, or a dict of splits) into sources."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from lightning_lazydata import config, sources
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources import Dataset, Source, Stream
from lightning_lazydata.sources.datasets import hugging_face
from lightning_lazydata.sources.datasets.map_style import is_dataset
from lightning_lazydata.sources.derived_files import DerivedFilesSource
from lightning_lazydata.sources.folders.single_images import FILE_OPTIONS, ImageFiles, file_options, names_images
from lightning_lazydata.sources.joined import Joined, errors_at
from lightning_lazydata.sources.table.parquet import is_frame
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, SPLITS

SOURCES: dict[str, Callable[..., Source | Stream]] = {
    "image_folder": sources.ImageFolder,
    "video": sources.VideoFolder,
    "table": sources.Table,
    "segmentation": sources.Segmentation,
    "pairs": sources.Pairs,
    "coco": sources.Coco,
    "voc": sources.Voc,
    "yolo": sources.Yolo,
    "labelme": sources.Labelme,
    "arrays": sources.Arrays,
    "lmdb": sources.LMDB,
    "webdataset": sources.WebDataset,
    "lines": sources.Lines,
    "dataset": sources.Dataset,
    "stream": sources.Stream,
    "exported": sources.Exported,
}
_WHERE = "data.source"


def parse_source(spec: Any, derived: Path | None = None) -> tuple[Source | None, dict[str, Stream]]:
    """One source for all the splits that have an index, and the stream of each other split, by its name.

    If every split is a stream, the source is None. `derived` is the folder for derived files.
    """
    parts, keys, streams = list[tuple[Source, str | None]](), [], dict[str, Stream]()
    for split, given, where in _by_split(hugging_face.by_split(spec, _WHERE)):
        if split == "predict":
            given = _image_files(given, parts[0][0] if parts else None) or given
        for one, key in (listed := _listed(given, where)):
            with errors_at(key):
                source = _one(one, key)
            if isinstance(source, Stream):
                if len(listed) > 1:
                    raise ConfigError(f"{key} is a stream, which cannot be joined. Give one ChainDataset instead.")
                streams[split or "train"] = source
                continue
            if derived and isinstance(source, DerivedFilesSource):
                source = source.keeping_files_in(derived)
            parts.append((source, split))
            keys.append(key)
    if streams and not parts:
        return None, streams
    if not parts:
        raise ConfigError(f"{_WHERE} is empty. Give a source under train, val, test or predict.")
    return parts[0][0] if len(parts) == 1 and parts[0][1] is None else Joined(parts, keys), streams


def _by_split(spec: Any) -> Iterator[tuple[str | None, Any, str]]:
    """Each split or named set, with what is given for it and its config key."""
    if not isinstance(spec, dict) or _is_one_source(spec):
        yield None, spec, _WHERE
        return
    config.check_keys(spec, (*SPLITS, "name", "root"), _WHERE)
    for split in SPLITS:
        given = spec.get(split)
        if split in HELD_OUT_SPLITS and isinstance(given, dict) and not _is_one_source(given):
            yield from (
                (f"{split}/{name}", one, f"{_WHERE}.{split}.{name}") for name, one in given.items() if one is not None
            )
        elif given is not None:
            yield split, given, f"{_WHERE}.{split}"


def _image_files(given: Any, like: Source | None) -> ImageFiles | None:
    """A source for predicting on an image file or a list of them, decoded as `like` decodes. Otherwise None."""
    options = file_options(like)
    if isinstance(given, dict) and given.keys() <= {"root", *FILE_OPTIONS}:
        options |= given
        given = options.pop("root", None)
    files = given if isinstance(given, list | tuple) else [given]
    return ImageFiles(files, **options) if names_images(files, options) else None


def _is_one_source(spec: dict[str, Any]) -> bool:
    return any(key in spec for key in ("name", "_target_", "root"))


def _listed(spec: Any, where: str) -> list[tuple[Any, str]]:
    """The sources in a possibly nested list, each with its config key."""
    if not isinstance(spec, list | tuple):
        return [(spec, where)]
    if not spec:
        raise ConfigError(f"{where} is an empty list. Give at least one source.")
    return [one for position, item in enumerate(spec) for one in _listed(item, f"{where}.{position}")]


def _one(spec: Any, where: str) -> Source | Stream:
    """Builds one source from a path, a config or a Dataset."""
    if isinstance(spec, str | os.PathLike):
        if spec in SOURCES and not os.path.exists(spec):
            raise ConfigError(
                f"{where} is only the name {spec!r}. Choose it with data/source={spec}, and set its root."
            )
        spec = {"root": spec}
    if isinstance(spec, dict) and "_target_" in spec:
        # Hydra merges a user's `_target_` into the default group, whose name then stays behind.
        options = {key: value for key, value in spec.items() if key != "name" or value not in SOURCES}
        target = config.locate(spec["_target_"], where)
        # A Dataset may download when it is made, so that waits for `prepare_data`.
        if isinstance(target, type) and issubclass(target, IterableDataset):
            return Stream(options)
        if isinstance(target, type) and not issubclass(target, Source | Stream) and hasattr(target, "__getitem__"):
            return Dataset(options)
        spec = config.instantiate(options, where)
    elif isinstance(spec, dict):
        if "name" in spec and any(split in spec for split in SPLITS):
            raise ConfigError(f"{where} has both a name and splits. In Hydra, start from data/source=splits.")
        spec = {"name": "image_folder", **spec}
    if is_frame(spec):
        raise ConfigError(f"{where} is a table. Name its columns: {{'name': 'table', 'root': frame, 'label': ...}}.")
    if isinstance(spec, IterableDataset):
        return Stream(spec)
    if not isinstance(spec, Source | Stream) and is_dataset(spec):
        return Dataset(spec)
    return config.build(spec, SOURCES, Source | Stream, where)

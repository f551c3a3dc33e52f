"""Looks at a few images of each source when it is listed, for `sources/decoding/survey.py` to judge.

What was seen is kept in the cache, so a warm start reads no file for this.
"""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_lazydata import system
from lightning_lazydata.accept import Check
from lightning_lazydata.cache.build.crashes import Crash, run_surviving
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.decoding.channels import CHANNELS, channels_column
from lightning_lazydata.sources.decoding.survey import (
    PALETTE_COLUMN,
    Facts,
    common_number_type,
    common_palette,
    judge,
    look,
    number_type_column,
)
from lightning_lazydata.sources.folders.base import ImageSource
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.state.settings import Settings

# Raise this when `look` finds other facts.
_FORMAT = 3
# So many samples are looked at, or as few as the second number once their files are this large together.
_SAMPLES, _FEWEST, _MOST_BYTES = 16, 3, 128 << 20

_unsaved: dict[Path, dict[str, tuple[str, dict[str, Array]]]] = defaultdict(dict)


def survey(settings: Settings, index: Index) -> Index:
    """Refuses a source whose images would be misread. Returns the index, with where its arrays have their channels."""
    source = settings.source
    parts = [part for part, _ in source.parts] if isinstance(source, Joined) else [source]
    columns, of_field = dict(index.columns), defaultdict[str, list[Facts]](list)
    for number, part in enumerate(parts):
        if not isinstance(part, ImageSource) or part.in_place or settings.schema.axes == 3:
            continue
        rows = np.flatnonzero(columns["_part"] == number) if isinstance(source, Joined) else np.arange(len(index))
        seen = _seen(settings, part, index.take(_some(index, rows)))
        for field in {name: None for sample in seen for name in sample}:
            of_field[field] += (facts := [one[field] for one in seen if field in one])
            if code := CHANNELS.index(judge(facts, part.place(), field)):
                columns.setdefault(channels_column(field), np.zeros(len(index), np.int8))[rows] = code
                # Another decision reads other pixels from the same file.
                stamps = columns["_stamp"] = np.array(columns["_stamp"])
                stamps[rows] = np.where(stamps[rows] == 0, 0, mix(stamps[rows], code))
    for field, facts in of_field.items():
        # The files that were not looked at are compared with this as they are decoded.
        if code := common_number_type(facts, source.place(), field):
            columns[number_type_column(field)] = np.full(len(index), code, np.int8)
        palette = common_palette(facts, source.place())
        if palette and field == "mask" and Check.MASK_PALETTES not in settings.accept:
            columns[PALETTE_COLUMN] = np.tile(np.array([*palette, *palette.values()], np.int32), (len(index), 1))
    return index if len(columns) == len(index.columns) else Index.of_columns(columns, index.meta)


def _some(index: Index, rows: Array) -> Array:
    """The rows with the lowest hashes. They are spread over the data, and mostly stay the same as it grows."""
    rows = rows[np.argpartition(index.hashes[rows], min(_SAMPLES, len(rows)) - 1)[:_SAMPLES]]
    return np.asarray(rows[np.argsort(index.hashes[rows])])


def _seen(settings: Settings, part: ImageSource, few: Index) -> list[dict[str, Facts]]:
    """The facts about each image field of these samples: from the cache, or else from their files."""
    derived, executor, stamps = settings.cache.derived, settings.cache.executor, few.columns["_stamp"]
    subject = f"the survey of {part.place()}"
    version = hash_of([_FORMAT, Fingerprinter()(part.identity()), stamps.tolist()])
    if stamps.all() and (kept := derived.load_listing(subject, version)):
        return list(json.loads(kept["facts"].tobytes()))
    work = _Look(part)
    if part.thread_safe or not executor.may_fork:
        seen = work(few)
    else:
        # A user's loader may start threads at its first call, and would then hang in the processes of the build.
        results = run_surviving(executor, work, settings.preprocessor(), few, [np.arange(len(few))], 1)
        seen = [sample for _, result in results if not isinstance(result, Crash) for sample in result]
    if stamps.all() and seen:
        _unsaved[derived.folder][subject] = version, {"facts": np.frombuffer(json.dumps(seen).encode(), np.uint8)}
    return seen


def save_surveys(settings: Settings) -> None:
    """Writes what `survey` has seen to the cache. It waits for a build, since listing alone must make no cache."""
    derived = settings.cache.derived
    for subject, (version, arrays) in _unsaved.pop(derived.folder, {}).items():
        derived.save_listing(subject, version, arrays)


@dataclass(frozen=True)
class _Look(system.CloudPickleMixin):
    source: ImageSource

    def __call__(self, index: Index) -> list[dict[str, Facts]]:
        seen, size = list[dict[str, Facts]](), 0
        for row in map(index.row, range(len(index))):
            if size > _MOST_BYTES and len(seen) >= _FEWEST:
                break
            # The build reports the samples that cannot be read.
            with contextlib.suppress(OSError):
                images = self.source.images_of({**row, "key": row.get("_own_key") or row["key"]})
                seen.append({field: look(image, row["key"]) for field, image in images.items()})
                size += sum(len(image.data) for image in images.values())
        return seen

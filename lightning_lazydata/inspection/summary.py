"""What the data holds, and what becomes of it. No cache is built."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_lazydata.cache.maker import Maker, naming
from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.errors import UnreadableError, counted, some
from lightning_lazydata.index import Index
from lightning_lazydata.inspection.preparing import CacheState, look
from lightning_lazydata.inspection.sampling import Held, at_random
from lightning_lazydata.inspection.text import table
from lightning_lazydata.loading import survey
from lightning_lazydata.loading.factory import Factory
from lightning_lazydata.loading.patches import Patches
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.sample import Array, Encoded, Sample
from lightning_lazydata.storage.codecs import Codec

_MOST_LOOKED_AT, _PATIENCE_S, _MOST_BATCHED, _MOST_CLASSES_SHOWN = 200, 3.0, 8, 30


@dataclass(frozen=True)
class Split:
    samples: int
    #: How many samples, or for detection boxes, each class has. Masks are not counted.
    classes: dict[str, int] | None


@dataclass(frozen=True)
class Extent:
    """A field's shape, axis by axis, over the samples that were looked at."""

    least: list[int]
    median: list[int]
    most: list[int]
    dtype: str

    @classmethod
    def of(cls, forms: Sequence[tuple[tuple[int, ...], str]]) -> "Extent":
        shapes = np.array([shape for shape, _ in forms if len(shape) == len(forms[0][0])], np.int64)
        least, median, most = np.sort(shapes, axis=0)[[0, len(shapes) // 2, -1]].tolist()
        return cls(least, median, most, " or ".join(sorted({dtype for _, dtype in forms})))

    def __str__(self) -> str:
        axes = zip(self.least, self.most, strict=True)
        shape = " x ".join(str(least) if least == most else f"{least}-{most}" for least, most in axes)
        return f"{shape} {self.dtype}".strip()


@dataclass(frozen=True)
class Summary:
    source: str
    classes: list[str]
    splits: dict[str, Split]
    #: What the counts of classes count: samples or boxes.
    counting: str
    looked_at: int
    unreadable: list[str]
    #: For each field, its extent at each point on the way where it exists: source, fixed and batch.
    fields: dict[str, dict[str, Extent]]
    cached_steps: list[str]
    live_steps: dict[str, list[str]]
    cache: CacheState

    def __str__(self) -> str:
        points = ("source", "fixed", "batch")
        fields = [(name, *(extents.get(point, "") for point in points)) for name, extents in self.fields.items()]
        notes = [f"Sizes are those of {counted(self.looked_at, 'sample')}."]
        if image := self.fields.get("image", {}).get("source"):
            notes.append(f"The median image is {image.median[0]} high and {image.median[1]} wide.")
        if self.unreadable:
            notes.append(f"Met and could not read: {some(self.unreadable, 3)}. `lazydata audit` finds them all.")
        steps = [
            ("cached", ", ".join(self.cached_steps) or "nothing"),
            *((f"live, {stage}", ", ".join(names) or "nothing") for stage, names in self.live_steps.items()),
        ]
        sizes = table([("field", "in the source", "after fixed", "in a batch"), *fields])
        return "\n\n".join([self.source, self._counts(), f"{sizes}\n{' '.join(notes)}", table(steps), str(self.cache)])

    def _counts(self) -> str:
        splits = self.splits.values()
        rows: list[Sequence[object]] = [("", *self.splits), ("samples", *(split.samples for split in splits))]
        if not any(split.classes for split in splits):
            listed = f"\n{len(self.classes):,} classes: {some(self.classes, _MOST_CLASSES_SHOWN)}" * bool(self.classes)
            return table(rows, "<" + ">" * len(splits)) + listed
        counts = [split.classes or {} for split in splits]
        names = list({name: None for own in counts for name in own})
        heading = "classes" if self.counting == "samples" else f"classes, and their {self.counting}"
        rows.append((heading, *(sum(map(bool, own.values())) for own in counts)))
        rows += [(f"  {name}", *(own.get(name, "") for own in counts)) for name in names[:_MOST_CLASSES_SHOWN]]
        more = f"\n  and {len(names) - _MOST_CLASSES_SHOWN:,} more, which --json lists"
        return table(rows, "<" + ">" * len(splits)) + more * (len(names) > _MOST_CLASSES_SHOWN)


def summarize(factory: Factory) -> Summary:
    data = factory.data
    listing, splits = data.scan()
    index = listing.index
    forms, kept, unreadable = _looked_at(factory, index, at_random(index, np.arange(len(index)), _MOST_LOOKED_AT))
    first = next(iter(splits.rows))
    stage = "train" if first == "train" else "eval"
    for item in _batched(factory, index, kept, stage):
        _note(forms, "batch", item)
    steps = {name: [step.name for step in steps] for name, steps in data.pipeline._stages.items()}
    made = ["decode", *steps.pop("fixed")] if _decodes(factory, index, kept) else steps.pop("fixed")
    every_time = ([] if data.cache.storage else made) + ["patches"] * bool(data.grid)
    live = {name: every_time + names for name, names in steps.items()}
    if data.pipeline._batch:
        live["batch"] = [step.name for step in data.pipeline._batch]
    if "image" in forms and data.pipeline.normalize is not None:
        live["normalize"] = [str(data.pipeline.normalize)]
    return Summary(
        data.source.place(),
        index.classes,
        {name: Split(len(rows), _class_counts(index, rows)) for name, rows in splits.rows.items()},
        "boxes" if "_box_labels" in index.columns else "samples",
        max((len(points["fixed"]) for points in forms.values() if "fixed" in points), default=len(kept)),
        unreadable,
        {name: {point: Extent.of(seen) for point, seen in points.items()} for name, points in forms.items()},
        made if data.cache.storage else [],
        live,
        look(data, index)[0],
    )


_Forms = dict[str, dict[str, list[tuple[tuple[int, ...], str]]]]


def _note(forms: _Forms, point: str, sample: Sample) -> None:
    for name, value in sample.items():
        if name not in ("index", "box_ids"):
            # Of several views, the first stands for all.
            array = np.asarray(value[0] if name == "image" and isinstance(value, list) else value)
            dtype = "text" if array.dtype.kind == "U" else array.dtype.name
            forms.setdefault(name, {}).setdefault(point, []).append((array.shape, dtype))


def _looked_at(factory: Factory, index: Index, rows: Array) -> tuple[_Forms, dict[int, Sample], list[str]]:
    """The forms of samples in the source and after `fixed`, a few of the latter, and the keys that cannot be read."""
    source, deadline = factory.data.source, time.monotonic() + _PATIENCE_S
    # With no step to plan for, a large JPEG is decoded at its full size.
    decoder, maker = (Maker(source, stage, Codec()) for stage in (Stage((), "fixed"), factory.data.stage("fixed")))
    forms: _Forms = {}
    kept: dict[int, Sample] = {}
    unreadable = []
    for row in rows.tolist():
        try:
            with naming(index.keys[row]):
                decoded = decoder.decode(decoder.read(index.row(row)))
                fixed = maker.transform(decoded)
        except UnreadableError:
            unreadable.append(index.keys[row])
            continue
        _note(forms, "source", decoded)
        _note(forms, "fixed", fixed)
        if len(kept) < (1 if factory.data.grid else _MOST_BATCHED):
            kept[row] = fixed
        if time.monotonic() > deadline:
            break
    return forms, kept, unreadable


def _decodes(factory: Factory, index: Index, kept: dict[int, Sample]) -> bool:
    raws = (factory.data.source.read(index.row(row)) for row in list(kept)[:1])
    return any(isinstance(value, Encoded) for raw in raws for value in raw.values())


def _batched(factory: Factory, index: Index, kept: dict[int, Sample], stage: str) -> list[Any]:
    if not kept:
        return []
    samples: Samples = Held(index.take(np.array(list(kept))), dict(enumerate(kept.values())))
    if factory.data.grid:
        samples = Patches(samples, factory.data.grid)
    rows = np.arange(min(len(samples.index), _MOST_BATCHED))
    maker = survey.batch_maker(samples, rows, factory.data.stage(stage))
    return maker.items(survey._draw(rows), factory._layout(measured=False))


def _class_counts(index: Index, rows: Array) -> dict[str, int] | None:
    classes = index.classes
    if "_box_labels" in index.columns:
        counts = np.bincount(index.columns["_box_labels"].take(rows).values, minlength=len(classes))
        return dict(zip(classes[1:], counts[1:].tolist(), strict=True))
    if not classes or not index.labelled(rows).any():
        return None
    if (ids := index.class_ids) is not None:
        counts = np.bincount(ids[rows][ids[rows] >= 0], minlength=len(classes))
    else:
        counts = (index.columns["label"][rows] > 0).sum(axis=0)
    return dict(zip(classes, counts.tolist(), strict=True))

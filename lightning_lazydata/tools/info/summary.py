"""Summarizes the data's splits, classes, shapes, steps and cache, without building the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.errors import counted, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks, rows_with
from lightning_lazydata.state import loaders
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.summary import routes
from lightning_lazydata.tools.info.extents import POINTS, Extent, ShapeSurvey
from lightning_lazydata.tools.prepare import CacheState, look, no_cache
from lightning_lazydata.tools.text import table

_MOST_CLASSES_SHOWN = 30


@dataclass(frozen=True)
class Split:
    """The size of one split, and its class counts."""

    #: None for a stream.
    samples: int | None
    #: How many samples, boxes or pixels each class has.
    classes: dict[str, int] | None


@dataclass(frozen=True, repr=False)
class Summary:
    """The report of `lazydata info`."""

    source: str
    classes: list[str]
    splits: dict[str, Split]
    #: The unit of the class counts: samples, boxes, or the pixels of masks.
    counting: str
    looked_at: int
    unreadable: list[str]
    #: Each field's shapes at `source`, `fixed` and `batch`, where it exists.
    fields: dict[str, dict[str, Extent]]
    cached_steps: list[str]
    live_steps: dict[str, list[str]]
    #: For each live stage, whether the compiled kernels make its batches, or why not.
    kernels: list[str]
    cache: CacheState

    def __str__(self) -> str:
        fields = [(name, *(extents.get(point, "") for point in POINTS)) for name, extents in self.fields.items()]
        notes = []
        if self.looked_at:
            notes.append(f"Sizes are those of {counted(self.looked_at, 'sample')}; in a batch, of a few.")
        if image := self.fields.get("image", {}).get("source"):
            notes.append(f"The median image is {image.median[0]} high and {image.median[1]} wide.")
            if (fixed := self.fields["image"].get("fixed")) and fixed.median[0] >= 2 * image.median[0]:
                notes.append("`fixed` enlarges it. To save room, lower data.pipeline.size or choose another preset.")
        if self.counting == "pixels":
            notes.append("The classes' pixels are counted in those samples' masks, as the source has them.")
        if self.unreadable:
            notes.append(f"Met and could not read: {some(self.unreadable, 3)}. `lazydata audit` finds them all.")
        steps = [
            ("cached", ", ".join(self.cached_steps) or "nothing"),
            *((f"live, {stage}", ", ".join(names) or "nothing") for stage, names in self.live_steps.items()),
            *[("kernels", "; ".join(self.kernels))] * bool(self.kernels),
        ]
        sizes = table([("field", "in the source", "after fixed", "in a batch"), *fields])
        return "\n\n".join([self.source, self._counts(), "\n".join([sizes, *notes]), table(steps), str(self.cache)])

    # For a notebook, which shows `dm.info()` by its repr.
    __repr__ = __str__

    def _counts(self) -> str:
        """The table of each split's samples and classes. Of many classes, it has the most frequent."""
        sizes = ("a stream" if split.samples is None else split.samples for split in self.splits.values())
        rows: list[Sequence[object]] = [("", *self.splits), ("samples", *sizes)]
        counts, footer = [split.classes or {} for split in self.splits.values()], ""
        if names := list({name: None for own in counts for name in own}):
            if (rarer := len(names) - _MOST_CLASSES_SHOWN) > 0:
                names.sort(key=lambda name: -sum(own.get(name, 0) for own in counts))
                footer = f"\n  and {rarer:,} rarer ones, which --json lists"
            heading = "classes" if self.counting == "samples" else f"classes, and their {self.counting}"
            rows.append((heading, *(sum(map(bool, own.values())) for own in counts)))
            rows += [(f"  {name}", *(own.get(name, "") for own in counts)) for name in names[:_MOST_CLASSES_SHOWN]]
        elif self.classes:
            footer = f"\n{len(self.classes):,} classes: {some(self.classes, _MOST_CLASSES_SHOWN)}"
        return table(rows, "<" + ">" * len(counts)) + footer


def summarize(state: ModuleState) -> Summary:
    settings = state.settings
    splits = {name: Split(None, None) for name in settings.streams}
    cache, survey = no_cache(settings), ShapeSurvey()
    if not settings.has_index:
        classes = state.classes
        survey.stream(loaders.fields(state))
    else:
        listing = state.list_anew()
        index, listed, classes = listing.index, listing.splits, listing.index.classes
        survey.listed(settings, index, listed)
        for name, rows in listed.rows.items():
            counts = _pixel_counts(survey.pixels, classes, rows) if survey.pixels else _class_counts(index, rows)
            splits[name] = Split(len(rows), counts)
        if settings.cache.storage:
            cache = look(settings.cache, settings.preprocessor(), index)[0]
    steps = {name: [step.name for step in steps] for name, steps in settings.pipeline.steps.items()}
    fixed_steps = ["decode"] * survey.decodes + steps.pop("fixed")
    every_time = ([] if cache.folder else fixed_steps) + ([settings.grid.argument] if settings.grid else [])
    if (offline := steps.pop("offline", [])) and settings.given_cache.storage:
        offline = [f"{settings.pipeline.copies} offline copies ({', '.join(offline)})"]
    steps["train"] = offline + steps["train"]
    live = {name: every_time + names for name, names in steps.items()}
    if settings.pipeline.batch_steps:
        live["batch"] = [step.name for step in settings.pipeline.batch_steps]
    if "image" in survey.fields and settings.pipeline.normalize is not None:
        live["normalize"] = [str(settings.pipeline.normalize)]
    return Summary(
        settings.any_source.place(),
        classes,
        splits,
        "pixels" if survey.pixels else "boxes" if "boxes" in survey.fields else "samples",
        survey.count,
        survey.unreadable,
        survey.extents(),
        fixed_steps if cache.folder else [],
        live,
        list(map(str, routes(state, survey.example))) if "image" in survey.fields else [],
        cache,
    )


def _pixel_counts(pixels: dict[int, Array], classes: list[str], rows: Array) -> dict[str, int] | None:
    """Adds up the counts of those masks that are in the split."""
    own = [pixels[row] for row in rows[rows_with(np.array(list(pixels)), rows)].tolist()]
    return dict(zip(classes, np.sum(own, axis=0).tolist(), strict=True)) if own else None


def _class_counts(index: Index, rows: Array) -> dict[str, int] | None:
    classes = index.classes
    if index.box_labels is not None:
        counts = np.bincount(index.box_labels.take(rows).values, minlength=len(classes))
        return dict(zip(classes[1:], counts[1:].tolist(), strict=True))
    if not classes or "label" not in index.columns:
        return None
    counts = np.zeros(len(classes), np.int64)
    for block in blocks(len(rows)):
        labels = index.columns["label"][rows[block]]
        counts += np.bincount(labels[labels >= 0], minlength=len(classes)) if labels.ndim == 1 else (labels > 0).sum(0)
    return dict(zip(classes, counts.tolist(), strict=True)) if counts.any() else None

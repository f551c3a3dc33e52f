"""Measures each field's shape on a few samples: in the source, after `fixed`, and in a batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.dry_run import Field
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.cache.build.trial import try_samples
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.fields.frames import first_frame, is_stack
from lightning_lazydata.fields.sample import Array, Encoded, Sample
from lightning_lazydata.fields.scene import Scene, blocks_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.splits import Splits
from lightning_lazydata.splits.names import stage_of
from lightning_lazydata.state import loaders
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.tools.subset import as_served, at_random, index_of

POINTS = ("source", "fixed", "batch")
_MOST_LOOKED_AT, _TIME_LIMIT_S, _MOST_BATCHED = 200, 3.0, 8
#: The length of an axis that is only known to vary.
_VARIES = -1

_ShapeAndDtype = tuple[tuple[int, ...], str]


@dataclass(frozen=True)
class Extent:
    """The range of a field's shapes, axis by axis, and its dtype. The length of a text is in characters."""

    least: list[int]
    median: list[int]
    most: list[int]
    dtype: str

    @classmethod
    def of(cls, forms: Sequence[_ShapeAndDtype]) -> "Extent":
        shapes = np.array([shape for shape, _ in forms if len(shape) == len(forms[0][0])], np.int64)
        least, median, most = np.sort(shapes, axis=0)[[0, len(shapes) // 2, -1]].tolist()
        return cls(least, median, most, " or ".join(sorted({dtype for _, dtype in forms})))

    def __str__(self) -> str:
        axes = zip(self.least, self.most, strict=True)
        lengths = (
            "any" if least == _VARIES else str(least) if least == most else f"{least}-{most}" for least, most in axes
        )
        return f"{' x '.join(lengths)} {self.dtype}".strip()


class ShapeSurvey:
    """Collects the shapes and dtypes of fields: `listed` for data with an index, `stream` for a stream."""

    def __init__(self) -> None:
        #: The shapes and dtypes that were seen, by field and then by entry of POINTS.
        self.fields: dict[str, dict[str, list[_ShapeAndDtype]]] = {}
        self.unreadable: list[str] = []
        #: One sample after `fixed`.
        self.example: Sample | None = None
        #: For the row of each mask that was seen, its pixels of each class. Empty if samples have labels or boxes.
        self.pixels: dict[int, Array] = {}
        self.count, self.decodes = 0, False

    def extents(self) -> dict[str, dict[str, Extent]]:
        return {
            name: {point: Extent.of(seen) for point, seen in points.items()} for name, points in self.fields.items()
        }

    def stream(self, fields: dict[str, Field]) -> None:
        for name, field in fields.items():
            shape = tuple(_VARIES if length is None else length for length in field.shape)
            dtype = "text" if field.dtype is str else str(field.dtype).removeprefix("torch.")
            self.fields[name] = {"batch": [(shape, dtype)]}

    def listed(self, settings: Settings, index: Index, splits: Splits) -> None:
        if not (kept := self._through_fixed(settings, index)):
            return
        whole = InMemorySamples(index_of(index, list(kept)), list(kept.values()))
        with_copies = bool(settings.pipeline.offline) and "train" in splits.rows and not settings.grid
        samples, evaluated = as_served(settings, whole, np.arange(len(kept)), with_copies)
        self.example = evaluated.read(0)
        rows = np.arange(min(len(samples.index), _MOST_BATCHED))
        stage = settings.pipeline.stage(stage_of(next(iter(splits.rows))))
        collator = Collator.of(samples, rows, stage, Encoding.for_trial(index, splits))
        for item in collator.items(BatchRequest.once(rows), loaders.trial_format(settings)):
            self._record("batch", item)

    def _through_fixed(self, settings: Settings, index: Index) -> dict[int, Sample]:
        """Runs random samples through `fixed` and records their shapes. Returns the first few results, by row."""
        source, deadline = settings.source, time.monotonic() + _TIME_LIMIT_S
        # The decoder has no steps, since a leading resize would make it decode large JPEGs at a reduced size.
        stage = settings.pipeline.stage("fixed")
        decoder, preprocessor = (Preprocessor(source, steps, Codec()) for steps in (stage.with_steps(()), stage))
        kept: dict[int, Sample] = {}
        rows, unreadable = at_random(len(index), _MOST_LOOKED_AT), dict[int, str]()
        for tried in try_samples(decoder, index, rows, unreadable, preprocessor.transform):
            self.count += 1
            self.decodes |= any(isinstance(value, Encoded) for value in tried.raw.values())
            decoded = first_frame(tried.decoded)
            if "mask" in decoded and index.classes and not {"label", "_box_labels"} & index.columns.keys():
                mask = decoded["mask"].reshape(-1, decoded["mask"].shape[2]) if is_stack(decoded) else decoded["mask"]
                self._count_pixels(tried.row, mask, len(index.classes))
            self._record("source", decoded)
            self._record("fixed", tried.sample)
            if len(kept) < (1 if settings.grid else _MOST_BATCHED):
                kept[tried.row] = tried.sample
            if time.monotonic() > deadline:
                break
        self.unreadable += [index.keys[row] for row in unreadable]
        return kept

    def _count_pixels(self, row: int, mask: Array, classes: int) -> None:
        if mask.ndim == 2 and mask.dtype.kind in "biu":
            ids = (block[(block >= 0) & (block < classes)].astype(np.int64) for _, _, block in blocks_of(mask))
            self.pixels[row] = np.sum([np.bincount(part, minlength=classes) for part in ids], axis=0)

    def _record(self, point: str, sample: Sample) -> None:
        for name, value in sample.items():
            if name not in ("index", "box_ids"):
                # Of several views, only the first is measured.
                first = value[0] if name == "image" and isinstance(value, list) else value
                array = first if isinstance(first, Scene) else np.asarray(first)
                form = ((len(value),), "text") if isinstance(value, str) else (array.shape, array.dtype.name)
                self.fields.setdefault(name, {}).setdefault(point, []).append(form)

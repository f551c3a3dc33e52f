"""Makes a preview: a few samples as they are in the source, in the cache, and after `train` and `eval`.

They are computed with the loader's own code and seeds, so no cache is needed, and the pixels are the same.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.cache.build.trial import Tried, try_samples
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import ConfigError, UnreadableError, counted, log, some
from lightning_lazydata.fields.frames import first_frame
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.fields.scene import scenes_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.samples.partners import Partners
from lightning_lazydata.samples.stored import LiveSamples, Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.prepared import varied_rows
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.tools.preview.batch import sample_in
from lightning_lazydata.tools.preview.sheet import Cell, Row, cell, extra_cells, extra_rows, sheet
from lightning_lazydata.tools.replay import finished_batch
from lightning_lazydata.tools.subset import as_served, at_random, index_of
from lightning_lazydata.tools.text import labels_text

_MOST_SAMPLES, _MOST_AUGMENTATIONS, _MOST_SKIPPED = 100, 16, 50
# Listing patches reads each image, so their partners come from this many images only.
_CUT_FOR_PARTNERS = 8


def preview(state: ModuleState, split: str | None, samples: int | Sequence[str], augmentations: int) -> Image.Image:
    """Draws the preview. `samples` is a count, or keys, which need not be in the split. Only train is augmented."""
    augmentations = config.whole_number(augmentations, "augmentations", 0, _MOST_AUGMENTATIONS)
    settings, listing = state.settings, state.list_anew()
    index, split = listing.index, split or next(iter(listing.splits.rows))
    rows, epochs = listing.splits[split], range(augmentations if split == "train" else 0)
    if isinstance(samples, Sequence):
        count = len(rows := _rows_of_keys(index, [samples] if isinstance(samples, str) else list(samples)))
    else:
        count = config.whole_number(samples, "samples", 1, _MOST_SAMPLES)
        rows = varied_rows(index, rows, state.epochs.seed)[: count + _MOST_SKIPPED]

    tracer, unreadable = _Tracer(settings, listing, split, state.epochs.seed), dict[int, str]()
    readable = itertools.islice(try_samples(settings.preprocessor(), index, rows, unreadable), count)
    traces = [tracer.trace(index.take(np.array([tried.row])), tried, epochs) for tried in readable]
    reasons = some(list(unreadable.values()), 3)
    if not traces:
        raise UnreadableError(f"No sample that was tried can be read: {reasons}. Mend them.")
    if unreadable:
        log.info("the preview leaves out %s: %s", counted(len(unreadable), "unreadable sample"), reasons)

    titles, copies = ["source", "cached" if settings.cache.storage else "after fixed"], settings.pipeline.copies
    for epoch in epochs:
        titles.append(f"epoch {epoch}, copy {epoch % copies}" if copies else f"train, epoch {epoch}")
        if settings.pipeline_in(epoch).batch_steps:
            tracer.run_batch_stage(traces, epoch)
    drawn = [row for trace in traces for row in trace.rows(settings.pipeline.schema)]
    return sheet([*titles, "eval"], drawn, index.classes)


def _rows_of_keys(index: Index, keys: list[str]) -> Array:
    config.whole_number(len(keys), "The number of keys", 1, _MOST_SAMPLES)
    found = [np.flatnonzero(index.hashes == wanted) for wanted in hash_texts(map(str, keys))]
    if absent := [repr(key) for key, rows in zip(keys, found, strict=True) if not len(rows)]:
        raise ConfigError(f"No sample has the key {some(absent)}. Give keys such as {index.keys[0]!r}.")
    return np.concatenate(found)[:_MOST_SAMPLES]


@dataclass(frozen=True)
class _Trace:
    """One sample at each stage. The source and cached images may be huge, so only their small pictures are kept."""

    start: Row
    #: The cells of the extra fields, in the source and as cached.
    extra: list[dict[str, Cell]]
    #: The one row that the live stages ran on. With patches, it is one patch.
    index: Index
    #: The sample after `train` in each epoch, and then after `eval`.
    live: list[Sample]

    def rows(self, schema: Schema) -> list[Row]:
        cells = list(self.start.cells)
        for sample in self.live:
            label = labels_text(sample, self.index.meta)
            cells.append(cell(sample, self.index.classes, "" if label == self.start.label else label))
        extra = self.extra + [extra_cells(sample, schema) for sample in self.live]
        return [Row(self.start.key, self.start.label, cells), *extra_rows(extra)]


class _Tracer:
    """Runs samples through the stages, with the seeds, features and partners that a loader of the split gives them."""

    def __init__(self, settings: Settings, listing: Listing, split: str, seed: int) -> None:
        self._settings, self._listing, self._split, self._seed = settings, listing, split, seed
        self._encoding = Encoding.for_trial(listing.index, listing.splits)
        self._no_steps = Stage((), "fixed", settings.pipeline.schema)

    @functools.cached_property
    def _partners(self) -> dict[str, Partners]:
        """For each live stage, where steps such as Mosaic get other samples."""
        settings, index, splits = self._settings, self._listing.index, self._listing.splits
        rows = np.asarray(splits.rows.get("train", splits[self._split]))
        rows = rows[~np.isin(rows, list(index.meta.unreadable))]
        if settings.grid:
            index = index_of(index, rows[at_random(len(rows), _CUT_FOR_PARTNERS)].tolist())
            rows = np.arange(len(index))
        whole = LiveSamples(index, settings.preprocessor())
        trained, evaluated = as_served(settings, whole, rows, with_copies=self._split == "train")
        rows = np.arange(len(evaluated.index)) if settings.grid else rows
        return {"train": Partners(trained, rows), "eval": Partners(evaluated, rows)}

    def trace(self, index: Index, tried: Tried, epochs: range) -> _Trace:
        """Runs the only sample of `index` through every stage."""
        settings, key = self._settings, index.keys[0]
        plain = Preprocessor(settings.source, self._no_steps, settings.cache.codec)
        with with_sample_key(key):
            # Decoded again, since a leading resize may have had it decoded at a reduced size.
            source = self._run(InMemorySamples(index, [first_frame(plain.decode(tried.raw))]), 0, self._no_steps)
            if "image" not in source:
                raise ConfigError(
                    f"{settings.source.place()} has no images to preview: its samples hold {some(list(source))}. To "
                    "see one, print dm.dataset('train')[0]."
                )
            # The same scenes, so that their files are gone through once.
            whole = InMemorySamples(index, [plain.as_cached(tried.sample) | scenes_of(source)])
        cached = self._run(whole, 0, self._no_steps)
        trained, evaluated = as_served(settings, whole, np.arange(1), with_copies=bool(epochs))
        row = len(evaluated.index) // 2
        if settings.grid and len(size := settings.grid.size) > 1:
            top, left = evaluated.index.columns["_window"][row].tolist()[-2:]
            cached["_outline"] = left, top, left + size[-1], top + size[-2]
        start = Row(key, labels_text(source, index.meta), [cell(source, index.classes), cell(cached, index.classes)])
        extra = [extra_cells(sample, settings.pipeline.schema) for sample in (source, cached)]
        live = [self._run(trained, row, settings.pipeline_in(epoch).stage("train"), epoch) for epoch in epochs]
        live.append(self._run(evaluated, row, settings.pipeline.stage("eval")))
        return _Trace(start, extra, evaluated.index.take(np.array([row])), live)

    def _run(self, samples: Samples, row: int, stage: Stage, epoch: int = 0) -> Sample:
        request = BatchRequest.once(np.array([row]), self._seed, epoch)
        collator = Collator.of(samples, request.rows, stage, self._encoding)
        collator = dataclasses.replace(collator, partners=self._partners[stage.name] if stage.partners else None)
        with stage.isolated():
            return next(collator.arrays(request))

    def run_batch_stage(self, traces: list[_Trace], epoch: int) -> None:
        """Runs the `batch` stage with the preview's rows as one batch, so MixUp mixes each with the one above."""
        first, pipeline = traces[0].index, self._settings.pipeline_in(epoch)
        keys = Texts.of(trace.index.keys[0] for trace in traces)
        index = Index.of_columns({**first.columns, "key": keys, "_hash": hash_texts(keys)}, first.meta)
        samples = InMemorySamples(index, [trace.live[epoch] for trace in traces])
        schema = dataclasses.replace(pipeline.schema, detection=index.box_labels is not None)
        collator = Collator(samples, Stage((), "batch", schema), schema, Output(schema=schema))
        stage = BatchStage(pipeline.batch_steps, len(index.classes), schema)
        request = BatchRequest.once(np.arange(len(traces)), self._seed, epoch)
        batch = finished_batch(collator, request, ImageFormat(None, False), stage)
        for position, trace in enumerate(traces):
            trace.live[epoch] = sample_in(batch, position, schema, index.meta)

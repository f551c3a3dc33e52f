"""Makes a preview: a few samples as they are in the source, in the cache, and after `train` and `eval`.

They are computed with the loader's own code and seeds, so no cache is needed, and the pixels are the same.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.device.transfer import Collated, DevicePrefetcher
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.cache.build.trial import Tried, try_samples
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import ConfigError, UnreadableError, counted, log, some
from lightning_lazydata.fields.frames import first_frame
from lightning_lazydata.fields.kinds import VALUE, Schema, with_own_names
from lightning_lazydata.fields.sample import Array, Sample
from lightning_lazydata.fields.scene import scenes_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts, mix
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.batch import BatchStage
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.samples.partners import Partners
from lightning_lazydata.samples.patches import Patches
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.tools.labels import labels_text
from lightning_lazydata.tools.preview.sheet import Cell, Row, cell, extra_cells, extra_rows, sheet
from lightning_lazydata.tools.subset import at_random, index_of

_MOST_SAMPLES, _MOST_AUGMENTATIONS, _MOST_SKIPPED = 100, 16, 50
# Listing patches reads each image, so their partners come from this many images only.
_CUT_FOR_PARTNERS = 8


def preview(
    data: Settings, listing: Listing, seed: int, split: str | None, samples: int | Sequence[str], augmentations: int
) -> Image.Image:
    """Draws the preview. `samples` is a count, or keys, which need not be in the split. Only train is augmented."""
    augmentations = config.whole_number(augmentations, "augmentations", 0, _MOST_AUGMENTATIONS)
    index, splits = listing.index, listing.splits
    split = split or next(iter(splits.rows))
    rows = splits[split]
    if isinstance(samples, Sequence):
        rows = _rows_of_keys(index, [samples] if isinstance(samples, str) else list(samples))
        count = len(rows)
    else:
        count = config.whole_number(samples, "samples", 1, _MOST_SAMPLES)
        rows = _varied_rows(index, rows, seed)[: count + _MOST_SKIPPED]
    epochs = augmentations if split == "train" else 0
    partners = _partners(data, listing, split)
    trace_sample = functools.partial(_trace_sample, data, Encoding.for_trial(index, splits), partners, seed, epochs)
    traces = _trace_readable(data, index, rows, count, trace_sample)
    for epoch in range(epochs):
        if data.pipeline_in(epoch).batch_steps:
            _run_batch_stage(data, traces, seed, epoch)
    titles = ["source", "cached" if data.cache.storage else "after fixed"]
    copies = data.pipeline.copies
    titles += [
        f"epoch {epoch}, copy {epoch % copies}" if copies else f"train, epoch {epoch}" for epoch in range(epochs)
    ]
    return sheet(
        [*titles, "eval"], [row for trace in traces for row in trace.rows(data.pipeline.schema)], index.classes
    )


def _rows_of_keys(index: Index, keys: list[str]) -> Array:
    config.whole_number(len(keys), "The number of keys", 1, _MOST_SAMPLES)
    found = [np.flatnonzero(index.hashes == wanted) for wanted in hash_texts(map(str, keys))]
    if absent := [repr(key) for key, rows in zip(keys, found, strict=True) if not len(rows)]:
        raise ConfigError(f"No sample has the key {some(absent)}. Give keys such as {index.keys[0]!r}.")
    return np.concatenate(found)[:_MOST_SAMPLES]


def _varied_rows(index: Index, rows: Array, seed: int) -> Array:
    """The rows shuffled, then interleaved by class, or for detection with the images that have boxes first."""
    rows = rows[np.argsort(mix(index.hashes[rows], seed))]
    ranks = np.zeros(len(rows), np.int64)
    if index.box_labels is not None:
        ranks[np.diff(index.box_labels.offsets)[rows] == 0] = 1
    elif (ids := index.class_ids) is not None:
        order = np.argsort(ids[rows], kind="stable")
        ranks[order] = np.arange(len(rows)) - np.searchsorted(ids[rows][order], ids[rows][order])
    return np.take(rows, np.argsort(ranks, kind="stable"))


class _AsCached(Samples):
    """The samples as the cache would hold them, made on demand."""

    def __init__(self, index: Index, data: Settings) -> None:
        super().__init__(index)
        self._make = Preprocessor(
            data.source, data.pipeline.stage("fixed"), data.cache.codec if data.cache.storage else Codec()
        )

    def read(self, row: int, seed: int | None = None) -> Sample:
        with with_sample_key(self.index.keys[row]):
            make = self._make
            return make.as_cached(make.transform(make.decode(make.read(self.index.row(row)))))


def _partners(data: Settings, listing: Listing, split: str) -> dict[str, Partners]:
    """For each live stage that needs other samples, those that a loader would give it."""
    pipelines = {"train": data.training.values(), "eval": [data.pipeline]}
    if not (stages := [name for name in pipelines if any(one.stage(name).partners for one in pipelines[name])]):
        return {}
    index, rows = listing.index, np.asarray(listing.splits.rows.get("train", listing.splits[split]))
    rows = rows[~np.isin(rows, list(index.meta.unreadable))]
    if data.grid:
        index = index_of(index, rows[at_random(len(rows), _CUT_FOR_PARTNERS)].tolist())
        rows = np.arange(len(index))
    samples: Samples = _AsCached(index, data)
    trained = offline.unbuilt(samples, rows) if split == "train" and (offline := data.offline) else samples
    if data.grid:
        samples = Patches(samples, data.grid, data.pipeline.schema)
        trained, rows = samples.of_copies(trained), np.arange(len(samples.index))
    return {name: Partners(trained if name == "train" else samples, rows) for name in stages}


@dataclass(frozen=True)
class _Trace:
    """One sample at each stage. The source and cached images may be huge, so only their small pictures are kept."""

    start: Row
    #: The cells of the extra fields, in the source and as cached.
    extra: list[dict[str, Cell]]
    #: The one row that `train` and `eval` ran on. With patches, it is one patch.
    index: Index
    trained: list[Sample]
    evaluated: Sample

    def rows(self, schema: Schema) -> list[Row]:
        cells = list(self.start.cells)
        for sample in (*self.trained, self.evaluated):
            label = labels_text(sample, self.index.meta)
            cells.append(cell(sample, self.index.classes, "" if label == self.start.label else label))
        extra = self.extra + [extra_cells(sample, schema) for sample in (*self.trained, self.evaluated)]
        return [Row(self.start.key, self.start.label, cells), *extra_rows(extra)]


def _trace_readable(
    data: Settings, index: Index, rows: Array, count: int, trace_sample: Callable[[Index, Tried], _Trace]
) -> list[_Trace]:
    unreadable: dict[int, str] = {}
    readable = itertools.islice(try_samples(data.preprocessor(), index, rows, unreadable), count)
    traces = [trace_sample(index.take(np.array([tried.row])), tried) for tried in readable]
    skipped = list(unreadable.values())
    if not traces:
        raise UnreadableError(f"No sample that was tried can be read: {some(skipped, 3)}. Mend them.")
    if skipped:
        log.info("the preview leaves out %s: %s", counted(len(skipped), "unreadable sample"), some(skipped, 3))
    return traces


def _trace_sample(
    data: Settings,
    encoding: Encoding | None,
    partners: dict[str, Partners],
    seed: int,
    epochs: int,
    index: Index,
    tried: Tried,
) -> _Trace:
    """Runs the only sample of `index` through every stage."""
    no_steps = Stage((), "fixed", data.pipeline.schema)
    codec, key = data.cache.codec if data.cache.storage else Codec(), index.keys[0]
    plain = Preprocessor(data.source, no_steps, codec)
    with with_sample_key(key):
        # Decoded again, since a leading resize may have had it decoded at a reduced size.
        source = _run_stage(InMemorySamples(index, {0: first_frame(plain.decode(tried.raw))}), 0, no_steps)
        if "image" not in source:
            raise ConfigError(
                f"{data.source.place()} has no images to preview: its samples hold {some(list(source))}. To see one, "
                "print dm.dataset('train')[0]."
            )
        fixed = plain.as_cached(tried.sample)
        # The same scenes, so that their files are gone through once.
        samples: Samples = InMemorySamples(index, {0: fixed | scenes_of(source)})
    cached, row = _run_stage(samples, 0, no_steps), 0
    trained = offline.unbuilt(samples, np.arange(1)) if epochs and (offline := data.offline) else samples
    if data.grid:
        samples = Patches(samples, data.grid, data.pipeline.schema)
        trained = samples.of_copies(trained)
        row = len(samples.index) // 2
        if len(data.grid.size) > 1:
            (top, left), (height, width) = samples.index.columns["_window"][row].tolist()[-2:], data.grid.size[-2:]
            cached["_outline"] = left, top, left + width, top + height
    cells = [cell(source, index.classes), cell(cached, index.classes)]
    train, evaluate = [data.pipeline_in(epoch).stage("train") for epoch in range(epochs)], data.pipeline.stage("eval")
    return _Trace(
        Row(key, labels_text(source, index.meta), cells),
        [extra_cells(sample, no_steps.schema) for sample in (source, cached)],
        samples.index.take(np.array([row])),
        [
            _run_stage(trained, row, train[epoch], encoding, partners.get("train"), seed, epoch)
            for epoch in range(epochs)
        ],
        _run_stage(samples, row, evaluate, encoding, partners.get("eval"), seed),
    )


def _run_stage(
    samples: Samples,
    row: int,
    stage: Stage,
    encoding: Encoding | None = None,
    partners: Partners | None = None,
    seed: int = 0,
    epoch: int = 0,
) -> Sample:
    request = BatchRequest.once(np.array([row]), seed, epoch)
    collator = dataclasses.replace(Collator.of(samples, request.rows, stage, encoding), partners=partners)
    with stage.isolated():
        return next(collator.arrays(request))


def _run_batch_stage(data: Settings, traces: list[_Trace], seed: int, epoch: int) -> None:
    """Runs the `batch` stage with the preview's rows as one batch, so MixUp mixes each with the one above."""
    first = traces[0].index
    keys = Texts.of(trace.index.keys[0] for trace in traces)
    index = Index.of_columns({**first.columns, "key": keys, "_hash": hash_texts(keys)}, first.meta)
    samples = InMemorySamples(index, [trace.trained[epoch] for trace in traces])
    schema = dataclasses.replace(data.pipeline.schema, detection=index.box_labels is not None)
    collator = Collator(samples, Stage((), "batch", schema), schema, Output(schema=schema))
    stage = BatchStage(data.pipeline_in(epoch).batch_steps, len(index.classes), schema)
    prefetcher = DevicePrefetcher(collator.output, ImageFormat(None, False), stage, None, False)
    request = BatchRequest.once(np.arange(len(traces)), seed, epoch)
    batch = next(
        prefetcher([Collated(collator.batch(request, prefetcher.image_format, Allocator()), collator.seeds(request))])
    )
    batch = with_own_names(batch, schema.declared)
    views = batch["image"] if isinstance(batch["image"], list) else [batch["image"]]
    for position, trace in enumerate(traces):
        made = trace.trained[epoch] = {"image": [view[position].movedim(0, -1).numpy() for view in views]}
        for name in batch.keys() & {"label", *index.meta.label_fields.values(), *schema.spatial}:
            value = batch[name][position]
            made[name] = (value.movedim(0, -1) if schema.named.get(name, VALUE).has_channels else value).numpy()

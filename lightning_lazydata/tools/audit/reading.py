"""Decodes every sample once, and keeps what an audit needs: a hash, a thumbnail and the mask's classes."""

import contextlib
import math
from dataclasses import dataclass

import cv2
import numpy as np

from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.cache.build.progress import progress
from lightning_lazydata.cache.build.trial import estimate_build
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.frames import first_frame, is_stack
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import Array, Encoded, Sample, digest
from lightning_lazydata.fields.scene import blocks_of, scenes_of
from lightning_lazydata.index.columns import encode_text
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.sources.base import Source
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.system import CloudPickleMixin
from lightning_lazydata.tools.audit.near_duplicates import SIDE, THUMBNAIL, thumbnail

_INPUTS = ("image", "features", "text")
_OVERVIEW = 1024
_TASK_SECONDS, TASK_SAMPLES, TASKS_A_WORKER = 1.0, 4096, 4


@dataclass
class DecodedSummary:
    """What an audit keeps of each row. `inputs` is a hash of the model's input, without the label, mask or boxes."""

    inputs: Array
    #: None for data without images.
    thumbnails: Array | None
    #: The classes in each mask, as packed bits.
    mask_classes: Array
    unreadable: dict[int, str]

    @classmethod
    def empty(cls, index: Index, has_masks: bool) -> "DecodedSummary":
        width = math.ceil(len(index.classes) / 8) if has_masks else 0
        return cls(np.zeros(len(index), "V16"), None, np.zeros((len(index), width), np.uint8), {})

    def put_thumbnails(self, rows: Array | int, thumbnails: Array) -> None:
        if self.thumbnails is None:
            self.thumbnails = np.zeros(len(self.inputs), THUMBNAIL)
        self.thumbnails[rows] = thumbnails


@dataclass(frozen=True)
class _SampleDecoder(CloudPickleMixin):
    """The task that a worker runs: decodes some rows into a `DecodedSummary`."""

    preprocessor: Preprocessor
    has_masks: bool

    def run(self, index: Index) -> DecodedSummary:
        summary, classes = DecodedSummary.empty(index, self.has_masks), len(index.classes)
        schema = self.preprocessor.stage.schema
        extra = schema.images
        for position in range(len(index)):
            row = index.row(position)
            try:
                raw = self.preprocessor.read(row)
                inputs = _inputs({**row, **raw}, extra)
                if raw.keys() == {"image"} and isinstance(raw["image"], Encoded) and schema.axes == 2:
                    # Large JPEGs can then be decoded at an eighth of their size.
                    raw = {"image": raw["image"].decode(lambda height, width: (4 * SIDE, 4 * SIDE, cv2.INTER_AREA))}
                sample = first_frame(self.preprocessor.decode(raw))
                # A scene is known by its overview.
                small = {name: one.overview(_OVERVIEW) for name, one in scenes_of(sample).items() if name in inputs}
                summary.inputs[position], sample = digest(inputs | small), sample | small
                if self.has_masks and "mask" in sample:
                    found = np.concatenate([np.unique(block) for _, _, block in blocks_of(sample["mask"])])
                    summary.mask_classes[position] = np.packbits(np.isin(np.arange(classes), found))
            except UnreadableError as error:
                summary.unreadable[position] = str(error)
                continue
            if "image" in sample:
                images = [sample[name] for name in ("image", *extra) if name in sample]
                images = [stack[len(stack) // 2] for stack in images] if is_stack(sample) else images
                summary.put_thumbnails(position, thumbnail(*images))
        return summary


def _inputs(fields: Sample, extra_images: tuple[str, ...]) -> Sample:
    names = [name for name in (*_INPUTS, *extra_images) if name in fields]
    names = names or [name for name in fields if name not in ("key", "label") and not name.startswith("_")]
    return {n: np.frombuffer(encode_text(v), np.uint8) if isinstance(v := fields[n], str) else v for n in names}


def read_all(source: Source, index: Index, schema: Schema, executor: BuildExecutor) -> DecodedSummary:
    preprocessor = Preprocessor(source, Stage((), "fixed", schema), Codec(), keeps_pixels=False)
    rows = np.arange(len(index))
    estimate = estimate_build(preprocessor, index, rows)
    decoder = _SampleDecoder(
        preprocessor, "_mask" in index.columns or any("mask" in sample for sample in estimate.samples.values())
    )
    estimate.samples.clear()
    workers = executor.size(estimate.seconds * len(rows), (64 << 20) + 8 * estimate.decoded_bytes)
    size = min(len(rows) / (TASKS_A_WORKER * max(1, workers)), _TASK_SECONDS / estimate.seconds, TASK_SAMPLES)
    tasks = np.array_split(rows, math.ceil(len(rows) / max(1, size)))
    whole = DecodedSummary.empty(index, decoder.has_masks)
    with (
        contextlib.closing(executor.run(decoder.run, index, tasks, workers)) as done,
        progress("reading", len(rows)) as advance,
    ):
        for task, part in done:
            whole.inputs[task], whole.mask_classes[task] = part.inputs, part.mask_classes
            whole.unreadable |= {int(task[position]): reason for position, reason in part.unreadable.items()}
            if part.thumbnails is not None:
                whole.put_thumbnails(task, part.thumbnails)
            advance(len(task))
    return whole

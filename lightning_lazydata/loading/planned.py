"""The quickest way to a batch of images: every draw first, and then nothing but pixels.

A resize pushes the interpreter out of the CPU's cache, so Python that runs between resizes costs several times more.
"""

from collections.abc import Sequence

import numpy as np

from lightning_lazydata.cache.samples import CachedSamples, Samples
from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.loading.layout import ImageStack, Layout
from lightning_lazydata.pipeline import fast
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.sample import Array
from lightning_lazydata.storage.codecs import Jpeg, jpeg_shape


def planned_images(
    samples: Samples, stage: Stage, rows: Sequence[int], seeds: Sequence[int], layout: Layout, memory: Memory
) -> Array | None:
    """None unless the samples are images alone, all steps have fast forms, and all images end in one shape."""
    if not (stage.is_quick and samples.lazy):
        return None
    assert isinstance(samples, CachedSamples)
    codec, is_jpeg = samples.codec, type(samples.codec) is Jpeg
    decoding: list[fast.Move] = [lambda stored, out: codec.decode(stored)] if is_jpeg else []
    steps = [(step.transform.should_apply, plan) for step in stage.steps if (plan := fast.planner(step.transform))]
    work, shapes, reseed = [], set(), stage.draws.python.seed
    for row, seed in zip(rows, seeds, strict=True):
        record = samples.record(row)
        if len(record) > 1 or not (codec.field in record if is_jpeg else fast.suits(record)):
            return None
        stored, moves = record[codec.field], decoding.copy()
        reseed(seed)
        try:
            shape = jpeg_shape(stored) if is_jpeg else stored.shape
            for fires, plan in steps:
                if fires():
                    move, shape = plan(shape)
                    moves.append(move)
        except Exception:
            # The way that goes sample by sample meets the same error, and names the step and the sample.
            return None
        work.append((stored, moves))
        shapes.add(shape)
    if len(shapes) > 1:
        return None
    stack = ImageStack(layout, memory, len(rows), np.empty(shapes.pop(), np.uint8))
    stack.fill(work)
    return stack.array

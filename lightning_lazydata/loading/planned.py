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


def planned_images(
    samples: Samples, stage: Stage, rows: Sequence[int], seeds: Sequence[int], layout: Layout, memory: Memory
) -> Array | None:
    """None unless the samples are mapped images alone, all steps have fast forms, and all end in one shape."""
    # Views of an export's shards would keep them on the disk past its cache's bound.
    if not (isinstance(samples, CachedSamples) and samples.maps_images and stage.is_quick):
        return None
    steps = [(step.transform.should_apply, plan) for step in stage.steps if (plan := fast.planner(step.transform))]
    work, shapes, reseed = [], set(), stage.draws.python.seed
    for row, seed in zip(rows, seeds, strict=True):
        sample = samples.read(row)
        if len(sample) > 1 or not fast.suits(sample):
            return None
        shape, moves = sample["image"].shape, []
        reseed(seed)
        for fires, plan in steps:
            if fires():
                try:
                    move, shape = plan(shape)
                except Exception:
                    # The way that goes sample by sample meets the same error, and names the step and the sample.
                    return None
                moves.append(move)
        work.append((sample["image"], moves))
        shapes.add(shape)
    if len(shapes) > 1:
        return None
    stack = ImageStack(layout, memory, len(rows), np.empty(shapes.pop(), np.uint8))
    stack.fill(work)
    return stack.array

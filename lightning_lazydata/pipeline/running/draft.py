"""`Draft`: a sample on its way through a stage, with the ops that have been drawn for it and not yet carried out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lazydata.fields.frames import Frames
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.fields.sample import LazyImage, Sample, scale_of
from lightning_lazydata.kernels.store import with_dense_rows
from lightning_lazydata.libraries.rules import Form
from lightning_lazydata.ops.annotations import StepEnd
from lightning_lazydata.ops.apply import Op, apply
from lightning_lazydata.ops.geometry import Size
from lightning_lazydata.ops.simplify import PixelOp

_DTYPES = frozenset(map(np.dtype, ("uint8", "uint16", "int16", "float32")))


def form_of(sample: Sample, schema: Schema) -> Form | None:
    """What rules need to know of the sample. None if only libraries can take it, to convert it or to refuse it."""
    image: Any = sample.get("image")
    if type(image) not in (np.ndarray, LazyImage, Frames) or image.dtype not in _DTYPES:
        return None
    if (axes := len(image.shape) - 1) not in (2, schema.axes):
        return None
    if schema.spatial.isdisjoint(sample):
        return Form(image.dtype, image.shape[-1], axes=axes)
    fields: set[str] = {name for name in ("boxes", "keypoints") if name in sample}
    for name, motion in schema.motions(sample).items():
        array = sample[name]
        shape = np.shape(array)[motion.leading_axes :] if name != "image" else image.shape
        if motion.painted:
            if name != "image" and not (schema.aligned and (shape, array.dtype) == (image.shape, image.dtype)):
                return None
            continue
        if type(array) is not np.ndarray or array.dtype == np.bool_ or len(shape) > axes + 1:
            return None
        fields.add("map" if motion.interpolated else "mask")
        if shape[:axes] != image.shape[:axes]:
            if not (axes == 2 and motion.scalable and scale_of(array, image.shape)):
                return None
            fields.add("scaled")
    return Form(image.dtype, image.shape[-1], frozenset(fields), axes=axes)


class Draft:
    """Collects the ops of step after step, and touches the pixels only when a library or the stage's end needs them."""

    def __init__(self, sample: Sample, schema: Schema, log: list[Op] | None = None) -> None:
        self._schema = schema
        #: If it is a list, every op that is drawn or recorded is added to it.
        self.log = log
        #: While ops are carried out, the steps that drew them. An error names those.
        self.running: Sequence[str] = ()
        self.restart({**sample, "image": np.asarray(image)} if type(image := sample.get("image")) is Frames else sample)

    def restart(self, sample: Sample) -> None:
        """Goes on from this sample, with no op pending."""
        self.sample, self.form = sample, form_of(sample, self._schema)
        #: The image's size after the pending ops, if the sample has a form.
        self.size: Size = sample["image"].shape[:-1] if self.form else ()
        self._ops: list[Op] = []
        self._steps: list[str] = []

    def add(self, step: str, ops: Sequence[PixelOp], end: StepEnd | None) -> None:
        """Adds what a step drew. `end` says how it treats boxes and keypoints, unless it leaves them alone."""
        if ops:
            for op in ops:
                self.size = op.size_after(self.size)
            self._ops += ops
            self._steps.append(step)
            if self.log is not None:
                self.log += ops
        if end and self.form and self.form.has_coordinates:
            self._ops.append(end)

    def result(self, any_strides: bool = False) -> Sample:
        """The sample after the pending ops. With `any_strides`, its image and mask may be flipped or turned views."""
        sample = self.sample
        if not self._ops:
            # In a new dict, since the caller may keep the given one for a whole batch.
            image = sample.get("image")
            return {**sample, "image": image.decode(image.stored)} if type(image) is LazyImage else sample
        self.running = self._steps
        made = apply(self._ops, sample, self._schema)
        self.running = ()
        for name in self._schema.motions(made):
            is_turned_mask = any_strides and name == "mask" and made[name].size == sample[name].size
            if name != "image" and made[name] is not sample[name] and not is_turned_mask:
                # A view of a part would keep its whole array alive until the batch is done.
                made[name] = np.ascontiguousarray(with_dense_rows(made[name]))
        # A step that makes floats leaves their channels apart, which the next one wants.
        image = made["image"]
        if not (any_strides or (image.strides[-1] > image.itemsize and np.moveaxis(image, -1, 0).flags.c_contiguous)):
            made["image"] = with_dense_rows(image)
        return made

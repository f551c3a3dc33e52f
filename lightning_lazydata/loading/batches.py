"""Makes samples and batches, by kind of field, in the forms that models expect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_lazydata.cache.maker import naming
from lightning_lazydata.cache.samples import Samples
from lightning_lazydata.computed import Computed
from lightning_lazydata.errors import BatchError, StepError
from lightning_lazydata.index import Index, Ragged
from lightning_lazydata.loading.buffers import Memory
from lightning_lazydata.loading.layout import ImageStack, Layout, stacked_views
from lightning_lazydata.loading.padding import padded
from lightning_lazydata.loading.planned import planned_images
from lightning_lazydata.loading.schedule import Draw
from lightning_lazydata.pipeline.seeding import globals_kept, sample_seeds, seed_globals
from lightning_lazydata.pipeline.stage import Stage
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.sample import BOX_FIELDS, Array, Sample
from lightning_lazydata.system import Portable

# For each field of a box, the column of the index that has it.
_BOX_COLUMNS = {"labels": "_box_labels", "iscrowd": "_box_iscrowd"}


def unequal(field: str, keys: Sequence[str], forms: Sequence[object], stage: str) -> BatchError:
    return BatchError(
        f"Samples reach the batch with a different {field}: {keys[0]} has {forms[0]} and {keys[1]} has {forms[1]}. "
        f"Make them alike in data.pipeline.{stage}, as with a crop or a resize."
    )


@dataclass(frozen=True)
class BatchMaker(Portable):
    """All that a worker needs."""

    samples: Samples
    stage: Stage
    #: The index's columns that become fields.
    columns: tuple[str, ...]
    as_dict: bool
    collate_fn: Callable[[list[Any]], Any] | None
    #: Gives the `features` of some rows of the index, where they are fitted to the training split.
    encoding: Callable[[Index, Array], Array] | None = None
    #: What `input_ids` are padded with, unless the live stage makes them.
    pad_id: int = 0

    def _take(self, name: str, rows: Array) -> Array:
        index = self.samples.index
        return self.encoding(index, rows) if self.encoding and name == "features" else index.columns[name][rows]

    def sample(self, row: int, seed: int) -> Sample:
        """The sample after the live stage. Call it inside `stage.isolated()`."""
        return self._sample(row, seed, self.columns, None)

    def _sample(
        self, row: int, seed: int, columns: Sequence[str], out: Array | None, sample: Sample | None = None
    ) -> Sample:
        """`sample` is given if it has been read already."""
        index = self.samples.index
        if sample is None:
            sample = self.samples.read(row, seed if self.stage.name == "train" else None)
        for name in columns:
            fitted = self.encoding and name == "features"
            sample[name] = self._take(name, np.array([row]))[0] if fitted else index.columns[name][row]
        if (ids := sample.pop("box_ids", None)) is not None:
            sample |= {
                f: index.columns[column][row][ids] for f, column in _BOX_COLUMNS.items() if column in index.columns
            }
        try:
            return self.stage(sample, seed, out)
        except StepError:
            with naming(index.keys[row]):
                raise

    def seeds(self, draw: Draw) -> list[int]:
        return sample_seeds(self.samples.index.hashes[draw.rows], draw.seed, draw.epoch, draw.repeats)

    def items(self, draw: Draw, layout: Layout) -> list[Sample]:
        """Each sample by itself, as tensors."""
        with self.stage.isolated():
            return [
                {
                    **{name: _tensors(name, value, layout, Memory()) for name, value in self.sample(row, seed).items()},
                    "index": row,
                }
                for row, seed in zip(draw.rows.tolist(), self.seeds(draw), strict=True)
            ]

    def batch(self, draw: Draw, layout: Layout, memory: Memory) -> Any:
        """The batch's fields, for `present`; or whatever the user's `collate_fn` makes."""
        self.samples.expect(draw.rows)
        if self.collate_fn is not None:
            items = [self.present(item) for item in self.items(draw, layout)]
            with globals_kept():
                seed_globals(self.seeds(draw)[0] ^ 1)
                return self.collate_fn(items)
        read = self.samples.read_many(draw.rows)
        fields = self._one_by_one(draw, layout, memory) if read is None else self._together(read, draw, layout, memory)
        return {**fields, "index": torch.tensor(draw.rows, dtype=torch.int64)} if self.as_dict else fields

    def _together(self, read: dict[str, list[Any]], draw: Draw, layout: Layout, memory: Memory) -> Sample:
        """From fields that were read for the whole batch. Without live steps, nothing is done sample by sample."""
        columns = self.samples.index.columns
        whole = {name: self._take(name, draw.rows) for name in self.columns if _is_array(columns[name])}
        by_row = [name for name in self.columns if name not in whole]
        if not (self.stage.steps or by_row) and all(type(values[0]) is str for values in read.values()):
            return read | {name: _tensors(name, values, layout, memory) for name, values in whole.items()}
        rows = draw.rows.tolist()
        given: Sample = {**read, **whole}
        with self.stage.isolated():
            samples = [
                self._sample(row, seed, by_row, None, {name: values[at] for name, values in given.items()})
                for at, (row, seed) in enumerate(zip(rows, self.seeds(draw), strict=True))
            ]
        fields = self._fields(samples, rows, layout, memory)
        if "image" in samples[0]:
            stacks: list[ImageStack] = []
            for position, sample in enumerate(samples):
                self._stack(sample, stacks, position, rows, layout, memory)
            fields = {"image": stacked_views(stacks, samples[0]["image"]), **fields}
        return fields

    def _fields(self, samples: list[Sample], rows: list[int], layout: Layout, memory: Memory) -> Sample:
        """All but the image."""
        fields: Sample = {}
        if "input_ids" in samples[0]:
            fields |= padded(samples, pad_id_of(self.stage.steps) or self.pad_id, memory)
        names = [name for name in samples[0] if name != "image" and name not in fields]
        return fields | {name: self._column(name, samples, rows, layout, memory) for name in names}

    def _one_by_one(self, draw: Draw, layout: Layout, memory: Memory) -> Sample:
        rows, samples, listed = draw.rows.tolist(), [], self.listed
        stacks: list[ImageStack] = []
        # Columns of numbers that no step looks at go from the index to the batch in one move.
        columns = self.samples.index.columns
        whole = [] if listed or self.stage.sees_every_field else [c for c in self.columns if _is_array(columns[c])]
        by_row = [name for name in self.columns if name not in whole]
        seeds = self.seeds(draw)
        gathered = {name: _tensors(name, self._take(name, draw.rows), layout, memory) for name in whole}
        if not by_row and (images := planned_images(self.samples, self.stage, rows, seeds, layout, memory)) is not None:
            return {"image": torch.from_numpy(images), **gathered}
        with self.stage.isolated():
            for position, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
                sample = self._sample(row, seed, by_row, stacks[0].offer(position) if stacks else None)
                if listed and "image" in sample:
                    sample["image"] = _tensors("image", sample["image"], layout, memory)
                elif "image" in sample and not (len(stacks) == 1 and stacks[0].takes(position, sample)):
                    self._stack(sample, stacks, position, rows, layout, memory)
                samples.append(sample)
        fields = self._fields(samples, rows, layout, memory) | gathered
        if stacks:
            fields = {"image": stacked_views(stacks, samples[0]["image"]), **fields}
        elif "image" in samples[0]:
            fields = {"image": [sample["image"] for sample in samples], **fields}
        return fields

    @property
    def listed(self) -> bool:
        """Detection models take a list of images, which may differ in size."""
        return "_box_labels" in self.samples.index.columns

    def _stack(
        self, sample: Sample, stacks: list[ImageStack], position: int, rows: list[int], layout: Layout, memory: Memory
    ) -> None:
        """Moves the sample's image, or its views, into the batch, and leaves in its place whether it had views."""
        has_views = type(sample["image"]) is list
        views = sample["image"] if has_views else [sample["image"]]
        sample["image"] = has_views
        if not stacks:
            stacks += [ImageStack(layout, memory, len(rows), view) for view in views]
        if len(views) != len(stacks):
            raise self._unequal("number of views", rows, position, len(stacks), len(views))
        for stack, view in zip(stacks, views, strict=True):
            if (view.shape, view.dtype) != stack.form:
                raise self._unequal(
                    "image size", rows, position, describe_image(*stack.form), describe_image(view.shape, view.dtype)
                )
            stack.put(position, view)

    def _unequal(self, what: str, rows: list[int], position: int, *forms: object) -> BatchError:
        return unequal(what, [self.samples.index.keys[rows[at]] for at in (0, position)], forms, self.stage.name)

    def _column(self, name: str, samples: list[Sample], rows: list[int], layout: Layout, memory: Memory) -> Any:
        try:
            values = [sample[name] for sample in samples]
        except KeyError:
            position = next(at for at, sample in enumerate(samples) if name not in sample)
            raise self._unequal("set of fields", rows, position, repr(name), "none such") from None
        if isinstance(values[0], np.number | np.bool_ | int | float):
            return torch.from_numpy(np.array(values, np.float32 if type(values[0]) is float else None))
        ragged = name == "boxes" or (name in BOX_FIELDS and "boxes" in samples[0])
        if ragged or self.listed or isinstance(self.samples.index.columns.get(name), Ragged):
            return [_tensors(name, value, layout, memory) for value in values]
        if not isinstance(values[0], np.ndarray | torch.Tensor):
            return values
        first = np.asarray(values[0])
        stacked = memory.empty((len(values), *first.shape), _dtype(name, first))
        for position, value in enumerate(values):
            if value.shape != first.shape:
                raise self._unequal(f"shape of {name}", rows, position, first.shape, tuple(value.shape))
            stacked[position] = value
        return torch.from_numpy(stacked)

    def present(self, fields: Sample) -> Any:
        """A batch's or an item's fields, as the model takes them."""
        if "input_ids" in fields:
            # As Hugging Face models take them: `model(**batch)`.
            extras = () if self.as_dict else {"index", *self.columns} - {"label", "features", "input_ids"}
            names = {} if "labels" in fields else {"label": "labels"}
            return {names.get(name, name): value for name, value in fields.items() if name not in extras}
        given = fields.get("image", fields.get("features"))
        if "text" in fields and "image" not in fields:
            given = None
        elif "image" in fields and "features" in fields and "boxes" not in fields:
            given = fields["image"], fields["features"]
        if self.as_dict or given is None:
            return fields
        if "boxes" in fields:
            target = {name: fields[name] for name in ("boxes", *BOX_FIELDS) if name in fields}
            if isinstance(fields["boxes"], list):
                return given, [dict(zip(target, values, strict=True)) for values in zip(*target.values(), strict=True)]
            return given, target
        target_name = next((name for name in ("mask", "label") if name in fields), None)
        return (given, fields[target_name]) if target_name else given


def describe_image(shape: tuple[int, ...], dtype: Any) -> str:
    return f"{'x'.join(map(str, shape))} {dtype}"


def _is_array(column: Any) -> bool:
    return isinstance(column, np.ndarray | Computed) and column.dtype.kind in "biuf"


def _dtype(name: str, array: Array) -> Any:
    return (
        np.int64
        if name in ("mask", "labels", "input_ids", "attention_mask") and array.dtype.kind in "biu"
        else array.dtype.newbyteorder("=")
    )


def _tensors(name: str, value: Any, layout: Layout, memory: Memory) -> Any:
    """One sample's field as the caller's own tensor. Class ids become ints, and text stays as it is."""
    if name == "image":
        return (
            [layout.tensor(memory, view) for view in value] if isinstance(value, list) else layout.tensor(memory, value)
        )
    if isinstance(value, np.integer):
        return int(value)
    if not isinstance(value, np.ndarray | np.number | np.bool_):
        return value
    own = memory.empty(value.shape, _dtype(name, np.asarray(value)))
    own[...] = value
    return torch.from_numpy(own)

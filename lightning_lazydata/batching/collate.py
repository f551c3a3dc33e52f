"""The collator, which makes every batch: it fetches the samples, runs `train` or `eval` on them, and collates."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator, ReusingAllocator, reuse_large_blocks
from lightning_lazydata.batching.columns import Columns, collate_columns, image_collector
from lightning_lazydata.batching.compiled import CompiledBatch, CompiledClips
from lightning_lazydata.batching.device.decoding import DeviceBatch, Undecoded, check_decodable
from lightning_lazydata.batching.images import ImageFormat
from lightning_lazydata.batching.output import Output
from lightning_lazydata.batching.route import Route, planner_for
from lightning_lazydata.cache.preprocess import with_sample_key
from lightning_lazydata.errors import BatchError, ConfigError, StepError, UnreadableError, some
from lightning_lazydata.fields.frames import is_stack
from lightning_lazydata.fields.kinds import VALUE, Mismatch, Schema, check_axes, columns_of
from lightning_lazydata.fields.sample import Array, PartnerList, Sample
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import LazyColumn, blocks
from lightning_lazydata.libraries.rules import Unsupported
from lightning_lazydata.pipeline.checks.alignment import check_alignment
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.samples.originals import OriginalSizes, image_ids, images_of
from lightning_lazydata.samples.partners import Partners, label_boxes
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.seeds import globals_kept, sample_seeds, seed_globals
from lightning_lazydata.system import CloudPickleMixin

#: Gives the `features` of some rows of an index, encoded as they were fitted on the training split.
Encode = Callable[[Index, Array], Array]


@dataclass(frozen=True)
class Collator(CloudPickleMixin):
    """Makes batches and single items from rows of an index. It is all that a worker needs."""

    samples: Samples
    stage: Stage
    schema: Schema
    output: Output
    encode: Encode | None = None
    #: What a batch's `index` holds for each row, if not the row itself.
    numbers: Array | None = None
    #: Where steps that need other samples get them.
    partners: Partners | None = None
    #: For detection, a row for each whole image that starts with its height and width in the source.
    original_sizes: OriginalSizes | Array | None = None
    #: Whether images that differ in size make a list and not an error, as for a detector's photos with no boxes.
    may_list: bool = False
    #: Where its items are allocated, and its batches if they are made in this process.
    allocator: Allocator = field(default_factory=ReusingAllocator, repr=False)
    # Empty until the first sample has been checked. It is a list since the class is frozen.
    _checked: list[bool] = field(default_factory=list, repr=False)

    @classmethod
    def of(
        cls,
        samples: Samples,
        rows: Array,
        stage: Stage,
        encode: Encode | None = None,
        as_dict: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Self:
        """The collator for these rows, which are also the partners. If none has a label, batches have no `label`."""
        index = samples.index
        names = [name for name in index.columns if name != "key" and not name.startswith("_")]
        labels = {"label", *index.meta.label_fields.values()}.intersection(names)
        if labels and not any(index.labelled(rows[block]).any() for block in blocks(len(rows))):
            names = [name for name in names if name not in labels]
        schema = dataclasses.replace(
            stage.schema,
            detection=index.box_labels is not None,
            ragged=frozenset(name for name in names if isinstance(index.columns[name], Ragged)),
            pad_id=pad_id_of(stage.steps) or index.meta.pad_id,
        )
        for_steps = stage.metadata_fields
        output = Output(
            as_dict, collate_fn, tuple(names), for_steps, schema, index.meta.image_name, index.meta.label_fields
        )
        return cls(samples, stage, schema, output, encode, partners=Partners(samples, rows) if stage.partners else None)

    def seeds(self, request: BatchRequest) -> list[int]:
        return sample_seeds(self.samples.index.hashes[request.rows], request.seed, request.epoch, request.repeats)

    def rows_to_read(self, request: BatchRequest) -> Array:
        """The request's rows, or with offline copies those of the copies whose turn it is."""
        return self.samples.copy_rows(request.rows, request.repeats.astype(np.int64) + request.epoch)

    def batch(self, request: BatchRequest, image_format: ImageFormat, allocator: Allocator) -> Any:
        """A batch as a dict of fields, which `output` has yet to format; or whatever the `collate_fn` makes."""
        self.samples.expect(self.rows_to_read(request))
        if self.output.collate_fn is not None:
            items = [self.output.format(item) for item in self.items(request, image_format, is_batch=True)]
            with globals_kept():
                seed_globals(self.seeds(request)[0] ^ 1)
                return self.output.collate_fn(items)
        try:
            fields = self._collate(request, image_format, allocator)
        except Mismatch as mismatch:
            if self.may_list and not self.schema.detection:
                listing = dataclasses.replace(self, schema=dataclasses.replace(self.schema, detection=True))
                return listing.batch(request, image_format, allocator)
            first, other = (self.samples.index.keys[request.rows[at]] for at in (0, mismatch.position))
            raise BatchError(
                f"Samples reach the batch with a different {mismatch.what}: {first} has {mismatch.first} and {other} "
                f"has {mismatch.other}. {self._remedy(mismatch)}"
            ) from None
        if self.output.as_dict or "boxes" in fields:
            fields["index"] = torch.tensor(self._numbers(request.rows), dtype=torch.int64)
        return fields | self._image_id_and_size(request.rows, fields)

    def _image_id_and_size(self, rows: Array, fields: Sample) -> Sample:
        """For detection, the `image_id` and `original_size` of these rows, unless the fields have their own."""
        has_target = "boxes" in fields and "input_ids" not in fields
        if self.original_sizes is None or not (self.output.as_dict or has_target):
            return {}
        index, added = self.samples.index, {}
        own = fields.get("image_id")
        # A target has only tensors, so there the image's number stands in for an id that is text.
        is_text = isinstance(own[0] if isinstance(own, list) else own, str)
        if own is None or (not self.output.as_dict and (is_text or "image_id" in index.columns)):
            numbered = is_text or self.numbers is not None
            added["image_id"] = self._numbers(images_of(index, rows)) if numbered else image_ids(index, rows)
        if "original_size" not in fields:
            added["original_size"] = self.original_sizes[images_of(index, rows)][:, :2]
        return {name: torch.from_numpy(np.array(values, np.int64)) for name, values in added.items()}

    def _areas(self, row: int, box_ids: Array) -> Sample:
        """The areas of a sample's objects in its source's pixels, by which mAP is divided. Partners would lack them."""
        index = self.samples.index
        if "_box_area" not in index.columns or self.original_sizes is None or self.partners:
            return {}
        height, width = self.original_sizes[images_of(index, np.array([row]))][0, :2].tolist()
        return {"box_area": (index.columns["_box_area"][row][box_ids] * height * width).astype(np.float32)}

    def _remedy(self, mismatch: Mismatch) -> str:
        # An image is described as `24x32x3 uint8`.
        first, other = (str(form).partition(" ")[0].split("x") for form in (mismatch.first, mismatch.other))
        if mismatch.what.endswith(" size") and first[:-1] == other[:-1] and first[-1] != other[-1]:
            option = "target_color" if mismatch.what == "target size" else "color"
            return f"Their channel counts differ: set data.source.{option} to rgb or gray."
        alone = "Set data.eval_batch_size=1, or make" if self.stage.name == "eval" else "Make"
        return f"{alone} them alike in data.pipeline.{self.stage.name}, as with a crop or a resize."

    def items(self, request: BatchRequest, image_format: ImageFormat, is_batch: bool = False) -> list[Sample]:
        """The samples one by one, as dicts of tensors. With `is_batch`, even a single one takes a batch's route."""
        reuse_large_blocks()
        rows, seeds, allocator, items = request.rows, self.seeds(request), self.allocator, []
        # Planning a batch costs more than running one item of a dataset through the stage.
        is_batch = is_batch or len(rows) > 1
        read = self.samples.read_many(rows) if is_batch else None
        samples: Iterable[Sample] = self._fetched(request, seeds, read, self._index_columns(rows))
        can_hold, made = is_batch and (self.samples.lazy or read is not None), Sample()
        if can_hold and (compiled := self._compiled(samples := list(samples), seeds, on_device=False, stacked=False)):
            made = compiled.execute(image_format, allocator)
            columns = compiled.columns | made
            samples = ({name: values[at] for name, values in columns.items()} for at in range(len(rows)))
        else:
            samples = self._staged(rows, seeds, samples, any_strides=True)
        with self.stage.isolated():
            for sample, row in zip(samples, rows[:, None], strict=True):
                item = dict(sample)
                for name in sample.keys() - made.keys():
                    kind = self.schema.named.get(name, VALUE)
                    own = image_format.for_kind(kind)
                    item[name] = own.tensor(allocator, item[name]) if own else kind.item(item[name], allocator.empty)
                item |= {name: values[0] for name, values in self._image_id_and_size(row, item).items()}
                items.append({**item, "index": int(self._numbers(row)[0])})
        return items

    def inputs(self, request: BatchRequest) -> Iterator[Sample]:
        """The samples one by one, as the live stage gets them."""
        return self._fetched(request, self.seeds(request), None, self._index_columns(request.rows))

    def arrays(self, request: BatchRequest) -> Iterator[Sample]:
        """The samples one by one, as the live stage leaves them. Iterate inside `stage.isolated()`."""
        return self._staged(request.rows, self.seeds(request), self.inputs(request))

    def _collate(self, request: BatchRequest, image_format: ImageFormat, allocator: Allocator) -> Sample:
        from_index, read = self._index_columns(request.rows), self.samples.read_many(request.rows)
        if read is not None and not self.stage.steps and "image" not in read:
            # With no step to run and no image to write, nothing needs the samples one by one.
            return collate_columns(read | from_index, {}, self.schema, image_format, allocator)
        # Numbers that no step looks at go from the index to the batch as whole arrays.
        sees_all = self.stage.sees_every_field or self.schema.detection
        seen = {
            name: values
            for name, values in from_index.items()
            if sees_all or type(values) is list or name in self.schema.spatial
        }
        unseen = {name: values for name, values in from_index.items() if name not in seen}
        seeds = self.seeds(request)
        fetched: Iterable[Sample] = self._fetched(request, seeds, read, seen)
        on_device = isinstance(image_format, Undecoded)
        can_hold, stacked = self.samples.lazy or read is not None or on_device, not self.schema.detection
        if can_hold and (compiled := self._compiled(fetched := list(fetched), seeds, on_device, stacked)):
            made = compiled.execute(image_format, allocator)
            return collate_columns(compiled.columns | unseen, made, self.schema, image_format, allocator)
        images = image_collector("image", self.schema, image_format, allocator, len(request.rows))
        samples: list[Sample] = []
        with self.stage.isolated():
            for sample in self._staged(request.rows, seeds, fetched, any_strides=True):
                if "image" in sample:
                    images.append(sample.pop("image"))
                samples.append(sample)
        if len(images) not in (0, len(samples)):
            raise BatchError(f"data.pipeline.{self.stage.name} leaves only some samples an image. Leave each one.")
        made = {"image": images.result()} if images else {}
        return collate_columns(columns_of(samples) | unseen, made, self.schema, image_format, allocator)

    def route(self, rows: Array) -> Route:
        """How the batches of these rows are made, as far as the first of them tells."""
        if self.samples.lazy:
            return Route.of(self.stage, next(self.samples.fetch(rows[:1], [None])))
        read = self.samples.read_many(rows[:1])
        return Route.of(self.stage, {name: read[name][0] for name in read} if read else None, read is not None)

    def _compiled(
        self, samples: list[Sample], seeds: list[int], on_device: bool, stacked: bool
    ) -> CompiledBatch | None:
        """The batch planned whole, or None. A sample's fault is left for the stage to name."""
        kind, planner_of = (DeviceBatch, check_decodable) if on_device else (CompiledBatch, planner_for)
        kind = CompiledClips if is_stack(samples[0]) else kind
        try:
            planner = planner_of(self.stage, samples[0])
            return kind(planner, self.schema, columns_of(samples), seeds, stacked)
        except (Unsupported, Mismatch, UnreadableError):
            return None

    def _index_columns(self, rows: Array) -> Columns:
        """The fields that the index holds: an array for a column of numbers, and a list for any other."""
        index, columns = self.samples.index, Columns()
        for name in self.output.index_fields:
            column = index.columns[name]
            if self.encode and name == "features":
                columns[name] = self.encode(index, rows)
            elif isinstance(column, np.ndarray | LazyColumn) and column.dtype.kind in "biuf":
                columns[name] = np.asarray(column[rows])
            else:
                columns[name] = [column[row] for row in rows.tolist()]
        return columns

    def _fetched(
        self, request: BatchRequest, seeds: list[int], read: Columns | None, extra: Columns
    ) -> Iterator[Sample]:
        """Fetches each sample, unless the batch was `read` at once, and adds the `extra` fields."""
        given = (*(read or {}).items(), *extra.items())
        samples: Iterable[Sample] = ({} for _ in seeds)
        trains = self.stage.name == "train"
        if read is None:
            samples = self.samples.fetch(self.rows_to_read(request), seeds if trains else [None] * len(seeds))
        for at, (row, sample) in enumerate(zip(request.rows.tolist(), samples, strict=True)):
            for name, values in given:
                sample[name] = values[at]
            if "box_ids" in sample:
                sample |= {} if trains else self._areas(row, sample["box_ids"])
                label_boxes(sample, self.samples.index, row, trains)
            if not self._checked:
                self._check({name: self.samples.index.columns[name][row] for name in self.output.index_fields} | sample)
                self._checked.append(True)
            yield self.partners.drawn(self.stage.partners, seeds[at], trains) | sample if self.partners else sample

    def _check(self, sample: Sample) -> None:
        """Checks the first sample's fields against their kinds."""
        check_alignment(self.stage.steps, self.stage.name, sample, self.schema)
        # Other splits may have no targets, and a function may add a field.
        if self.stage.name == "train" and not any(step.takes == "sample" for step in self.stage.steps):
            names = list(self.output.named(sample))
            if absent := sorted(self.schema.required - {*names, *sample}):
                raise ConfigError(f"data.kinds has {absent[0]!r}, but the samples' fields are {some(names, 10)}.")

    def _staged(
        self, rows: Array, seeds: list[int], samples: Iterable[Sample], any_strides: bool = False
    ) -> Iterator[Sample]:
        """The samples after the stage, one by one."""
        for row, seed, sample in zip(rows.tolist(), seeds, samples, strict=True):
            try:
                made = self.stage(sample, seed, any_strides)
                check_axes(made, self.schema.named, self.schema.axes)
                yield {name: v for name, v in made.items() if type(v) is not PartnerList} if self.partners else made
            except (StepError, UnreadableError):
                with with_sample_key(self.samples.index.keys[row]):
                    raise

    def _numbers(self, rows: Array) -> Array:
        return rows if self.numbers is None else self.numbers[rows]

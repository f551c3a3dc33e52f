"""Preprocessing, which takes a sample from the source to a record of the cache: read, decode, `fixed`, encode."""

import contextlib
import dataclasses
import errno
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lazydata.cache.opened_files import UNWATCHED, FileWatcher, Versions, content_version, stamp_version
from lightning_lazydata.errors import OutOfMemoryError, StepError, UnreadableError
from lightning_lazydata.fields.frames import StackWriter, Video, planes_of, stacked
from lightning_lazydata.fields.kinds import Schema, with_channel_axes, with_own_names
from lightning_lazydata.fields.sample import Array, Encoded, Sample, scale_of, with_channels, without_remainder
from lightning_lazydata.fields.scene import Scene, scenes_of
from lightning_lazydata.index.index import Index
from lightning_lazydata.ops.apply import Misfit
from lightning_lazydata.pipeline.checks import randomness
from lightning_lazydata.pipeline.running.stage import Stage
from lightning_lazydata.sources import inputs
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.containers.array_fields import as_instances
from lightning_lazydata.sources.decoding.volumes import affine_of
from lightning_lazydata.storage.base import Record
from lightning_lazydata.storage.codecs import Codec

#: The field in which the source of offline copies gives the seed for one. It is hashed with the rest: never reword it.
SEED = "offline seed"
#: The field of a record whose scenes were left in their files. It lists all the sample's fields. 1 is its format.
FIELDS = "lazydata_fields_1"


@contextlib.contextmanager
def with_sample_key(key: str) -> Iterator[None]:
    """Puts the sample's key before the message of a `StepError`, `UnreadableError` or `MemoryError` from the block."""
    try:
        yield
    except (StepError, UnreadableError) as error:
        raise type(error)(f"{key}: {error}") from error.__cause__
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{key}: out of memory{f' ({error})' if str(error) else ''}. Free some, or use fewer processes "
            "(data.executor, data.num_workers)."
        ) from error


def is_fault_of_content(error: BaseException | None) -> bool:
    """Whether the same bytes would fail again: no lack of memory and no failed system call lies behind the error."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)):
            return False
        error = error.__cause__ or error.__context__
    return True


def _native(value: Any) -> Any:
    """An array in the machine's byte order, the only one that torch takes. Any other value as it is."""
    is_swapped = isinstance(value, np.ndarray) and not value.dtype.isnative
    return value.astype(value.dtype.newbyteorder("=")) if is_swapped else value


def _as_declared(schema: Schema, name: str, window: Array) -> Array:
    return np.asarray(with_channel_axes({name: window}, schema)[name])


@dataclass(frozen=True)
class Preprocessor:
    """Preprocesses a source's samples. `stage` is the pipeline's `fixed` stage, or for copies `offline`."""

    source: Source
    stage: Stage
    codec: Codec
    #: False to make empty records, when the only aim is to find unreadable samples.
    keeps_pixels: bool = True
    #: A sync sets these where the source or the steps run the user's code. Methods add what they see to `opened`.
    source_watcher: FileWatcher = UNWATCHED
    step_watcher: FileWatcher = UNWATCHED
    #: Where the frames of a video are collected, if not in the system's temporary folder.
    folder: Path | None = None

    def watching(self, source_code: str, step_code: str, cache_dir: Path) -> Self:
        """A copy that watches which files the source and the steps open, each if a name for its code is given."""
        anchor = self.source.anchor
        # Data may be kept inside the cache's folder.
        ignored = () if anchor and anchor.is_relative_to(cache_dir) else (os.path.join(cache_dir, ""),)
        return dataclasses.replace(
            self,
            folder=cache_dir,
            source_watcher=FileWatcher(source_code, stamp_version, ignored),
            step_watcher=FileWatcher(step_code, content_version, ignored),
        )

    def read(self, row: Mapping[str, Any], opened: Versions | None = None) -> Sample:
        """The sample as the source gives it, with its files not yet decoded."""
        try:
            return self.source_watcher.run(self.source.read, row, opened)
        except UnreadableError:
            raise
        except OSError as error:
            raise UnreadableError(f"cannot be read ({error})") from error
        except StopIteration as error:
            # As from `next(folder.glob(...))`. Let through, it would end the loop that asked, with samples left out.
            raise UnreadableError("cannot be read (the source raised StopIteration)") from error

    def read_or_error(self, index: Index, row: int, opened: dict[int, Versions]) -> Sample | UnreadableError:
        """As `read`, but an error is returned. If the user's code opens files, `opened` gets them under the row."""
        files: Versions = {}
        try:
            sample = self.read(index.row(row), files)
        except UnreadableError as error:
            return error
        if files:
            opened[row] = files
        return sample

    def hash_inputs(self, row: Mapping[str, Any], raw: Sample | None, depth: int = inputs.PIECES) -> list[int]:
        """`inputs.hash_sample`, or zeros if a file cannot be read. Data that is read in place is hashed elsewhere."""
        with contextlib.suppress(UnreadableError, OSError):
            if not self.source.in_place:
                return inputs.hash_sample(self.source, row, raw, self.stage.schema.images, depth)
        return [0] * len(inputs.DEPTHS)

    def decode(self, raw: Sample, opened: Versions | None = None) -> Sample:
        """Decodes the sample's files into arrays. A `Video` stays one, whose frames are decoded as they are read."""
        if not isinstance(video := raw.get("image"), Video):
            return self.step_watcher.run(functools.partial(self._decode, self.stage.schema.axes), raw, opened)

        def frames() -> Iterator[Sample]:
            return (self.step_watcher.run(functools.partial(self._decode, 2), one, opened) for one in video.frames())

        return {"image": Video(video.data, frames)}

    def _decode(self, axes: int, raw: Sample) -> Sample:
        # With a mask or boxes beside it, the image has to keep its size until the step that resizes them all.
        resize = self.stage.resize_plan if len(raw) == 1 else None
        sample = {name: value.decode(resize) if isinstance(value, Encoded) else value for name, value in raw.items()}
        sample = with_own_names({name: _native(value) for name, value in sample.items()}, self.stage.schema.declared)
        scenes = scenes_of(sample)
        for name in scenes.keys() & self.stage.schema.declared.keys():
            sample[name] = scenes[name].then(functools.partial(_as_declared, self.stage.schema, name))
        sample |= with_channel_axes(
            {name: sample[name] for name in sample if name not in scenes}, self.stage.schema, axes
        )
        if "image" in sample and "image" not in scenes:
            sample["image"] = with_channels(np.asarray(sample["image"]), axes)
        if "image" in sample and axes == 2:
            motions = self.stage.schema.motions(sample)
            scalable = (name for name, motion in motions.items() if motion.scalable and name not in scenes)
            sample |= {name: without_remainder(sample[name], sample["image"].shape) for name in scalable}
        if self.stage.schema.image_kind == "volume":
            sample["affine"] = affine_of(raw)
        if "mask" in sample and "image" in sample and sample["mask"].shape[:axes] != sample["image"].shape[:axes]:
            raise UnreadableError(
                f"its image is {sample['image'].shape[:axes]} but its mask is {sample['mask'].shape[:axes]}"
            )
        if "boxes" in sample and "masks" in sample and "image" in sample:
            sample["masks"] = as_instances(sample["masks"], len(sample["boxes"]), sample["image"].shape[:2])
        if "boxes" in sample:
            # Labels stay in the index, so that changing one redoes no pixels. A box's id is its place there.
            sample.setdefault("box_ids", np.arange(len(sample["boxes"])))
        return sample

    def transform(self, decoded: Sample, opened: Versions | None = None) -> Sample:
        """Runs the stage. `fixed` takes a clip a frame at a time, and the codec each as soon as it is made."""
        if not self._takes_frames:
            return self.step_watcher.run(self._transform, decoded, opened)
        made = (self.step_watcher.run(self._transform, frame, opened) for frame in self._frames(decoded))
        codec, folder = None if type(self.codec) is Codec else self.codec, self.folder or Path(tempfile.gettempdir())
        return stacked(made, self.stage.schema, lambda name: StackWriter(codec if name == "image" else None, folder))

    def _frames(self, decoded: Sample) -> Iterator[Sample]:
        video = decoded["image"]
        return video.frames() if isinstance(video, Video) else planes_of(decoded, self.stage.schema)

    @property
    def _takes_frames(self) -> bool:
        return self.stage.name == "fixed" and self.stage.schema.image_kind == "clip"

    def _transform(self, decoded: Sample) -> Sample:
        sample = dict(decoded)
        seed = int(sample.pop(SEED, 0))
        with self.stage.isolated():
            sample = self.stage(sample, seed)
        if self.keeps_pixels and isinstance(image := sample.get("image"), np.ndarray | Scene):
            for name in sample.keys() & set(self.stage.schema.followers):
                if self.stage.schema.named[name].has_channels and not scale_of(sample[name], image.shape):
                    raise UnreadableError(str(Misfit(name, sample[name], image.shape[:-1])))
        return sample

    def check_repeatable(self, decoded: Sample) -> None:
        """Raises if a step is random, or for offline copies if its result depends on more than the seed."""
        if SEED in (sample := dict(decoded)):
            seed = int(sample.pop(SEED))
            randomness.check_seeded(self.stage.steps, sample, seed, self.stage.schema)
        else:
            sample = next(self._frames(sample)) if self._takes_frames else sample
            randomness.check_by_running(self.stage.steps, sample, self.stage.schema)

    def encode(self, sample: Sample) -> Record:
        if scenes := scenes_of(sample):
            sample = {**{name: sample[name] for name in sample if name not in scenes}, FIELDS: " ".join(sample)}
        return self.codec.to_record(sample) if self.keeps_pixels else {}

    def record(self, raw: Sample, opened: Versions | None = None) -> Record:
        """Decodes, transforms and encodes what `read` returned."""
        return self.encode(self.transform(self.decode(raw, opened), opened))

    def as_cached(self, sample: Sample) -> Sample:
        """What the cache would give back for a sample that has been through the stage."""
        return with_scenes(self.codec.to_sample(self.encode(sample)), scenes_of(sample))


def with_scenes(stored: Sample, scenes: Mapping[str, Any]) -> Sample:
    """A cached sample with its scenes put back in their places."""
    fields = {**stored, **scenes}
    return {name: fields[name] for name in stored[FIELDS].split()} if scenes else stored

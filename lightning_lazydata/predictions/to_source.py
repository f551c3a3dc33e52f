"""Takes what a model predicted for an evaluated sample back to the coordinates of the source's image."""

import functools
import itertools
import operator
import weakref
from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import ConfigError, UnreadableError
from lightning_lazydata.fields.frames import first_frame, is_stack, planes_of
from lightning_lazydata.fields.sample import Array, Sample, mirror_keypoints
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.libraries.describe import RESIZES, resize_made_by
from lightning_lazydata.libraries.volume_steps import VOLUME_STEPS
from lightning_lazydata.ops.geometry import Crop, Size, orientation
from lightning_lazydata.ops.placement import Placement
from lightning_lazydata.ops.voxel_grid import Regrid
from lightning_lazydata.pipeline.running.trace import GeometryTracer, cannot_undo
from lightning_lazydata.samples.grids import Clip
from lightning_lazydata.samples.originals import UNKNOWN, OriginalSize, images_of, read_original_size, read_scan
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sources.decoding.formats import upright
from lightning_lazydata.sources.decoding.volumes import VolumeData
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.videos import frame_keys
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.storage.codecs import Codec

# Not on the module, which has to stay picklable.
_LAST: "weakref.WeakKeyDictionary[ModuleState, InverseTransform]" = weakref.WeakKeyDictionary()


class InverseTransform:
    """The inverse of each evaluated sample's geometric steps, for a module's data and pipeline as they are now."""

    def __init__(self, state: ModuleState) -> None:
        data = state.settings
        self._source, self._grid, self.seed = data.source, data.grid, state.epochs.seed
        self.pipeline, self._prepared = data.pipeline, state.prepared()
        self.index, self.whole = self._prepared.samples.index, self._prepared.whole.index
        fixed, live = data.pipeline.stage("fixed"), data.pipeline.stage("eval")
        self._fixed, self._eval = GeometryTracer(fixed), GeometryTracer(live)
        # With no steps, it never decodes at a reduced size.
        self._decoder = Preprocessor(self._source, fixed.with_steps(()), Codec())
        self._fetcher = Collator.of(
            self._prepared.samples, np.arange(len(self.index)), live.with_steps(()), state.feature_encoding()
        )
        #: What a mask has where the model saw nothing.
        self.fill = data.ignore_index or 0
        # The patches of an image come one after another.
        self.of_image = functools.lru_cache(2)(self._of_image)
        self._shape = functools.lru_cache(2)(self._shape_of)

    @classmethod
    def of(cls, state: ModuleState) -> "InverseTransform":
        """The module's own, which is made again when its pipeline or its samples have changed."""
        last = _LAST.get(state)
        if not (last and last.pipeline is state.settings.pipeline and last.index is state.prepared().samples.index):
            last = _LAST[state] = cls(state)
        last.seed = state.epochs.seed
        return last

    def _of_image(self, image: int) -> Placement:
        """The placement of a whole image, or of a video's frames, after `fixed`."""
        row = self.whole.row(image)
        if self.pipeline.schema.image_kind == "volume":
            return self._of_volume(image)
        if isinstance(self._source, Exported):
            return self._of_exported(self._source, image, read_original_size(self._source, row))
        try:
            original = read_original_size(self._source, row)
        except OSError as error:
            raise UnreadableError(f"its size is needed, and it cannot be read ({error})") from error
        if original == UNKNOWN:
            raise ConfigError(f"The samples of {self._source.place()} have no image to go back to.")
        return self._fixed(_upright(original), self._decoded(image) if self._fixed.needs_sample else None, 0)

    def _decoded(self, image: int) -> Sample:
        """A sample as `fixed` gets it. Of a clip, that is one frame."""
        raw, schema = self._decoder.read(self.whole.row(image)), self.pipeline.schema
        sample = first_frame(self._decoder.decode(raw))
        return next(planes_of(sample, schema)) if schema.image_kind == "clip" and is_stack(sample) else sample

    def _shape_of(self, image: int) -> Size:
        return tuple(self._prepared.whole.read(image)["image"].shape[:-1])

    def scan(self, image: int) -> VolumeData | None:
        """A volume's NIfTI file, if it has one."""
        return read_scan(self._source, self.whole.row(image))

    def _of_volume(self, image: int) -> Placement:
        scan = self.scan(image)
        if isinstance(self._source, Exported):
            return self._of_exported_volume(self._source, image, scan)
        sample = self._decoded(image) if scan is None or self._fixed.needs_sample else Sample()
        if scan is None:
            return self._fixed(Placement.of(sample["image"].shape[:3]), sample, 0)
        stored, turned = scan.grids()
        turn = Regrid.between(stored.affine, turned.affine, turned.size)
        assert turn
        return self._fixed(Placement.of(stored.size).then([turn]), sample or None, 0)

    def _of_exported_volume(self, source: Exported, image: int, scan: VolumeData | None) -> Placement:
        """The record's affine tells what `fixed` did, as long as its steps are known to keep it true."""
        steps = _exported_steps(source, tuple(VOLUME_STEPS.values()), "Resample and IntensityWindow")
        if scan is None:
            if any(name == "Resample" for name, _ in steps):
                raise ConfigError(f"{source.place()} does not hold the sizes of its volumes. Predict on the originals.")
            return Placement.of(self._shape(image))
        stored, affine = scan.grids()[0], self._prepared.whole.read(image)["affine"]
        regrid = Regrid.between(scan.in_millimetres(stored.affine), affine, self._shape(image))
        assert regrid
        return Placement.of(stored.size).then([regrid])

    def _of_exported(self, source: Exported, image: int, original: OriginalSize) -> Placement:
        name, options = [(None, {}), *_exported_steps(source, tuple(RESIZES), "a resize")][-1]
        if original == UNKNOWN:
            raise ConfigError(
                f"{source.place()} does not hold the original sizes of its images. Use a module with the originals, "
                "or if they have masks, maps, boxes or keypoints, export them again."
            )
        placement, size = _upright(original), self._shape(image)[-2:]
        return placement.then([resize_made_by(name, options, placement.size, size)])

    def placement(self, row: int, in_window: bool = False) -> Placement:
        """The placement of a sample after `eval`: in its source, or with `in_window` in the patch that was cut."""
        request = BatchRequest.once(np.array([row]), self.seed)
        with with_sample_key(self.index.keys[row]):
            if self.pipeline.schema.image_kind == "clip":
                placement = self.of_image(int(images_of(self.index, row))).stacked(len(self.frames(row)))
            elif self._grid and in_window:
                placement = Placement.of(self._grid.size)
            else:
                placement = self.of_image(int(images_of(self.index, row)))
                if self._grid:
                    placement = placement.then([Crop(self.index.columns["_window"][row], self._grid.size)])
            sample = next(self._fetcher.arrays(request)) if self._eval.needs_sample else None
            return self._eval(placement, sample, self._fetcher.seeds(request)[0])

    def frames(self, row: int) -> list[str | None]:
        """A key for each frame of a clip, such as `bear/00007`. None for one that an earlier clip has, or a repeat."""
        image = int(images_of(self.index, row))
        names = frame_keys(self.whole.row(image), (shape := self._shape(image))[0])
        if not isinstance(self._grid, Clip):
            return list(names)
        corner = self.index.columns["_window"][row]
        frames = zip(self._grid.frames(corner[0], shape[0]), *self._grid.repeats(corner, shape), strict=True)
        return [None if repeats else names[number] for number, repeats in frames]

    def __call__(self, index: Any, fields: Sample) -> Sample:
        """The fields of the sample with this `index`, each in the source's coordinates and of the type that it had."""
        try:
            row = range(len(self.index))[operator.index(index)]
        except (TypeError, IndexError):
            row = None
        if row is None or row != index:
            raise ConfigError(
                f"to_source cannot take the index {index!r}. Give one value of a batch's `index`, from 0 to "
                f"{len(self.index) - 1}."
            )
        placement = self.placement(row)
        return {name: _like(value, self.undone(placement, name, as_array(value))) for name, value in fields.items()}

    def undone(self, placement: Placement, name: str, values: Array) -> Array:
        """`boxes`, `keypoints`, `mask` or `masks`, taken back."""
        if name == "boxes":
            _check(name, values, values.shape[-1:] == (4,) or not values.size, "rows of x0, y0, x1, y1")
            return placement.boxes(values)
        if name == "keypoints":
            _check(name, values, values.ndim > 1 and values.shape[-1] in (2, 3), "rows of x, y and perhaps a third")
            pairs = self.pipeline.schema.flip_pairs
            return placement.keypoints(mirror_keypoints(values, pairs) if pairs and placement.mirrored else values)
        check_planes(placement, name, values)
        if name == "masks" or values.dtype.kind not in "iu":
            return placement.pixels(values, 0, as_ids=name == "masks" or values.dtype == bool)
        # An ignore_index of -100 does not fit into uint8.
        fits = np.iinfo(values.dtype).min <= self.fill <= np.iinfo(values.dtype).max
        return placement.pixels(values if fits else values.astype(np.int32), self.fill)


def _exported_steps(source: Exported, known: tuple[type, ...], what: str) -> list[tuple[str, dict[str, Any]]]:
    """The class name and the options of each step of an export's `fixed`. Raises for a class that is not `known`."""
    steps = []
    for step, options in source.manifest.fixed.items():
        if not (name := _names_by_hash(known).get(options.get("class", {}).get("hash"))):
            raise cannot_undo("fixed", step, f"an export does not hold its steps, and it is more than {what}")
        steps.append((name, options))
    return steps


@functools.cache
def _names_by_hash(classes: tuple[type, ...]) -> dict[str, str]:
    """An export holds the hash of each step's class. The step's own name is the user's choice."""
    return {hash_of(Fingerprinter()(kind)): kind.__name__ for kind in classes}


def _upright(original: OriginalSize) -> Placement:
    turn = orientation(lambda corners: upright(corners, original.orientation)) if original.orientation > 1 else []
    return Placement.of(original[:2]).then(turn)


def check_planes(placement: Placement, name: str, values: Array) -> None:
    size, sides = placement.size, values.shape[-len(placement.size) :]
    pairs = itertools.combinations(zip(sides, size, strict=False), 2)
    # A network's stride may round any side.
    fits = len(sides) == len(size) and all(sides) and all(abs(a * d - c * b) < b + d for (a, b), (c, d) in pairs)
    form = f"planes of {'x'.join(map(str, size))}, as evaluation gave the image, or of those proportions"
    _check(name, values, fits, form)


def _check(name: str, values: Array, fits: bool, form: str) -> None:
    if not fits or values.dtype.kind not in "biuf":
        raise ConfigError(f"The predicted {name} cannot be {values.dtype} of shape {values.shape}. Give {form}.")


def as_array(value: Any) -> Array:
    """A tensor on any device, or a list, as an array. Floats of 16 bits become float32."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype in (torch.float16, torch.bfloat16) else value).numpy(force=True)


def _like(given: Any, made: Array) -> Any:
    """A copy of `made` as a tensor on the device of `given`, if that is one. Coordinates are float32, or as given."""
    dtype = np.float32 if made.dtype == np.float64 and as_array(given).dtype != np.float64 else made.dtype
    made = np.array(made, dtype, order="C")
    return torch.from_numpy(made).to(given.device) if isinstance(given, torch.Tensor) else made

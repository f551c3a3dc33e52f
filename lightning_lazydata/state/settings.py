"""`Settings`: a DataModule's arguments, parsed and checked."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from lightning_lazydata.accept import Accepted
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.errors import ConfigError, LazyDataError
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.libraries.interface import traits_of
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.schedule import Schedule, in_force, training_pipelines
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.samples.copies import Offline
from lightning_lazydata.samples.grids import Grid
from lightning_lazydata.sampling.parse import SamplerChoice
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.sources.paired.masks import ignore_index_of
from lightning_lazydata.sources.scans import holds_scans
from lightning_lazydata.splits import SplitSpec
from lightning_lazydata.storage.codecs import Codec


@dataclass(frozen=True)
class Settings:
    """A DataModule's parsed arguments. Change the pipeline with `with_pipeline`, since the sources depend on it."""

    #: The source of the splits that have an index. None if every split is a stream.
    indexed: Source | None
    #: That source before it was told the kinds of its fields.
    given_source: Source | None
    #: The splits that are streams, by name.
    streams: Mapping[str, Stream]
    split: SplitSpec
    exclude: tuple[str, ...]
    pipeline: Pipeline
    schedule: Schedule
    #: The preset that `pipeline="auto"` stands for.
    preset: str
    #: What the arguments and the source say of the fields. A pipeline may add to it.
    schema: Schema
    #: Whether `flip_pairs` was left out, so that the source's apply.
    infers_flip_pairs: bool
    given_cache: Cache
    grid: Grid | None
    rescan: bool
    accept: Accepted
    options: LoaderOptions
    sampler: SamplerChoice
    seed: int | None
    batch_size: int
    eval_batch_size: int | None
    #: Where the relative paths that are opened late, such as those of split lists, may start.
    folders: tuple[str, ...]
    #: Gives the settings for NIfTI files that arrive later. None if the images' kind is known.
    as_scans: "Callable[[Settings, Pipeline | None], Settings] | None"
    #: The pipeline that training uses from each epoch on, which `with_pipeline` works out from `schedule`.
    training: Mapping[int, Pipeline] = dataclasses.field(default_factory=dict)

    def with_pipeline(self, pipeline: Pipeline) -> Self:
        """These settings with a pipeline, whose kinds of fields tell the sources how to read them."""
        pipeline = pipeline.with_schema(
            dataclasses.replace(
                self.schema,
                flip_pairs=self._source_flip_pairs(pipeline) if self.infers_flip_pairs else self.schema.flip_pairs,
                has_instances=any(getattr(part, "masks", None) is True for part in self._parts),
                ignore_index=self.ignore_index,
                accept=self.accept,
            )
        )
        if pipeline.copies and "train" in self.streams:
            raise ConfigError(
                "data.pipeline.offline needs a list of the samples, which a stream does not have. Move its steps to "
                "data.pipeline.train."
            )
        kinds, source, grid = pipeline.schema.declared, self.indexed, self.grid
        streams = {split: stream.with_kinds(kinds) for split, stream in self.streams.items()}
        if source is not None:
            # Large images may stay in their files if only windows are wanted, and no step needs a whole image.
            scenes = bool(grid and pipeline.schema.axes == 2 and not pipeline.steps["fixed"] and not pipeline.copies)
            source = source.with_kinds(kinds).with_scenes(scenes)
        training = training_pipelines(pipeline, self.schedule)
        return dataclasses.replace(self, indexed=source, streams=streams, pipeline=pipeline, training=training)

    def with_arrived_scans(self, own: Pipeline | None) -> "Settings":
        """These settings, or those for volumes if NIfTI files have arrived since. `own` is a pipeline set since."""
        has_arrived = self.as_scans and self.rescan and self.given_source and holds_scans(self.given_source)
        return self.as_scans(self, own) if self.as_scans and has_arrived else self

    def pipeline_in(self, epoch: int) -> Pipeline:
        """The pipeline that training uses in this epoch."""
        return self.training[in_force(self.training, epoch)]

    def _source_flip_pairs(self, pipeline: Pipeline) -> tuple[tuple[int, int], ...]:
        """What is wrong with the source's left and right keypoints is an error only if a step would swap them."""
        source = self.indexed
        # Looking costs a pass over a COCO file.
        has_points = isinstance(source, Exported) or any(getattr(p, "preset", "") == "keypoints" for p in self._parts)
        try:
            return tuple(source.flip_pairs() or ()) if source is not None and has_points else ()
        except LazyDataError:
            if any(traits_of(step).mirrors for steps in pipeline.steps.values() for step in steps):
                raise
            return ()

    @property
    def _parts(self) -> list[Source | Stream]:
        source = self.any_source
        return [part for part, _ in source.parts] if isinstance(source, Joined) else [source]

    @property
    def has_index(self) -> bool:
        """False if every split is a stream."""
        return self.indexed is not None

    @property
    def source(self) -> Source:
        """The source of the splits that have an index. Raises if every split is a stream."""
        if self.indexed is None:
            raise _not_listable(self.any_source)
        return self.indexed

    @property
    def any_source(self) -> Source | Stream:
        """The source of the splits that have an index, or else the first stream."""
        return next(iter(self.streams.values())) if self.indexed is None else self.indexed

    def require_index(self, split: str | None) -> None:
        """Raises if this split is a stream."""
        if split and split in self.streams:
            raise _not_listable(self.streams[split])

    @property
    def stream_classes(self) -> list[str]:
        """The classes that the streams were given, if any."""
        return next((list(stream.classes) for stream in self.streams.values() if stream.classes), [])

    @property
    def ignore_index(self) -> int | None:
        if isinstance(source := self.any_source, Exported):
            return source.manifest.ignore_index
        return ignore_index_of(self._parts)

    @property
    def cache(self) -> Cache:
        """The given cache, but with no storage where shards would only be a copy of the source."""
        if self.indexed is None or isinstance(self.indexed, Exported):
            return dataclasses.replace(self.given_cache, storage=None, codec=Codec())
        unneeded = self.indexed.in_place and not self.pipeline.steps["fixed"]
        return dataclasses.replace(self.given_cache, storage=None) if unneeded else self.given_cache

    @property
    def offline(self) -> Offline | None:
        """What makes the offline copies, if the pipeline has any."""
        if self.indexed is None or not (copies := self.pipeline.copies):
            return None
        return Offline(self.indexed, self.pipeline.stage("offline"), copies, self.given_cache)

    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.source, self.pipeline.stage("fixed"), self.cache.codec)

    def batch_size_of(self, stage: str) -> int:
        return self.batch_size if stage == "train" else self.eval_batch_size or self.batch_size


def _not_listable(stream: Source | Stream) -> ConfigError:
    return ConfigError(
        f"{stream.place()} is a stream, so its samples cannot be listed, counted or looked up. Read them from a "
        "loader, or give a source with random access."
    )

"""Parses the arguments of `LazyDataModule` into `Settings`."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.accept import parse_accept
from lightning_lazydata.cache.build.executors import BuildExecutor
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.export.read import apply_export_defaults, pipeline_for
from lightning_lazydata.fields.kinds import BY_NAME, DECLARABLE, KINDS, STACKS, Schema
from lightning_lazydata.fields.sample import BOX_FIELDS
from lightning_lazydata.files.cache_paths import cache_folder
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.pipeline.schedule import parse_schedule
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.samples.grids import Clip, Grid
from lightning_lazydata.sampling.parse import parse_sampler
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.registry import parse_source
from lightning_lazydata.sources.scans import holds_scans
from lightning_lazydata.sources.videos import VideoFolder, as_videos
from lightning_lazydata.splits import SplitSpec
from lightning_lazydata.splits.spec import parse_exclude
from lightning_lazydata.state.last_index import held_scans
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.storage.parse import parse_storage

_TAKEN = ("key", "index", "window", "features", "text", *BOX_FIELDS)


def parse_settings(given: Mapping[str, Any]) -> Settings:
    """Checks every argument, given by name as a plain value. No data is listed."""
    options = LoaderOptions(**{field.name: given[field.name] for field in dataclasses.fields(LoaderOptions)})
    cache = Cache(
        cache_folder(given["cache_dir"]),
        *parse_storage(given["storage"], given["codec"]),
        BuildExecutor.parse(given["executor"], given["multiprocessing_context"]),
        skip_unreadable=config.one_of(given["on_error"], ("raise", "skip"), "data.on_error") == "skip",
    )
    indexed, streams = parse_source(given["source"], cache.derived.folder)
    rescan = config.flag(given["rescan"], "data.rescan")
    look = holds_scans if rescan else functools.partial(held_scans, notes=cache.derived)
    # Until the files arrive, patches with a depth tell that they will be scans.
    has_scans = functools.partial(look, default=Grid.has_depth(given["patches"]))
    schema = _schema(given, indexed, has_scans)
    grid = _grid(given["patches"], given["clip"], schema, indexed, cache)
    indexed = as_videos(indexed) if indexed is not None and schema.image_kind == "clip" else indexed
    # A source's preset shrinks whole images, which is what patches are there to avoid.
    preset = "plain" if given["patches"] is not None or streams or indexed is None else indexed.preset
    preset = "volume" if schema.image_kind == "volume" else preset
    split, cache = apply_export_defaults(indexed, SplitSpec.parse(given["split"]), cache)
    settings = Settings(
        indexed=indexed,
        given_source=indexed,
        streams=streams,
        split=split,
        exclude=parse_exclude(given["exclude"]),
        pipeline=pipeline_for(indexed, given["pipeline"], preset),
        schedule=parse_schedule(given["schedule"]),
        preset=preset,
        schema=schema,
        infers_flip_pairs=given["flip_pairs"] is None,
        given_cache=cache,
        grid=grid,
        rescan=rescan,
        accept=parse_accept(given["accept"]),
        options=options,
        sampler=parse_sampler(given["sampler"], options),
        seed=None if given["seed"] is None else config.whole_number(given["seed"], "data.seed", 0),
        batch_size=parse_batch_size(given["batch_size"]),
        eval_batch_size=parse_eval_batch_size(given["eval_batch_size"]),
        folders=config.start_folders(),
        as_scans=None
        if "image" in schema.declared
        else functools.partial(_as_scans, given["patches"], given["pipeline"]),
    )
    _check_streams(settings)
    return settings.with_pipeline(settings.pipeline)


def _as_scans(patches: Any, pipeline: Any, settings: Settings, own: Pipeline | None) -> Settings:
    """The settings as they would be, had the source held scans at first. `own` is a pipeline that was set since."""
    source, declared = settings.given_source, dict(settings.schema.declared)
    schema = dataclasses.replace(settings.schema, declared=_with_image_kind(declared, source, False, lambda _: True))
    grid = _grid(patches, None, schema, source, settings.given_cache)
    settings = dataclasses.replace(settings, indexed=source, schema=schema, grid=grid, preset="volume", as_scans=None)
    return settings.with_pipeline(own or pipeline_for(source, pipeline, "volume"))


def _grid(patches: Any, clip: Any, schema: Schema, source: Source | None, cache: Cache) -> Grid | None:
    """The windows that samples are cut into: patches, or the clips of videos."""
    if clip is None and not (patches is None and isinstance(source, VideoFolder)):
        return None if patches is None else Grid.parse(patches, schema.axes, cache.derived)
    if patches is not None:
        raise ConfigError("data.clip and data.patches are both set. For a part of each frame, use a crop as a step.")
    if schema.image_kind != "clip":
        raise ConfigError(f"data.clip is set, but the images are of the kind {schema.image_kind}. Leave it out.")
    return Clip.of(clip)


def parse_batch_size(given: Any) -> int:
    return config.whole_number(given, "data.batch_size")


def parse_eval_batch_size(given: Any) -> int | None:
    return None if given is None else config.whole_number(given, "data.eval_batch_size")


def _check_streams(settings: Settings) -> None:
    """Raises for an argument that needs an index where there is only a stream."""
    streams, split, options = settings.streams, settings.split, settings.options
    if len({tuple(stream.classes) for stream in streams.values() if stream.classes}) > 1:
        raise ConfigError("The streams in data.source have different classes. Give each the same list.")
    carved = split.folds or any(share not in (0, "auto") for share in split.shares.values())
    unusable = {
        "split": carved and not settings.has_index,
        "exclude": settings.exclude and not settings.has_index,
        "sampler": settings.sampler is not None and "train" in streams,
        "balance": options.balance and "train" in streams,
        "group_by_length": options.group_by_length and "train" in streams,
        "decode=device": options.decode == "device" and streams,
        (settings.grid or Grid).argument: settings.grid and streams,
        "on_error=skip": settings.given_cache.skip_unreadable and not settings.has_index,
    }
    for name in (name for name, given in unusable.items() if given):
        fix = "Give each split its own: source={'train': ..., 'val': ...}." if name == "split" else "Leave it out."
        raise ConfigError(f"data.{name} needs a list of the samples, which a stream does not have. {fix}")


def _schema(given: Mapping[str, Any], source: Source | None, has_scans: Callable[[Source], bool]) -> Schema:
    """What the arguments and the source say of the fields. An export has its own defaults."""
    stored = source.manifest if isinstance(source, Exported) else None
    kinds, aligned, flip_pairs = _kinds(given["kinds"]), given["aligned"], given["flip_pairs"]
    if str(flip_pairs) == "auto" and (flip_pairs := None if source is None else source.flip_pairs()) is None:
        raise ConfigError(
            "data.flip_pairs is auto, but the source names no left and right keypoints, as COCO's keypoint names or "
            "YOLO's flip_idx do. Give the pairs, as in [[1, 2], [3, 4]]."
        )
    if aligned is None:
        aligned = stored.aligned if stored else True
    declared = {**(source.field_kinds if source is not None else {}), **kinds}
    return Schema(
        declared=_with_image_kind(declared, source, given["clip"] is not None, has_scans),
        required=frozenset(kinds),
        assumed=frozenset(() if source is None or stored else source.field_kinds.keys() - kinds.keys()),
        aligned=config.flag(aligned, "data.aligned"),
        flip_pairs=_pairs(flip_pairs),
    )


def _with_image_kind(
    declared: dict[str, str], source: Source | None, cuts_clips: bool, has_scans: Callable[[Source], bool]
) -> dict[str, str]:
    """The kinds, with `volume` or `clip` as that of `image` if they or the files say so. Extra images follow it."""
    stacks = {kind for kind in declared.values() if kind in STACKS}
    if not stacks and "image" not in declared:
        stacks = {"clip"} if cuts_clips else {"volume"} if source is not None and has_scans(source) else set()
    if not stacks:
        return declared
    if odd := [
        name for name, kind in declared.items() if kind in ("flow", *BY_NAME) or kind in {*STACKS} - {max(stacks)}
    ]:
        raise ConfigError(f"data.kinds.{odd[0]} is {declared[odd[0]]}, which cannot move with a {max(stacks)}.")
    return {name: "image" if kind in STACKS else kind for name, kind in declared.items()} | {"image": max(stacks)}


def _kinds(given: Any) -> dict[str, str]:
    if not isinstance(given, dict | None):
        raise ConfigError(f"data.kinds cannot be {given!r}. Give a mapping, as in {{depth: map}}.")
    kinds = {name: kind for name, kind in (given or {}).items() if kind is not None}
    for name, kind in kinds.items():
        config.one_of(kind, DECLARABLE, f"data.kinds.{name}")
        is_own = name == kind or (name == "image" and kind in STACKS)
        if not isinstance(name, str) or name.startswith("_") or (not is_own and name in (*KINDS, *_TAKEN)):
            raise ConfigError(
                f"data.kinds cannot make {name!r} a {kind}, since that name has a meaning of its own. Give the field "
                "another name; for a Dataset, data.source.fields does that."
            )
    if twice := [kind for kind, count in Counter(kinds.values()).items() if count > 1 and kind in BY_NAME]:
        raise ConfigError(
            f"data.kinds has two fields of {twice[0]}, and a sample can have one. Join them in one array."
        )
    return kinds


def _pairs(given: Any) -> tuple[tuple[int, int], ...]:
    pairs = () if given is None else given
    if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise ConfigError(f"data.flip_pairs cannot be {given!r}. Give auto, or a list of pairs: [[1, 2], [3, 4]].")
    numbers = [config.whole_number(number, "data.flip_pairs", 0) for pair in pairs for number in pair]
    if twice := [number for number, count in Counter(numbers).items() if count > 1]:
        raise ConfigError(f"data.flip_pairs has keypoint {twice[0]} twice. List each pair once.")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))

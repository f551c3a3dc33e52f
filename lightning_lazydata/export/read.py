"""Adapts a DataModule's arguments to training from an export.

An export's shards take the place of a cache, its splits are kept, and its `fixed` stage has run already.
"""

import dataclasses
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.cache.preprocess import Preprocessor
from lightning_lazydata.cache.recipe import differences, recipe_of
from lightning_lazydata.errors import ConfigError, log, some
from lightning_lazydata.fields.kinds import Schema
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.pipeline import presets
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.pipeline.pipeline import Pipeline, parse_pipeline, replaced
from lightning_lazydata.samples.cache import Cache
from lightning_lazydata.shards.manifest import MANIFEST
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.splits import SplitSpec
from lightning_lazydata.splits.spec import AUTO
from lightning_lazydata.storage.codecs import Codec
from lightning_lazydata.storage.memmap import Memmap
from lightning_lazydata.storage.parse import CODECS

# With these, a config runs code, or opens a file or a download of its own choosing.
_UNTRUSTED = ("_target_", "font_path", "Tokenize", "RandomDissolving")
# The name of an export's own pipeline, which stands in for a preset.
_STORED = "exported"


def apply_export_defaults(source: Source | None, split: SplitSpec, cache: Cache) -> tuple[SplitSpec, Cache]:
    """Returns the `split` and the cache to use with this source. They are changed only for an export."""
    if isinstance(source, Joined) and any(isinstance(part, Exported) for part, _ in source.parts):
        raise ConfigError(
            "data.source has an export among several sources, but an export has its own splits and has been through "
            "fixed. Give it as the whole source, or join the originals and export them together."
        )
    if not isinstance(source, Exported):
        return split, cache
    # Other sources get a val carved from train if they have none. An export without one was made so on purpose.
    has_val = any(name.startswith("val") for name in source.manifest.splits)
    if split.shares["val"] == AUTO and not split.folds and not has_val:
        split = dataclasses.replace(split, shares={**split.shares, "val": 0})
    # The storage and the codec serve only for offline copies that the export lacks.
    return split, dataclasses.replace(cache, codec=CODECS[source.manifest.codec](), skip_unreadable=True)


def cached_steps(source: Source, pipeline: Pipeline, stage: str) -> dict[str, dict[str, Any]]:
    """A description of `fixed` or `offline` as given, to tell whether an export was made with the same steps.

    Everything but numbers is hashed, since a function may refer to a password.
    """
    steps = recipe_of(Preprocessor(source, pipeline.with_schema(Schema()).stage(stage), Codec()), Memmap())[stage]
    return {
        name: {key: v if isinstance(v, int | float | None) else {"hash": hash_of(v)} for key, v in options.items()}
        for name, options in steps.items()
    }


def pipeline_for(source: object, spec: Any, preset: str) -> Pipeline:
    """Parses the `pipeline` argument. For an export, it defaults to the stored one, and has no `fixed` steps."""
    if isinstance(source, Exported):
        return _with_exported_copies(source, _without_fixed(source, spec, preset), preset)
    if (pipeline := parse_pipeline(spec, preset)).copies and not pipeline.offline:
        raise ConfigError(
            "data.pipeline.copies is set, but data.pipeline.offline has no steps. Give some, or remove it."
        )
    return pipeline


def _with_exported_copies(source: Exported, pipeline: Pipeline, preset: str) -> Pipeline:
    """The pipeline that uses the export's offline copies, unless it asks for others. It has no `offline` steps."""
    held = source.manifest.copies
    if not pipeline.offline:
        if (pipeline.copies or 0) > held:
            raise ConfigError(
                f"data.pipeline.copies={pipeline.copies}, but {source.place()} has {held}. Lower it, or give the steps "
                "that make them as data.pipeline.offline."
            )
        return replaced(pipeline, copies=held) if held and pipeline.copies is None else pipeline
    if (pipeline.copies or 0) > held or any(
        differences(source.manifest.offline, cached_steps(source, pipeline, "offline"))
    ):
        return pipeline
    log.info("data.pipeline.offline is not run, since the export has copies from the same steps")
    live = None if pipeline.spec is None else {**presets.arguments(pipeline.spec, preset), "offline": None}
    return replaced(pipeline, steps={name: pipeline.steps[name] for name in presets.STAGES}, spec=live)


def _without_fixed(source: Exported, spec: Any, preset: str) -> Pipeline:
    spec = {"name": spec or presets.AUTO} if isinstance(spec, str | None) else spec
    # A config with cached steps is a whole pipeline, and so is any for an export that has no steps to edit.
    if isinstance(spec, dict) and not any(
        map(presets.without_unset(spec).get, ("_target_", "fixed", *presets.FOR_SCANS))
    ):
        if any((source.manifest.pipeline or {}).values()):
            presets.check_is_whole(spec, _STORED)
        if presets.name_in(spec, _STORED) == _STORED:
            return _stored_pipeline(source, presets.without_unset(spec | {"name": presets.AUTO}))
    pipeline = parse_pipeline(spec, preset)
    if not pipeline.fixed:
        return pipeline
    done = source.manifest.fixed
    given = cached_steps(source, pipeline, "fixed")
    if changes := [text.replace(".hash", "") for text in differences(done, given, "fixed")]:
        raise ConfigError(
            f"data.pipeline.fixed is not what {source.place()} was made with: {some(changes, 3)}. An export has been "
            f"through its own ({', '.join(done) or 'no steps'}) and runs no other. Leave fixed out, move new steps to "
            "train and eval, or export again."
        )
    log.info("data.pipeline.fixed is not run, since the export has been through the same steps")
    live = None if pipeline.spec is None else {**presets.arguments(pipeline.spec, preset), "fixed": None}
    return replaced(pipeline, steps={**pipeline.steps, "fixed": ()}, spec=live)


def _stored_pipeline(source: Exported, edits: dict[str, Any]) -> Pipeline:
    """The pipeline in the export's manifest, with the user's `edits`."""
    manifest, place = source.manifest, source.place()
    if manifest.pipeline is None:
        raise ConfigError(
            f"{place} was exported with a pipeline of Python objects, which it cannot hold. Give that pipeline again "
            "as data.pipeline; its fixed steps are not run twice."
        )
    if word := untrusted_part(manifest.pipeline):
        raise ConfigError(
            f"The pipeline of {place} has a {word}, which is never taken from an export. Read it in {MANIFEST}, and "
            "if you trust it, give it yourself as data.pipeline."
        )
    if sizes := [key for key in ("size", "stored_size") if key in edits]:
        raise ConfigError(
            f"data.pipeline.{sizes[0]} cannot edit the pipeline of an export. Name a preset too, with the stored_size "
            "that was exported, as in: data/pipeline=imagenet data.pipeline.size=160 data.pipeline.stored_size=256"
        )
    normalize: Any = manifest.normalize
    if isinstance(normalize, dict):
        normalize = config.call(Normalization.of, normalize, f"{place}: normalize")
    live = {stage: manifest.pipeline.get(stage) for stage in ("train", "eval", "batch")}
    return parse_pipeline(presets.merged(live, edits) | {"normalize": edits.get("normalize", normalize)}, "plain")


def untrusted_part(pipeline: dict[str, Any]) -> str | None:
    """The first word in a pipeline's config that makes it unsafe to take from an export, if there is one."""
    return next((word for word in map(str, presets.leaves(pipeline)) if word.startswith(_UNTRUSTED)), None)

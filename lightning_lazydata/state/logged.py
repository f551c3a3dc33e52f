"""The data's settings as the Trainer's loggers get them, under flat names such as `data/split.fold`."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from lightning.pytorch import Trainer

from lightning_lazydata import config
from lightning_lazydata.cache.digests import DigestCache
from lightning_lazydata.fields.sample import as_bytes
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.index.columns import Ragged
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.pipeline import presets
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.state.listing import scan_source
from lightning_lazydata.state.module_state import ModuleState

_MOST_ITEMS = 16
_SECRET = re.compile(r"storage_options|secret|passw|credential|headers|auth|(^|_)token$|_key$", re.IGNORECASE)
_USER_IN_URL, _QUERY = re.compile(r"(?<=://).*@", re.DOTALL), re.compile(r"(://[^?#]*)[?#].*", re.DOTALL)


def _flattened(settings: Mapping[Any, Any], prefix: str = "data/") -> dict[str, Any]:
    """Nested settings by their dotted names, as numbers and text, without credentials."""
    flat: dict[str, Any] = {}
    for key, given in settings.items():
        # Loggers such as MLflow's refuse other characters in a name.
        name = prefix + re.sub(r"[^\w.-]", "_", str(key))
        value = given.summary() if isinstance(given, Pipeline) else given
        if not _SECRET.search(str(key)):
            flat |= _flattened(value, f"{name}.") if isinstance(value, dict) and value else {name: _scalar(value)}
    return flat


def _scalar(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, np.generic):
        return _scalar(value.item())
    if isinstance(value, str | os.PathLike):
        return _QUERY.sub(r"\1", _USER_IN_URL.sub("", os.fspath(value)))
    if isinstance(value, list | tuple):
        shown = [str(_scalar(item)) for item in value[:_MOST_ITEMS]]
        return f"[{', '.join(shown)}]" + (f" and {len(value) - len(shown):,} more" if len(value) > len(shown) else "")
    if isinstance(value, dict):
        return str(_flattened(value, ""))
    return getattr(value, "__name__", type(value).__name__)


class LoggedSettings:
    """A module's arguments, with their defaults and what has been set since, the splits' sizes and a fingerprint."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = {name: value for name, value in arguments.items() if name not in ("pipeline", "split")}
        self._given = _flattened(given | {"split": config.DEFAULTS["split"] | (arguments["split"] or {})})
        self._trainer: Trainer | None = None
        self._latest: dict[str, Any] = {}

    def of(self, state: ModuleState) -> dict[str, Any]:
        """A Trainer logs them at each stage. After its fit they stay, since MLflow refuses a value that changes."""
        trainer = state.epochs.trainer
        if trainer is None or state.epochs.fitting or trainer is not self._trainer:
            self._trainer, self._latest = trainer, self._given | _current(state)
        return self._latest


def _current(state: ModuleState) -> dict[str, Any]:
    settings, summary = state.settings, state.settings.pipeline.summary()
    sizes, spec = presets.sizes_of(summary), settings.pipeline.spec
    return _flattened(
        {
            "source": settings.any_source.place(),
            "pipeline": presets.fill(summary, sizes) | sizes,
            "pipeline.name": None if spec is None else presets.name_in(spec, settings.preset),
            "batch_size": settings.batch_size,
            "eval_batch_size": settings.batch_size_of("eval"),
            "seed": state.epochs.seed,
            "samples": state.known_sizes or None,
            "fingerprint": _fingerprint(state) if state.is_prepared and not state.listing().is_quick else None,
        }
    )


def _fingerprint(state: ModuleState) -> str:
    """A hash of each split's keys and inputs, and of the labels and masks, whatever the storage and the pipeline."""
    listing, targets = state.listing(), xxhash.xxh3_64(_stored_targets(state))
    index = listing.index
    for name in sorted(index.columns.keys() & {"label", "_box_labels", "_boxes", *index.meta.label_fields.values()}):
        values = column.values if isinstance(column := index.columns[name], Ragged) else column
        for block in blocks(len(values)):
            targets.update(as_bytes(np.asarray(values[block])).data)
    splits = {name: listing.samples_of(name).fingerprint() for name in listing.splits.rows}
    return hash_of([targets.hexdigest(), splits])


def _stored_targets(state: ModuleState) -> bytes:
    """What identifies masks, maps and keypoints, which the index lacks: digests of all that is read of each sample."""
    settings, prepared = state.settings, state.prepared()
    if isinstance(settings.source, Exported):
        # Its shards are named by their checksums.
        return repr(settings.source.manifest.shards).encode()
    index, row = prepared.whole.index, next(iter(prepared.splits.rows.values()))[:1]
    sample = prepared.samples.read(int(row[0]))
    if not sample.keys() & {"mask", "masks", "keypoints", *settings.pipeline.schema.followers}:
        return b""
    if index.meta.store:
        return DigestCache(settings.cache.folder, settings.preprocessor(), index).previous.tobytes()
    # With no cache, the samples are read once for this, and then only when their files change.
    index = scan_source(settings, state.trained)
    known = DigestCache(settings.cache.folder, settings.preprocessor(), index)
    new = np.flatnonzero((digests := known.digests()) == b"")
    digests[new] = known.read(settings.preprocessor(), index, new)[0]
    known.save(digests)
    return digests.tobytes()

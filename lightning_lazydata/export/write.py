"""`dm.export`: packs the samples of the splits into new shards, and writes them with their index and pipeline.

The cache's own shards cannot simply be copied: they also hold deleted samples, and they are not in the order in which
`shuffle="shards"` reads.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_lazydata.errors import ConfigError, ExportError, byte_size, log, some
from lightning_lazydata.export.pack import ExportPacker, write_index
from lightning_lazydata.export.read import cached_steps, untrusted_part
from lightning_lazydata.files.atomic import PARTIAL
from lightning_lazydata.files.cache_paths import EXPORTING
from lightning_lazydata.pipeline import presets
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.samples.originals import ORIGINAL_SIZE, SCAN_HEADER, OriginalSizes, scan_headers
from lightning_lazydata.shards.format import checksum, size_in
from lightning_lazydata.shards.manifest import MANIFEST, NAME, ExportManifest, is_manifest
from lightning_lazydata.shards.transfer import ExportLocation
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.state import checkpoint
from lightning_lazydata.state.checks import guards
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.state.prepared import with_copies

_UPLOADS = 4


@dataclass(frozen=True)
class ExportReport:
    """The report that `dm.export` returns."""

    root: str
    splits: dict[str, int]
    shards: int
    bytes: int

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.splits.items())
        return f"Exported {counts} ({byte_size(self.bytes)}) to {self.root}. Train from it with data/source=exported."


def export(state: ModuleState, destination: Any, overwrite: bool) -> ExportReport:
    location = ExportLocation.parse(destination, "destination")
    data = state.settings
    if data.streams:
        raise ConfigError("A stream has no list of samples, so it cannot be exported. Save it, and export that.")
    if isinstance(data.source, Exported) and data.source.place() == location.url:
        raise ExportError(f"{location.url} is the source itself. Export to another place.")
    present = _check_destination(location, overwrite)
    # The source stays as it is, so that it still reads scenes.
    whole = ModuleState(dataclasses.replace(data, grid=None), trained=state.trained)
    whole.scored = state.scored
    for name in whole.prepared().splits.held_out:
        guards.check_untrained(data, whole.prepared().listing, name, state.trained)
    prepared = with_copies(whole.settings, whole.prepared())
    samples, splits, copies = prepared.samples, prepared.splits, prepared.copies
    earlier = data.source.manifest if isinstance(data.source, Exported) else None
    pipeline, schema = _live_config(data.pipeline, data.preset), data.pipeline.schema
    normalize: Any = data.pipeline.normalization
    if normalize == "dataset" and "train" in splits.rows:
        # Measuring it again would fetch thousands of shards before the first step.
        normalize = state.normalization()
    with _draft_folder(data.cache.folder) as drafts, _uploader(location, present) as upload:
        packer = ExportPacker(samples, data.cache, drafts, upload)
        packer.pack(splits)
        if copies:
            packer.pack_copies(copies, splits["train"])
        first = samples.read(int(next(iter(splits.rows.values()))[0])) if packer.names else {}
        has_targets = samples.index.columns.keys() & {"_box_labels", "_mask_classes", ORIGINAL_SIZE}
        if schema.image_kind == "volume":
            packer.columns[SCAN_HEADER] = scan_headers(data.source, samples.index, splits.rows.values())
        elif has_targets or schema.spatial & first.keys():
            packer.columns[ORIGINAL_SIZE] = OriginalSizes(data.source, samples.index).all(data.cache.derived)
        manifest = ExportManifest(
            written_by=importlib.metadata.version("lightning-lazydata"),
            splits={name: len(rows) for name, rows in splits.rows.items()},
            codec=packer.codec_name,
            fixed=earlier.fixed if earlier else cached_steps(data.source, data.pipeline, "fixed"),
            copies=copies.copies if copies else 0,
            offline=cached_steps(data.source, data.pipeline, "offline") or (earlier.offline if earlier else {}),
            kinds=dict(schema.declared),
            aligned=schema.aligned,
            flip_pairs=list(schema.flip_pairs),
            ignore_index=data.ignore_index,
            pipeline=pipeline,
            normalize=normalize if normalize in ("dataset", None) else normalize.to_stored(),
            index=upload(write_index(prepared.listing, splits, packer.columns, data.split.group, drafts), ".index"),
            shards=packer.names,
        )
    _commit(location, manifest)
    if pipeline is None or untrusted_part(pipeline):
        cause = "has Python objects" if pipeline is None else f"has a {untrusted_part(pipeline)}"
        log.info("the pipeline %s, so whoever trains from %s must give it again as data.pipeline", cause, location.url)
    size = sum(map(size_in, (manifest.index, *manifest.shard_files())))
    return ExportReport(location.url, manifest.splits, len(manifest.shards), size)


def _is_export_file(name: str) -> bool:
    """Whether an export, finished or not, may have written a file of this name. The manifest is left out."""
    return bool(NAME.match(name) or re.fullmatch(PARTIAL, name))


def _check_destination(location: ExportLocation, overwrite: bool) -> dict[str, int]:
    """Returns the sizes of the files there. Raises for unrelated files, and for an export unless `overwrite`."""
    present = location.list_files()
    if MANIFEST in present and is_manifest(location.manifest() or b""):
        if not overwrite:
            raise ExportError(
                f"{location.url} holds an export already. Choose another place, or replace it with overwrite=True "
                "(--overwrite)."
            )
    # Hidden files, such as .DS_Store, are not in the way.
    elif others := sorted(name for name in present if not _is_export_file(name) and not name.startswith(".")):
        raise ExportError(f"{location.url} holds other files ({some(others, 3)}). Export to a new or empty folder.")
    return present


def _live_config(pipeline: Pipeline, preset: str) -> dict[str, Any] | None:
    """The config of the train, eval and batch stages, or None if they cannot be written as JSON.

    Presets are expanded, so that a later change of one does not change the export.
    """
    stages = {"train": pipeline.train, "eval": pipeline.eval, "batch": pipeline.batch}
    if pipeline.spec is None:
        return None if any(stages.values()) else {}
    given = presets.arguments(pipeline.spec, preset)
    live = checkpoint.storable({"live": {name: given.get(name) for name in stages}})["live"]
    return live if isinstance(live, dict) and json.loads(json.dumps(live)) == live else None


@contextlib.contextmanager
def _draft_folder(cache_dir: Path) -> Iterator[Path]:
    """A temporary folder, in the cache if possible, since the system's temporary folder is often in RAM."""
    with contextlib.ExitStack() as stack:
        try:
            cache_dir.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory(EXPORTING, dir=cache_dir))
        except OSError:
            folder = stack.enter_context(tempfile.TemporaryDirectory(EXPORTING))
        yield Path(folder)


@contextlib.contextmanager
def _uploader(location: ExportLocation, present: dict[str, int]) -> Iterator[Callable[[Path, str], str]]:
    """Gives `upload(file, suffix)`, which returns the file's name in the export, and moves it there in a thread.

    Files that are `present` and intact are not sent again. Leaving the block waits for all uploads.
    """
    running: deque[Future[None]] = deque()
    sent: set[str] = set()

    def send(file: Path, name: str) -> None:
        if not (present.get(name) == size_in(name) and location.is_intact(name)):
            location.put(file, name)
        file.unlink()

    with ThreadPoolExecutor(_UPLOADS) as threads:

        def upload(file: Path, ending: str) -> str:
            name = f"{checksum(file)}-{file.stat().st_size}{ending}"
            if name in sent:
                file.unlink()
            else:
                sent.add(name)
                running.append(threads.submit(send, file, name))
            while len(running) > _UPLOADS:
                running.popleft().result()
            return name

        yield upload
        for future in running:
            future.result()


def _commit(location: ExportLocation, manifest: ExportManifest) -> None:
    """Writes the manifest, which completes the export, and then removes the files of an earlier one."""
    needed, present = {manifest.index, *manifest.shard_files()}, location.list_files()
    if any(present.get(name) != size_in(name) for name in needed):
        raise ExportError(f"Files went missing from {location.url} during the export. Run one export to it at a time.")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, MANIFEST)).write_bytes(manifest.dumps())
        location.put(file, MANIFEST)
    if stale := [name for name in present if _is_export_file(name) and name not in needed]:
        log.info("removing %d files of an earlier export from %s", len(stale), location.url)
        for name in stale:
            location.remove(name)

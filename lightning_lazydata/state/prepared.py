"""`Prepared`: the samples that loaders read, and `build`, which brings the cache up to date for them."""

import dataclasses
import uuid
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_lazydata.cache.build.trial import try_samples
from lightning_lazydata.errors import LazyDataWarning, UnreadableError, log
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.fingerprint.fingerprinter import Fingerprinter
from lightning_lazydata.index.hashing import mix
from lightning_lazydata.index.index import CONTENT, Index
from lightning_lazydata.pipeline.pipeline import Pipeline
from lightning_lazydata.samples.contents import ContentReader, with_contents
from lightning_lazydata.samples.originals import OriginalSizes, original_sizes
from lightning_lazydata.samples.patches import Patches
from lightning_lazydata.samples.stored import Samples, list_unreadable
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.splits import Splits
from lightning_lazydata.state.checks.preflight import Preflight, check_index_fields
from lightning_lazydata.state.checks.survey import save_surveys
from lightning_lazydata.state.listing import Listing, final_listing
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained


@dataclass(frozen=True)
class Prepared:
    """A listing whose samples can be read: they are in the cache, or need none."""

    #: The listing, with the index of `whole`.
    listing: Listing
    #: The samples before they are cut into patches.
    whole: Samples
    #: What loaders serve: the patches, or else `whole`.
    samples: Samples
    #: The rows of `samples` in each split, less the unreadable ones.
    splits: Splits
    #: The fingerprint of `fixed` when the cache was opened. A global that a step uses may have changed since.
    cached_with: str | None
    #: For detection, each whole image's height and width in the source.
    original_sizes: OriginalSizes | Array | None
    #: The offline copies of the training samples in `whole`, once `with_copies` has made them.
    copies: Samples | None = None

    @property
    def training_images(self) -> Array:
        """The rows of `whole` that training reads."""
        rows = np.asarray(self.listing.splits.rows.get("train", ()), np.int64)
        return np.setdiff1d(rows, list(self.whole.unreadable))

    @property
    def skipped(self) -> dict[str, str]:
        """The keys that `on_error=skip` left out, each with its reason."""
        return {self.whole.index.keys[row]: reason for row, reason in self.whole.unreadable.items()}


def build(
    settings: Settings, listing: Listing, trained: Trained, scored: Listing | None, preflight: Preflight | None = None
) -> Prepared:
    """Builds what the cache lacks of a draft listing. If that is anything, `preflight` first tries a few samples.

    The splits are made final afterwards, since the cache hashes the inputs of the samples that it reads.
    """
    source, cache, index = settings.source, settings.cache, listing.index
    fixed = settings.pipeline.stage("fixed")
    if listing.is_quick and _would_read_all(settings, index):
        log.info("fast_dev_run reads from the source, and builds no cache")
        if cache.skip_unreadable or settings.grid:
            listing = _first_batches(settings, listing, preflight.trainer if preflight else None)
        cache, index = dataclasses.replace(cache, storage=None, skip_unreadable=False), listing.index
    _check_readable(settings, listing, index, "")
    check_index_fields(settings, index)
    reader = listing.contents if isinstance(listing.contents, ContentReader) else None
    if _shares_contents(settings, listing, preflight.trainer if preflight else None):
        index = with_contents(index, listing.contents)
    with cache.sync(source, fixed, index, reader.add_to if reader else None) as sync:
        if preflight and sync.tried is not None:
            preflight.check_samples(listing, sync.tried, ("eval",) if settings.pipeline.copies else ("train", "eval"))
        whole = sync.finish()
    _check_readable(settings, listing, whole.index, "The rest is cached. ")
    if cache.folder.is_dir():
        save_surveys(settings)
    if whole.unreadable:
        log.info("leaving out what cannot be read. %s", list_unreadable(whole.index, source))
    return of_samples(settings, final_listing(settings, listing.with_index(whole.index), trained, scored), whole)


def _shares_contents(settings: Settings, listing: Listing, trainer: Trainer | None) -> bool:
    """Whether to put the contents into the index before a sync that will not work them out."""
    cache, index = settings.cache, listing.index
    if listing.is_quick or CONTENT in index.columns:
        return False
    if not isinstance(listing.contents, ContentReader):
        # An index that is a file stays one.
        return bool(cache.storage) or not (index.path or index.is_lazy)
    # A checkpoint needs them all, and other ranks are not to read them again.
    are_needed = trainer is not None and (trainer.state.fn == TrainerFn.FITTING or trainer.world_size > 1)
    return not (cache.storage or cache.skip_unreadable) and (are_needed or listing.contents.is_read)


def _would_read_all(settings: Settings, index: Index) -> bool:
    """Whether preparing reads every sample: to cache it, or with no storage, to skip it or count its windows."""
    source, cache = settings.source, settings.cache
    if cache.storage:
        return not cache.has_all(source, settings.pipeline.stage("fixed"), index)
    return bool(cache.skip_unreadable or settings.grid) and not (source.in_place or isinstance(source, Exported))


def _first_batches(settings: Settings, listing: Listing, trainer: Trainer | None) -> Listing:
    """The listing cut down to as many readable samples of each split as the batches of a `fast_dev_run` take."""
    batches = int(vars(trainer)["fast_dev_run"]) * trainer.world_size if trainer else 1
    preprocessor, grid, kept = settings.preprocessor(), settings.grid, dict[str, list[int]]()
    counts_windows = grid and not grid.trains_on_one and settings.sampler is None
    for name, rows in listing.splits.rows.items():
        kept[name], wanted, unreadable = [], batches * settings.batch_size_of(name), dict[int, str]()
        for tried in try_samples(
            preprocessor, listing.index, varied_rows(listing.index, np.asarray(rows), 0), unreadable
        ):
            kept[name].append(tried.row)
            image, key = tried.sample.get("image"), listing.index.keys[tried.row]
            wanted -= len(grid.corners(image.shape, key)) if grid and counts_windows and image is not None else 1
            if wanted <= 0:
                break
        _check_readable(settings, listing, listing.index.with_meta(unreadable=unreadable), "")
        if not kept[name]:
            raise _all_unreadable(name)
    taken = np.unique(np.concatenate(list(kept.values())))
    splits = Splits({name: taken.searchsorted(sorted(rows)) for name, rows in kept.items()}, listing.splits.from_source)
    return Listing(listing.index.take(taken).with_meta(unreadable={}), None, splits)


def varied_rows(index: Index, rows: Array, seed: int) -> Array:
    """The rows shuffled, then interleaved by class, or for detection with the images that have boxes first."""
    rows = rows[np.argsort(mix(index.hashes[rows], seed))]
    ranks = np.zeros(len(rows), np.int64)
    if index.box_labels is not None:
        ranks[np.diff(index.box_labels.offsets)[rows] == 0] = 1
    elif (ids := index.class_ids) is not None:
        order = np.argsort(ids[rows], kind="stable")
        ranks[order] = np.arange(len(rows)) - np.searchsorted(ids[rows][order], ids[rows][order])
    return np.take(rows, np.argsort(ranks, kind="stable"))


def _check_readable(settings: Settings, listing: Listing, index: Index, progress: str) -> None:
    """Raises if a sample cannot be read, unless it is to be skipped or excluded."""
    wanted = {row: why for row, why in index.meta.unreadable.items() if row not in listing.excluded}
    if wanted and not settings.cache.skip_unreadable:
        found = list_unreadable(index.with_meta(unreadable=wanted), settings.source)
        raise UnreadableError(f"{found}\n{progress}Mend or remove these, or set data.on_error=skip.")


def open_built(settings: Settings, listing: Listing) -> Prepared:
    """Opens a listing whose index comes from `build`, in this process or another. The source is not looked at."""
    whole = settings.cache.open(settings.source, settings.pipeline.stage("fixed"), listing.index)
    return of_samples(settings, listing, whole)


def of_samples(settings: Settings, listing: Listing, whole: Samples) -> Prepared:
    """The listing with samples that are already open."""
    samples, splits = whole, listing.splits
    if whole.unreadable:
        splits = splits.without(whole.unreadable, _all_unreadable)
    if settings.grid:
        # Its warning is of the storage, which a `fast_dev_run` may go without.
        with warnings.catch_warnings(action="ignore" if listing.is_quick else None, category=LazyDataWarning):
            samples = patches = Patches(whole, settings.grid, settings.pipeline.schema)
        patches.find_foreground(np.asarray(splits.rows.get("train", ()), np.int64))
        splits = patches.divided(splits)
    cached_with = fixed_fingerprint(settings.pipeline) if settings.cache.storage else None
    sizes = original_sizes(settings.source, whole.index, settings.cache.derived)
    return Prepared(listing.with_index(whole.index), whole, samples, splits, cached_with, sizes)


def _all_unreadable(split: str) -> UnreadableError:
    return UnreadableError(f"No sample of the {split} split can be read. Mend them, or change data.split.")


def with_copies(settings: Settings, prepared: Prepared, preflight: Preflight | None = None) -> Prepared:
    """`prepared` with the offline copies of its training images, if the pipeline has any. Missing ones are built."""
    if prepared.copies is not None or not (offline := settings.offline) or not len(rows := prepared.training_images):
        return prepared
    if prepared.listing.is_quick:
        return dataclasses.replace(prepared, copies=offline.unbuilt(prepared.whole, rows))
    with offline.sync(prepared.whole, rows) as sync:
        if preflight and sync.tried is not None:
            preflight.check_samples(prepared.listing, sync.tried, ("train",))
        return dataclasses.replace(prepared, copies=sync.finish())


def lists_again(
    settings: Settings, prepared: Prepared | None, stage: TrainerFn | None, after_fit: Collection[TrainerFn | None]
) -> bool:
    """Whether `prepare_data` lists the source again, in this stage of a Trainer or, for None, outside one.

    The first `validate` and `test` after a fit do not, nor does any evaluation with `rescan=False`, unless the cache
    has been deleted. Files to predict on are always looked for.
    """
    if prepared is None or stage in (None, TrainerFn.FITTING):
        return True
    if (path := prepared.whole.index.path) is not None and not path.exists():
        return True
    predicts = stage == TrainerFn.PREDICTING and "predict" in prepared.splits.rows
    return settings.rescan and (stage not in after_fit or predicts)


def fixed_fingerprint(pipeline: Pipeline) -> str:
    """A hash of the `fixed` steps, with their code and the globals that they use."""
    try:
        return hash_of(Fingerprinter()(pipeline.steps["fixed"]))
    except RecursionError:
        # Equal to no other. Only a cache has to know such steps, and it refuses them by name.
        return uuid.uuid4().hex

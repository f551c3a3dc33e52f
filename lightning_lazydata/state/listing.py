"""`Listing`: a source's samples and their splits, which are found without building a cache."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_lazydata.accept import Check, accepting
from lightning_lazydata.config import starting_from
from lightning_lazydata.errors import ConfigError, byte_size
from lightning_lazydata.index.groups import DRAW_GROUP
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import LazyColumn
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.samples.contents import CONTENT, contents_of
from lightning_lazydata.splits import Splits, assign, changes
from lightning_lazydata.splits.contents import SampleSet, without_copies
from lightning_lazydata.splits.exclude import excluded_rows
from lightning_lazydata.splits.held_out import HeldOut
from lightning_lazydata.splits.named import find_list
from lightning_lazydata.state.checks.survey import survey
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.system import usable_memory

# What building a cache holds in memory for each line, with room for long file names.
_BUILD_BYTES = 400


@dataclass(frozen=True)
class Listing:
    """A source's index and the rows of each split. Samples are whole, not patches, and unreadable ones are included."""

    index: Index
    #: A hash of each sample's inputs. None under `fast_dev_run`, which goes without all that depends on them.
    contents: Any
    splits: Splits
    #: How many copies of held-out samples have left `train`.
    copies: int = 0
    #: Whether the split is not today's, but the one that an earlier release gave a checkpoint's model.
    is_legacy: bool = False
    #: The rows that `exclude` has taken out of the splits.
    excluded: frozenset[int] = frozenset()
    #: The splits before that, if it has taken any.
    _before_exclude: Splits | None = None

    @property
    def splits_with_excluded(self) -> Splits:
        """The splits as they are without `exclude`. An excluded sample that was held out still counts as held out."""
        return self._before_exclude or self.splits

    @property
    def is_quick(self) -> bool:
        """Whether it is for a `fast_dev_run`."""
        return self.contents is None

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each set's keys."""
        return changes.fingerprints(self.index, self.splits)

    def samples_of(self, name: str | None) -> SampleSet:
        """The samples of a set, or for None those of the whole index."""
        rows: Any = LazyColumn(len(self.index), np.asarray) if name is None else self.splits[name]
        return SampleSet(self.index, self.contents, rows)


@contextlib.contextmanager
def _as_user_gave(settings: Settings) -> Iterator[None]:
    with starting_from(settings.folders), accepting(settings.accept):
        yield


def scan_source(settings: Settings, trained: Trained) -> Index:
    """The source's index as it is now. Nothing is hashed or split."""
    source = settings.source
    with _as_user_gave(settings):
        index = survey(settings, source.scan())
    trained.check_classes(index.classes)
    if not len(index):
        raise ConfigError(f"{source.place()} has no samples. Check data.source.")
    if index.is_lazy and settings.cache.storage:
        if len(index) * _BUILD_BYTES > usable_memory():
            raise ConfigError(
                f"Caching data.pipeline.fixed for the {len(index):,} lines of {source.place()} needs about "
                f"{byte_size(len(index) * _BUILD_BYTES)} of memory, more than there is. Run its steps live, with "
                "data/storage=none."
            )
        index = index.whole()
    # The padding token goes into the index, so that it goes wherever the tokens go.
    if (pad_id := pad_id_of(settings.pipeline.steps["fixed"])) not in (0, index.meta.pad_id):
        index = index.with_meta(pad_id=pad_id)
    return index


def list_index(settings: Settings, index: Index, trained: Trained, scored: Listing | None, saves: bool) -> Listing:
    """Hashes and splits an index. One that comes from the cache has its contents already.

    The split is drawn as `split` asks. Then the model's held-out samples go back to their sets, and copies of held-out
    samples leave `train`. `scored` is another module's listing whose val and test count as held out too.
    """
    with _as_user_gave(settings):
        by_content = settings.split.stable and settings.source.keys_are_positions(index).any()
        # First if it can be, so that a mistake in `split` shows before any sample is read.
        splits = None if by_content else _draw(settings, index)
        contents = contents_of(settings.preprocessor(), index, settings.cache, saves)
        # As a column they reach the cache, and so other ranks and later runs. An index that is a file stays one.
        if CONTENT not in index.columns and (settings.cache.storage or not (index.path or index.is_lazy)):
            columns = {name: column for name, column in index.columns.items() if name != "_inputs"}
            index = Index.of_columns(columns | {CONTENT: np.asarray(contents)}, index.meta)
        drawn = Listing(index, contents, splits or _draw(settings, _keyed_by_content(settings, index, contents)))
        _check_lists(settings, drawn)
        listing = _final(settings, drawn, trained, scored)
        is_older = trained.split and not trained.held_out and Check.CHANGED_SPLIT not in settings.accept
        if is_older and not changes.is_recorded(listing.fingerprints, trained.split or {}):
            listing = _as_released(settings, listing, trained.split or {}) or listing
        return _without_excluded(settings, listing)


def list_unhashed(settings: Settings, index: Index) -> Listing:
    """Splits an index by its keys alone."""
    with _as_user_gave(settings):
        return _without_excluded(settings, Listing(index, None, _draw(settings, index)))


def _without_excluded(settings: Settings, listing: Listing) -> Listing:
    if not settings.exclude:
        return listing
    rows = excluded_rows(listing.index, settings.exclude, settings.source.anchor)
    splits = listing.splits.without(
        rows, lambda split: ConfigError(f"data.exclude leaves {split} empty. Exclude fewer, or change data.split.")
    )
    return dataclasses.replace(
        listing, splits=splits, excluded=frozenset(rows.tolist()), _before_exclude=listing.splits
    )


def _draw(settings: Settings, index: Index) -> Splits:
    """The splits that `split` asks for."""
    return assign(index, settings.split, settings.source.anchor, settings.cache.derived.folder, settings.source.place())


def _keyed_by_content(settings: Settings, index: Index, contents: Any) -> Index:
    """The index with a sample's content in place of its key's hash, where the key is a position."""
    positions = settings.source.keys_are_positions(index)
    hashes: Any = LazyColumn(len(index), lambda rows: np.where(positions[rows], contents[rows], index.hashes[rows]))
    return Index.of_columns(index.columns | {"_hash": hashes}, index.meta)


def _check_lists(settings: Settings, drawn: Listing) -> None:
    """Raises if a split is a saved list of positions, and other samples are in those now."""
    for name in drawn.splits.rows.keys() & settings.split.by_key:
        share = settings.split.shares[name]
        if isinstance(share, str) and (path := find_list(share, settings.source.anchor, f"data.split.{name}")):
            changes.check_rows(path, drawn.samples_of(name))


def _final(settings: Settings, drawn: Listing, trained: Trained, scored: Listing | None) -> Listing:
    """The drawn listing with the model's held-out samples in their sets, and their copies out of `train`."""
    index, splits, place = drawn.index, drawn.splits, settings.source.place()
    if trained.held_out and Check.CHANGED_SPLIT not in settings.accept:
        positions = settings.source.keys_are_positions(index)
        splits = trained.held_out.keep(drawn.samples_of(None), positions, splits, settings.split, place)
    if Check.COPIES in settings.accept:
        return dataclasses.replace(drawn, splits=splits)
    elsewhere = [scored.samples_of(name) for name in scored.splits.held_out] if scored else []
    left = without_copies(index, drawn.contents, splits, elsewhere, place)
    copies = len(splits.rows.get("train", ())) - len(left.rows.get("train", ()))
    return dataclasses.replace(drawn, splits=left, copies=copies)


def _as_released(settings: Settings, listing: Listing, record: dict[str, str]) -> Listing | None:
    """The listing with the split of an earlier release's checkpoint, or None if that cannot be made again.

    Those releases drew by keys alone and kept copies, and they used fewer of the data's own groups and splits.
    """
    index = listing.index
    columns = {name: column for name, column in index.columns.items() if name != DRAW_GROUP}
    ungrouped = Index.of_columns(columns, index.meta).with_meta(unused_splits=None)
    for variant in (ungrouped, ungrouped.with_meta(splits=[])):
        with contextlib.suppress(ConfigError):
            old = Listing(index, listing.contents, _draw(settings, variant), is_legacy=True)
            if changes.is_recorded(old.fingerprints, record):
                return old
    return None


def with_split(settings: Settings, listing: Listing, trained: Trained) -> Trained:
    """`trained`, for a model that goes on to train with this listing."""
    split = changes.record(listing.index, listing.splits, listing.fingerprints, settings.split)
    if listing.is_legacy:
        # With only the hashes, later checkpoints of the run get the earlier release's split too.
        return dataclasses.replace(trained, split=split)
    data, place = listing.samples_of(None), settings.source.place()
    splits = listing.splits_with_excluded
    held_out = HeldOut.of(data, listing.samples_of("train"), splits, settings.split, place, trained.held_out)
    return dataclasses.replace(trained, split=split, held_out=held_out)


def save_split(settings: Settings, listing: Listing, folder: Path, overwrite: bool) -> dict[str, Any]:
    """Writes a list file for each split, and returns the `split` argument that reads them."""
    # Otherwise a rank could remove, as old, the lists that another has just written.
    with settings.cache.derived.lock(str(folder)) if overwrite else contextlib.nullcontext():
        split = listing.splits.save(listing.index, folder, overwrite)
        if listing.contents is not None and settings.source.keys_are_positions(listing.index).any():
            for name in split.keys() & listing.splits.rows.keys():
                changes.note_rows(Path(split[name]), listing.samples_of(name))
    return split

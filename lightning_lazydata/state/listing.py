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
from lightning_lazydata.index.index import CONTENT, Index
from lightning_lazydata.index.lazy_columns import LazyColumn
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.samples.contents import ContentReader
from lightning_lazydata.splits import Splits, assign, legacy, saved
from lightning_lazydata.splits.contents import SampleSet, without_copies
from lightning_lazydata.splits.held_out import HeldOut
from lightning_lazydata.splits.named import excluded_rows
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
    #: The splits as they are without `exclude`. An excluded sample that was held out still counts as held out.
    with_excluded: Splits
    #: The rows that `exclude` names.
    excluded: frozenset[int] = frozenset()
    #: How many copies of held-out samples have left `train`.
    copies: int = 0
    #: Whether the split is not today's, but the one that an earlier release gave a checkpoint's model.
    is_legacy: bool = False
    #: Whether the split was drawn by keys, in place of one by contents that are yet to be read.
    is_stand_in: bool = False

    @functools.cached_property
    def splits(self) -> Splits:
        if not self.excluded:
            return self.with_excluded
        return self.with_excluded.without(
            self.excluded,
            lambda split: ConfigError(f"data.exclude leaves {split} empty. Exclude fewer, or change data.split."),
        )

    @property
    def is_quick(self) -> bool:
        """Whether it is for a `fast_dev_run`."""
        return self.contents is None

    def with_index(self, index: Index) -> "Listing":
        """The listing with the cache's index of the same samples. That is mapped from a file, so its own can go."""
        contents = None if self.is_quick else index.columns.get(CONTENT, self.contents)
        return dataclasses.replace(self, index=index, contents=contents)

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


def draft_listing(settings: Settings, index: Index, contents: Any = None) -> Listing:
    """The index with the split that `split` asks for. No sample is read for it: `final_listing` does that."""
    with _as_user_gave(settings):
        excluded = excluded_rows(index, settings.exclude, settings.source.anchor)
        if not _draws_by_content(settings, index):
            return Listing(index, contents, _draw(settings, index), excluded)
        if contents is not None and not isinstance(contents, ContentReader):
            return Listing(index, contents, _draw_by_content(settings, index, contents), excluded)
        # Unlike a stable draw, this one leaves no set empty by chance.
        by_keys = dataclasses.replace(settings, split=dataclasses.replace(settings.split, stable=False))
        return Listing(index, contents, _draw(by_keys, index), excluded, is_stand_in=True)


def final_listing(settings: Settings, draft: Listing, trained: Trained, scored: Listing | None) -> Listing:
    """A draft that has its contents, with the model's held-out samples back in their sets, and copies out of `train`.

    `scored` is another module's listing whose val and test count as held out too.
    """
    if draft.is_quick:
        return draft
    index, splits, data = draft.index, draft.with_excluded, draft.samples_of(None)
    positions, place = settings.source.keys_are_positions(index), settings.source.place()
    with _as_user_gave(settings):
        if draft.is_stand_in:
            splits = _draw_by_content(settings, index, draft.contents)
        saved.check_rows(data, splits, settings.split, settings.source.anchor)
        keeps = Check.CHANGED_SPLIT not in settings.accept
        if keeps and trained.held_out:
            splits = trained.held_out.keep(data, positions, splits, settings.split, place)
        left = splits if Check.COPIES in settings.accept else _without_copies(draft, splits, scored, place)
        copies = len(splits.rows.get("train", ())) - len(left.rows.get("train", ()))
        if keeps and trained.split and not trained.held_out and not legacy.is_recorded(index, left, trained.split):
            released = legacy.recorded_splits(index, trained.split, functools.partial(_draw, settings))
            if released:
                return Listing(index, draft.contents, released, draft.excluded, is_legacy=True)
    return Listing(index, draft.contents, left, draft.excluded, copies)


def _draws_by_content(settings: Settings, index: Index) -> bool:
    return settings.split.stable and bool(settings.source.keys_are_positions(index).any())


def _draw(settings: Settings, index: Index) -> Splits:
    """The splits that `split` asks for."""
    return assign(index, settings.split, settings.source.anchor, settings.cache.derived.folder, settings.source.place())


def _draw_by_content(settings: Settings, index: Index, contents: Any) -> Splits:
    """`_draw`, with a sample's content in place of its key's hash where the key is a position."""
    positions = settings.source.keys_are_positions(index)
    hashes: Any = LazyColumn(len(index), lambda rows: np.where(positions[rows], contents[rows], index.hashes[rows]))
    return _draw(settings, Index.of_columns(index.columns | {"_hash": hashes}, index.meta))


def _without_copies(draft: Listing, splits: Splits, scored: Listing | None, place: str) -> Splits:
    contents, elsewhere = draft.contents, list(map(scored.samples_of, scored.splits.held_out)) if scored else []
    if "train" not in splits.rows or not (splits.held_out or elsewhere):
        return splits
    if isinstance(contents, ContentReader) and not elsewhere:
        contents = contents.to_compare(splits["train"], np.concatenate([splits[name] for name in splits.held_out]))
    return without_copies(draft.index, contents, splits, elsewhere, place)


def with_split(settings: Settings, listing: Listing, trained: Trained) -> Trained:
    """`trained`, for a model that goes on to train with this listing."""
    split = legacy.record(listing.index, listing.splits, settings.split)
    if listing.is_legacy:
        # With only the hashes, later checkpoints of the run get the earlier release's split too.
        return dataclasses.replace(trained, split=split)
    data, train, place = listing.samples_of(None), listing.samples_of("train"), settings.source.place()
    held_out = HeldOut.of(data, train, listing.with_excluded, settings.split, place, trained.held_out)
    return dataclasses.replace(trained, split=split, held_out=held_out)


def save_split(settings: Settings, listing: Listing, folder: Path, overwrite: bool) -> dict[str, Any]:
    """Writes a list file for each split, and returns the `split` argument that reads them."""
    notes_rows = not listing.is_quick and settings.source.keys_are_positions(listing.index).any()
    # Otherwise a rank could remove, as old, the lists that another has just written.
    with settings.cache.derived.lock(str(folder)) if overwrite else contextlib.nullcontext():
        return saved.save(listing.index, listing.contents if notes_rows else None, listing.splits, folder, overwrite)

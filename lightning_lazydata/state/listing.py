"""`Listing`: a source's samples and their splits, which are found without building a cache."""

import functools
from dataclasses import dataclass

from lightning_lazydata.accept import accepting
from lightning_lazydata.config import starting_from
from lightning_lazydata.errors import ConfigError, byte_size
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.tokenize import pad_id_of
from lightning_lazydata.sources.folders.overlap import warn_of_shared_files
from lightning_lazydata.splits import Splits, assign, changes
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.survey import survey
from lightning_lazydata.state.trained import Trained
from lightning_lazydata.system import usable_memory

# What building a cache holds in memory for each line, with room for long file names.
_BUILD_BYTES = 400


@dataclass(frozen=True)
class Listing:
    """A source's index and the rows of each split. Samples are whole, not patches, and unreadable ones are included."""

    index: Index
    splits: Splits

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of each set's keys."""
        drawn_as = self.splits.drawn_as if isinstance(self.splits, changes.KeptSplits) else {}
        return {**changes.fingerprints(self.index, self.splits), **drawn_as}


def list_source(settings: Settings, trained: Trained, earlier: Listing | None = None) -> Listing:
    """Lists the source as it is now, and splits it.

    With `earlier`, its split is kept, and only the sets that the source defines take up new samples.
    """
    source = settings.source
    with starting_from(settings.folders), accepting(settings.accept):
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
    listing = split_index(settings, index, earlier)
    warn_of_shared_files(source, listing.index, listing.splits.rows)
    return listing


def split_index(settings: Settings, index: Index, earlier: Listing | None = None) -> Listing:
    """Splits an index as `list_source` does, without looking at the source."""
    source = settings.source
    with starting_from(settings.folders), accepting(settings.accept):
        splits = assign(index, settings.split, source.anchor, settings.cache.derived.folder, source.place())
    if earlier is None:
        return Listing(index, splits)
    return Listing(*changes.carried_over(index, splits, earlier.index, earlier.splits, earlier.fingerprints))

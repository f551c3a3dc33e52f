"""Refuses to score a model on samples that it was trained on, or with features that are encoded in another way."""

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.errors import ConfigError, counted
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.sources.table.features import CATEGORY
from lightning_lazydata.splits import legacy
from lightning_lazydata.splits.contents import is_copyable
from lightning_lazydata.state.checks import notes
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.settings import Settings
from lightning_lazydata.state.trained import Trained


def check_untrained(settings: Settings, listing: Listing, name: str, trained: Trained) -> None:
    """Raises if this is a val or test set with samples that the model was trained on, by what `trained` says."""
    if listing.is_quick or name not in listing.splits.held_out:
        return
    if trained.held_out is None:
        check_older_split(settings, listing, trained, [name])
        return
    data, may_repeat = listing.samples_of(None), Check.COPIES in settings.accept
    rows = trained.held_out.trained_rows(data, name, listing.with_excluded, settings.split, may_repeat)
    if len(rows := rows[~np.isin(rows, list(listing.excluded))]):
        Check.TRAINED_SAMPLES.refuse(
            f"The model was trained on {counted(len(rows), 'sample')} of {name}, such as "
            f"{listing.index.keys[int(rows[0])]!r}, so its scores would be too good. Use the data.split that it was "
            f"trained with, or take those samples out of {name}. For a new model, make a new LazyDataModule.",
            settings.accept,
            ConfigError,
        )


def check_other_part(settings: Settings, listing: Listing, split: str, trained: Trained) -> None:
    """As `check_untrained` for each set of a split, against what another part of a `Combined` has trained on."""
    # Rows of features may repeat, and the other part does not know which were held out.
    if trained.held_out and not listing.is_quick and is_copyable(listing.contents[:1]).all():
        for name in listing.splits.sets(split):
            check_untrained(settings, listing, name, trained)


def check_older_split(settings: Settings, listing: Listing, trained: Trained, names: list[str]) -> None:
    """For a checkpoint that has only hashes of its split, raises if one of these sets is no longer what it was."""
    if trained.held_out or not trained.split:
        return
    changed = legacy.changed_sets(listing.index, listing.splits, trained.split)
    if changed := [name for name in changed if name in names]:
        Check.CHANGED_SPLIT.refuse(
            f"The split has changed since the model was trained, so {' and '.join(changed)} may hold samples that it "
            "was trained on. Its checkpoint is from an earlier release, which did not keep the held-out samples. "
            "Restore the files and data.split.",
            settings.accept,
            ConfigError,
        )


def check_notes(settings: Settings, listing: Listing, name: str, encoding: Encoding | None) -> None:
    """For a model with no checkpoint state, raises if the cache's notes speak against giving it this set.

    They do if it may have trained on the set, or on features with another encoding.
    """
    if listing.is_quick:
        return
    if encoding and not notes.is_noted(settings, encoding) and _needs_fit(listing.index):
        Check.NEW_FEATURES.refuse(
            f"No fit is known on the training rows of {settings.source.place()}, so the codes and means of its "
            "features may not be those that the model learned. Give the Trainer the module, and ckpt_path.",
            settings.accept,
            ConfigError,
        )
    if notes.contradicts_notes(settings, listing, name):
        Check.CHANGED_SPLIT.refuse(
            f"{settings.source.place()} has changed since the last fit on it, and {name} now has samples that were "
            "trained on. Give the Trainer the module and ckpt_path, since a checkpoint keeps the held-out samples, or "
            "restore the files.",
            settings.accept,
            ConfigError,
        )


def _needs_fit(index: Index) -> bool:
    """Whether its features depend on the training split, as plain numbers with none missing do not."""
    if not (meta := index.meta.features):
        return False
    if meta["standardize"] or CATEGORY in meta["kinds"]:
        return True
    values = index.columns["features"]
    return meta["missing"] == "mean" and any(np.isnan(values[block]).any() for block in blocks(len(values)))

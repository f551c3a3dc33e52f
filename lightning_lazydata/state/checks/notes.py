"""The cache's notes of each fit, which guard a model that comes with no checkpoint state.

That is so under `ddp_spawn`, and when only the weights are loaded. Notes never change a split. Where the cache cannot
be written there are none.
"""

import os

import numpy as np

from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.splits.contents import SampleSet, among
from lightning_lazydata.splits.held_out import MOST_KEPT
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.settings import Settings

_FORMAT, _IN_MEMORY = 1, "data in memory"


def note_split(settings: Settings, listing: Listing, part: Settings, train: SampleSet) -> None:
    """Notes the drawn sets of a fit, and samples that it trains on. `part` has those: in a `Combined`, any part."""
    if not (drawn := listing.splits.drawn(settings.split)):
        return
    derived, subject = settings.cache.derived, _subject(settings)
    sets = np.array([train.fingerprint(), *(_fingerprint(listing, name) for name in drawn)], np.uint64)
    with derived.lock(subject):
        old = derived.load_listing(subject, _FORMAT) or {"sets": sets[:0], "trained": sets[:0]}
        if not np.isin(sets, old["sets"]).all():
            trained = np.union1d(old["trained"], _marks(part, train, train.some_rows(MOST_KEPT)))
            notes = {"sets": np.union1d(old["sets"], sets), "trained": trained[: 4 * MOST_KEPT]}
            derived.save_listing(subject, _FORMAT, notes)


def contradicts_notes(settings: Settings, listing: Listing, name: str) -> bool:
    """Whether a drawn set is one that no noted fit had, and has samples that one of them trained on."""
    if name not in listing.splits.drawn(settings.split):
        return False
    notes, scored = settings.cache.derived.load_listing(_subject(settings), _FORMAT), listing.samples_of(name)
    if notes is None or np.uint64(_fingerprint(listing, name)) in notes["sets"]:
        return False
    return any(among(notes["trained"], _marks(settings, scored, rows)).any() for rows, _, _ in scored.blocks())


def note_encoding(settings: Settings, encoding: Encoding) -> None:
    """Notes that a model trains on features with these codes and means."""
    if not is_noted(settings, encoding):
        settings.cache.derived.save_listing(_features_subject(encoding), _FORMAT, {"noted": np.ones(1, bool)})


def is_noted(settings: Settings, encoding: Encoding) -> bool:
    """Whether a noted fit had these very codes and means."""
    return settings.cache.derived.load_listing(_features_subject(encoding), _FORMAT) is not None


def place_of_pool(settings: Settings) -> str:
    """Where the data is that splits are drawn from. Data in memory has no name that lasts while it grows."""
    parts = settings.source.parts if isinstance(settings.source, Joined) else [(settings.source, None)]
    pool = [part for part, split in parts if split in (None, "train")]
    on_disk = pool and all(part.root and os.path.exists(part.root) for part in pool)
    return " + ".join(part.place() for part in pool) if on_disk else _IN_MEMORY


def _subject(settings: Settings) -> str:
    return f"the fits on {place_of_pool(settings)} ({settings.split.to_stored()})"


def _features_subject(encoding: Encoding) -> str:
    # Rounded, since the order of the rows changes the last digits of a sum.
    mean, std = np.array([encoding.mean, encoding.std], np.float32).tolist()
    return f"a fit on the features {hash_of(encoding.to_stored() | {'mean': mean, 'std': std})}"


def _fingerprint(listing: Listing, name: str) -> int:
    return SampleSet(listing.index, listing.contents, listing.splits_with_excluded[name]).fingerprint()


def _marks(settings: Settings, samples: SampleSet, rows: Array) -> Array:
    """What these rows are known by: their contents and, since a file may be edited, their names."""
    named = ~settings.source.keys_are_positions(samples.index)[rows] & (place_of_pool(settings) != _IN_MEMORY)
    return np.concatenate([samples.contents[rows], samples.index.hashes[rows[named]]])

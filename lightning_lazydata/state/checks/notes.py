"""The cache's notes of each fit, which guard a model that comes with no checkpoint state.

That is so under `ddp_spawn`, and when only the weights are loaded. A source's notes are those of its place, and of any
place that it was moved from or takes in as a part. Notes never change a split. Where the cache cannot be written there
are none.
"""

import os
from collections.abc import Iterator

import numpy as np

from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import hash_of
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import among
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.derived_files import pack_texts, unpack_texts
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.splits.contents import SampleSet
from lightning_lazydata.splits.held_out import MOST_KEPT
from lightning_lazydata.state.listing import Listing
from lightning_lazydata.state.settings import Settings

_FORMAT = 3
#: How many of a source's contents are noted to estimate what it shares with another.
_SKETCH = 1024


def note_split(settings: Settings, listing: Listing, part: Settings, train: SampleSet) -> None:
    """Notes the drawn sets of a fit, and samples that it trains on. `part` has those: in a `Combined`, any part."""
    if not (drawn := _drawn(settings, listing)):
        return
    derived, fits, place = settings.cache.derived, _subject(settings), _place(settings)
    sets = np.array([train.fingerprint(), *(_fingerprint(listing, name) for name in drawn)], np.uint64)
    with derived.lock(fits):
        old = derived.load_listing(f"{fits} at {place}", _FORMAT) or {"sets": sets[:0], "trained": sets[:0]}
        if not np.isin(sets, old["sets"]).all():
            trained = np.union1d(old["trained"], _marks(part, train, train.some_rows(MOST_KEPT)))
            new = {"sets": np.union1d(old["sets"], sets), "trained": trained[: 4 * MOST_KEPT]}
            source = {"sketch": _sketch(listing), **pack_texts("roots", Texts.of(map(_root, _parts(settings))))}
            derived.save_listing(f"{fits} at {place}", _FORMAT, new | source)
            sizes = derived.load_listing(fits, _FORMAT) or {}
            derived.save_listing(fits, _FORMAT, sizes | {place: np.array([len(listing.index)])})


def contradicts_notes(settings: Settings, listing: Listing, name: str) -> bool:
    """Whether a drawn set is one that no noted fit had, and has samples that one of them trained on."""
    if name not in _drawn(settings, listing) or not (notes := list(_notes_of(settings, listing))):
        return False
    fingerprint, scored = np.uint64(_fingerprint(listing, name)), listing.samples_of(name)
    if any(fingerprint in note["sets"] for note in notes):
        return False
    marks = (_marks(settings, scored, rows) for rows, _, _ in scored.blocks())
    return any(among(note["trained"], block).any() for block in marks for note in notes)


def note_encoding(settings: Settings, encoding: Encoding) -> None:
    """Notes that a model trains on features with these codes and means."""
    if not is_noted(settings, encoding):
        settings.cache.derived.save_listing(_features_subject(encoding), _FORMAT, {"noted": np.ones(1, bool)})


def is_noted(settings: Settings, encoding: Encoding) -> bool:
    """Whether a noted fit had these very codes and means."""
    return settings.cache.derived.load_listing(_features_subject(encoding), _FORMAT) is not None


def _notes_of(settings: Settings, listing: Listing) -> Iterator[dict[str, Array]]:
    """The notes of the fits on this source and `split`, one for each place."""
    derived, fits, here = settings.cache.derived, _subject(settings), _place(settings)
    sizes, count = derived.load_listing(fits, _FORMAT) or {}, len(listing.index)
    for place in {here, *(place for place, size in sizes.items() if count / 2 <= size[0] <= 2 * count)}:
        note = derived.load_listing(f"{fits} at {place}", _FORMAT)
        if note and (place == here or _was_this_source(note, settings, listing)):
            yield note


def _was_this_source(note: dict[str, Array], settings: Settings, listing: Listing) -> bool:
    """Whether each root of another place's note is gone or is one of ours, and most of the samples are the same."""
    roots, own = list(unpack_texts("roots", note)), set(map(_root, _parts(settings)))
    moved = all(root in own or (os.path.isabs(root) and not os.path.exists(root)) for root in roots)
    return bool(roots and own and moved) and _are_mostly_shared(note["sketch"], _sketch(listing))


def _sketch(listing: Listing) -> Array:
    """The lowest contents of a source: a random sample that has the same ones in every source that has them."""
    lowest = np.zeros(0, np.uint64)
    # An export's rows that are in no split have 0.
    for _, contents, _ in listing.samples_of(None).blocks():
        lowest = np.sort(np.concatenate([lowest, contents[contents != 0]]))[:_SKETCH]
    return lowest


def _are_mostly_shared(*sketches: Array) -> bool:
    """Whether each of two sources has at least half of the other's samples."""
    limit = min((sketch[-1] for sketch in sketches if len(sketch) == _SKETCH), default=np.iinfo(np.uint64).max)
    first, second = (sketch[sketch <= limit] for sketch in sketches)
    return 2 * len(np.intersect1d(first, second)) >= max(len(first), len(second))


def _drawn(settings: Settings, listing: Listing) -> list[str]:
    """The sets that come from a draw. Those of an export were drawn when it was written."""
    return listing.splits.held_out if isinstance(settings.source, Exported) else listing.splits.drawn(settings.split)


def _parts(settings: Settings) -> list[Source]:
    """The sources that splits are drawn from, or none for data in memory, which has no name that lasts as it grows."""
    parts = settings.source.parts if isinstance(settings.source, Joined) else [(settings.source, None)]
    pool = [part for part, split in parts if split in (None, "train")]
    return pool if all(isinstance(part, Exported) or (part.root and os.path.exists(part.root)) for part in pool) else []


def _place(settings: Settings) -> str:
    return hash_of([part.place() for part in _parts(settings)])


def _root(part: Source) -> str:
    return str(part.root or part.place())


def _subject(settings: Settings) -> str:
    return (
        "the fits on exports" if isinstance(settings.source, Exported) else f"the fits ({settings.split.to_stored()})"
    )


def _features_subject(encoding: Encoding) -> str:
    # Rounded, since the order of the rows changes the last digits of a sum.
    mean, std = np.array([encoding.mean, encoding.std], np.float32).tolist()
    return f"a fit on the features {hash_of(encoding.to_stored() | {'mean': mean, 'std': std})}"


def _fingerprint(listing: Listing, name: str) -> int:
    return SampleSet(listing.index, listing.contents, listing.with_excluded[name]).fingerprint()


def _marks(settings: Settings, samples: SampleSet, rows: Array) -> Array:
    """What these rows are known by: their contents and, since a file may be edited, their names."""
    named = ~settings.source.keys_are_positions(samples.index)[rows] & bool(_parts(settings))
    return np.concatenate([samples.contents[rows], samples.index.hashes[rows[named]]])

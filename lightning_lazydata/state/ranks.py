"""How the other ranks open the data that rank 0 has prepared, without listing the source themselves."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lightning.pytorch import Trainer

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.index.index import Index
from lightning_lazydata.samples.copies import CachedCopies
from lightning_lazydata.sampling import distributed
from lightning_lazydata.state.prepared import Prepared
from lightning_lazydata.state.settings import Settings


@dataclass(frozen=True)
class Handle:
    """What one rank tells another of its prepared data. Paths start at the cache's folder."""

    #: The index's file, unless it is only in memory. Its name is a hash of its content, labels included.
    index: Path | None
    #: A hash of the keys of each set.
    splits: dict[str, str]
    #: The file of the offline copies' index.
    copies: Path | None

    @classmethod
    def of(cls, settings: Settings, prepared: Prepared) -> Self:
        folder, index = settings.cache.folder, prepared.whole.index.path
        copies = prepared.copies.stored.index.path if isinstance(prepared.copies, CachedCopies) else None
        hashes = prepared.splits.fingerprints(prepared.samples.index)
        return cls(index and index.relative_to(folder), hashes, copies and copies.relative_to(folder))


def exchange(trainer: Trainer, settings: Settings, own: Handle | None) -> Handle | None:
    """The handle that this rank should open: rank 0's, or its own node's first rank's. Every rank must call this."""
    first, local = distributed.from_rank_zero(trainer, own), distributed.from_node_leader(trainer, own)
    if first is None or trainer.is_global_zero:
        return None
    # A node with its own cache has other shards if it built with other workers, and so other index files.
    shared = all((settings.cache.folder / file).exists() for file in (first.index, first.copies) if file)
    return local if local and local.splits == first.splits and not shared else first


def matched(settings: Settings, prepared: Prepared, handle: Handle) -> Prepared:
    """`prepared` with the handle's offline copies. Raises unless it has the handle's splits."""
    if Handle.of(settings, prepared).splits != handle.splits:
        raise ConfigError(
            f"This rank finds other samples or splits in {settings.source.place()} than rank 0 does. Give every node "
            "the same data, and every rank the same data.split."
        )
    if (offline := settings.offline) and (index := load_index(settings, handle.copies)) is not None:
        return dataclasses.replace(prepared, copies=offline.open(prepared.whole, index))
    return prepared


def load_index(settings: Settings, file: Path | None) -> Index | None:
    """Maps one of a handle's indexes, or returns None if this node has no such file."""
    with contextlib.suppress(OSError, ValueError):
        return Index.load(settings.cache.folder / file) if file else None
    return None

"""Groups of samples that a random split keeps together.

The column `_group` has the groups that the user named, which no split may divide. `DRAW_GROUP` has those that a source
found by itself, such as the rows that share an image. Only draws keep to these, since lists may divide them on purpose.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from lightning_lazydata.fields.sample import Array

#: The index's column with a hash of each sample's found group, or 0 for a sample that is in none.
DRAW_GROUP = "_draw_group"


def merge_groups(groups: Array, links: Sequence[Array]) -> Array:
    """Merges the groups of samples that have a value in common in any of `links`, where 0 is no value.

    A merged group gets the least of its groups' hashes, so the order of the samples plays no part.
    """
    names, own = np.unique(groups, return_inverse=True)
    values = np.concatenate(links)
    starts, ends = np.tile(own, len(links))[values != 0], np.unique(values[values != 0], return_inverse=True)[1]
    size = len(names) + len(ends)
    graph = sparse.coo_array((np.ones(len(ends), bool), (starts, len(names) + ends)), (size, size))
    merged = sparse.csgraph.connected_components(graph, directed=False)[1][: len(names)]
    _, firsts, places = np.unique(merged, return_index=True, return_inverse=True)
    return np.asarray(names[firsts][places][own])


def shared_file_groups(names: Array, files: Sequence[Array]) -> Array | None:
    """The `DRAW_GROUP` column that joins samples which share a file, or None if none do.

    `names` has a hash of each sample's first file, by a name that does not depend on the machine. Each of `files` has
    the hashes of one field's files.
    """
    every = np.concatenate(files)
    if len(np.unique(every[every != 0])) == np.count_nonzero(every):
        return None
    merged = merge_groups(np.arange(len(names)), files)
    least = np.full(len(names), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, merged, names)
    return np.asarray(np.where(np.bincount(merged)[merged] > 1, least[merged], np.uint64(0)))

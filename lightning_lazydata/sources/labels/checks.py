"""Refuses labels that are likely to be misread: two spellings of a class, quantities as classes, a bare `val`."""

import functools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import SourceError, log, some
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.labels.cells import WHOLE_NUMBER
from lightning_lazydata.splits.names import split_of

_MOST_COMPARED = 100_000
# Up to this many whole numbers are taken for classes, whichever they are.
_FEW_NUMBERS = 10
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in letter case or width, spacing, unseen characters or a closing mark.

    Single characters keep their case, since `a` and `A` are two classes of handwriting.
    """
    groups = defaultdict(list)
    for name in names:
        narrow = " ".join(unicodedata.normalize("NFKC", _TERMINAL_COLOUR.sub("", name)).split())
        folded = "".join(filter(str.isprintable, narrow)).strip(" '\"").rstrip(".,;:").casefold()
        groups[folded if len(folded) > 1 else narrow].append(name)
    return [group for group in groups.values() if len(group) > 1]


def describe_spellings(groups: Sequence[Sequence[str]]) -> str:
    return some([" and ".join(map(repr, group)) for group in groups], 3)


def check_spellings(classes: Sequence[str], place: object) -> None:
    if len(classes) > _MOST_COMPARED or not (groups := spelt_alike(classes)):
        return
    plainest = functools.partial(min, key=lambda name: (len(name), not name.islower(), not name.isascii()))
    merged = {name: plainest(group) for group in groups[:10] for name in group if name != plainest(group)}
    raise SourceError(
        f"{place}: {describe_spellings(groups)} may be spellings of one class. To merge them, set "
        f"data.source.classes={ {**merged, '*': '*'} }. To keep them apart, list every class there, or give "
        "{'*': '*'}."
    )


def check_not_quantities(classes: Sequence[str], what: str, fix: str, highest: float = math.inf) -> None:
    """Refuses many classes that are whole numbers up to `highest` and do not count up from 0 or 1, such as ages."""
    if not classes or not all(map(WHOLE_NUMBER.fullmatch, classes)):
        return
    if (first := min(map(int, classes))) in (0, 1) and max(map(int, classes)) - first < len(classes):
        return
    if len(classes) > _FEW_NUMBERS and max(map(int, classes)) <= highest:
        raise SourceError(
            f"{what} has the {len(classes):,} numbers {some(list(classes))}, which may be classes or quantities. {fix}"
        )
    log.info("%s: the labels %s are the classes 0 to %d", what, some(list(classes), _FEW_NUMBERS), len(classes) - 1)


def check_val_has_targets(index: Index, place: object) -> None:
    """Refuses a validation set with no labels, masks or boxes, if `train` has them."""
    splits = index.meta.splits
    if "train" not in splits or "val" not in map(split_of, splits) or len(index) > lazy_columns.MOST_IN_MEMORY:
        return
    having: set[str] = set()
    for rows in lazy_columns.blocks(len(index)):
        targets = index.columns["_annotated"][rows] if "_annotated" in index.columns else index.labelled(rows)
        having.update(splits[code] for code in np.unique(index.columns["_split"][rows][targets]))
    if "train" in having and (bare := [name for name in splits if split_of(name) == "val" and name not in having]):
        Check.UNLABELLED_VAL.refuse(
            f"{place}: {bare[0]} has no labels, though train has, so validation would get no targets. Label it, as "
            "with a folder for each class or a table of its own: source={'train': ..., 'val': ...}. Or give it as "
            "predict, and val is split off from train."
        )

"""Checks a table's index for missing labels, odd flags, two spellings of a category, and numbers read as text."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError, SourceError, counted, log
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.sources.labels.cells import FORMULA_ERRORS, TextColumn, is_code, is_missing
from lightning_lazydata.sources.labels.checks import describe_spellings, spelt_alike

BLANK = "blank"
_LOOKED_AT = 200_000
# As in 1,234.5 or 1.234,5 or 1 234.
_WITH_THOUSANDS = re.compile(r"[-+]?\d{1,3}([,. ])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")


def flag_values(given: Any) -> dict[float | str, float]:
    """The `flag_values` argument, checked."""
    try:
        values = config.plain(given).items()
        return {key if key == BLANK else float(key): math.nan if new is None else float(new) for key, new in values}
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"data.source.flag_values cannot be {given!r}. Map {BLANK} or a number to a number, or to null for NaN, "
            f"as in {{{BLANK}: 0, -1: 1}}."
        ) from error


def with_flags(index: Index, values: Mapping[float | str, float], classes: Sequence[str], place: object) -> Index:
    """The index of a table with several label columns, with `values` applied, and `classes` if they hold flags."""
    labels, columns = index.columns["label"], index.columns
    if values:
        # A split with no flags at all has no labels.
        splits = columns.get("_split", np.zeros(len(index), np.int16))
        in_use = np.isin(splits, np.unique(splits[index.labelled()]))[:, None]
        cases = [(np.isnan(labels) & in_use) if old == BLANK else labels == old for old in values]
        labels = np.select(cases, list(values.values()), labels).astype(np.float32)
        index = Index.of_columns({**columns, "label": labels}, index.meta)
    blanks = unsure = 0
    for rows in blocks(len(index)):
        flags = labels[rows][index.labelled(rows)]
        if not (index.classes or np.isin(flags[~np.isnan(flags)], (-1, 0, 1, *values.values())).all()):
            return index
        blanks, unsure = blanks + int(np.isnan(flags).sum()), unsure + int((flags == -1).sum())
    unmapped: dict[int | str, str] = {}
    if blanks and BLANK not in values and not any(map(math.isnan, values.values())):
        unmapped[BLANK] = counted(blanks, "blank cell")
    if unsure and -1 not in values:
        unmapped[-1] = f"-1 in {counted(unsure, 'cell')}"
    if unmapped:
        raise SourceError(
            f"{place}: the label columns have {' and '.join(unmapped.values())} among their flags. If that means no, "
            f"set data.source.flag_values={dict.fromkeys(unmapped, 0)}; there, null gives NaN, for a loss that skips "
            "it. For quantities, set data.source.label_type=regression."
        )
    return index if index.classes else index.with_meta(classes=list(classes))


def check_categories(index: Index, confirmed: Sequence[str], place: object) -> None:
    """Refuses a feature's categories that are spelt alike. Of a large table, evenly spaced rows are looked at."""
    step = -(-len(index) // _LOOKED_AT)
    for name in index.meta.features["names"] if index.meta.features else ():
        if name in confirmed or (texts := index.columns.get(f"_category:{name}")) is None:
            continue
        hashes, found = index.columns[f"_category_hash:{name}"][::step], set[str]()
        for rows in blocks(len(hashes)):
            found.update(texts.take((rows.start + np.unique(hashes[rows], return_index=True)[1]) * step))
        if groups := spelt_alike(sorted(found)):
            raise SourceError(
                f"{place}: {name} has {describe_spellings(groups)}, which may be spellings of one category. Write them "
                "alike, or to keep them apart, list the column in data.source.categorical."
            )


def stray_text(column: TextColumn) -> str | None:
    """A cell that turns a column of numbers into text, or None if the column holds text or codes anyway.

    Such cells are numbers with marks between thousands or in full width, a spreadsheet's errors, and one word that
    stands in for a number, such as `unknown`. Several words, or digits with letters as in `B7`, are categories.
    """
    strays, numbers, word = list[str](), list[int](), None
    for code, text in enumerate(texts := column.texts()):
        narrow = unicodedata.normalize("NFKC", text)
        if text.isascii() and is_code(text):
            return None
        if column.number(text) is not None:
            numbers += [] if is_missing(text) else [code]
        elif text in FORMULA_ERRORS or _WITH_THOUSANDS.fullmatch(narrow) or column.number(narrow) is not None:
            strays.append(text)
        elif word is None and not any(map(str.isdigit, text)):
            word = code
        else:
            return None
    if word is not None:
        rows = np.bincount(column.codes)
        return texts[word] if rows[word] <= rows[numbers].sum() else None
    return next((text for text in strays if numbers or text not in FORMULA_ERRORS), None)


def check_named_labels(index: Index, listed: Collection[str], place: object) -> None:
    """Refuses rows that lack some of several labels, and classes that are spelt alike and were not `listed`."""
    for name, field in index.meta.label_fields.items():
        if name not in listed and (groups := spelt_alike(index.meta.labels[name] or ())):
            raise SourceError(
                f"{place}: {name} has {describe_spellings(groups)}, which may be spellings of one class. Write "
                f"them alike, or to keep them apart, list every class as data.source.label.{name}."
            )
        if count := sum(
            int((index.labelled(rows) & ~index.labelled(rows, field)).sum()) for rows in blocks(len(index))
        ):
            Check.MISSING_LABELS.refuse(
                f"{place}: {name} is empty in {counted(count, 'row')} with another label. Fill it in, or have the loss "
                "skip -1 for a missing class and NaN for a missing number."
            )


def log_unlabelled(index: Index, what: str, place: object) -> None:
    """Logs the rows that lack a label, mask or target where others have one, since they are left out of training."""
    held_out = [code for code, name in enumerate(index.meta.splits) if name in ("test", "predict")]
    columns, count, first, any_annotated = index.columns, 0, list[int](), False
    for rows in blocks(len(index)):
        annotated = columns["_annotated"][rows] if "_annotated" in columns else index.labelled(rows)
        unlabelled = ~annotated & ~np.isin(columns["_split"][rows], held_out) if held_out else ~annotated
        first += columns["_line"][rows][unlabelled][: 5 - len(first)].tolist()
        count, any_annotated = count + int(unlabelled.sum()), any_annotated or bool(annotated.any())
    if count and any_annotated:
        what = f"{counted(count, 'row')} with no {what}"
        more = f" and {count - len(first):,} more" if count > len(first) else ""
        log.info("%s: %s, left for predict: %s%s", place, what, ", ".join(map(str, first)), more)

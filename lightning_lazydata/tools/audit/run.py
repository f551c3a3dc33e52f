"""Runs an audit: finds unreadable samples, duplicates across splits or labels, and classes that a split lacks.

It reads the source directly, so the pipeline and the cache play no part.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.accept import Check
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.splits import Splits
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.tools.audit.near_duplicates import families
from lightning_lazydata.tools.audit.reading import DecodedSummary, read_all
from lightning_lazydata.tools.audit.report import Audit, Findings, Group, Member, Unreadable
from lightning_lazydata.tools.text import label_text


def audit(state: ModuleState, limit: int) -> Audit:
    """Audits the data. `limit` is the most entries in any one list of the report."""
    limit = config.whole_number(limit, "limit")
    # Copies stay in train, to be reported.
    settings = dataclasses.replace(state.settings, accept=state.settings.accept | {Check.COPIES})
    listing = ModuleState(settings).list_anew()
    index, splits = listing.index, listing.splits
    summary = read_all(settings.source, index, settings.pipeline.schema, settings.cache.executor)
    readable = np.ones(len(index), bool)
    readable[list(summary.unreadable)] = False
    names: list[str | None] = [*splits.rows, None]
    split_of = np.full(len(index), -1, np.int16)
    # A sample without a label may be in predict as well as in test, which comes first.
    for code, rows in reversed(list(enumerate(splits.rows.values()))):
        split_of[rows] = code

    def members(rows: Array) -> list[Member]:
        return [Member(index.keys[row], names[split_of[row]], _label(index, summary, row)) for row in rows.tolist()]

    def groups(found: list[Array]) -> Findings[Group]:
        listed = [_group(members(rows), summary.inputs[rows], list(splits.rows), limit) for rows in found[:limit]]
        return Findings(len(found), listed)

    leaks, conflicts, others = [], [], 0
    for rows in _copies(summary, np.flatnonzero(readable)):
        copies = members(rows)
        if is_leak := len({member.split for member in copies} - {None}) > 1:
            leaks.append(rows)
        if len({member.label for member in copies} - {""}) > 1:
            conflicts.append(rows)
        elif not is_leak:
            others += 1
    unreadable = [Unreadable(index.keys[row], reason) for row, reason in sorted(summary.unreadable.items())]
    lacking = _missing_classes(index, splits, summary, readable)
    missing = {name: Findings.of(classes, limit) for name, classes in lacking if classes}
    return Audit(len(index), Findings.of(unreadable, limit), groups(leaks), groups(conflicts), missing, others)


def _copies(summary: DecodedSummary, rows: Array) -> Iterator[Array]:
    """The rows of each group of copies, larger groups first."""
    _, firsts, family = np.unique(summary.inputs[rows], return_index=True, return_inverse=True)
    if summary.thumbnails is not None:
        # Compare only one thumbnail from each set of exact copies.
        family = families(summary.thumbnails, rows[firsts])[family]
    _, first_members, family, sizes = np.unique(family, return_index=True, return_inverse=True, return_counts=True)
    by_family, ends = rows[np.argsort(family, kind="stable")], np.cumsum(sizes)
    for number in np.lexsort((first_members, -sizes))[: np.count_nonzero(sizes > 1)]:
        yield by_family[ends[number] - sizes[number] : ends[number]]


def _group(members: list[Member], inputs: Array, splits: list[str], limit: int) -> Group:
    """The report of these copies, whose hashes are `inputs`. It lists first the members with a new split or label."""
    seen: Counter[tuple[str, str | None]] = Counter()

    def rank(member: Member) -> tuple[int, int]:
        kinds = ("split", member.split), ("label", member.label)
        before = sorted(seen[kind] for kind in kinds)
        seen.update(kinds)
        return before[0], before[1]

    counts = Counter(member.split for member in members)
    shown = sorted(sorted(members, key=rank)[:limit], key=lambda member: [*splits, None].index(member.split))
    match = "exact" if len(np.unique(inputs)) == 1 else "near"
    return Group(match, {split: counts[split] for split in splits if counts[split]}, Findings(len(members), shown))


def _label(index: Index, summary: DecodedSummary, row: int) -> str:
    """A row's label as text, or an empty one. For masks and boxes it lists their classes, which a resize keeps."""
    columns, classes = index.columns, index.meta.classes
    if "_annotated" in columns and not columns["_annotated"][row]:
        return ""
    if index.box_labels is not None:
        boxes = sorted(Counter(index.box_labels[row].tolist()).items())
        return ", ".join(f"{count} {classes[number]}" for number, count in boxes) or "no boxes"
    in_mask = [classes[number] for number in np.flatnonzero(np.unpackbits(summary.mask_classes[row]))]
    return label_text(columns["label"][row], classes) if "label" in columns else ", ".join(in_mask)


def _missing_classes(
    index: Index, splits: Splits, summary: DecodedSummary, readable: Array
) -> Iterator[tuple[str, list[str]]]:
    """Each split's name and the classes that it lacks. A split with no labels, as test often is, is skipped."""
    columns, classes = index.columns, index.classes
    has_target = columns.get("_annotated", index.labelled() | summary.mask_classes.any(axis=1))
    for name, rows in splits.rows.items():
        if not classes or name == "predict" or not has_target[rows].any():
            continue
        rows = rows[readable[rows]]
        if index.box_labels is not None:
            # Class 0 is the background, which no box has.
            present = np.append(index.box_labels.take(rows).values, 0)
        elif index.class_ids is not None:
            present = index.class_ids[rows]
        elif "label" in columns:
            present = np.flatnonzero((columns["label"][rows] > 0).any(axis=0))
        else:
            present = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(summary.mask_classes[rows], axis=0)))
        yield name, [classes[number] for number in np.setdiff1d(np.arange(len(classes)), present)]

"""The report of an audit. Each list in it is cut to a limit, and keeps its full count."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lightning_lazydata.errors import counted
from lightning_lazydata.tools.text import table

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Findings(Generic[_Item]):
    """The number of findings of one type, and the first few of them."""

    count: int
    listed: list[_Item]

    def lines(self, show: Callable[[list[_Item]], str]) -> str:
        left_out = self.count - len(self.listed)
        return show(self.listed) + (f"\nand {left_out:,} more" if left_out else "")


@dataclass(frozen=True)
class Member:
    """One sample in a group of duplicates."""

    key: str
    #: None for a sample that data.split leaves unused.
    split: str | None
    label: str


@dataclass(frozen=True)
class Group:
    """A group of duplicates. If its list is cut short, samples with different splits and labels are kept first."""

    #: `exact` if all have the same bytes, else `near`.
    match: str
    #: How many of the samples each split has.
    splits: dict[str, int]
    samples: Findings[Member]

    def __str__(self) -> str:
        counts = ", ".join(f"{name} {count:,}" for name, count in self.splits.items())
        members = self.samples.lines(lambda listed: table((m.split or "unused", m.key, m.label) for m in listed))
        return f"{self.match} copies ({counts or 'unused'})\n{_indented(members)}"


@dataclass(frozen=True)
class Unreadable:
    """A sample that cannot be read, and why."""

    key: str
    reason: str


@dataclass(frozen=True)
class Audit:
    """The report of `lazydata audit`."""

    samples: int
    unreadable: Findings[Unreadable]
    across_splits: Findings[Group]
    conflicting_labels: Findings[Group]
    #: The classes that each split lacks. Splits that lack none are left out.
    missing_classes: dict[str, Findings[str]]
    #: Groups of copies that agree in split and label. They skew no score, so they are only counted.
    other_duplicates: int

    @property
    def failed(self) -> bool:
        """Whether it found faults. A missing class is not one: it is often intended, as in a small validation set."""
        return bool(self.unreadable.count or self.across_splits.count or self.conflicting_labels.count)

    def __str__(self) -> str:
        def groups(listed: list[Group]) -> str:
            return "\n".join(map(str, listed))

        unreadable = self.unreadable.lines(lambda listed: "\n".join(f"{one.key}: {one.reason}" for one in listed))
        missing = "\n".join(
            f"{split} lacks {names.lines(', '.join)}".replace("\n", " ")
            for split, names in self.missing_classes.items()
        )
        sections = (
            ("Unreadable", self.unreadable.count, "sample", unreadable),
            ("Duplicates across splits", self.across_splits.count, "group", self.across_splits.lines(groups)),
            (
                "Duplicates with conflicting labels",
                self.conflicting_labels.count,
                "group",
                self.conflicting_labels.lines(groups),
            ),
            ("Missing classes", len(self.missing_classes), "split", missing),
        )
        lines = [f"Read {counted(self.samples, 'sample')}."]
        lines += [
            f"{title}: {counted(count, noun)}\n{_indented(text)}" if count else f"{title}: none"
            for title, count, noun, text in sections
        ]
        if self.other_duplicates:
            lines.append(f"Duplicates with one split and label: {counted(self.other_duplicates, 'group')}, not listed")
        listings: list[Findings[Any]] = [self.unreadable, self.across_splits, self.conflicting_labels]
        listings += self.missing_classes.values()
        listings += [group.samples for group in (*self.across_splits.listed, *self.conflicting_labels.listed)]
        if any(listing.count > len(listing.listed) for listing in listings):
            lines.append("Some lists were cut short. Raise --limit to see more.")
        return "\n".join(lines)


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")

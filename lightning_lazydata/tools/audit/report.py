"""The report of an audit. Each list in it is cut to a limit, and keeps its full count."""

import textwrap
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

    @classmethod
    def of(cls, found: list[_Item], limit: int) -> "Findings[_Item]":
        return cls(len(found), found[:limit])

    def more(self, start: str = "\n") -> str:
        """The text that counts those which are not listed, if there are any."""
        return f"{start}and {self.count - len(self.listed):,} more" if self.count > len(self.listed) else ""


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
        members = table((one.split or "unused", one.key, one.label) for one in self.samples.listed)
        return f"{self.match} copies ({counts or 'unused'})\n{textwrap.indent(members + self.samples.more(), '  ')}"


@dataclass(frozen=True)
class Unreadable:
    """A sample that cannot be read, and why."""

    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}"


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
        unreadable, leaks, conflicts = self.unreadable, self.across_splits, self.conflicting_labels
        missing = [f"{name} lacks {', '.join(one.listed)}{one.more(' ')}" for name, one in self.missing_classes.items()]
        lines = [
            f"Read {counted(self.samples, 'sample')}.",
            _section("Unreadable", unreadable, "sample"),
            _section("Duplicates across splits", leaks, "group"),
            _section("Duplicates with conflicting labels", conflicts, "group"),
            _section("Missing classes", Findings(len(missing), missing), "split"),
        ]
        if self.other_duplicates:
            lines.append(f"Duplicates with one split and label: {counted(self.other_duplicates, 'group')}, not listed")
        listings: list[Findings[Any]] = [unreadable, leaks, conflicts, *self.missing_classes.values()]
        listings += [group.samples for group in (*leaks.listed, *conflicts.listed)]
        if any(listing.count > len(listing.listed) for listing in listings):
            lines.append("Some lists were cut short. Raise --limit to see more.")
        return "\n".join(lines)


def _section(title: str, found: Findings[Any], noun: str) -> str:
    body = textwrap.indent("\n".join(map(str, found.listed)) + found.more(), "  ")
    return f"{title}: {counted(found.count, noun)}\n{body}" if found.count else f"{title}: none"

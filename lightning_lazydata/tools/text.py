"""Lays out the text of reports."""

from collections.abc import Iterable, Sequence

from lightning_lazydata.errors import printable


def table(rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Lays rows out in columns. `align` has a `<` or `>` for each column, and the default is `<`."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths, strict=False)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else printable(str(value)).replace("\n", r"\n").replace("\t", r"\t")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 9.5 else f"{seconds:.1f} s"

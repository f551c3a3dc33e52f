"""The text of reports: tables, durations and labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.errors import printable
from lightning_lazydata.index.index import NO_LABEL, IndexMeta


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


def name_of(number: int, classes: Sequence[str]) -> str:
    return classes[number] if 0 <= number < len(classes) else str(number)


def labels_text(sample: Mapping[str, Any], meta: IndexMeta) -> str:
    """A sample's label as text, or each of its named labels."""
    if not meta.labels:
        return label_text(sample.get("label"), meta.classes)
    texts = {name: label_text(sample.get(own), meta.label_classes[name]) for name, own in meta.label_fields.items()}
    return ", ".join(f"{name}: {text}" for name, text in texts.items() if text)


def label_text(label: Any, classes: Sequence[str]) -> str:
    """A label as text, or "" for none. It may be a class id, a multi-hot or soft label, or regression targets."""
    if label is None or isinstance(label, str):
        return label or ""
    values = np.asarray(label)
    if values.ndim == 0 and values.dtype.kind != "f":
        return "" if values == NO_LABEL else name_of(int(values), classes)
    if np.isnan(values).all():
        return ""
    if values.shape == (len(classes),):
        present = np.flatnonzero(values > 0).tolist()
        return ", ".join(classes[at] + ("" if values[at] == 1 else f" {values[at]:.2f}") for at in present) or "none"
    return ", ".join(f"{value:g}" for value in values.ravel().tolist())

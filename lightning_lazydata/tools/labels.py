"""Formats a sample's label as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_lazydata.index.index import NO_LABEL, IndexMeta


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

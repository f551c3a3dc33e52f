"""Encodes a table's features for a batch, with category codes and statistics fitted on the training split alone."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from lightning_lazydata.accept import Accepted, Check
from lightning_lazydata.cache.build.trial import evenly_spaced
from lightning_lazydata.errors import ConfigError, SourceError, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.table.features import CATEGORY, NUMBER
from lightning_lazydata.splits import Splits

MOST_CATEGORIES = 1_000_000
CELLS_AT_ONCE = 1 << 20
_TRIAL_ROWS = 4096
# Checkpoints have these keys, so they may never change.
_STORED_KEYS = ("names", "categories", "mean", "std", "standardize", "missing")


@dataclass(frozen=True)
class Encoding:
    """Turns feature columns into float32: codes categories, standardizes numbers, and fills missing values.

    Its fields are plain values, so a checkpoint can hold them. Code 0 is a missing or unseen category.
    """

    names: list[str]
    #: For each categorical column, its categories in the order of their codes, which start at 1.
    categories: dict[str, list[str]]
    mean: list[float]
    std: list[float]
    standardize: bool
    missing: str | float

    @classmethod
    def fit(cls, index: Index, rows: Array) -> Self:
        meta = index.meta.features
        assert meta is not None
        kinds = dict(zip(meta["names"], meta["kinds"], strict=True))
        categories = {name: _categories(index, rows, name) for name, kind in kinds.items() if kind == CATEGORY}
        mean, std = _moments(index.columns["features"], rows)
        return cls(meta["names"], categories, mean.tolist(), std.tolist(), meta["standardize"], meta["missing"])

    @classmethod
    def for_trial(cls, index: Index, splits: Splits) -> Self | None:
        """A quick encoding from a few rows, for trying steps before the real one exists. Its codes stay in range."""
        if not index.meta.features:
            return None
        split, rows = next(iter(splits.rows.items()))
        fitted = cls.fit(index, evenly_spaced(rows, _TRIAL_ROWS))
        return fitted if split == "train" else replace(fitted, categories={name: [] for name in fitted.categories})

    @property
    def code_counts(self) -> tuple[int, ...]:
        return tuple(len(self.categories[name]) + 1 if name in self.categories else 0 for name in self.names)

    def check(self, index: Index) -> None:
        """Raises unless the index has the feature columns that this was fitted on, with the same kinds."""
        meta = index.meta.features
        if not meta or meta["names"] != self.names:
            raise ConfigError(
                f"The model was trained on the features {some(self.names, 20)}, but the data has "
                f"{some(meta['names'], 20) if meta else 'none'}. Set data.source.features to the same columns, in "
                "that order."
            )
        for name, kind in zip(self.names, meta["kinds"], strict=True):
            if kind == NUMBER and name in self.categories:
                raise SourceError(
                    f"{name} held categories in training, but numbers here. List it in data.source.categorical."
                )
            if kind == CATEGORY and name not in self.categories:
                raise SourceError(f"{name} held numbers in training, but categories here. Write plain numbers in it.")

    def check_dtype(self, dtype: torch.dtype, accept: Accepted) -> None:
        """Raises if features that are cast to this dtype would merge categories."""
        exact = round(2 / torch.finfo(dtype).eps)
        for name, known in self.categories.items():
            if len(known) > exact:
                Check.LARGE_CODES.refuse(
                    f"{name} has {len(known):,} categories, but the precision casts a model's inputs to {dtype}, "
                    f"which holds codes only up to {exact:,}. With a Trainer, use a mixed one, such as bf16-mixed. "
                    "Fabric casts under those too, so take the codes as integers before you call the model.",
                    accept,
                    ConfigError,
                )

    @functools.cached_property
    def _terms(self) -> tuple[Array, Array, Array]:
        """For each column: the shift to subtract, the scale to multiply by, and the fill for a missing value."""
        mean, std = np.array(self.mean), np.array(self.std)
        shift = mean * self.standardize
        fill = {"mean": mean - shift, "keep": np.nan}[self.missing] if isinstance(self.missing, str) else self.missing
        return shift, 1 / std, np.broadcast_to(fill, mean.shape).astype(np.float32)

    @functools.cached_property
    def _codes(self) -> list[tuple[int, str, "_Codes"]]:
        """For each categorical feature: its position, its column in the index, and its code lookup."""
        return [(self.names.index(n), f"_category_hash:{n}", _Codes(known)) for n, known in self.categories.items()]

    def __call__(self, index: Index, rows: Array) -> Array:
        shift, scale, fill = self._terms
        raw = index.columns["features"].take(rows, axis=0)
        if self.standardize:
            raw -= shift
            raw *= scale
        features: Array = raw.astype(np.float32)
        for position, column, codes in self._codes:
            # The index has no hashes for a column whose values are all missing.
            features[:, position] = codes(index.columns[column].take(rows)) if column in index.columns else 0
        missing_at = np.flatnonzero(np.isnan(features))
        features.put(missing_at, fill[missing_at % len(fill)])
        return features

    def to_stored(self) -> dict[str, Any]:
        """Its form in checkpoints."""
        return {key: getattr(self, key) for key in _STORED_KEYS}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(**{key: stored[key] for key in _STORED_KEYS})


class _Codes:
    """Maps category hashes to codes. A table on the low bits finds most; binary search, 3 times slower, the rest."""

    def __init__(self, categories: list[str]) -> None:
        self._hashes = np.concatenate([np.zeros(1, np.uint64), hash_texts(categories)]).view(np.int64)
        self._order = np.argsort(self._hashes)
        self._sorted = self._hashes[self._order]
        self._guesses = np.zeros(1 << min(len(categories).bit_length() + 7, 22), np.int32)
        self._guesses[self._hashes & (len(self._guesses) - 1)] = np.arange(len(self._hashes))

    def __call__(self, hashes: Array) -> Array:
        hashes = hashes.view(np.int64)
        codes: Array = self._guesses.take(hashes & (len(self._guesses) - 1))
        if len(wrong := np.flatnonzero(self._hashes.take(codes) != hashes)):
            found = self._sorted.searchsorted(hashes[wrong], "right") - 1
            codes[wrong] = self._order[found] * (self._sorted[found] == hashes[wrong])
        return codes


def _blocks(rows: Array, width: int = 1) -> Iterator[Array]:
    step = max(1, CELLS_AT_ONCE // width)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _categories(index: Index, rows: Array, name: str) -> list[str]:
    hashes, texts = index.columns[f"_category_hash:{name}"], index.columns[f"_category:{name}"]
    found: dict[int, int] = {}
    for block in _blocks(rows, 8):
        distinct, firsts = np.unique(hashes[block], return_index=True)
        found |= zip(distinct.tolist(), block[firsts].tolist(), strict=True)
        found.pop(0, None)
        if len(found) > MOST_CATEGORIES:
            raise SourceError(
                f"The feature {name} has over {MOST_CATEGORIES:,} categories in the training split. If it is an id or "
                "free text, give it as data.source.key or data.source.text. If not, merge the rare ones."
            )
    return sorted(texts[row] for row in found.values())


def _moments(features: Array, rows: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, ignoring NaN. A constant column gets the deviation 1."""
    width = features.shape[1]
    count, total, squares = np.zeros((3, width))
    for block in _blocks(rows, width):
        values = features.take(block, axis=0)
        count += (~np.isnan(values)).sum(axis=0)
        total += np.nansum(values, axis=0)
    mean = total / count.clip(1)
    for block in _blocks(rows, width):
        squares += np.nansum((features.take(block, axis=0) - mean) ** 2, axis=0)
    std = np.sqrt(squares / count.clip(1))
    # Rounding errors give a constant such as 0.1 a tiny deviation, which counts as none.
    return mean, np.where(std > 1e-11 * np.abs(mean), std, 1.0)

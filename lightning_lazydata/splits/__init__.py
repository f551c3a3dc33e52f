"""Divides an index into train, val, test and predict."""

from lightning_lazydata.splits.assign import Splits, assign
from lightning_lazydata.splits.spec import SplitSpec

__all__ = ["SplitSpec", "Splits", "assign"]

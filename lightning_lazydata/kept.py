"""Other names for what is in `derived`."""

from lightning_lazydata.derived import Append, DiskArrays

__all__ = ["Append", "Kept"]

Kept = DiskArrays

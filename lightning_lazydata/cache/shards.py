"""Former home of names that are now in `shards.format`."""

from lightning_lazydata.shards.format import TABLE, size_in

__all__ = ["TABLE", "size_in"]

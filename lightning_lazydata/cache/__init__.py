"""The cache: what identifies it, how it is built, and how it is read."""

from lightning_lazydata.shards import reader

__all__ = ["reader"]

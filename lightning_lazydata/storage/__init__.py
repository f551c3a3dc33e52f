"""Storages and codecs: how the cache's shards are written. To add a storage, subclass `Storage`."""

from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec, Float16, Jpeg, Png
from lightning_lazydata.storage.files import Files
from lightning_lazydata.storage.hdf5 import HDF5
from lightning_lazydata.storage.lmdb import LMDB
from lightning_lazydata.storage.memmap import Memmap
from lightning_lazydata.storage.pt import Pt
from lightning_lazydata.storage.webdataset import WebDataset

__all__ = ["HDF5", "LMDB", "Codec", "Files", "Float16", "Jpeg", "Memmap", "Png", "Pt", "Storage", "WebDataset"]

"""Parses the `storage` and `codec` arguments."""

from collections.abc import Callable
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.storage.base import Storage
from lightning_lazydata.storage.codecs import Codec, Float16, Jpeg, Png
from lightning_lazydata.storage.files import Files
from lightning_lazydata.storage.hdf5 import HDF5
from lightning_lazydata.storage.lmdb import LMDB
from lightning_lazydata.storage.memmap import Memmap
from lightning_lazydata.storage.pt import Pt
from lightning_lazydata.storage.webdataset import WebDataset

STORAGES: dict[str, Callable[..., Storage]] = {
    "memmap": Memmap,
    "hdf5": HDF5,
    "lmdb": LMDB,
    "pt": Pt,
    "webdataset": WebDataset,
    "files": Files,
}
CODECS: dict[str, Callable[..., Codec]] = {"raw": Codec, "png": Png, "jpeg": Jpeg, "float16": Float16}


def parse_storage(storage_spec: Any, codec_spec: Any) -> tuple[Storage | None, Codec]:
    """The storage and the codec that the arguments describe. The storage is None if nothing is to be cached."""
    storage: Storage | None = None
    if storage_spec is not None:
        kinds: dict[str, Callable[..., Storage | None]] = {**STORAGES, "none": lambda: None}
        storage = config.build(storage_spec, kinds, Storage | None, "data.storage")
    codec: Codec = config.build(codec_spec, CODECS, Codec, "data.codec")
    if storage is None and codec.lossy:
        raise ConfigError(
            f"data.codec={name_of(codec)} loses detail and needs a storage. Choose one, or use codec=raw."
        )
    return storage, codec


def name_of(part: Storage | Codec | None) -> str:
    """The name by which a config chooses this storage or codec. A user's own goes by the name of its class."""
    names = {kind: name for name, kind in (STORAGES | CODECS).items()}
    return "none" if part is None else names.get(type(part), type(part).__name__)

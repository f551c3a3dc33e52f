"""The format of an export: a manifest, an index and shards, in files that are named by their checksum and size.

The manifest is written last, so an export exists whole or not at all. A name may hold only hex digits, a size and a
known suffix, so that none can lead out of the folder.
"""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import msgspec

from lightning_lazydata.errors import SourceError
from lightning_lazydata.fields.kinds import DECLARABLE

#: The second is the first with any of `_LATER_KEYS`, which a release that would ignore them must refuse.
FORMAT, LATEST_FORMAT = 1, 2
_LATER_KEYS = {"copies": 0, "offline": {}, "kinds": {}, "aligned": True, "flip_pairs": []}
MANIFEST = "export.json"
#: The index's columns that say where a sample is. One that is in no split has the shard -1.
SHARD, ROW = "_export_shard", "_export_row"
#: The same for a training sample's offline copies, with a value for each copy.
COPY_SHARDS, COPY_ROWS = "_export_copy_shards", "_export_copy_rows"

_KIND = "lightning-lazydata export"
NAME = re.compile(r"\A[0-9a-f]{16}-[0-9]{1,15}\.(index|rows\.npy|npy|h5|pt|tar)\Z")
_Name = Annotated[str, msgspec.Meta(pattern=NAME.pattern)]
_KindName = Annotated[str, msgspec.Meta(pattern=rf"\A({'|'.join(DECLARABLE)})\Z")]


def checksum_in(name: str) -> str:
    """The checksum that the name of an export's file states."""
    return name[:16]


def is_manifest(content: bytes) -> bool:
    """Whether a file was written as an export's manifest. It may be of a later format, or cut short."""
    return _KIND.encode() in content[:100]


class ExportManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of export.json. Its field names are the file's keys."""

    kind: str = _KIND
    format: int = FORMAT
    written_by: str
    #: How many samples each split has.
    splits: dict[str, int]
    codec: Literal["raw", "png", "jpeg", "float16"]
    #: What each step of `fixed` was, to tell whether a pipeline's is the same.
    fixed: dict[str, dict[str, Any]]
    #: The config of the live stages, or None if they were Python objects.
    pipeline: dict[str, Any] | None
    normalize: dict[str, Any] | Literal["dataset"] | None
    index: _Name
    #: Each shard's file and its table.
    shards: list[tuple[_Name, _Name]]
    #: How many offline copies each training sample has, and what the steps that made them were.
    copies: Annotated[int, msgspec.Meta(ge=0)] = 0
    offline: dict[str, dict[str, Any]] = {}
    #: As the DataModule's arguments of these names.
    kinds: dict[str, _KindName] = {}
    aligned: bool = True
    flip_pairs: list[tuple[int, int]] = []
    #: The source's. A release that does not know it still serves the same samples.
    ignore_index: int | None = None

    @classmethod
    def parse(cls, content: bytes, url: str) -> Self:
        if not is_manifest(content):
            raise SourceError(f"{url}/{MANIFEST} was not written by dm.export. Point data.source.root at an export.")
        try:
            fields = json.loads(content)
            if fields["format"] > LATEST_FORMAT:
                raise SourceError(
                    f"{url} is an export in format {fields['format']}, from a later release. Upgrade this package."
                )
            return msgspec.convert(fields, cls)
        except SourceError:
            raise
        except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise SourceError(f"{url}/{MANIFEST} is damaged ({error}). Copy or export it again.") from error

    def dumps(self) -> bytes:
        fields = msgspec.to_builtins(self)
        if self.ignore_index is None:
            del fields["ignore_index"]
        if not self.copies:
            fields["offline"] = {}
        fields = {key: value for key, value in fields.items() if key not in _LATER_KEYS or value != _LATER_KEYS[key]}
        if fields.keys() & _LATER_KEYS:
            fields["format"] = LATEST_FORMAT
        return json.dumps(fields, indent=1).encode()

    def shard_files(self) -> Iterator[str]:
        """The names of all the shards' data files and tables."""
        return (name for names in self.shards for name in names)

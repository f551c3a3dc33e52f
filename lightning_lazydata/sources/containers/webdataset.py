"""The `webdataset` source: tar shards, in which members that share a name up to its first dot are one sample."""

import bz2
import gzip
import json
import lzma
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm.auto import tqdm

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError, SourceError, byte_size, counted, log, some
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.user_files import MOST_LINE, open_file
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.hashing import hash_texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.sources.base import MISREAD, REDECODED, file_stamp
from lightning_lazydata.sources.concatenation import repeats
from lightning_lazydata.sources.containers.records import RecordSource, as_text
from lightning_lazydata.sources.containers.tars import Span, list_samples, regroup
from lightning_lazydata.sources.decoding.formats import EXTENSIONS, image_bytes
from lightning_lazydata.sources.derived_files import file_version, pack_texts, unpack_texts
from lightning_lazydata.sources.folders.own_splits import file_splits, names_several_splits
from lightning_lazydata.sources.folders.walk import files_at, nearest_folder
from lightning_lazydata.sources.labels.classes import Classes

AUTO = "auto"
_SHARDS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tbz2", ".txz")
_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
#: The version of the format in which a tar's list of members is cached.
_LISTING = 2
_AUTOMATIC = {"image": [extension[1:] for extension in EXTENSIONS], "label": ["cls"]}


class WebDataset(RecordSource):
    """Samples in WebDataset tar shards.

    `root` is a tar, a folder of them, or a pattern such as `train-{000..099}.tar` or `train-*.tgz`. Each field is a
    member's extension, or several as in `jpg;png`. `json:label` is one entry of a JSON member.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        image: str = AUTO,
        mask: str | None = None,
        label: str | None = AUTO,
        extra: Mapping[str, str] | Sequence[str] | None = None,
        classes: Classes = None,
        color: str = "rgb",
        bands: Sequence[int] | None = None,
        channels: str = "auto",
        mask_values: Mapping[Any, Any] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        if "://" in str(root):
            raise ConfigError(f"data.source.root is the URL {root}. Download the shards, and give their path.")
        self.root = config.absolute(root, "data.source.root")
        fields = {"image": image or AUTO, "mask": mask, "label": label}
        super().__init__(fields, extra, classes, color, bands, channels, mask_values, ignore_index)
        if odd := [field for field, given in self.fields.items() if not isinstance(given, str)]:
            raise ConfigError(f"data.source.{odd[0]} cannot be {self.fields[odd[0]]!r}. Give an extension, as text.")
        if self.fields["image"].endswith("npy"):
            self.preset = "plain"

    @property
    def anchor(self) -> Path:
        return nearest_folder(self.root)

    def _contents(self, row: Mapping[str, Any]) -> dict[str, bytes]:
        with self._open(Path(row["_tar"]), int(row["_tar_version"])) as tar:
            return {field: _pixels(tar, row[f"_{field}_span"], row["key"]) for field in self._pixel_fields}

    def _open(self, shard: Path, version: int) -> IO[bytes]:
        """Opens a shard, or its unpacked copy if it is compressed.

        Each read opens it anew: forked workers that shared a descriptor would move each other's offset.
        """
        with open_file(shard) as file:
            start = file.read(16)
        for magic, opener in _COMPRESSED.items():
            if re.match(magic, start):
                return open(self.derived.unpacked(str(shard), version, lambda: opener(shard)), "rb")  # noqa: B023
        return open(shard, "rb")

    def scan(self) -> Index:
        names = files_at(self.root, _SHARDS)
        shards = list(map(self.anchor.joinpath, names))
        stamps = np.array([file_stamp(shard) for shard in shards], np.uint64)
        versions = [file_version(shard) for shard in shards]
        progress = tqdm(list(zip(shards, versions, strict=True)), desc="listing", unit="shard", delay=2, leave=False)
        listings = [self._listing(shard, version) for shard, version in progress]
        owners = np.repeat(np.arange(len(shards)), [len(listing["image"]) for listing in listings])
        if not len(owners):
            raise SourceError(f"{self.root} holds no samples. Its members need names such as 0001.jpg and 0001.cls.")
        texts = {
            field: Texts.of(text for listing in listings for text in unpack_texts(field, listing))
            for field in ("key", *self.fields)
            if field not in self._pixel_fields
        }
        # Shards may number their samples alike.
        if (repeated := repeats(hash_texts(keys := texts.pop("key")))).any():
            rows = zip(keys, repeated, owners, strict=True)
            keys = Texts.of(f"{names[owner]}/{key}" if again else key for key, again, owner in rows)
        if self.fields.get("label") == AUTO and (lacking := np.diff(texts["label"].offsets) == 0).any():
            if not lacking.all():
                raise SourceError(
                    f"{shards[owners[lacking.argmax()]]}: {keys[int(lacking.argmax())]} has no cls member, as others "
                    "have. Add it, or set data.source.label=null."
                )
            del texts["label"]
        columns: dict[str, Any] = {
            "_tar": Texts.of(map(str, shards)).take(owners),
            "_tar_version": np.array(versions, np.uint64)[owners],
            **{f"_{f}_span": np.concatenate([one[f] for one in listings]) for f in self._pixel_fields},
        }

        def mask_of(row: int) -> bytes:
            with self._open(shards[owners[row]], versions[owners[row]]) as tar:
                return _pixels(tar, columns["_mask_span"][row], keys[row])

        if skipped := [name for listing in listings for name in unpack_texts("_passed", listing)]:
            count = counted(len(skipped), "image")
            log.info("%s: skipping %s named as a member of another sample: %s", self.root, count, some(skipped, 3))
        stamps, tiffs = stamps[owners], np.concatenate([listing["_tiff"] for listing in listings])
        stamps[tiffs & (stamps != 0)] += np.uint64(REDECODED)
        splits = file_splits(names, self.root, shards=True) if names_several_splits(names) else []
        return self._index(keys, texts, stamps, columns, mask_of, map(splits.__getitem__, owners) if splits else None)

    def _listing(self, shard: Path, version: int) -> dict[str, Array]:
        """A shard's keys, spans and texts. They are cached, since listing a tar takes a read for each member."""
        subject = f"{shard} {self.fields} {_LISTING}"
        subject += f" {self._pixel_fields}" if self.field_kinds else ""
        if (listing := self.derived.load_listing(subject, version)) is None:
            with self._open(shard, version) as tar:
                listing = self._list(tar, shard)
            self.derived.save_listing(subject, version, listing)
        return listing

    def _list(self, tar: IO[bytes], shard: Path) -> dict[str, Array]:
        wanted = {field: _extensions(field, given) for field, given in self.fields.items()}
        columns: dict[str, list[Any]] = {field: [] for field in ("key", *self.fields)}
        pixel_fields, misread = self._pixel_fields, []
        samples = list_samples(tar, shard)
        skipped = regroup(samples, wanted)
        for key, members in sorted(samples.items()):
            found = {field: next((e for e in choices if e in members), None) for field, choices in wanted.items()}
            # A README is not a sample.
            if not any(found.values()):
                continue
            columns["key"].append(key)
            misread.append(any(f".{found[field]}".endswith(MISREAD) for field in pixel_fields))
            for field, extension in found.items():
                if extension is None and (field, self.fields[field]) != ("label", AUTO):
                    raise self._no_member(f"{shard}: {key}", field, list(members))
                if extension is None:
                    columns[field].append("")
                elif field in pixel_fields:
                    columns[field].append(members[extension])
                else:
                    place = f"{shard}: {key}.{extension}"
                    text = _text(tar, members[extension], place)
                    columns[field].append(_entry(text, self.fields[field].partition(":")[2], place, field))
        if samples and not columns["key"]:
            raise self._no_member(str(shard), "image", sorted({name for one in samples.values() for name in one}))
        listing = {field: np.array(columns.pop(field), np.int64).reshape(-1, 2) for field in pixel_fields}
        listing["_tiff"] = np.array(misread, bool)
        for field, texts in {**columns, "_passed": skipped}.items():
            listing |= pack_texts(field, Texts.of(texts))
        return listing

    def _no_member(self, place: str, field: str, extensions: list[str]) -> SourceError:
        return SourceError(
            f"{place} has no member for data.source.{field}={self.fields[field]}; it has {some(extensions, 10)}. "
            "Name the extension: all that follows the first dot of a member's name."
        )


def _extensions(field: str, given: str) -> list[str]:
    if given == AUTO and field in _AUTOMATIC:
        return _AUTOMATIC[field]
    return [extension.lstrip(".") for extension in given.partition(":")[0].lower().split(";")]


def _entry(text: str, name: str, place: str, field: str) -> str:
    """The entry `name` of a JSON member, as text. Without a name, the whole member."""
    if not name:
        return text
    try:
        value = json.loads(text)[name]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SourceError(f"{place} is not JSON with an entry {name!r}: {text[:80]!r}. Name one it has.") from error
    if field == "label" and (value is None or isinstance(value, list | dict)):
        raise SourceError(f"{place} has {json.dumps(value):.80} as its {name}. A label is one name or number.")
    return str(value)


def _pixels(tar: IO[bytes], span: Any, key: str) -> bytes:
    tar.seek(int(span[0]))
    return image_bytes(tar, int(span[1]), key)


def _text(tar: IO[bytes], span: Span, place: str) -> str:
    if span[1] > MOST_LINE:
        raise SourceError(f"{place} is over the limit of {byte_size(MOST_LINE)} for a text. Name another member.")
    tar.seek(span[0])
    return as_text(tar.read(span[1]), place)

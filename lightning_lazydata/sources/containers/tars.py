"""Lists the members of a tar, and groups them into samples by their names."""

import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from lightning_lazydata.errors import SourceError

#: Where a member's bytes start in its tar, and how many there are.
Span = tuple[int, int]


def list_samples(file: IO[bytes], shard: Path) -> dict[str, dict[str, Span]]:
    """Lists a tar as `{sample: {extension: span}}`, splitting names at the first dot. Members may be in any order."""
    samples: dict[str, dict[str, Span]] = {}
    spans: dict[str, Span] = {}
    for member in _members(file, shard):
        path = posixpath.normpath(member.name)
        if member.issym() or member.islnk():
            start = posixpath.dirname(path) if member.issym() else ""
            span = spans.get(posixpath.normpath(posixpath.join(start, member.linkname)))
        else:
            span = (member.offset_data, member.size) if member.isreg() else None
        # Names such as `__meta__/` are for a shard's metadata.
        if span is None or re.fullmatch("__.*__", path.partition("/")[0]):
            continue
        spans[path] = span
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, rest = name.partition(".")
        if stem and rest:
            members = samples.setdefault(folder + slash + stem, {})
            inner, dot, extension = rest.rpartition(".")
            if members.setdefault(inner + dot + extension.lower(), span) != span:
                raise SourceError(f"{shard} has {member.name} twice. Keep one.")
    return samples


def _members(file: IO[bytes], shard: Path) -> Iterator[tarfile.TarInfo]:
    """The members of a tar, or of several that were joined end to end."""
    try:
        while True:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                yield from tar
            # tarfile takes a damaged or missing header for the end, and says nothing.
            file.seek(tar.offset)
            while (block := file.read(1 << 20)) and not block.lstrip(b"\0"):
                pass
            zeros = file.tell() - len(block.lstrip(b"\0")) - tar.offset
            if zeros < (2 * tarfile.BLOCKSIZE if block else 1):
                raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
            if not block:
                return
            file.seek(tar.offset + zeros)
    except tarfile.TarError as error:
        raise SourceError(f"{shard} is not a whole tar ({error}). Fetch or pack it again.") from error


def regroup(samples: dict[str, dict[str, Span]], wanted: Mapping[str, list[str]]) -> list[str]:
    """Makes samples of members whose own name has a dot, as `take 2.0.png` has. `wanted` has each field's extensions.

    A lone image beside a sample, such as `a.depth.png` beside `a.png`, is taken for an extra member of that sample.
    Returns the names of such images where at most half of the samples have one, since they may be samples too.
    """
    extensions = sorted({extension for own in wanted.values() for extension in own}, key=len, reverse=True)
    counts, skipped = Counter(name.lower() for members in samples.values() for name in members), []
    for key, members in list(samples.items()):
        dotted: dict[str, dict[str, Span]] = {}
        for name, span in members.items():
            if end := next((end for end in extensions if f".{name}".lower().endswith(f".{end}")), None):
                dotted.setdefault(f"{key}.{name}"[: -len(end) - 1], {})[end] = span
        has_image = not dotted.pop(key, {}).keys().isdisjoint(wanted["image"])
        samples[key] = {name.lower(): span for name, span in members.items()}
        for name, own in dotted.items():
            if not (images := [extension for extension in own if extension in wanted["image"]]):
                continue
            if not has_image or len(own) > len(images):
                samples[name] = own
            elif 2 * counts[f"{name[len(key) + 1 :]}.{images[0]}".lower()] <= len(samples):
                skipped.append(f"{name}.{images[0]}")
    return skipped

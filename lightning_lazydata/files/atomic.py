"""Writes files so that no reader sees half of one, and JSON files that carry their own checksum.

The first release wrote no checksums, so a file that has none is accepted.
"""

import contextlib
import filecmp
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import xxhash

#: The name of a file that `atomic_write` has not finished.
PARTIAL = r"\.[0-9a-f]{32}\.partial"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path` once it is complete, so that no reader sees half of it.

    A file that has the same bytes already stays in place, since another run may hold its lock (see `in_use.py`).
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(partial, path)
        # The file exists, or its file system has no hard links.
        except OSError:
            if not (path.exists() and filecmp.cmp(partial, path, shallow=False)):
                os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def hash_file(path: str | Path, start: int = 0, hasher: xxhash.xxh3_64 | None = None) -> str:
    """XXH3-64 of a file from byte `start` on, after whatever `hasher` has been given."""
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        return hashlib.file_digest(file, lambda: hasher or xxhash.xxh3_64()).hexdigest()


def hash_text(text: str) -> str:
    """A 64-bit hash of a text, as hex digits."""
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "surrogatepass"))


def hash_of(value: Any) -> str:
    """A 64-bit hash of a JSON value, as hex digits."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def write_json(path: Path, value: Mapping[str, Any], *, checksum: bool = True) -> None:
    content = json.dumps({**value, "checksum": hash_of(value)} if checksum else value, indent=1).encode()
    try:
        with atomic_write(path) as file:
            file.write(content)
    except PermissionError:
        if sys.platform != "win32":
            raise
        # On Windows, a file that is marked as in use cannot be replaced. Half of it is no JSON, so it reads as absent.
        path.write_bytes(content)


def read_json(path: Path, *, check: bool = True) -> dict[str, Any]:
    """What `write_json` wrote, or an empty dict if the file is absent or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(value, dict):
        return {}
    stated = value.pop("checksum", None)
    return value if not check or stated in (None, hash_of(value)) else {}

"""Reads a store's manifest, which holds its format and its recipe. Listing caches needs no more, nor torch."""

from typing import Any

from lightning_lazydata.files.atomic import hash_of, read_json
from lightning_lazydata.files.cache_paths import StorePaths

FORMAT = 1


def later_format(paths: StorePaths) -> int | None:
    """The store's format, if it is from a later release."""
    written_in = read_json(paths.manifest, check=False).get("format")
    return written_in if isinstance(written_in, int) and written_in > FORMAT else None


def read_manifest(paths: StorePaths) -> dict[str, Any]:
    """A store's manifest, or an empty dict if it is absent or damaged."""
    manifest = read_json(paths.manifest)
    is_sound = manifest.get("format") == FORMAT and hash_of(manifest.get("recipe")) == paths.recipe_hash
    return manifest if is_sound and "suffix" in manifest else {}

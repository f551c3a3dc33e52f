"""Runs each `lazydata` command in this process, and gathers the keys of its JSON."""

import contextlib
import io
import json
import multiprocessing
import shutil
from pathlib import Path
from unittest import mock

from lightning_lazydata.cli import main

PHOTOS = "photos data.pipeline.size=8 data.num_workers=0 data.executor=0 data.batch_size=3"
TEXTS = "texts.tsv data/source=lines data.num_workers=0"

#: In order: each finds the cache as those before it left it.
COMMANDS = {
    "prepare --dry-run": f"prepare --dry-run {PHOTOS}",
    "prepare": f"prepare {PHOTOS}",
    "prepare with no cache": f"prepare {TEXTS}",
    "info": f"info {PHOTOS}",
    "preview": f"preview {PHOTOS} --samples 1 --augmentations 1",
    "audit": "audit untidy data.split.val=cat/* data.split.test=0",
    "tune": f"tune {PHOTOS} data/storage=none --seconds 1",
    "export": f"export {PHOTOS} --to export",
    "cache list": "cache list",
    "cache verify": "cache verify",
    "cache clean": "cache clean --older-than 0 --dry-run",
}
#: Mappings whose keys depend on the machine.
VARYING = ("left_out",)


def paths(value, path=""):
    """Such as `caches[].bytes`, for each key at any depth."""
    if isinstance(value, list):
        return {found for item in value for found in paths(item, f"{path}[]")}
    if isinstance(value, dict) and path not in VARYING:
        inner = {f"{path}.{key}".lstrip("."): item for key, item in value.items()}
        return {*inner, *(found for key, item in inner.items() for found in paths(item, key))}
    return set()


def make_untidy(root):
    """Photos with something for each list of an audit."""
    shutil.copytree("photos", root)
    shutil.copy(root / "cat" / "00.jpg", root / "dog" / "copy.jpg")
    (root / "fox" / "empty.jpg").write_bytes(b"")


def report_of(words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main([*words.split(), "--json"])
    assert out.getvalue(), err.getvalue()
    return json.loads(out.getvalue())


def reports():
    """Run it in a copy of `data/`, with an empty cache."""
    make_untidy(Path("untidy"))
    # A daemon may start no workers, so `tune` tries none.
    with mock.patch.object(type(multiprocessing.current_process()), "daemon", True):
        return {name: report_of(words) for name, words in COMMANDS.items()}

"""Nobody reads a warning on a cluster, so one may only advise on speed or memory. Wrong data is mended or refused."""

import ast
from pathlib import Path

import lightning_lazydata

PACKAGE = Path(lightning_lazydata.__file__).parent

#: The file of each warning, and why the batches are right all the same.
WARNINGS = [
    ("cache/build/trial.py", "Memory: a cache that outgrows RAM is read from the disk."),
    ("kernels/checks.py", "Speed: a kernel or a rule that differs from its library is off."),
    ("loading/loader.py", "Speed: beside a transfer hook, the workers decode and not the device."),
    ("loading/options.py", "Speed: where workers cannot start, this process makes the batches."),
    ("loading/shared_memory.py", "Speed: without room in /dev/shm, batches are copied through a pipe."),
    ("samples/patches.py", "Speed: each patch reads its whole image."),
    ("shards/prefetch.py", "Speed: a small cache fetches each shard many times."),
    ("shards/staging.py", "Speed: a shard whose local copy is damaged is read where it lies."),
    ("shards/staging.py", "Speed: shards that cannot be copied to the local disk are read where they lie."),
    ("sources/containers/large_rows.py", "Memory: an array in huge compressed chunks is read whole."),
    ("state/loaders.py", "Speed: there are no shards to copy to the local disk."),
    ("tools/monitor.py", "Speed: training waits for data."),
]
#: Each has a function that only passes a warning on.
HELPERS = ["errors.py", "sampling/epochs.py"]


def test_the_only_warnings_are_those_listed_with_their_reasons():
    found = [
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if "warn" in (text := file.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("warn", "warn_once", "warning")
    ]
    assert sorted(found) == sorted(HELPERS + [file for file, _ in WARNINGS])

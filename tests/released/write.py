"""Wrote `data/` and `recorded/`. It runs only with the released package, and overwrites nothing.

To see that it gives the same batches again, move `recorded/` away, and from the repository's root run:

    git worktree add ../released 1fc729a
    python -m venv ../released/.venv && ../released/.venv/bin/pip install --editable "../released[dev]"
    (cd tests && ../../released/.venv/bin/python -m released.write)
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import lightning_lazydata

from . import cases, commands, drawing, training
from .cases import batches_of, module
from .recording import DATA, INSTALLED, RECORDED, record

#: Of the Python files of commit 1fc729a.
RELEASED_CODE = "593b0e519ca6910a"


def require_code(expected, commit):
    files = sorted(Path(lightning_lazydata.__file__).parent.rglob("*.py"))
    if hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16] != expected:
        raise SystemExit(f"{lightning_lazydata.__file__} is not commit {commit}. Run this with that commit installed.")


@contextlib.contextmanager
def in_a_copy_of_the_data():
    """Gives the folder of an empty cache."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(shutil.copytree(DATA, Path(folder, "data"))):
        os.environ["LAZYDATA_CACHE"] = str(cache := Path(folder, "cache"))
        yield cache


def write_json(name, content):
    (RECORDED / name).write_text(json.dumps(content, indent=1) + "\n")


def write_batches():
    for name, arguments in cases.BATCHES.items():
        with in_a_copy_of_the_data():
            record(f"batches/{name}", batches_of(module(arguments)))


def write_caches(caches=cases.CACHES):
    for name, arguments in caches.items():
        with in_a_copy_of_the_data() as cache:
            record(f"caches/{name}", batches_of(module(arguments)))
            shutil.copytree(cache, RECORDED / "caches" / name, ignore=shutil.ignore_patterns("work"))


def write_exports(exports=cases.EXPORTS):
    for name, arguments in exports.items():
        with in_a_copy_of_the_data():
            module(arguments).export("export")
            shutil.copytree("export", RECORDED / "exports" / name)
            record(f"exports/{name}", batches_of(cases.exported("export", as_dict=arguments.get("as_dict", False))))


def write_splits():
    found = {}
    for name, arguments in cases.SPLITS.items():
        with in_a_copy_of_the_data():
            dm = module(arguments)
            dm.save_split("lists")
            shutil.copytree("lists", RECORDED / "splits" / name)
            found[name] = cases.keys_of(dm, sorted(file.stem for file in Path("lists").glob("*.txt")))
    write_json("splits/keys.json", found)


def write_checkpoints():
    (RECORDED / "checkpoints").mkdir()
    for name, arguments in cases.CHECKPOINTS.items():
        with in_a_copy_of_the_data():
            training.stop_early(module(arguments), checkpoint := RECORDED / "checkpoints" / f"{name}.ckpt")
            record(f"checkpoints/{name}", training.resumed_batches(module(arguments, seed=None), checkpoint))
            if name in cases.FITTED:
                record(f"checkpoints/{name}-fitted", training.batches_with_fitted_state(name, checkpoint))


def write_json_keys():
    with in_a_copy_of_the_data():
        write_json("json_keys.json", {name: sorted(commands.paths(one)) for name, one in commands.reports().items()})


if __name__ == "__main__":
    require_code(RELEASED_CODE, "1fc729a")
    RECORDED.mkdir()
    if not DATA.exists():
        drawing.draw_all(DATA)
    write_json("environment.json", INSTALLED)
    for write in (write_batches, write_caches, write_exports, write_splits, write_checkpoints, write_json_keys):
        write()

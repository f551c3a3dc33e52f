"""Wrote the folders named `second` in `recorded/`. It is run as `../write.py` is, but with commit ab2bab0."""

import json
import lzma
import warnings

from lightning_lazydata import LazyDataError, LazyDataModule, LazyDataWarning

from .. import training
from ..digests import digest
from ..recording import DATA, RECORDED, record
from ..write import in_a_copy_of_the_data, require_code, write_caches, write_exports, write_json
from . import cases, drawing, grammar, pipelines

#: Of the Python files of commit ab2bab0.
RELEASED_CODE = "2b805b058cae296a"
SECOND = RECORDED / "second"


def first_accepted(candidates):
    for text in candidates:
        with in_a_copy_of_the_data(), warnings.catch_warnings(action="error", category=LazyDataWarning):
            try:
                return text, pipelines.results_of(text)
            except (LazyDataError, LazyDataWarning):
                continue


def write_pipelines():
    texts, digests = {}, {}
    for family, (count, _) in grammar.FAMILIES.items():
        for number in range(count):
            name = f"{family}-{number:02d}"
            texts[name], results = first_accepted(grammar.candidates(family, number))
            digests[name] = {field: digest(value) for field, value in results.items()}
    write_json("second/pipelines.json", texts)
    (SECOND / "digests.json.xz").write_bytes(lzma.compress(json.dumps(digests).encode()))


def write_checkpoints():
    (folder := RECORDED / "checkpoints" / "second").mkdir()
    for name in [*cases.CHECKPOINTS, "combined"]:
        with in_a_copy_of_the_data():
            training.stop_early(cases.to_train(name), checkpoint := folder / f"{name}.ckpt")
            record(f"checkpoints/second/{name}", training.resumed_batches(cases.to_resume(name), checkpoint))
            if name in cases.PARQUETS:
                dm = LazyDataModule.load_from_checkpoint(checkpoint)
                record(f"checkpoints/second/{name}-evaluated", training.evaluated(dm))


def write_stored():
    if not (DATA / "species.parquet").exists():
        drawing.draw_all(DATA)
    write_checkpoints()
    write_caches(cases.CACHES)
    write_exports(cases.EXPORTS)


if __name__ == "__main__":
    require_code(RELEASED_CODE, "ab2bab0")
    SECOND.mkdir()
    write_stored()
    write_pipelines()

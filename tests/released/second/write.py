"""Wrote `recorded/second/`. It is run as `../write.py` is, but with commit ab2bab0, and overwrites nothing."""

import json
import lzma
import warnings

from lightning_lazydata import LazyDataError, LazyDataWarning

from ..digests import digest
from ..recording import RECORDED
from ..write import in_a_copy_of_the_data, require_code, write_json
from . import grammar, pipelines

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


if __name__ == "__main__":
    require_code(RELEASED_CODE, "ab2bab0")
    SECOND.mkdir()
    write_pipelines()

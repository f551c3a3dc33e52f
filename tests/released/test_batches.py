"""The same seed gives the batches that it gave in the release, whichever way they are made."""

import pytest

from . import cases
from .recording import assert_as_recorded
from .second import cases as second

EXPORTS = cases.EXPORTS | second.EXPORTS


@pytest.mark.parametrize("name", cases.BATCHES)
def test_seeded_batches_are_those_of_the_release(name):
    assert_as_recorded(f"batches/{name}", cases.batches_of(cases.module(cases.BATCHES[name])))


@pytest.mark.parametrize("name", EXPORTS)
def test_a_new_export_gives_the_batches_of_the_releases(name, tmp_path):
    cases.module(EXPORTS[name]).export(tmp_path / "export")
    dm = cases.exported(tmp_path / "export", as_dict=EXPORTS[name].get("as_dict", False))
    assert_as_recorded(f"exports/{name}", cases.batches_of(dm))

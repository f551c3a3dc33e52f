"""Random pipelines over every kind of field give the batches, and the results of `to_source`, that the release gave."""

import json
import lzma

import pytest

from ..corrections import assert_only_corrected
from ..digests import difference
from ..recording import RECORDED
from .pipelines import results_of

PIPELINES = json.loads((RECORDED / "second" / "pipelines.json").read_text())


@pytest.fixture(scope="module")
def digests():
    return json.loads(lzma.decompress((RECORDED / "second" / "digests.json.xz").read_bytes()))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_what_the_release_gave(name, digests):
    print(PIPELINES[name])
    found, recorded = results_of(PIPELINES[name]), digests[name]
    differences = {field: "is new" for field in found if field not in recorded}
    differences |= {field: how for field in recorded if (how := difference(found.get(field), recorded[field]))}
    assert_only_corrected(f"second/pipelines/{name}", found, differences)

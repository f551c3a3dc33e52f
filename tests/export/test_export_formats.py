"""Exports and split lists that releases have written. Never make one again: a change of format adds another folder."""

import json

import numpy as np
import pytest
from support.exports import from_export
from write_exports import CASES, FOLDER, keys_of, leaves, module_of

from lightning_lazydata.shards.manifest import FORMAT

every_stored = pytest.mark.parametrize(
    "stored", sorted(FOLDER.glob("*/*")), ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)


def test_todays_format_is_stored_for_every_case():
    assert {folder.name for folder in (FOLDER / str(FORMAT)).iterdir()} == set(CASES)


@every_stored
@pytest.mark.parametrize("given", [False, True], ids=["its own pipeline", "the pipeline given again"])
def test_a_stored_export_gives_the_batches_of_its_day(stored, given):
    expected = json.loads((stored / "expected.json").read_text())
    # A tokenizing function counts by its bytecode, which is that of the Python that wrote the export.
    pipeline = CASES[stored.name][1] if given and stored.name != "tokens" else "auto"
    dm = from_export(stored / "export", as_dict=True, pipeline=pipeline)
    assert (dm.classes, keys_of(dm)) == (expected["classes"], expected["keys"])
    found = leaves(list(dm.dataloader("val")))
    # Detection batches have since gained this field.
    found = {name: values for name, values in found.items() if "/original_size " not in name}
    assert found.keys() == expected["val"].keys()
    for name, values in found.items():
        assert values == pytest.approx(expected["val"][name], abs=1e-5, nan_ok=True), name


@every_stored
def test_stored_lists_still_hold_the_keys_of_their_source(stored, tmp_path):
    lists = {file.stem: str(file) for file in (stored / "lists").iterdir()}
    assert (
        keys_of(module_of(stored.name, tmp_path, lists)) == json.loads((stored / "expected.json").read_text())["keys"]
    )


def test_a_stored_export_runs_its_own_eval_stage():
    dm = from_export(FOLDER.with_name("format-1"), as_dict=True)
    assert (dm.classes, list(dm.keys("val"))) == (["even", "odd"], ["4", "5"])
    (batch,) = dm.dataloader("train")
    ramps = np.stack([np.arange(48).reshape(4, 4, 3) + 10 * n for n in range(4)])
    # Its fixed stage added 1, and its eval stage crops the middle.
    np.testing.assert_array_equal(batch["image"].permute(0, 2, 3, 1), ramps[:, 1:3, 1:3] + 1)
    assert (batch["label"].tolist(), batch["note"]) == ([0, 1, 0, 1], ["é0", "é1", "é2", "é3"])

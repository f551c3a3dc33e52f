"""A cache and an export go from x86-64 to ARM, and back. `make arm` runs this, with a Python for each."""

import os
import subprocess

import pytest
import torch
from support.training import Recorder, quiet_trainer

from lightning_lazydata import LazyDataModule

X86_PYTHON = os.environ.get("LAZYDATA_TEST_X86_PYTHON")
pytestmark = pytest.mark.skipif(not X86_PYTHON, reason="there is no other kind of CPU")

# OpenCV's linear resize gives other bytes on each. Nothing forks, since QEMU 7 cannot start a thread after that.
MAKE = """
from lightning_lazydata import LazyDataModule

CROP = {"_target_": "albumentations.RandomCrop", "height": 24, "width": 24}
LIVE, ARGUMENTS = {"train": {"crop": CROP}, "normalize": "unit"}, {"batch_size": 8, "num_workers": 0, "executor": 0}

def make(photos, side):
    fixed = {"resize": {"_target_": "albumentations.Resize", "height": side, "width": side + 3}}
    return LazyDataModule(photos, pipeline={"fixed": fixed, **LIVE}, **ARGUMENTS)

def from_export(root):
    return LazyDataModule({"name": "exported", "root": root}, pipeline=LIVE, **ARGUMENTS)

def first_epoch(dm):
    return [images for images, _ in dm.train_dataloader()]
"""
ON_X86 = """
import sys, torch
photos, folder = sys.argv[1:]
make(photos, 29).export(f"{folder}/from x86")
modules = make(photos, 29), make(photos, 31), from_export(f"{folder}/from arm")
torch.save(list(map(first_epoch, modules)), f"{folder}/batches.pt")
"""


@pytest.mark.filterwarnings("error::lightning_lazydata.errors.LazyDataWarning")
def test_each_cpu_trains_on_what_the_other_built(photos, tmp_path, caplog):
    exec(MAKE, names := {})
    make, from_export, first_epoch = names["make"], names["from_export"], names["first_epoch"]
    make(photos, 31).export(tmp_path / "from arm")
    there = subprocess.run([X86_PYTHON, "-c", MAKE + ON_X86, photos, tmp_path], capture_output=True, text=True)
    assert there.returncode == 0, there.stderr
    caplog.clear()

    ours, theirs = (first_epoch(make(photos, side)) for side in (31, 29))
    expected = torch.load(tmp_path / "batches.pt")
    torch.testing.assert_close([theirs, ours, ours], expected, rtol=0, atol=0)
    torch.testing.assert_close(first_epoch(from_export(tmp_path / "from x86")), theirs, rtol=0, atol=0)
    assert "building" not in caplog.text

    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(
        Recorder(), LazyDataModule(photos, pipeline={"size": 28}, batch_size=8, num_workers=0, executor=0, as_dict=True)
    )
    assert trainer.global_step == 6 and "eval is compiled;" in caplog.text

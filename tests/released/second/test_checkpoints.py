"""The release's checkpoints resume with its batches. `../test_stored.py` has its caches and exports."""

import pytest

from lightning_lazydata import LazyDataModule

from .. import training
from ..recording import RECORDED, assert_as_recorded
from . import cases

pytestmark = pytest.mark.filterwarnings(
    "ignore:You passed in a `val_",
    "error::lightning_lazydata.LazyDataWarning",
    "ignore:.*species has the numbers 0, 2, 3",
)


def checkpoint(name):
    return RECORDED / "checkpoints" / "second" / f"{name}.ckpt"


@pytest.mark.parametrize("name", [*cases.CHECKPOINTS, "combined"])
def test_a_mid_epoch_checkpoint_resumes_with_the_remaining_batches(name):
    batches = training.resumed_batches(cases.to_resume(name), checkpoint(name))
    assert_as_recorded(f"checkpoints/second/{name}", batches)


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_module_is_made_again_from_the_checkpoints_arguments(name):
    dm = LazyDataModule.load_from_checkpoint(checkpoint(name))
    assert_as_recorded(f"checkpoints/second/{name}", training.resumed_batches(dm, checkpoint(name)))


@pytest.mark.parametrize("name", cases.PARQUETS)
def test_a_model_trained_on_one_parquet_file_keeps_its_class_ids(name):
    """The release ignored the file's `ClassLabel` names, and took the numbers in the rows for the classes."""
    dm = LazyDataModule.load_from_checkpoint(checkpoint(name))
    assert_as_recorded(f"checkpoints/second/{name}-evaluated", training.evaluated(dm))

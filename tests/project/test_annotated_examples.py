"""The examples for masks and boxes, as whole programs on real data, and the sources' configs."""

import inspect
import re
import runpy
import shlex
import sys

import numpy as np
import pytest
from support.annotated import write
from support.common import REPOSITORY, code_blocks, noise, save_image
from support.configs import from_hydra

from lightning_lazydata import config, sources


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *arguments, figure=r"test: \D+([\d.]+)%"):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        return float(re.search(figure, capsys.readouterr().out)[1])

    return run


@pytest.mark.integration
def test_the_segmentation_example_learns_camvid(run, real_data):
    # The commonest class covers under a third of the test pixels.
    assert run("segmentation.py", real_data / "camvid", "--epochs", 15, "--size", 64) > 45


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*dropped 2 annotations")
def test_the_detection_example_learns_to_find_blood_cells(run, real_data):
    assert run("detection.py", real_data / "blood-cells-voc", "--epochs", 5, "--size", 128) > 45


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_the_instances_example_begins_to_learn_coco_s_masks(run, real_data):
    # Guessing scores 0.693, and masks that were all empty would soon score 0.
    loss = run("instances.py", real_data / "coco", "--epochs", 8, "--size", 64, figure=r"mask loss ([\d.]+)")
    assert 0.3 < loss < 0.69


@pytest.mark.parametrize("kind", ["Table", "Segmentation", "Coco", "Voc", "Yolo"])
def test_a_source_s_config_lists_each_argument_with_its_default(kind):
    parameters = inspect.signature(getattr(sources, kind)).parameters
    defaults = {name: [] if p.default == () else p.default for name, p in parameters.items()}
    assert config.shipped(f"source/{kind.lower()}") == {**defaults, "name": kind.lower(), "root": "???"}


def test_the_manual_s_command_line_reads_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "images/7.jpg", noise(0))
    write(tmp_path / "train.csv", "id,species\n7,wren\n")
    root, *overrides = shlex.split(code_blocks("docs/sources.md", "sh")[0])[2:]
    dm = from_hydra(tmp_path, f"data.source.root={root}", *overrides)
    assert (dm.classes, list(dm.keys())) == (["wren"], ["images/7.jpg"])


def test_a_value_map_can_be_given_on_the_command_line(tmp_path):
    save_image(tmp_path / "images/a.png", noise(0))
    save_image(tmp_path / "masks/a.png", np.full((40, 48), 255, np.uint8))
    overrides = ["data/source=segmentation", f"data.source.root={tmp_path}", "data.source.mask_values={255: 1}"]
    dm = from_hydra(tmp_path, *overrides, "data.pipeline.size=8")
    assert dm.dataset("train")[0][1].tolist() == [[1] * 8] * 8


@pytest.mark.integration
def test_the_volumes_example_learns_to_find_a_ball(run, tmp_path):
    assert run("volumes.py", tmp_path / "balls") > 80


@pytest.mark.integration
def test_the_clips_example_learns_which_way_a_square_moves(run, tmp_path):
    assert run("clips.py", tmp_path / "squares") > 70

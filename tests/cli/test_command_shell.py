import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.command import lazydata
from support.common import REPOSITORY, draw_photos

from lightning_lazydata.cli.options import COMMANDS

SMALL = "data.pipeline.size=28"


def noisy(sample):
    print("a step that talks")
    return sample


def interrupt(sample):
    raise KeyboardInterrupt


def broken_source():
    return {}["no such key"]


def test_help_and_bad_overrides_answer_without_importing_the_heavy_libraries():
    script = """if True:
        import contextlib, sys
        from lightning_lazydata.cli import main
        from lightning_lazydata.cli.options import COMMANDS
        for words in ([], ["--help"], *([name, "--help"] for name in COMMANDS)):
            with contextlib.suppress(SystemExit):
                main(words)
        assert not {"numpy", "hydra"} & set(sys.modules)
        assert main(["info", "photos", "data.batchsize=3"]) == 2
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"usage: lazydata {name}" in done.stdout for name in COMMANDS)


def test_the_installed_script_passes_on_the_status():
    script = Path(sysconfig.get_path("scripts"), "lazydata")
    done = subprocess.run([script, "info"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "lazydata: error: No data was named. Give its path, as in: lazydata info data/photos\n"


@pytest.mark.parametrize(
    "name",
    [
        "my photos",
        "lr=0.1",
        "a,b",
        "写真 données",
        "it's [v2] (old)",
        "${oc.env:HOME}",
        "a\\${b",
        "2024",
        "null",
        "+x=1",
    ],
)
def test_any_folder_name_works_as_the_bare_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_photos(tmp_path / name, {"a": 3})
    report = lazydata("info", name, SMALL, "data.split.val=0", "data.split.test=0", "--json").json
    assert (report["source"], report["splits"]["train"]["samples"]) == (str(tmp_path / name), 3)


def test_a_home_folder_is_a_path_and_a_tilde_key_is_a_deletion(photos, monkeypatch):
    monkeypatch.setenv("HOME", str(photos.parent))
    words = "data/pipeline=imagenet", "~data.pipeline.train.HorizontalFlip"
    report = lazydata("info", f"~/{photos.name}", "--json", *words).json
    assert (report["source"], report["live_steps"]["train"]) == (str(photos), ["RandomResizedCrop"])


def test_a_name_that_is_not_utf8_is_printed(tmp_path, capfd):
    from lightning_lazydata.cli import main

    root = draw_photos(tmp_path / os.fsdecode(b"caf\xe9"), {"a": 10})
    assert main(["info", str(root), SMALL]) == 0
    assert "caf\\udce9" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["data.batchsize=3"], "Did you mean 'batch_size'?"),
        (["data.size=3"], "Did you mean data.pipeline.size?"),
        (["data/storage=hdf"], "Could not find 'data/storage/hdf'"),
        (["data.batch_size=0"], "data.batch_size cannot be 0"),
        (["data.pipeline.sise=3"], "data.pipeline.sise is not a known option. Did you mean 'size'?"),
        (["batch_size=3"], "Did you mean data.batch_size?"),
        (["+seed=3"], "no effect. Did you mean data.seed?"),
        (["size=3"], "Did you mean data.pipeline.size?"),
        (["trainer.max_epochs=1"], "give your own config"),
        (["data.codec.quality=80"], "data.codec={name:jpeg,quality:"),
        (["source=coco"], "Did you mean data/source?"),
        (["data.source=coco"], "Write data/source=coco"),
        (["data.source.features=x"], "data/source that has it: arrays, table."),
        (["data.pipeline.train.HorizontalFlip.p=1"], "data/pipeline=imagenet  to edit the preset"),
        (["data.split.group=(a"], """inner quotes: 'data.split.group="(a"'"""),
        (["data.seed=0,1"], "Ambiguous value"),
        (["data.seed=${nowhere}"], "nowhere"),
        (["runs/lr=0.1"], "no config group 'runs/lr', and no path"),
        (["other photos"], "Give one path"),
        (["data/source=splits"], "a source for each split"),
        (["--config-dir", "no/such"], "There is no config"),
        (["--config-dir", REPOSITORY / "examples", "--config-name", "trian"], "Did you mean 'train'?"),
        (["--jsn"], "unrecognized arguments"),
    ],
)
def test_a_mistake_is_a_message_and_status_2(photos, words, said):
    outcome = lazydata("info", photos, *words)
    assert (outcome.status, outcome.out) == (2, "")
    assert said in outcome.err
    assert "Traceback" not in outcome.err
    assert "search path" not in outcome.err


def test_a_key_outside_data_may_serve_an_interpolation(photos):
    outcome = lazydata("info", photos / "cat", "+side=28", "data.pipeline.size=${side}")
    assert outcome.status == 0 and "enlarges it" not in outcome.out


def test_info_says_when_small_images_are_cached_enlarged(photos):
    assert "enlarges it" in lazydata("info", photos / "cat", "data.pipeline.size=100").out


def test_a_path_that_does_not_exist_gets_the_nearest_name(photos):
    outcome = lazydata("info", f"{photos}x")
    assert outcome.status == 2
    assert "does not exist. Did you mean" in outcome.err


def test_an_error_in_the_users_code_has_its_traceback_only_on_request():
    words = "info", "data/source=splits", f"+data.source.train._target_={__name__}.broken_source"
    outcome = lazydata(*words)
    assert (outcome.status, outcome.err) == (
        2,
        "lazydata: error: KeyError: 'no such key'\nAdd --traceback to see where.\n",
    )
    with pytest.raises(KeyError):
        lazydata(*words, "--traceback")


def step(name):
    return "data/pipeline=imagenet", SMALL, f"+data.pipeline.train.own._target_={__name__}.{name}"


def test_ctrl_c_is_one_line(photos):
    outcome = lazydata("info", photos, *step("interrupt"))
    assert (outcome.status, outcome.err) == (130, "lazydata: interrupted\n")


def test_what_a_step_prints_stays_out_of_the_json(photos):
    outcome = lazydata("info", photos, "--json", *step("noisy"))
    assert outcome.json["live_steps"]["train"][-1] == "own"
    assert "a step that talks" in outcome.err


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project with a config of its own, whose step is in a module beside it."""
    draw_photos(tmp_path / "data" / "pets", {"cat": 10, "dog": 10})
    (tmp_path / "my conf").mkdir()
    (tmp_path / "my conf" / "config.yaml").write_text(
        """
        defaults: [{data: lazy}, {override data/storage: hdf5}, _self_]
        home: ${hydra:runtime.cwd}/data
        unset: ???
        data:
          source: {root: "${home}/pets"}
          cache_dir: ${data.source.root}-cache
          pipeline:
            normalize: unit
            train: {own: {_target_: steps_of_the_project.same}, Resize: {height: 8, width: 8}}
        """
    )
    (tmp_path / "steps_of_the_project.py").write_text("def same(sample):\n    return sample\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [["--config-dir", "my conf"], ["-cd", "my conf", "-cn", "config.yaml"], ["--config-name", "my conf/config"]],
)
def test_the_users_own_config_is_composed_as_in_training(project, words):
    report = lazydata("info", *words, "data.split.val=4", "--json").json
    assert (report["source"], report["cache"]["storage"]) == (str(project / "data" / "pets"), "hdf5")
    assert (report["live_steps"]["train"], report["splits"]["val"]["samples"]) == (["own", "Resize"], 4)


def test_a_bare_path_replaces_the_configs_root_wherever_that_is_used(project):
    other = draw_photos(project / "other", {"a": 10})
    report = lazydata("info", other, "--config-dir", "my conf", "--json").json
    assert Path(report["cache"]["folder"]).parent == project / "other-cache"


def test_the_example_config_takes_the_overrides_of_its_script(photos):
    words = "-cd", REPOSITORY / "examples", "-cn", "train", f"data.source.root={photos}", "learning_rate=0.1"
    assert lazydata("info", *words, SMALL, "--json").json["fields"]["image"]["batch"]["most"] == [3, 28, 28]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model: 1", "no `data` node"),
        ("data: {_target_: collections.Counter}", "not a LazyDataModule"),
        ("data: [", "config.yaml"),
    ],
)
def test_a_config_that_is_not_ours_is_explained(tmp_path, photos, text, said):
    (tmp_path / "config.yaml").write_text(text)
    outcome = lazydata("info", photos, "--config-dir", tmp_path)
    assert outcome.status == 2
    assert said in outcome.err
    assert "--traceback" not in outcome.err

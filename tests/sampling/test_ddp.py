"""Real gloo ranks on loopback, against one process whose batch is as large as all of theirs.

A launch is dear, so each test makes few, and runs many scenarios in them. `check_<name>` judges `Scenarios.<name>`.
"""

import csv
import json
import re
import shutil

import pytest
from support import ddp
from support.common import REPOSITORY, noise, save_image
from support.ddp import BALANCED, DRAWS, Grow, Reporter, drawing, launch, ranked
from support.training import SaveEverywhere, Seen, data, fit, keys_of, our_warnings, quiet_trainer

from lightning_lazydata import LazyDataModule
from lightning_lazydata.errors import ConfigError

pytestmark = pytest.mark.slow


class Checks:
    def __init__(self, photos, folder, world):
        self.photos, self.folder, self.world = photos, folder / str(world), world
        self.whole = self.single("fit")["train"]

    def single(self, action, settings=None, **arguments):
        model, trainer = Reporter(), quiet_trainer(**({"max_epochs": 2} | (settings or {})))
        getattr(trainer, action)(model, drawing(self.photos, 1, **arguments))
        return model.steps | {"metrics": trainer.callback_metrics}

    def check(self, name):
        self.ranks = [json.loads((self.folder / f"{name}-{rank}.json").read_text()) for rank in range(self.world)]
        assert not any(report.get("warnings") for report in self.ranks[1:])
        self.warnings = self.ranks[0].get("warnings")
        self.check_draw(name) if "draw_" in name else getattr(self, f"check_{name}")()

    def steps(self, stage):
        """The samples of each step, from all ranks, which must have taken as many steps."""
        shares = zip(*(report[stage] for report in self.ranks), strict=True)
        return [sorted(Seen(*sample) for share in step for sample in share) for step in shares]

    def assert_steps(self, stage, expected):
        assert expected
        assert self.steps(stage) == [sorted(step) for step in expected]

    def check_fit(self):
        self.assert_steps("train", self.whole)
        self.assert_steps("val", self.single("fit")["val"])
        built, read = self.ranks[0]["reads"]
        assert built == read >= 60
        assert all(report["reads"] == [0, 0] for report in self.ranks[1:])
        assert (self.ranks[0]["metrics"]["one"], self.warnings) == (1, [])
        assert self.ranks[0]["metrics"]["one_in_training"] == 1
        for name, done in (("batch-2", 2), ("batch-4", 4), ("epoch-4", 4)):
            with our_warnings() as messages:
                assert fit(ranked(self.photos, 1), self.folder / f"{name}.ckpt", max_epochs=2) == self.whole[done:]
            assert messages == []

    def check_resume(self):
        self.check_resume_from_2_ranks()
        for rank, report in enumerate(self.ranks):
            assert report["train"] == json.loads((self.folder / f"fit-{rank}.json").read_text())["train"][2:]

    def check_resume_from_2_ranks(self):
        self.assert_steps("train", self.whole[2:])
        assert not any("changed" in message for message in self.warnings)

    def check_resume_with_larger_steps(self):
        assert sorted(keys_of(self.steps("train")[:2])) == sorted(keys_of(self.whole[1:4]))
        assert sum("changed (6 -> 12)" in message for message in self.warnings) == 1

    def check_resume_with_one_sample_left(self):
        last, *others = self.steps("train")
        assert self.whole[3][-1] in last
        assert len(last) == self.world
        assert others == [sorted(step) for step in self.whole[4:]]
        assert (
            sum(f"resumed pass over train repeats {self.world - 1} sample" in message for message in self.warnings) == 1
        )

    def check_grow(self):
        alone = self.single("fit", {"callbacks": [Grow()], "reload_dataloaders_every_n_epochs": 1})
        self.assert_steps("train", alone["train"])
        assert [step[0].pixels[:2] for step in self.steps("train")] == ["28"] * 4 + ["32"] * 4

    def check_sigterm(self):
        self.assert_steps("train", self.whole)

    def check_balance(self):
        self.assert_steps("train", self.single("fit", **BALANCED)["train"])

    def check_resume_balance(self):
        self.assert_steps("train", self.single("fit", **BALANCED)["train"][2:])

    def check_draw(self, name):
        resumes, _, kind = name.partition("draw_")
        arguments, callbacks = DRAWS[kind]
        alone = self.single("fit", {"callbacks": list(callbacks), "max_epochs": 3}, **arguments)["train"]
        self.assert_steps("train", alone[2:] if resumes else alone)
        assert not any("changed" in message for message in self.warnings)
        if kind == "pk":
            assert {len({sample[1] for sample in batch}) for report in self.ranks for batch in report["train"]} == {1}

    def check_select_before_the_ranks_meet(self):
        assert sorted(keys_of(self.steps("train"))) == sorted(ranked(self.photos, 1).keys("train")[::3])

    def check_find_rate(self):
        self.assert_steps("train", self.whole[:3] + self.whole)

    def check_overfit(self):
        assert [keys_of([step]) for step in self.steps("train")] == [sorted(keys_of([s])) for s in self.whole[:2]] * 2

    def check_validate(self):
        alone, metrics = self.single("validate"), self.ranks[0]["metrics"]
        self.assert_steps("val", alone["val"])
        assert metrics["brightness"] == pytest.approx(alone["metrics"]["brightness"].item(), abs=1e-6)
        assert (metrics["one"], self.warnings) == (1, [])

    def check_test(self):
        self.assert_steps("test", self.single("test")["test"])
        assert (self.ranks[0]["metrics"]["one"], self.warnings) == (1, [])

    def check_predict(self):
        self.assert_steps("predict", self.single("predict")["predict"])
        keys = ranked(self.photos, 1).keys("predict")
        for report in self.ranks:
            named = [[keys[position] for position in batch] for batch in report["indices"]]
            assert named == [[sample[0] for sample in step] for step in report["predict"]]
        assert self.warnings == []

    def check_tiny(self):
        train, repeats = keys_of(self.steps("train")), -7 % self.world
        assert (len(train), len(set(train))) == (7 + repeats, 7)
        assert len(keys_of(self.steps("val"))) == self.world
        # The model is in its second run, so it also hears the module's set-up line.
        set_up, repeated = self.warnings
        assert set_up.startswith("train 7, val 1")
        assert re.match(rf"each pass over train repeats {repeats} ", repeated)

    def check_one_by_one(self):
        alone = self.single("fit", eval_batch_size=1) | {"predict": self.single("predict")["predict"]}
        for stage in ("val", "predict"):
            found = [Seen(*sample) for report in self.ranks for step in report[stage] for sample in step]
            assert sorted(found) == sorted(sample for step in alone[stage] for sample in step)

    def check_nodes(self):
        self.assert_steps("train", self.whole)
        assert all(built == read >= 60 for built, read in (report["reads"] for report in self.ranks))

    def check_fabric(self):
        self.assert_steps("train", self.whole)
        self.assert_steps("val", self.single("fit")["val"])


def run_and_check(photos, folder, plans):
    launch(ddp.__file__, folder, photos, *(":".join(map(str, plan)) for plan in plans))
    checks = {world: Checks(photos, folder, world) for world in {plan[1] for plan in plans}}
    for _, world, name in plans:
        checks[world].check(name)


@pytest.mark.integration
def test_ddp_on_2_and_3_ranks_has_the_samples_of_one_process(photos, tmp_path):
    names = ["fit", "resume", "resume_from_2_ranks", "resume_with_larger_steps", "balance", "resume_balance", "overfit"]
    names += ["validate", "test", "predict", "tiny", "nodes", "fabric", "grow", "resume_with_one_sample_left"]
    names += ["one_by_one", "find_rate", "sigterm"]
    fit(ranked(photos, 1, batch_size=1), max_steps=18, callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    # Lightning starts the 2 ranks, each a Python with its own hash seed. The 3 ranks are forked, which is faster.
    for strategy, world in (("ddp", 2), ("cluster", 3)):
        run_and_check(photos, tmp_path, [(strategy, world, name) for name in names])


@pytest.mark.parametrize(
    "hook",
    [
        "on_validation_batch_end",
        *(
            pytest.param(hook, marks=pytest.mark.integration)
            for hook in ("on_after_batch_transfer", "validation_step", "predict_step")
        ),
    ],
)
def test_a_collective_in_a_step_that_some_ranks_lack_is_an_error_and_no_hang(photos, tmp_path, hook):
    """`predict_step` gets a stream."""
    launch(ddp.__file__, tmp_path, photos, f"cluster:2:one_by_one_with_a_collective_in_{hook}")
    assert "only some take this step" in (tmp_path / "2" / "refusal").read_text()


def test_samplers_select_and_combined_on_2_ranks_have_the_samples_of_one_process(photos, tmp_path):
    names = [f"{resumes}draw_{kind}" for kind in DRAWS for resumes in ("", "resume_")]
    run_and_check(photos, tmp_path, [("cluster", 2, name) for name in (*names, "select_before_the_ranks_meet")])


@pytest.mark.integration
def test_ddp_spawn_on_2_and_3_ranks_has_the_samples_of_one_process(photos, tmp_path):
    """A spawned rank takes seconds to start, so most come from a fork server, through the same launcher."""
    plans = [("ddp_spawn", 2, "fit")]
    plans += [("forkserver", 2, name) for name in ("resume", "test", "predict", "draw_combined")]
    plans += [("forkserver", 3, name) for name in ("fit", "validate", "predict", "resume_from_2_ranks")]
    run_and_check(photos, tmp_path, plans)


@pytest.mark.integration
def test_the_predict_example_writes_each_key_once_with_its_class_as_text(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    from train import Classifier

    shades = {"=dark": noise(0) // 8, 'light, "so"': noise(1) // 8 + 220}
    for name, pixels in shades.items():
        for number in range(4):
            save_image(tmp_path / "train" / name / f"{number}.png", pixels)
    grey = {"name": "image_folder", "root": tmp_path / "train", "color": "gray"}
    dm = LazyDataModule(grey, pipeline={"size": 32, "normalize": "dataset"}, split={"val": 0, "test": 0}, num_workers=0)
    dm.eval_batch_size = 1
    trainer = quiet_trainer(max_epochs=30, limit_val_batches=0)
    trainer.fit(Classifier(1, 2, 0.005), dm)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    shutil.rmtree(tmp_path / "train")
    dark, light = shades.values()
    for name, pixels in {"007.png": light, "=1+1.png": dark, "a,b.png": dark, "b/c.png": light, "é.png": light}.items():
        save_image(tmp_path / "new" / name, pixels)

    arguments = ["model.ckpt", "new", "out", "--devices=2", "--accelerator=cpu"]
    launch(REPOSITORY / "examples" / "predict.py", *arguments, cwd=tmp_path)
    with (tmp_path / "out" / "classes.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [
            ["key", "class"],
            ["007.png", 'light, "so"'],
            ["'=1+1.png", "'=dark"],
            ["a,b.png", "'=dark"],
            ["é.png", 'light, "so"'],
            ["b/c.png", 'light, "so"'],
        ]


@pytest.mark.parametrize("storage", ["memmap", "none"])
def test_a_node_with_other_samples_than_rank_0_is_an_error(photos, tmp_path, storage):
    copy = shutil.copytree(photos, tmp_path / "copy")
    (copy / "cat" / "cat_000.jpg").unlink()
    leader = data(photos, storage=storage).module_state
    follower = data(copy, storage=storage, cache_dir=tmp_path / "own").module_state
    with pytest.raises(ConfigError, match="other samples or splits"):
        follower.follow(leader.handle())

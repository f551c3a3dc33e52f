"""However a source is edited between fit, resume and test, no tested input was trained on.

Run as a script, this file is the program of the test on two ranks.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from support.common import save_image
from support.containers import encoded, save_lmdb
from support.ddp import launch, run_on_forked_ranks, store_on_loopback
from support.training import quiet_trainer

from lightning_lazydata import Combined, LazyDataModule, Pipeline
from lightning_lazydata.errors import ConfigError

SHARES = {"val": 0.2, "test": 0.2}


def pixels(number):
    return np.full((2, 2, 3), number, np.uint8)


def as_folders(folder, rows):
    shutil.rmtree(folder / "photos", ignore_errors=True)
    for name, number in rows:
        save_image(folder / "photos" / "ab"[number % 2] / f"{name}.png", pixels(number))
    return folder / "photos"


def as_csv(folder, lines, **columns):
    (folder / "rows.csv").write_text("x,y\n" + "".join(f"{x},{'ab'[number % 2]}\n" for x, number in lines))
    return {"name": "table", "root": folder / "rows.csv", "label": "y", **columns}


def as_table_of_photos(folder, rows):
    as_folders(folder, rows)
    return as_csv(folder, [(f"photos/{'ab'[n % 2]}/{name}.png", n) for name, n in rows], image="x")


def as_texts(folder, rows):
    return as_csv(folder, [(f"text {number}", number) for _, number in rows], text="x")


def as_features(folder, rows):
    return as_csv(folder, [(number, number) for _, number in rows], features=["x"])


def as_lines(folder, rows):
    (folder / "lines.tsv").write_text("".join(f"{'ab'[number % 2]}\ttext {number}\n" for _, number in rows))
    return {"name": "lines", "root": folder / "lines.tsv"}


def as_arrays(folder, rows):
    numbers = np.array([number for _, number in rows])
    return {"name": "arrays", "image": np.stack(list(map(pixels, numbers))), "label": numbers % 2, "channels": "last"}


def as_dataset(folder, rows):
    items = [{"image": pixels(number), "label": number % 2, "place": at} for at, (_, number) in enumerate(rows)]
    return {"name": "dataset", "dataset": torch.utils.data.Subset(items, range(len(items))), "channels": "last"}


def as_lmdb(folder, rows):
    shutil.rmtree(folder / "db", ignore_errors=True)
    save_lmdb(folder / "db", {f"image-{at}": encoded(pixels(number)) for at, (_, number) in enumerate(rows)})
    return {"name": "lmdb", "root": folder / "db", "image": "image-{index}"}


FORMS = [as_folders, as_table_of_photos, as_texts, as_features, as_lines, as_arrays, as_dataset, as_lmdb]


def numbers_in(batch):
    if "index" not in batch:
        return [number for part in batch.values() for number in numbers_in(part)]
    if "text" in batch:
        return [int(text.split()[1]) for text in batch["text"]]
    values = batch["features"] if "features" in batch else batch["image"]
    return values.flatten(1)[:, 0].int().tolist()


class Seeing(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), {"train": [], "val": [], "test": []}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        self.seen["train"] += numbers_in(batch)
        return self.weight**2

    def validation_step(self, batch):
        self.seen["val"] += numbers_in(batch)

    def test_step(self, batch):
        self.seen["test"] += numbers_in(batch)


def module(source, **arguments):
    defaults = {"split": SHARES, "pipeline": Pipeline(normalize=None), "as_dict": True, "num_workers": 0}
    return LazyDataModule(source, **(defaults | {"batch_size": 64, "storage": "none"} | arguments))


def start(count=40):
    return [(f"n{number}", number) for number in range(count)]


def edited(rows, rng, fresh, copies=True):
    rows = list(rows)
    for edit in rng.choices(["add", "delete", "rename", "reorder", *["copy"] * copies], k=8):
        at, new = rng.randrange(len(rows)), next(fresh)
        if edit == "add":
            rows.insert(at, (f"n{new}", new))
        elif edit == "delete":
            del rows[at]
        elif edit == "rename":
            rows[at] = f"n{new}", rows[at][1]
        elif edit == "copy":
            rows.insert(rng.randrange(len(rows)), (f"n{new}", rows[at][1]))
        else:
            rng.shuffle(rows)
    return rows


def versions(seed, copies=True):
    rng, fresh = random.Random(seed), iter(range(100, 200))
    first = edited(start(), rng, fresh, copies)
    second = edited(first, rng, fresh, copies)
    return first, second, edited(second, rng, fresh, copies)


def run_stage(stage, dm, checkpoint, **settings):
    """Stage 0 is a fit, 1 its resume, and 2 a test. Returns the inputs that the model saw."""
    trainer, model = quiet_trainer(max_epochs=stage + 1, num_sanity_val_steps=0, **settings), Seeing()
    if stage == 2:
        trainer.validate(model, dm, ckpt_path=checkpoint, verbose=False)
        trainer.test(model, dm, ckpt_path=checkpoint, verbose=False)
    else:
        trainer.fit(model, dm, ckpt_path=checkpoint if stage else None)
        trainer.save_checkpoint(checkpoint)
    return model.seen


def assert_no_leak(history, seen, held_out):
    trained, scored = {*seen[0]["train"], *seen[1]["train"]}, {*seen[2]["val"], *seen[2]["test"]}
    present = [{number for _, number in rows} for rows in history]
    assert not trained & {*scored, *seen[0]["val"], *seen[1]["val"]}
    assert scored == held_out & present[2]
    assert set(seen[1]["train"]) == present[1] - held_out


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", FORMS)
def test_no_tested_input_was_trained_on(tmp_path, form, seed):
    # Rows of features may repeat, so a copy of one is another sample.
    history, seen = versions(f"{form.__name__} {seed}", copies=form is not as_features), []
    for stage, rows in enumerate(history):
        storage = ("none", "memmap")[seed >> (stage > 0) & 1]
        dm = module(form(tmp_path, rows), storage=storage, split=SHARES | {"stable": seed == 3})
        seen.append(run_stage(stage, dm, tmp_path / "last.ckpt"))
        if not stage:
            held_out = {*seen[0]["val"], *(n for batch in dm.test_dataloader() for n in numbers_in(batch))}
    assert_no_leak(history, seen, held_out)


def test_large_data_keeps_its_held_out_samples_in_blocks(tmp_path, monkeypatch):
    for name in ("index.lazy_columns.BLOCK", "samples.contents.BLOCK", "splits.assign.MAX_SORTED_SAMPLES"):
        monkeypatch.setattr(sys.modules[f"lightning_lazydata.{name.rpartition('.')[0]}"], name.split(".")[-1], 8)
    test_no_tested_input_was_trained_on(tmp_path, as_lines, 0)


@pytest.mark.slow
def test_no_tested_input_was_trained_on_by_either_of_two_ranks(tmp_path):
    launch(__file__, cwd=tmp_path)
    ranks = [[json.loads((tmp_path / f"{stage}-{rank}.json").read_text()) for rank in (0, 1)] for stage in range(3)]
    seen = [{split: one[split] + other[split] for split in one} for one, other in ranks]
    history = versions(0)
    assert_no_leak(history, seen, {number for _, number in history[0]} - set(seen[0]["train"]))


@pytest.mark.parametrize("form", [as_texts, as_features, as_lines, as_arrays, as_dataset, as_lmdb])
def test_a_stable_split_of_positions_goes_by_content(tmp_path, form):
    def tested(rows):
        dm = module(form(tmp_path, rows), split=SHARES | {"stable": True})
        return {number for batch in dm.test_dataloader() for number in numbers_in(batch)}

    assert tested(start()[:0:-1]) == tested(start()) - {0} != set()


@pytest.mark.parametrize("form", [as_texts, as_features, as_lines, as_arrays, as_dataset, as_lmdb])
def test_saved_lists_of_positions_notice_that_their_rows_have_changed(tmp_path, form):
    keys = (dm := module(form(tmp_path, start()))).keys("test")
    lists = dm.save_split(tmp_path / "lists")
    assert module(form(tmp_path, start(50)), split=lists).keys("test") == keys
    with pytest.raises(ConfigError, match="other samples are in those rows"):
        module(form(tmp_path, start(50)[1:]), split=lists).keys("test")
    assert module(form(tmp_path, start(50)[1:]), split=lists, accept="changed_split").keys("test") == keys


@pytest.mark.parametrize("form", [as_texts, as_lines, as_arrays, as_dataset])
def test_a_model_with_only_its_weights_is_refused_a_draw_that_has_moved(tmp_path, form):
    quiet_trainer(max_epochs=1).fit(Seeing(), module(form(tmp_path, start())))
    quiet_trainer().test(Seeing(), module(form(tmp_path, start())), verbose=False)
    with pytest.raises(ConfigError, match="changed since the last fit"):
        quiet_trainer().test(Seeing(), module(form(tmp_path, start()[2:])), verbose=False)


def test_a_trainer_that_gets_only_loaders_notes_its_fit_and_is_guarded(tmp_path):
    source = as_features(tmp_path, start()) | {"standardize": True}
    quiet_trainer(max_epochs=1).fit(Seeing(), module(source).train_dataloader())
    quiet_trainer().test(Seeing(), module(source), verbose=False)
    as_features(tmp_path, start()[2:])
    with pytest.raises(ConfigError, match="No fit is known"):
        quiet_trainer().test(Seeing(), module(source).test_dataloader(), verbose=False)
    with pytest.raises(ConfigError, match="changed since the last fit"):
        quiet_trainer().test(Seeing(), module(source, accept="new_features").test_dataloader(), verbose=False)


def test_a_look_at_a_training_batch_is_no_fit_but_a_whole_pass_is(tmp_path):
    source = as_features(tmp_path, start()) | {"standardize": True}
    next(iter((dm := module(source)).train_dataloader()))
    with pytest.raises(ConfigError, match="No fit is known"):
        quiet_trainer().test(Seeing(), dm, verbose=False)
    list(dm.train_dataloader())
    quiet_trainer().test(Seeing(), dm, verbose=False)
    quiet_trainer(max_epochs=1).fit(Seeing(), dm)
    quiet_trainer().test(Seeing(), module(source), verbose=False)


def test_the_cache_notes_the_new_samples_of_a_resumed_fit(tmp_path):
    for stage, count in enumerate([40, 80]):
        dm = module(source := as_texts(tmp_path, start(count)), split=SHARES | {"stable": True})
        run_stage(stage, dm, tmp_path / "last.ckpt")
    with pytest.raises(ConfigError, match="changed since the last fit"):
        quiet_trainer().test(Seeing(), module(source, split=SHARES | {"stable": True}), verbose=False)


def test_the_cache_notes_what_every_part_of_a_combined_trains_on(tmp_path):
    rest = module(as_lines(tmp_path, start(80)), split={"val": 0, "test": 0})
    labelled = module(as_texts(tmp_path, start()), split=SHARES | {"stable": True})
    quiet_trainer(max_epochs=1).fit(Seeing(), Combined(labelled=labelled, rest=rest))
    grown = module(as_texts(tmp_path, start(80)), split=SHARES | {"stable": True})
    with pytest.raises(ConfigError, match="changed since the last fit"):
        quiet_trainer().test(Seeing(), grown, verbose=False)


def test_an_excluded_sample_stays_held_out_and_its_copies_stay_out_of_train(tmp_path):
    source, checkpoint = as_texts(tmp_path, start() * 2), tmp_path / "last.ckpt"
    keys = list(module(source).keys("test"))
    first, resumed = (run_stage(stage, module(source, exclude=keys[::2]), checkpoint) for stage in (0, 1))
    tested = run_stage(2, module(source), checkpoint)["test"]
    assert sorted(resumed["train"]) == sorted(first["train"])
    assert len(tested) == len(keys)
    assert not set(tested) & set(first["train"])


def test_accepted_copies_are_trained_on_and_scored_but_another_split_is_refused(tmp_path):
    source, checkpoint = as_texts(tmp_path, start(10) * 6), tmp_path / "last.ckpt"
    seen = [run_stage(stage, module(source, accept="copies"), checkpoint) for stage in range(3)]
    assert [len(seen[0]["train"]), len(seen[1]["train"]), len(seen[2]["test"])] == [36, 36, 12]
    with pytest.raises(ConfigError, match="was trained on"):
        run_stage(2, module(source, accept="copies", split=SHARES | {"seed": 1}), checkpoint)


@pytest.mark.parametrize("form", [as_texts, as_features])
def test_other_data_that_shares_a_few_samples_by_chance_is_split_as_asked(tmp_path, form):
    dm, checkpoint = module(form(tmp_path, start(200))), tmp_path / "last.ckpt"
    run_stage(0, dm, checkpoint)
    shared = [("", int(dm.keys(split)[0])) for split in ("val", "test")]
    seen = run_stage(2, module(form(tmp_path, shared + start(398)[200:])), checkpoint)
    assert len(seen["val"]) == len(seen["test"]) == 40


def test_a_table_to_test_on_may_repeat_a_few_trained_rows_but_not_many(tmp_path):
    trained = run_stage(0, module(as_features(tmp_path, start())), tmp_path / "last.ckpt")["train"]

    def score(repeats):
        source = as_features(tmp_path, [("", number) for number in trained[:repeats]] + start(140)[40:])
        quiet_trainer().test(Seeing(), module({"test": source}, split=None), tmp_path / "last.ckpt", verbose=False)

    score(2)
    with pytest.raises(ConfigError, match="trained on 20 samples of test"):
        score(20)


def test_features_are_fitted_outside_a_fit_only_on_a_table_that_a_fit_had(tmp_path):
    def score(rows, checkpoint=None, standardize=True, **arguments):
        dm = module(as_features(tmp_path, rows) | {"standardize": standardize}, **arguments)
        quiet_trainer().test(Seeing(), dm, ckpt_path=checkpoint, verbose=False)

    run_stage(0, module(as_features(tmp_path, start()) | {"standardize": True}), tmp_path / "last.ckpt")
    score(start())
    score(start(90)[50:], tmp_path / "last.ckpt")
    with pytest.raises(ConfigError, match=r"No fit is known.*ckpt_path.*accept=\[new_features\]"):
        score(start(90)[50:])
    score(start(90)[50:], accept="new_features")
    score(start(90)[50:], standardize=False)


@pytest.mark.parametrize("kinds", [4, 30, 1000])
def test_rows_of_features_may_repeat_but_another_split_of_the_same_table_is_refused(tmp_path, kinds):
    def rows(seed):
        return [("", number) for number in np.random.default_rng(seed).integers(kinds, size=60).tolist()]

    dm, checkpoint = module(as_features(tmp_path, rows(0))), tmp_path / "last.ckpt"
    assert len(run_stage(0, dm, checkpoint)["train"]) == 36
    assert len(run_stage(2, module(as_features(tmp_path, rows(0)[::-1])), checkpoint)["test"]) == 12
    other = module({"test": as_features(tmp_path, rows(1))}, split=None)
    quiet_trainer().test(Seeing(), other, ckpt_path=checkpoint, verbose=False)
    with pytest.raises(ConfigError, match="was trained on"):
        run_stage(2, module(as_features(tmp_path, rows(0)), split=SHARES | {"seed": 1}), checkpoint)


def on_two_ranks():
    folder = Path.cwd()

    def rank():
        cluster = LightningEnvironment()
        for stage, rows in enumerate(versions(0)):
            if not cluster.local_rank():
                as_folders(folder, rows)
            dm = module(folder / "photos", storage="memmap", batch_size=4)
            seen = run_stage(stage, dm, folder / "last.ckpt", plugins=[cluster], devices=2, strategy="ddp")
            Path(f"{stage}-{cluster.local_rank()}.json").write_text(json.dumps(seen))
            torch.distributed.barrier()

    run_on_forked_ranks(2, rank)
    with store_on_loopback(), pytest.raises(Exception, match="changed since the last fit"):
        quiet_trainer(devices=2, strategy="ddp_fork").test(Seeing(), module(folder / "photos"))


if __name__ == "__main__":
    on_two_ranks()

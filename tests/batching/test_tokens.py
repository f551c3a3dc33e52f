import random
import re
import runpy
import sys

import numpy as np
import pytest
import tokenizers
import torch
from support.annotated import logged
from support.common import REPOSITORY, assert_same, noise, save_image
from support.configs import from_hydra
from support.containers import Whole
from support.texts import ALL, TOKENIZER, letters, lines, rows, tsv, write
from support.training import SaveEverywhere, quiet_trainer

from lightning_lazydata import Pipeline, Tokenize
from lightning_lazydata.errors import ConfigError, RandomStepError, StepError
from lightning_lazydata.sampling.batch_sampler import BatchSampler, EpochSteps, Position
from lightning_lazydata.sampling.samplers import LengthGroupedSampler, Sampler
from lightning_lazydata.state import listing
from lightning_lazydata.storage.parse import STORAGES


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.tsv", tsv(rows()))


def cached(*steps):
    return Pipeline(fixed=steps or [Tokenize(letters)])


def live(*steps):
    return Pipeline(train=steps or [Tokenize(letters)], eval=steps or [Tokenize(letters)])


def word_level(*words):
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token=words[0])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer


@pytest.mark.parametrize("where", [cached, live])
def test_a_batch_is_padded_to_its_longest_member(where, tmp_path):
    path = write(tmp_path / "a.tsv", "b\tabc\na\ta\nb\t\na\tabcdefg\n")
    dm = lines(path, pipeline=where(Tokenize(letters, max_length=5, pad_id=1)), split=ALL, batch_size=2)
    expected = [
        {"input_ids": [[97, 98, 99], [97, 1, 1]], "attention_mask": [[1, 1, 1], [1, 0, 0]], "labels": [1, 0]},
        {"input_ids": [[1] * 5, [97, 98, 99, 100, 101]], "attention_mask": [[0] * 5, [1] * 5], "labels": [1, 0]},
    ]
    assert_same(list(dm.dataloader("train")), [{k: torch.tensor(v) for k, v in batch.items()} for batch in expected])
    assert (dm.fields["input_ids"].shape, dm.fields["input_ids"].dtype) == ((None,), torch.int64)
    assert dm.dataset("train")[1]["input_ids"].tolist() == [97]


def test_further_fields_of_each_token_are_padded_and_labels_with_what_losses_ignore(tmp_path):
    steps = [
        Tokenize(lambda text: {"input_ids": letters(text), "token_type_ids": [1] * len(text)}),
        lambda sample: {**sample, "labels": sample["input_ids"]},
    ]
    (batch,) = lines(write(tmp_path / "a.txt", "ab\nc\n"), pipeline=cached(*steps)).dataloader("train")
    assert batch["labels"].tolist() == [[97, 98], [99, -100]]
    assert batch["token_type_ids"].tolist() == batch["attention_mask"].tolist() == [[1, 1], [1, 0]]


@pytest.mark.slow
def test_batches_are_the_same_cached_live_in_any_storage_and_from_a_table(path, tmp_path):
    def batches(source=path, pipeline=None, **arguments):
        dm = lines(source, pipeline=pipeline or cached(), split=ALL, **arguments)
        return list(dm.train_dataloader())

    expected = batches(pipeline=live())
    for storage in (*STORAGES, "none"):
        assert_same(batches(storage=storage), expected)
        # The text itself is cached here, after a step that cleans it.
        both = Pipeline(fixed=[lambda sample: {"text": sample["text"].strip()}], train=[Tokenize(letters)])
        assert_same(batches(pipeline=both, storage=storage), expected)
    assert_same(batches(num_workers=2, multiprocessing_context="fork"), expected)
    csv = write(tmp_path / "a.csv", "kind,body,n\n" + "".join(f"{label},{text},1\n" for label, text in rows()))
    table = {"name": "table", "root": csv, "text": "body", "label": "kind", "extra": ["n"]}
    assert_same(batches(table), expected)
    assert_same(batches(table, live()), expected)
    assert set(batches(table, as_dict=True, group_by_length=True)[0]) == {*expected[0], "n", "index"}


def test_a_caption_is_tokenized_beside_its_image(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", noise(0))
    csv = write(tmp_path / "a.csv", "file,caption\na.png,hi\nb.png,c\n")
    for pipeline in (cached(), live()):
        dm = lines({"name": "table", "root": csv, "image": "file", "text": "caption"}, pipeline=pipeline)
        (batch,) = dm.dataloader("train")
        assert (batch["image"].shape, batch["input_ids"].tolist()) == ((2, 3, 40, 48), [[104, 105], [99, 0]])


def test_cached_tokens_are_redone_for_an_edited_line_or_a_new_vocabulary(path, tmp_path, caplog):
    def first_ids(*words):
        word_level(*words).save(str(tmp_path / "tokenizer.json"))
        caplog.clear()
        dm = lines(path, pipeline=cached(Tokenize(tmp_path, max_length=3)), split=ALL, batch_size=2)
        return next(iter(dm.dataloader("train")))["input_ids"].tolist()

    assert first_ids("?", "word", "<pad>") == [[0, 2, 2], [0, 1, 1]]
    write(path, tsv([("ham", "word"), *rows()[1:]]))
    assert first_ids("?", "word", "<pad>") == [[1, 2, 2], [0, 1, 1]]
    assert "reusing 39 samples; 1 changed" in caplog.text
    assert first_ids("?", "<pad>", "word") == [[2, 1, 1], [0, 2, 2]]
    assert "new cache (fixed.Tokenize" in caplog.text


def test_malformed_lines_are_skipped_when_tokens_are_cached_too(tmp_path):
    dm = lines(write(tmp_path / "a.tsv", "x\ta\n\nbad\ny\tb\n"), pipeline=cached(), split=ALL, on_error="skip")
    with logged(r"a\.tsv:2: line 3 has no tab"):
        assert [batch["input_ids"].tolist() for batch in dm.dataloader("train")] == [[[97], [98]]]


def test_a_loaded_tokenizer_works_in_workers_forked_after_it_has_run(tmp_path):
    # The library may give a long text to its threads, which a fork does not copy.
    path = write(tmp_path / "a.txt", ("word other " * 20_000 + "\n") * 2)
    dm = lines(path, pipeline=live(Tokenize(word_level("?", "word"))), batch_size=1, num_workers=1, timeout=60)
    assert [batch["input_ids"].tolist() for batch in dm.train_dataloader()] == [[[1, 0] * 20_000]] * 2


def test_a_random_tokenizer_is_refused_in_fixed_and_seeded_when_live(path):
    step = Tokenize(lambda text: [random.randrange(1000) for _ in text])
    with pytest.raises(RandomStepError, match=r"fixed.Tokenize is random"):
        lines(path, pipeline=cached(step)).prepare_data()
    assert_same(*(list(lines(path, pipeline=live(step)).train_dataloader()) for _ in range(2)))


def test_mistakes_are_named(path, photos, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"Tokenize\.tokenizer is required"):
        lines(path, pipeline="text")
    with pytest.raises(ConfigError, match=r"cannot load the tokenizer.*tokenizer.json"):
        lines(path, pipeline=cached(Tokenize(tmp_path))).prepare_data()
    with pytest.raises(StepError, match=r"a\.tsv:1: .*Tokenize failed.*not a row of ids"):
        lines(path, pipeline=cached(Tokenize(str.split))).prepare_data()
    with pytest.raises(ConfigError, match="group_by_length needs texts"):
        lines({"root": photos}, group_by_length=True).prepare_data()
    monkeypatch.setattr(listing, "usable_memory", lambda: 1000)
    with pytest.raises(ConfigError, match=r"for the 40 lines.*data/storage=none"):
        lines(path, pipeline=cached()).prepare_data()


@pytest.mark.slow
def test_a_hub_tokenizer_is_named_in_a_config(tmp_path):
    path = write(tmp_path / "a.tsv", "a\tHello world, once more\nb\tHello\n")
    step = "data.pipeline.fixed.Tokenize"
    given = ["data/source=lines", f"data.source.root={path}", "data/pipeline=text", "data.num_workers=0"]
    (batch,) = from_hydra(tmp_path, *given, f"{step}.tokenizer={TOKENIZER}", f"{step}.max_length=4").dataloader("train")
    assert batch["input_ids"].tolist() == [[101, 7592, 2088, 102], [101, 7592, 102, 0]]


@pytest.mark.integration
def test_the_example_learns_to_tell_spam(real_data, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["text.py", str(real_data / "text/SMSSpamCollection"), "--epochs", "2"])
    runpy.run_path(str(REPOSITORY / "examples/text.py"), run_name="__main__")
    # Calling everything ham gives 86.6%.
    assert float(re.search(r"test: \D+([\d.]+)%", capsys.readouterr().out)[1]) > 96


@pytest.mark.slow
def test_grouping_by_length_cuts_padding_and_keeps_each_sample_once(tmp_path):
    path = write(tmp_path / "a.tsv", tsv(rows(1003)))

    def passes(pipeline, **arguments):
        loader = lines(path, pipeline=pipeline, split=ALL, as_dict=True, **arguments).train_dataloader()
        return list(loader), list(loader)

    def padding(batches):
        return sum((batch["attention_mask"] == 0).sum() for batch in batches)

    first, second = passes(live(), group_by_length=True)
    assert padding(first) < padding(passes(live())[0]) / 10
    orders = [torch.cat([batch["index"] for batch in batches]).tolist() for batches in (first, second)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(1003))
    assert orders[0] != orders[1]
    widths = [batch["input_ids"].shape[1] for batch in first[:50]]
    assert widths != sorted(widths)
    assert_same(passes(cached(), group_by_length=True)[0], first)


@pytest.mark.parametrize("shuffle", [True, "shards", False])
@pytest.mark.parametrize(("count", "world", "batch"), [(3, 1, 8), (403, 2, 2), (1000, 3, 5), (801, 4, 4)])
def test_ranks_share_each_step_of_like_lengths(count, world, batch, shuffle):
    lengths, pace = np.random.default_rng(0).integers(1, 100, count), EpochSteps(count, world * batch)
    steps = []
    for rank in range(world):
        order = LengthGroupedSampler(Sampler(count, count, shuffle), lengths, pace.batch, bool(shuffle))
        schedule = BatchSampler(order, pace, 0, rank, world)
        steps.append([schedule.samples(pace.after(Position(), step))[0] for step in range(pace.steps)])
    assert all(1 <= len(part) <= batch for own in steps for part in own)
    together = [np.concatenate(parts) for parts in zip(*steps, strict=True)]
    assert sorted(np.concatenate(together)) == list(range(count))
    assert count < 100 or np.median([np.ptp(lengths[step]) for step in together]) < 5


@pytest.mark.slow
def test_grouped_batches_resume_exactly_and_another_batch_size_opens_a_new_pass(path, tmp_path):
    def fit(checkpoint=None, callbacks=(), batch_size=4):
        dm = lines(path, pipeline=live(), group_by_length=True, batch_size=batch_size)
        quiet_trainer(max_epochs=2, callbacks=list(callbacks)).fit(model := Whole(), dm, ckpt_path=checkpoint)
        return model.steps["train"]

    whole = fit(callbacks=[SaveEverywhere(tmp_path, ["batch"])])
    assert len(whole) == 16
    for done in (3, 8, 13):
        assert fit(tmp_path / f"batch-{done}.ckpt") == whole[done:]
    with logged("a new pass"):
        fit(tmp_path / "batch-3.ckpt", batch_size=2)

"""An index too large to sort is split in blocks. Here the limits are lowered, so that a small one is."""

import sys
import tracemalloc

import numpy as np
import pytest
from support.annotated import logged
from support.texts import ALL, content, lines, rows, tsv, write

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.index import lazy_columns
from lightning_lazydata.index.index import Index
from lightning_lazydata.sampling import samplers, training
from lightning_lazydata.splits import SplitSpec, assign, named, pools

assigning = sys.modules["lightning_lazydata.splits.assign"]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(assigning, "MAX_SORTED_SAMPLES", 10)
    monkeypatch.setattr(lazy_columns, "BLOCK", 700)
    monkeypatch.setattr(pools, "MAX_CANDIDATES", 40)
    monkeypatch.setattr(pools, "MAX_HISTOGRAM_CELLS", 64)


SPECS = [
    {},
    {"val": 0.25, "test": 17, "seed": 3},
    {"stratify": False},
    {"train": 0.3},
    {"train": 4},
    {"train": 0, "val": 0, "test": 1.0},
    {"val": 0.5, "test": 0.4995},
    {"folds": 5, "fold": 3, "test": 0.1},
    {"stable": True, "train": 0.2},
    {"stable": True, "folds": 3, "fold": 1},
]


@pytest.mark.parametrize("own_splits", [None, ("train", "train", "train", "val/a", "val/b")])
@pytest.mark.parametrize("spec", SPECS, ids=str)
@pytest.mark.filterwarnings("ignore:data.split.val")
def test_blocks_give_the_split_that_sorting_gives(spec, own_splits, small_limits, tmp_path):
    # No two classes are of one size, so none tie for a last sample.
    labels = np.random.default_rng(0).permutation(np.repeat([-1, 0, 1, 2, 4, 5], [31, 1201, 523, 211, 37, 1]))
    splits = own_splits and [own_splits[row % 5] for row in range(len(labels))]
    index = Index(map(str, range(len(labels))), labels=labels, classes="abcdef", splits=splits)

    def outcome(scratch):
        try:
            found = assign(index, SplitSpec.parse(spec), None, scratch)
        except ConfigError as error:
            return str(error)
        assert bool(found.kept) == bool(scratch)
        return [(name, part.dtype, part.tolist()) for name, part in found.rows.items()]

    assert outcome(tmp_path) == outcome(None)


def test_classes_that_tie_still_give_exact_sizes_and_nested_subsets(small_limits, tmp_path):
    index = Index(map(str, range(1500)), labels=np.arange(1500) % 100)
    last = set()
    for train in (7, 130, 555):
        found = assign(index, SplitSpec.parse({"train": train, "val": 250}), None, tmp_path).rows
        assert [len(part) for part in found.values()] == [train, 250, 150]
        assert len(np.unique(np.concatenate(list(found.values())))) == train + 400
        assert set(np.bincount(found["val"] % 100)) == {2, 3}
        assert last <= (last := set(found["train"].tolist()))


def test_the_split_is_stored_and_follows_a_changed_label(small_limits, tmp_path, caplog):
    path = write(tmp_path / "a.tsv", tsv(rows(300)))
    first = list(lines(path).keys("val"))
    assert caplog.text.count("splitting 300 samples") == 1
    assert list(lines(path).keys("val")) == first
    assert caplog.text.count("splitting") == 1
    write(path, tsv(("ham" if row < 200 else label, text) for row, (label, text) in enumerate(rows(300))))
    assert [label for label, _ in content(lines(path), "val")].count("ham") == 23


def test_malformed_lines_are_left_out_of_a_stored_split(small_limits, tmp_path):
    text = "bad\n" + tsv(rows(900)[:750]) + "bad\nbad\n" + tsv(rows(900)[750:]) + "bad"
    dm = lines(write(tmp_path / "a.tsv", text), on_error="skip", split=ALL)
    with logged("4 samples"):
        assert content(dm) == rows(900)
    assert sorted(text for batch in dm.train_dataloader() for text in batch["text"]) == sorted(t for _, t in rows(900))
    assert (dm.class_weights.tolist(), dm.fields["text"].dtype) == ([1, 1, 1], str)


def test_what_needs_every_key_in_memory_works_up_to_a_limit(small_limits, tmp_path, monkeypatch):
    write(tmp_path / "data/a.tsv", tsv(rows(30)))
    write(tmp_path / "data/b.tsv", tsv(rows(12)))
    root, by_key = tmp_path / "data", ({"val": "b.tsv:*"}, {"group": r"(\d)$"})
    assert content(lines(root, split=by_key[0]), "val") == rows(12)
    assert len({key[-1] for key in lines(root, split=by_key[1]).keys("val")}) == 1
    assert content(lines(root, split=lines(root).save_split(tmp_path))) == content(lines(root))
    assert len(lines(root, balance="classes", accept="copies").train_dataloader()) == 5
    for module in (named, training):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 20)
    for split in by_key:
        with pytest.raises(ConfigError, match=r"up to 20 lines, not 42. Give fractions"):
            lines(root, split=split).prepare_data()
    with pytest.raises(ConfigError, match=r"up to 20 lines.*class_weights"):
        lines(root, balance="classes").prepare_data()


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, "shards"])
def test_an_epoch_of_another_size_draws_evenly_from_a_large_split(shuffle):
    # No machine could hold a number for each of so many samples.
    first, second = (
        samplers.Sampler(10**13, 300, shuffle).at(0, epoch, np.arange(300))[0].tolist() for epoch in (0, 1)
    )
    assert len(set(first)) == len(set(second)) == 300 < len({*first, *second})
    count, size = 1_100_000, 2_750_000
    samples, repeats = samplers.Sampler(count, size, shuffle).at(0, 0, np.arange(size))
    assert set(np.bincount(samples, minlength=count)) == {2, 3}
    assert np.bincount(repeats * count + samples).max() == 1


@pytest.mark.integration
def test_memory_does_not_follow_the_line_count(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.splits.held_out.MOST_KEPT", 10_000)

    def peak(count):
        block = "".join(f"{row % 3}\t{'x' * (row % 30)}{row} #\n" for row in range(1000))
        train, test = (
            write(tmp_path / f"{count}-{n}.tsv", "".join(block.replace("#", str(part)) for part in range(n // 1000)))
            for n in (count, 1000)
        )
        source = {"train": {"name": "lines", "root": train}, "test": {"name": "lines", "root": test}}
        tracemalloc.start()
        try:
            dm = lines(source, group_by_length=True)
            dm.prepare_data()
            dm.setup("fit")
            assert len(next(iter(dm.train_dataloader()))["text"]) == 8
            assert (len(dm.keys("val")), len(dm.class_weights), len(dm.fields)) == (count // 10, 3, 2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Four bytes for each extra line would be 1.2 MB.
    assert peak(600_000) < peak(300_000) + 6e5

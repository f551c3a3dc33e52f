"""A cache that is often updated stays small in files, and `cache clean` compacts it."""

import pytest
from support.caches import (
    BUILT_IN,
    Listed,
    account,
    assert_samples,
    cache_dir,
    cached,
    records,
    shard_files,
    tables,
    unsplit,
    with_masks,
)
from support.command import lazydata
from support.common import noise, not_on_windows, save_image


def indexes():
    return list(cache_dir().glob("*/indexes/*"))


def add(root, numbers):
    for number in numbers:
        save_image(root / "cat" / f"{number}.bmp", noise(number, 4, 4))


def prepared(source, **arguments):
    """The log's line and the samples. Nothing holds the cache afterwards."""
    dm = unsplit(source, **arguments)
    line, samples = account(dm), [{name: array.copy() for name, array in sample.items()} for sample in cached(dm)]
    dm.module_state.forget()
    return line, samples


def test_a_small_update_adds_one_shard_and_no_index(tmp_path):
    add(tmp_path / "data", range(64))
    prepared(tmp_path / "data")
    for first in (64, 68):
        before = len(tables())
        add(tmp_path / "data", range(first, first + 4))
        prepared(tmp_path / "data")
        assert (len(tables()), len(indexes())) == (before + 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("storage", BUILT_IN)
def test_clean_merges_small_shards_and_nothing_is_rebuilt(storage):
    sources = Listed(with_masks(6)), Listed([{"image": noise(n, 4, 4)} for n in range(3)] + with_masks(2))
    for source in sources:
        prepared(source, storage=storage)
    assert "Compacted 9 shards" in lazydata("cache", "clean").out
    assert (len(tables()), records(), lazydata("cache", "verify").status) == (2, 9, 0)
    written = indexes()
    for source in sources:
        line, samples = prepared(source, storage=storage)
        assert line == f"reusing {len(samples)} samples"
        assert_samples(samples, source.samples)
    assert indexes() == written
    assert "ompact" not in lazydata("cache", "clean").out


@pytest.mark.slow
def test_clean_drops_the_dead_records_of_a_shard(tmp_path):
    add(root := tmp_path / "data", range(8))
    prepared(root)
    lazydata("cache", "clean")
    (root / "cat" / "3.bmp").unlink()
    _, expected = prepared(root)
    assert "Would compact 1 shard" in lazydata("cache", "clean", "--dry-run").out
    assert records() == 8
    lazydata("cache", "clean")
    assert (records(), len(indexes())) == (7, 1)
    line, samples = prepared(root)
    assert line == "reusing 7 samples"
    assert_samples(samples, expected)


@not_on_windows("it changes files that this process has mapped")
def test_a_damaged_shard_is_not_merged_into_a_sound_one():
    prepared(Listed(with_masks(4)))
    damaged = shard_files()[0]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xff")
    lazydata("cache", "clean")
    assert (len(tables()), list(lazydata("cache", "verify", "--json").json["damaged"])) == (2, [str(damaged)])

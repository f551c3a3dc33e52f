"""A batch is the caller's, although its memory is used again and again."""

import itertools
import multiprocessing
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from support.common import assert_same, epoch, noise, ready
from support.workers import big, copied, shared_map_of
from torch.utils.data import IterableDataset

from lightning_lazydata import LazyDataWarning, Pipeline
from lightning_lazydata.loading import worker_pool

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MANY = {"pipeline": big(), "batch_size": 2}


@pytest.fixture(autouse=True)
def a_batch_a_task(monkeypatch):
    """As with photos of a real size. Else a few tasks would hold the whole epoch, and no buffer be used twice."""
    monkeypatch.setattr(worker_pool, "MOST_BATCHES_A_TASK", 1)


def epochs(loader, count):
    return (batch for _ in range(count) for batch in loader)


@pytest.mark.slow
def test_listed_epoch_equals_the_epoch_copied_batch_by_batch(photos):
    loader = ready(photos, num_workers=2, **MANY).train_dataloader()
    one_by_one = copied(loader)
    loader.set_epoch(0)
    assert_same(list(loader), one_by_one)
    assert_same(one_by_one, epoch(photos, **MANY))


@pytest.mark.parametrize("workers", [0, 2])
def test_writing_to_a_batch_changes_no_other_batch_nor_the_cache(photos, workers):
    loader = ready(photos, num_workers=workers, pipeline=Pipeline(normalize=None), batch_size=1).val_dataloader()
    expected, kept = copied(loader), list(loader)
    for images, labels in [*kept[::2], *loader]:
        images.zero_(), labels.fill_(-7)
    assert_same(kept[1::2], expected[1::2])
    assert_same(list(loader), expected)


@pytest.mark.slow
def test_a_write_to_a_lent_batch_stays_and_goes_no_further(photos):
    kept, others = [], []
    for step, (images, _) in enumerate(ready(photos, num_workers=1, **MANY).train_dataloader()):
        kept.append(images.fill_(9)) if step % 6 == 0 else others.append(images.clone())
    assert all((images == 9).all() for images in kept)
    assert_same(others, [images for step, (images, _) in enumerate(epoch(photos, **MANY)) if step % 6])


@pytest.mark.slow
def test_any_view_keeps_its_buffer_from_being_reused(photos):
    views = [lambda x: x[1, 1:], torch.Tensor.numpy, torch.Tensor.detach, lambda x: x.data, torch.from_dlpack]
    loader = ready(photos, num_workers=1, **MANY).train_dataloader()
    batches = iter(loader)
    kept = [view(next(batches)[0]) for view in views]
    assert sum(1 for _ in batches) > 16
    assert_same(kept, [view(images) for view, (images, _) in zip(views, epoch(photos, **MANY), strict=False)])


@pytest.mark.slow
@on_linux
def test_a_normal_loop_reuses_a_few_buffers(photos):
    loader = ready(photos, num_workers=2, **MANY).train_dataloader()
    places = [shared_map_of(images) for images, _ in epochs(loader, 3)]
    assert None not in places
    assert len(set(places)) <= 2 * (loader.prefetch_factor + 2) < len(places) / 4


@pytest.mark.slow
@on_linux
def test_buffers_are_used_again_once_a_hoard_is_dropped(photos):
    loader = ready(photos, num_workers=1, **MANY).train_dataloader()
    hoard = list(loader)
    assert shared_map_of(hoard[-1][0]) is None
    del hoard
    assert all([shared_map_of(images) for images, _ in loader][4:])


@pytest.mark.slow
def test_abandoned_passes_do_not_write_into_the_next(photos):
    def slow(sample):
        time.sleep(0.002)
        return sample

    loader, plain = (ready(photos, **{**MANY, "pipeline": big(slow)}, num_workers=n).train_dataloader() for n in (3, 0))
    for taken in (1, 5, 2, 24, 3, 24):
        assert_same(list(itertools.islice(loader, taken)), list(itertools.islice(plain, taken)))


@pytest.mark.slow
def test_a_peek_in_the_middle_of_a_pass_disturbs_neither(photos):
    def with_a_peek(workers):
        loader = ready(photos, num_workers=workers, **MANY).train_dataloader()
        batches = iter(loader)
        return [next(batches), next(batches), next(iter(loader)), *batches, *loader]

    assert_same(with_a_peek(2), with_a_peek(0))


@pytest.mark.slow
@on_linux
def test_buffers_grow_to_fit_batches_of_varying_size(photos):
    def any_size(sample):
        return {**sample, "image": np.tile(sample["image"], (np.random.randint(1, 9), 1, 1))}

    loader = ready(photos, pipeline=Pipeline(train=[any_size]), batch_size=1, num_workers=2).train_dataloader()
    assert all(shared_map_of(images) for images, _ in epochs(loader, 2))


@pytest.mark.slow
@on_linux
def test_buffers_stay_within_a_quarter_of_the_memory(photos, monkeypatch):
    monkeypatch.setattr("lightning_lazydata.system.usable_memory", lambda: 4 * 3 * (2 * 3 * 64 * 64 * 4))
    hoard = epoch(photos, num_workers=1, **MANY)
    assert len({shared_map_of(images) for images, _ in hoard} - {None}) == 3
    assert_same(hoard, epoch(photos, **MANY))


@pytest.mark.slow
@on_linux
def test_labels_keep_no_buffer_even_when_they_are_large(photos):
    def many_labels(sample):
        return {**sample, "label": np.zeros(1024, np.float32)}

    loader = ready(photos, pipeline=big(many_labels, size=96), batch_size=4, num_workers=1).train_dataloader()
    seen = [(labels, shared_map_of(images)) for images, labels in epochs(loader, 2)]
    assert all(place and not shared_map_of(labels) for labels, place in seen)


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("part", [0, 1], ids=["images", "labels"])
def test_keeping_from_every_batch_holds_no_file_descriptors(photos, part):
    loader = ready(photos, num_workers=2, persistent_workers=False, **MANY).train_dataloader()
    kept = [batch[part] for batch in loader]
    before = psutil.Process().num_fds()
    kept += [batch[part] for batch in epochs(loader, 4)]
    assert psutil.Process().num_fds() - before < 12 < len(kept) / 8


class Noise(IterableDataset):
    def __iter__(self):
        return ((noise(number, 64, 64), number) for number in range(12))


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("folder", "words"), [("x" * 110, "path too long"), ("gone", "No such file")], ids=["long", "gone"]
)
def test_a_temporary_folder_that_cannot_hold_a_socket_gives_one_warning_and_no_wait(
    photos, tmp_path, monkeypatch, streamed, folder, words
):
    source = Noise() if streamed else photos
    expected = epoch(source, **MANY)
    settings = multiprocessing.current_process()._config  # noqa: SLF001
    monkeypatch.setitem(settings, "tempdir", str(tmp_path / folder))
    with pytest.warns(LazyDataWarning, match=f"{words}.*TMPDIR") as caught:
        assert_same(epoch(source, num_workers=2, timeout=60, **MANY), expected)
    assert sum("TMPDIR" in str(warning.message) for warning in caught) == 1

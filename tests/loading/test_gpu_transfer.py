"""A batch's way to an accelerator. The `meta` device and a slow stand-in for pinning imitate one."""

import contextlib
import os
import threading
import types

import albumentations as A
import lightning
import numpy as np
import pytest
import torch
from support.caches import cached, noisy, unsplit
from support.common import assert_same, epoch, module, noise, save_image
from support.pipelines import CLASSES, scene, serve
from support.training import quiet_trainer
from torchvision.transforms import v2

from lightning_lazydata import LazyDataModule, Pipeline
from lightning_lazydata.batching.device import transfer
from lightning_lazydata.errors import BatchError, StepError
from lightning_lazydata.loading.options import LoaderOptions
from lightning_lazydata.sampling import distributed

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


class Model(lightning.LightningModule):
    def test_step(self, batch):
        self.arrived = batch[0]


def hooked(base, hook, seen):
    def note(self, batch, *_):
        seen.append(batch[0].numpy())
        return batch

    return type("Hooked", (base,), {hook: note})


@pytest.mark.parametrize("owner", ["model", "module"])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device"])
def test_hooks_that_are_promised_the_cpu_get_finished_batches_there(photos, monkeypatch, hook, owner):
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: trainer and torch.device("meta"))
    seen, arguments = [], {"pipeline": {"size": 28}, "num_workers": 0}
    model = (hooked(Model, hook, seen) if owner == "model" else Model)()
    dm = (hooked(LazyDataModule, hook, seen) if owner == "module" else LazyDataModule)(photos, **arguments)
    quiet_trainer().test(model, dm, verbose=False)
    np.testing.assert_array_equal(seen, [batch[0].numpy() for batch in dm.test_dataloader()])


def test_without_such_a_hook_the_loader_copies_to_the_device(photos, monkeypatch):
    class Peeking(Model):
        def on_test_start(self):
            self.peeked = next(iter(self.trainer.test_dataloaders))[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device("meta"))
    with pytest.raises(SystemExit):
        quiet_trainer().test(model := Peeking(), module(photos), verbose=False)
    assert model.peeked.is_meta and model.peeked.dtype == torch.float32


def test_the_next_batch_is_pinned_in_another_thread_while_this_one_is_used(photos, monkeypatch):
    expected, threads, turn = epoch(photos), [], threading.Semaphore()

    def pin(batch):
        assert turn.acquire(timeout=60)
        threads.append(threading.current_thread())
        return batch

    monkeypatch.setattr(LoaderOptions, "pins", lambda self, device: True)
    monkeypatch.setattr(transfer, "pin_memory", pin)
    batches = []
    # A batch can be pinned only once the one before it has been handed over.
    for batch in module(photos).train_dataloader():
        batches.append(batch)
        turn.release()
    assert_same(batches, expected)
    assert len(threads) == 6 and threading.current_thread() not in threads


def test_all_passes_share_one_thread_which_starts_on_the_ranks_gpu_without_pinning(photos, monkeypatch):
    threads, gpus = set(), []
    stream = types.SimpleNamespace(device_index=3, record_event=lambda: threads.add(threading.current_thread()))
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device("cuda", 3))
    monkeypatch.setattr(transfer, "_copy_stream", lambda place: stream)
    monkeypatch.setattr(transfer.DevicePrefetcher, "_moved", lambda self, tensor: tensor)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", gpus.append)
    loaders = [module(photos, pin_memory=False).train_dataloader() for _ in range(2)]
    assert len(list(zip(*loaders, strict=True))) == 6
    assert len(threads) == 1 and gpus == [3]


def test_what_a_batch_stage_makes_on_the_cpu_is_pinned(photos, monkeypatch):
    pinned = []
    monkeypatch.setattr(LoaderOptions, "pins", lambda self, device: True)
    monkeypatch.setattr(transfer, "pin_memory", lambda batch: pinned.append(batch["image"]) or batch)
    batches = epoch(photos, pipeline=Pipeline(fixed=[A.Resize(8, 8)], batch=[v2.RandomInvert(1)]))
    assert [id(images) for images, _ in batches] == list(map(id, pinned))


def test_a_batch_that_is_made_ahead_raises_only_when_it_is_asked_for(monkeypatch):
    def picky(sample):
        assert not sample["image"].any(), "not this one"
        return sample

    monkeypatch.setattr(LoaderOptions, "pins", lambda self, device: True)
    monkeypatch.setattr(transfer, "pin_memory", lambda batch: batch)
    images = [np.full((4, 4, 3), number == 13, np.uint8) for number in range(30)]
    batches = iter(serve(images, Pipeline(train=[picky]), batch_size=13).train_dataloader())
    assert len(next(batches)) == 13
    with pytest.raises(StepError, match="not this one"):
        next(batches)


def every_kind(boxes):
    samples = [scene(seed) for seed in range(6)]
    for sample in samples:
        image, mask = sample["image"], sample["mask"]
        sample |= {"after": 255 - image, "deep": image * np.uint16(9), "depth": np.float32(mask), "edges": mask}
        sample |= {"masks": np.uint8([mask == value for value in CLASSES]), "weight": np.float64(mask.mean())}
    left_out = () if boxes else ("boxes", "masks", "keypoints")
    return [{name: value for name, value in sample.items() if name not in left_out} for sample in samples]


@pytest.mark.parametrize("decode", ["workers", "device"])
@pytest.mark.parametrize("boxes", [False, True])
@pytest.mark.parametrize("place", ["meta", "cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_kind_of_field_arrives_on_the_device_as_it_is_on_the_cpu(monkeypatch, place, boxes, decode):
    def batches(**arguments):
        # Boxes follow their masks after a crop, which only workers can do.
        first = A.Resize(40, 44) if boxes else A.RandomResizedCrop((40, 44))
        pipeline = Pipeline(train=[first, A.HorizontalFlip()], normalize="imagenet")
        kinds = {"after": "image", "deep": "image", "depth": "map", "edges": "mask"}
        arguments |= {
            "storage": "memmap",
            "codec": "jpeg",
            "as_dict": True,
            "batch_size": 2,
            "flip_pairs": [[0, 1]] * boxes,
        }
        return list(serve(every_kind(boxes), pipeline, kinds=kinds, **arguments).train_dataloader())

    if decode == "device":
        pytest.importorskip("torchcodec")
    # nvJPEG repeats chroma where libjpeg interpolates it, which costs up to this many grey levels.
    expected, chroma = batches(), 6
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device(place))
    for wanted, found in zip(expected, batches(decode=decode), strict=True):
        assert list(wanted) == list(found)
        for name in wanted:
            for one, other in zip(wanted[name], found[name], strict=True):
                assert (other.device.type, other.shape, other.dtype) == (place, one.shape, one.dtype), name
                if place != "meta" and (name, decode) == ("image", "device"):
                    assert (one - other.cpu()).abs().mean() < (chroma if place == "cuda" else 2) / 255 / 0.224
                elif place != "meta":
                    torch.testing.assert_close(other.cpu(), one, rtol=0, atol=1e-6)


def test_a_device_other_than_nvidias_is_used_by_one_thread_only(photos, monkeypatch):
    threads, to = set(), torch.Tensor.to
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device("meta"))
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **k: threads.add(threading.current_thread()) or to(*a, **k))
    assert all(images.is_meta for images, _ in epoch(photos))
    assert threads == {threading.current_thread()}


def like_cuda(sample):
    if os.getpid() != int(os.environ["CUDA_OWNER"]):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    return {**sample, "image": 255 - sample["image"]}


def on_cuda(sample):
    return {**sample, "image": (255 - torch.from_numpy(sample["image"]).cuda()).cpu().numpy()}


@pytest.mark.slow
@pytest.mark.parametrize("step", [like_cuda, pytest.param(on_cuda, marks=needs_gpu, id="cuda")])
def test_a_fixed_step_that_cannot_run_after_a_fork_is_built_here(monkeypatch, caplog, step):
    monkeypatch.setenv("CUDA_OWNER", str(os.getpid()))
    source = noisy(40)
    built = cached(unsplit(source, [step], executor=2, multiprocessing_context="fork"))
    plain = cached(unsplit(source, storage="none"))
    np.testing.assert_array_equal([s["image"] for s in built], [255 - s["image"] for s in plain])
    assert "going on in this process" in caplog.text


@pytest.mark.slow
def test_a_step_that_fails_here_too_is_reported():
    source = noisy(40)
    bad = source.samples[22]["image"].tobytes()

    def picky(sample):
        assert sample["image"].tobytes() != bad, "not this one"
        return sample

    with pytest.raises(StepError, match="not this one"):
        unsplit(source, [picky], executor=2, multiprocessing_context="fork").prepare_data()


@pytest.mark.parametrize(("other", "advice"), [((8, 8, 4), r"data\.source\.color"), ((8, 9, 3), "a crop or a resize")])
def test_unlike_images_get_the_advice_that_fits(tmp_path, other, advice):
    for number, shape in enumerate([(8, 8, 3), other]):
        save_image(tmp_path / "data" / "a" / f"{number}.png", noise(number, *shape))
    source = {"name": "image_folder", "root": tmp_path / "data", "color": "unchanged"}
    with pytest.raises(BatchError, match=advice):
        epoch(source, pipeline=Pipeline(normalize=None), split={"val": 0, "test": 0}, storage="none")

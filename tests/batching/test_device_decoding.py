"""decode="device" gives the default's batches but for rounding and chroma. The CPU runs the same code as a GPU."""

import collections

import albumentations as A
import cv2
import numpy as np
import pytest
import simplejpeg
import torch
from support.annotated import logged, write_coco, write_segmentation
from support.common import assert_same, epoch, module, noise, save_image
from support.exports import from_export
from support.training import Recorder, our_warnings, quiet_trainer
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.batching.device import jpeg as device_jpeg
from lightning_lazydata.batching.device.decoding import EncodedImages
from lightning_lazydata.errors import BatchError, CacheError, ConfigError
from lightning_lazydata.kernels import available
from lightning_lazydata.sampling import distributed
from lightning_lazydata.storage import Jpeg

pytest.importorskip("torchcodec")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
# nvJPEG repeats chroma where libjpeg interpolates it.
LEVELS = {"cpu": 2, "cuda": 6}
STEPS = {
    "imagenet": [A.RandomResizedCrop((24, 28)), A.HorizontalFlip()],
    "larger": [A.Resize(90, 70), A.VerticalFlip(), A.RandomCrop(61, 33), A.HorizontalFlip()],
    "padded": [A.Pad((30, 9), fill=(1, 200, 3), fill_mask=255), A.HorizontalFlip(), A.RandomCrop(20, 20)],
    "sometimes": [A.SmallestMaxSize(30, p=0.5), A.CenterCrop(36, 36, pad_if_needed=True, fill=90)],
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Photos that are smooth, as real ones are, but on which a shift by one pixel shows."""
    root = tmp_path_factory.mktemp("scenes")
    for number in range(20):
        pixels = cv2.resize(noise(number, 12, 12), (48 + number % 5, 40 + number % 4), interpolation=cv2.INTER_CUBIC)
        save_image(root / f"class{number % 2}" / f"{number}.png", pixels // 4 + pixels[..., :1] // 2)
    return root


@pytest.fixture
def both_ways(monkeypatch):
    """The batches of the default and of the device, which no worker may decode."""

    def batches(source, steps, **arguments):
        arguments = {"pipeline": Pipeline(train=steps, normalize=None), "codec": "jpeg", "as_dict": True} | arguments
        expected, loader = epoch(source, **arguments), module(source, decode="device", **arguments).train_dataloader()
        monkeypatch.setattr(Jpeg, "decode", lambda *_: pytest.fail("decoded in a worker"))
        return expected, list(loader)

    return batches


def assert_alike(expected, found, levels=2.0):
    """Images have the same form and nearly the same values, and all else is equal."""

    def compare(one, other):
        if isinstance(one, list):
            for pair in zip(one, other, strict=True):
                compare(*pair)
        else:
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            assert one.stride() == other.stride() or one.shape[-3] == 1
            assert (one.float() - other.cpu().float()).abs().mean() < levels

    for one, other in zip(expected, found, strict=True):
        compare(one.pop("image"), other.pop("image"))
        torch.testing.assert_close(one, other, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", STEPS)
def test_pixels_are_those_of_the_default_but_for_rounding(scenes, both_ways, name):
    assert_alike(*both_ways(scenes, STEPS[name]), levels=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{"num_workers": 2}, {"channels_last": True}, {"storage": "lmdb"}], ids=str)
def test_the_machinery_changes_nothing(scenes, both_ways, arguments):
    assert_alike(*both_ways(scenes, STEPS["imagenet"], **arguments))


def test_grey_images_and_views(scenes, both_ways):
    source = {"name": "image_folder", "root": scenes, "color": "gray"}
    assert_alike(*both_ways(source, [Views(STEPS["imagenet"], count=2)]))


@pytest.mark.parametrize("name", STEPS)
def test_masks_follow_exactly_and_nothing_needs_the_extension(tmp_path, both_ways, monkeypatch, name):
    monkeypatch.setenv(available.SWITCH, "0")
    monkeypatch.setattr(available, "native", None)
    assert_alike(*both_ways(write_segmentation(tmp_path), STEPS[name]))


def test_boxes_follow_in_images_of_several_sizes(tmp_path, both_ways):
    assert_alike(*both_ways(write_coco(tmp_path), [A.LongestMaxSize(37), A.HorizontalFlip()]))


def test_an_export_is_decoded_there_too(scenes, tmp_path):
    module(scenes, codec="jpeg").export(tmp_path / "out")
    ways = (from_export(tmp_path / "out", decode=way, as_dict=True).train_dataloader() for way in ("workers", "device"))
    assert_alike(*map(list, ways), levels=2 / 255 / 0.224)


class Keeping(Recorder):
    def record(self, stage, batch):
        self.steps[stage].append(batch)


@pytest.mark.parametrize("device", DEVICES)
def test_a_trainer_decodes_on_its_device_before_the_batch_stage(scenes, monkeypatch, device):
    def fit(decode):
        pipeline = Pipeline(train=STEPS["imagenet"], eval=[A.CenterCrop(9, 9)], batch=[v2.MixUp()], normalize="unit")
        dm = module(scenes, pipeline=pipeline, codec="jpeg", decode=decode, as_dict=True)
        quiet_trainer(accelerator=device, devices=1, max_epochs=1).fit(model := Keeping(), dm)
        return model.steps["train"] + model.steps["val"]

    expected, places, decode = [{k: v.cpu() for k, v in b.items()} for b in fit("workers")], [], EncodedImages.decode
    monkeypatch.setattr(EncodedImages, "decode", lambda self, place: places.append(place.type) or decode(self, place))
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: trainer.strategy.root_device)
    assert_alike(expected, fit("device"), levels=LEVELS[device] / 255)
    assert set(places) == {device}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_default_dtype_changes_no_pixel(scenes, dtype):
    pipeline = Pipeline(train=[A.Resize(300, 310)], normalize=None)
    dm = module(scenes, pipeline=pipeline, codec="jpeg", decode="device")
    expected, loader = list(dm.train_dataloader()), dm.train_dataloader()
    loader.set_epoch(0)
    torch.set_default_dtype(dtype)
    try:
        found = list(loader)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(found, expected)


JPEG = torch.from_numpy(cv2.imencode(".jpg", noise(0, 32, 32) // 128 * 255)[1].reshape(-1))


@pytest.fixture
def decode_with(monkeypatch):
    """Decodes a JPEG for a GPU, with a function that stands in for the device's decoder."""
    monkeypatch.setattr(device_jpeg, "_decoded_batches", collections.Counter())

    def decode(function, jpeg=JPEG):
        monkeypatch.setattr(device_jpeg, "load_decoder", lambda: lambda jpegs, mode, device: [function(device)])
        return device_jpeg.decode_jpegs([jpeg], torch.device("cuda", 1))

    return decode


def like_nvjpeg(device):
    return torch.from_numpy(simplejpeg.decode_jpeg(JPEG.numpy(), fastupsample=True)).permute(2, 0, 1)


@pytest.mark.parametrize("fault", [lambda i: i.flip(0), lambda i: i.roll(1, 2), lambda i: torch.full_like(i, 255)])
def test_first_batches_may_differ_from_the_cpus_by_chroma_and_no_more(decode_with, fault):
    [image] = decode_with(like_nvjpeg)
    assert np.abs(image.permute(1, 2, 0).int().numpy() - simplejpeg.decode_jpeg(JPEG.numpy())).mean() > 2
    with pytest.raises(ConfigError, match="grey levels from the CPU's"):
        decode_with(lambda device: fault(like_nvjpeg(device)))


def test_new_tensors_are_not_filled_while_the_decoder_runs(decode_with):
    fills = []
    decode_with(lambda device: fills.append(torch.utils.deterministic.fill_uninitialized_memory) or like_nvjpeg(device))
    assert fills == [False] and torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize(
    ("raised", "jpeg", "expected", "message"),
    [
        (RuntimeError("nvjpeg status 5"), JPEG, ConfigError, "cuda:1 failed to decode JPEGs that are whole"),
        (RuntimeError("nvjpeg status 3"), JPEG[:700], CacheError, "damaged"),
        (torch.OutOfMemoryError("out of memory"), JPEG, torch.OutOfMemoryError, "out of memory"),
    ],
)
def test_only_a_damaged_jpeg_is_blamed_on_the_cache(decode_with, raised, jpeg, expected, message):
    def fail(device):
        raise raised

    with pytest.raises(expected, match=message):
        decode_with(fail, jpeg)


@pytest.mark.parametrize(("hip", "decoder"), [(None, "cuda:1"), ("7.0", "cpu")])
def test_the_cpu_decodes_for_rocm(decode_with, monkeypatch, hip, decoder):
    monkeypatch.setattr(torch.version, "hip", hip)
    asked = []
    decode_with(lambda device: asked.append(str(device)) or like_nvjpeg(device))
    assert asked == [decoder]


def test_a_transfer_hook_leaves_decoding_to_the_workers(scenes, monkeypatch):
    class Hooked(Keeping):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    expected = list(module(scenes, codec="jpeg", as_dict=True).test_dataloader())
    monkeypatch.setattr(distributed, "accelerator", lambda trainer: torch.device("meta"))
    with our_warnings() as said:
        quiet_trainer().test(model := Hooked(), module(scenes, codec="jpeg", decode="device", as_dict=True))
    assert_same(model.steps["test"], expected)
    assert said == ["data.decode=device is not used, since on_before_batch_transfer has to get batches on the CPU."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipeline": Pipeline(train=[A.HorizontalFlip(), A.ColorJitter()])}, r"data\.pipeline\.train\.ColorJitter"),
        ({"pipeline": Pipeline(eval=[A.Resize(9, 9, cv2.INTER_CUBIC)])}, r"data\.pipeline\.eval\.Resize"),
        ({"codec": "raw"}, "data.codec=jpeg"),
        ({"patches": 8}, "no patches"),
        ({"collate_fn": list}, "collate_fn"),
        ({"decode": "gpu"}, "workers, device"),
    ],
)
def test_what_the_device_cannot_do_is_refused_by_name_before_the_build(scenes, tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        module(scenes, **({"codec": "jpeg", "decode": "device"} | arguments)).prepare_data()
    assert not list(tmp_path.glob("cache/*/shards/*"))


def test_a_mask_that_cannot_follow_is_refused(scenes):
    def add(sample):
        return {**sample, "mask": np.zeros(sample["image"].shape[:2], bool)}

    with pytest.raises(ConfigError, match="cannot move mask"):
        epoch(scenes, pipeline=Pipeline(fixed=[add], train=STEPS["imagenet"]), codec="jpeg", decode="device")


def test_a_table_of_features_is_refused(tmp_path):
    (path := tmp_path / "table.csv").write_text("a,label\n" + "1,x\n2,y\n" * 10)
    source = {"name": "table", "root": path, "features": ["a"], "label": "label"}
    with pytest.raises(ConfigError, match="needs images"):
        epoch(source, pipeline=None, codec="jpeg", decode="device")


def test_images_that_end_up_unlike_are_named(scenes):
    with logged("will fail"), pytest.raises(BatchError, match=r"image size: class\d/\d+\.png"):
        epoch(scenes, pipeline=Pipeline(), codec="jpeg", decode="device")

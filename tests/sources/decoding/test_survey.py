"""What is judged once for a source, by several of its images: their depth, their transparency and their channels."""

import io
import multiprocessing
import os

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support.annotated import advice, by_key, whole, write
from support.common import draw_photos, module, noise, save_image
from support.containers import save_tar

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources import ImageFolder


def deep(root, *peaks):
    for number, peak in enumerate(peaks):
        save_image(root / f"a/{number}.png", np.linspace(number, peak, 1200).astype(np.uint16).reshape(30, 40))
    return root


@pytest.mark.parametrize("peak", [1023, 4095, 10_000])
def test_few_bits_in_files_of_16_are_refused_in_every_run(tmp_path, settled, monkeypatch, peak):
    root = deep(tmp_path / "d", peak, peak // 2, 0)
    whole(root, storage="memmap", accept="low_bit_depth")
    with monkeypatch.context() as patch, pytest.raises(SourceError, match=f"only {peak:,}.*color=unchanged"):
        patch.delattr(ImageFolder, "read")
        module(root).keys()
    assert by_key(whole({"root": root, "color": "unchanged"}))["a/0.png"]["image"].numpy().max() == peak
    assert len(whole(deep(root, 60_000)).keys()) == 3


def test_one_dark_image_or_a_declared_depth_is_no_fault(tmp_path):
    assert len(module({"predict": deep(tmp_path / "one", 4095) / "a/0.png"}).keys()) == 1
    for number in range(2):
        write(tmp_path / f"pgm/a/{number}.pgm", f"P2 2 1 4095 {number} 4095\n")
    assert by_key(whole(tmp_path / "pgm"))["a/0.pgm"]["image"].max() == 255


@pytest.mark.skipif(
    multiprocessing.get_all_start_methods()[0] != "fork",
    reason="a loader is kept out of the main process only where it forks",
)
def test_a_loaders_images_are_judged_outside_the_main_process(tmp_path):
    def loader(path, parent=os.getpid()):  # noqa: B008
        assert os.getpid() != parent
        return np.asarray(Image.open(path))

    with pytest.raises(SourceError, match="12 bits"):
        module({"root": deep(tmp_path / "d", 4095, 4000), "loader": loader}, executor=1).keys()


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_drawings_in_transparency_are_refused_but_not_one_among_photos(tmp_path, mode):
    def draw(root, count):
        for seed in range(count):
            drawing = Image.new(mode, (55, 40))
            drawing.putalpha(Image.fromarray(noise(seed, 40, 55)[:, :, 0]))
            (root / "a").mkdir(parents=True, exist_ok=True)
            drawing.save(root / f"a/{seed}.png")
        return root

    with pytest.raises(SourceError, match=r"3 of 3 images .*a/\d\.png, are blank without their") as caught:
        whole(root := draw(tmp_path / "d", 3))
    image = by_key(whole({"root": root, **advice(caught.value, "bands")}))["a/2.png"]["image"]
    assert np.array_equal(image[1], noise(2, 40, 55)[:, :, 0])
    assert len(whole(draw(draw_photos(tmp_path / "photos", {"a": 2}), 1)).keys()) == 3


def drawing(seed):
    return Image.merge("LA", [Image.new("L", (48, 40)), Image.fromarray(noise(seed)[:, :, 0])])


def test_a_loaders_drawings_in_transparency_are_refused_with_advice_that_works(tmp_path):
    for seed in range(2):
        drawing(seed).save(write(tmp_path / f"d/a/{seed}.png", b""))
    source = {"root": tmp_path / "d", "loader": Image.open}
    with pytest.raises(SourceError, match="blank without their") as caught:
        whole(source, executor=0)
    image = by_key(whole(source | advice(caught.value, "bands"), executor=0))["a/1.png"]["image"]
    assert np.array_equal(image[0], noise(1)[:, :, 0])


def test_drawings_in_a_palettes_transparency_are_refused_from_a_dataset_or_a_loader(tmp_path):
    def opened(folder, colours):
        for seed in range(2):
            image = Image.fromarray(noise(seed)[:, :, 0] % 2)
            image.putpalette(colours)
            image.save(write(tmp_path / f"{folder}/a/{seed}.png", b""), transparency=0)
        return [Image.open(path).copy() for path in sorted(tmp_path.glob(f"{folder}/a/*"))]

    def first_image(images, **options):
        dataset = torch.utils.data.Subset(images, range(2))
        return by_key(whole({"name": "dataset", "dataset": dataset, **options}))["0"]["image"]

    drawings = opened("black", [0] * 6)
    for color in ("rgb", "unchanged"):
        with pytest.raises(SourceError, match=r"blank without their.*RGBA"):
            first_image(drawings, color=color)
    with pytest.raises(SourceError, match="blank without their"):
        whole({"root": tmp_path / "black", "loader": Image.open}, executor=0)
    assert np.array_equal(first_image([one.convert("RGBA") for one in drawings])[3], noise(0)[:, :, 0] % 2 * 255)
    assert len(first_image(opened("red", [0, 0, 0, 255, 0, 0]))) == 3


def test_a_datasets_pil_images_are_converted_and_judged_as_files_are():
    def in_rgb(*images):
        return whole({"name": "dataset", "dataset": torch.utils.data.Subset(images, range(2)), "color": "rgb"})

    deep = [noise(seed)[:, :, 0].astype(np.uint16) << 8 for seed in range(2)]
    assert np.array_equal(by_key(in_rgb(*map(Image.fromarray, deep)))["1"]["image"][2], noise(1)[:, :, 0])
    with pytest.raises(SourceError, match=r"12 bits.*color=unchanged"):
        in_rgb(*(Image.fromarray(pixels >> 4) for pixels in deep))
    with pytest.raises(SourceError, match=r"item 0, are blank.*color=unchanged"):
        in_rgb(drawing(0), drawing(1))


def test_a_streams_pil_images_are_judged_too():
    class Items(torch.utils.data.IterableDataset):
        def __init__(self, images):
            self.images = images

        def __iter__(self):
            return iter(self.images)

    def batches(images, **arguments):
        source = {"name": "stream", "dataset": Items(images), "color": "rgb"}
        return list(module(source, pipeline=None, **arguments).train_dataloader())

    dark = [Image.fromarray(noise(seed)[:, :, 0].astype(np.uint16) << 4) for seed in range(2)]
    for images, check in ((dark, "low_bit_depth"), ([drawing(0), drawing(1)], "alpha_drawings")):
        with pytest.raises(SourceError, match=rf"color=unchanged.*{check}"):
            batches(images)
        assert batches(images, accept=[check])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("form", ["files", "tar", "arrays", "tensors"])
@pytest.mark.parametrize("first", [True, False])
def test_the_channel_axis_is_decided_once_for_a_source(tmp_path, form, first):
    images = [noise(n, *size, 20) for n, size in enumerate([(64, 20), (20, 64), (30, 40), (3, 50), (50, 3), (20, 20)])]
    stored = [image.transpose(2, 0, 1) if first else image for image in images]
    if form == "files":
        for number, array in enumerate(stored):
            write(tmp_path / f"d/a/{number}.npy", npy(array))
        source = {"root": tmp_path / "d", "color": "unchanged"}
    elif form == "tar":
        save_tar(tmp_path / "a.tar", {f"{number}.npy": npy(array) for number, array in enumerate(stored)})
        source = {"name": "webdataset", "root": tmp_path / "a.tar", "image": "npy"}
    else:
        source = torch.utils.data.Subset(list(map(torch.tensor, stored)) if form == "tensors" else stored, range(6))
    for sample, image in zip(by_key(whole(source, storage="memmap", batch_size=1)).values(), images, strict=True):
        assert np.array_equal(sample["image"].permute(1, 2, 0), image)


def test_masks_and_predictions_go_by_the_sources_channel_axis(tmp_path):
    for number, size in enumerate(sizes := [(64, 20), (30, 40), (3, 50)]):
        write(tmp_path / f"d/images/{number}.npy", npy(noise(number, *size, 20)))
        save_image(tmp_path / f"d/masks/{number}.png", np.ones(size, np.uint8))
    source = {"name": "segmentation", "root": tmp_path / "d", "color": "unchanged"}
    dm = whole(source, pipeline=Pipeline(fixed=[A.Resize(8, 8)]), storage="memmap")
    [batch] = dm.dataloader("train")
    assert [dm.to_source(row, mask=batch["mask"][0])["mask"].shape for row in range(3)] == sizes


def test_a_cached_image_is_made_again_when_new_files_change_the_decision(tmp_path, settled):
    source = {"root": tmp_path / "d", "color": "unchanged"}
    for number, (size, shape) in enumerate([((64, 20), (64, 20, 20)), ((30, 40), (20, 64, 20))]):
        write(tmp_path / f"d/a/{number}.npy", npy(noise(number, *size, 20)))
        assert by_key(whole(source, storage="memmap", batch_size=1))["a/0.npy"]["image"].shape == shape


def test_a_stream_whose_items_disagree_on_the_channel_axis_is_refused():
    class Items(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([noise(0, 30, 40, 20), noise(1, 64, 20, 20)])

    with pytest.raises(SourceError, match=r"data\.source\.channels"):
        list(module(Items(), pipeline=None, batch_size=1).train_dataloader())

"""Large TIFF and HDF5 files are read by window. The limits are lowered, so that reading one of these whole fails."""

import os
import pickle

import albumentations as A
import h5py
import numpy as np
import psutil
import pytest
import tifffile
from support.command import lazydata
from support.common import noise, ready, save_image
from support.configs import from_hydra
from support.containers import as_plain, served
from support.training import our_warnings

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import LazyDataWarning, SourceError, UnreadableError
from lightning_lazydata.fields import scene
from lightning_lazydata.sources import base
from lightning_lazydata.sources.decoding import formats, large_tiff

IMAGE, MASK = noise(0, 70, 100), noise(1, 70, 100)[:, :, 0] % 3
TILED = {"tile": (16, 16), "compression": "zlib"}
PALETTE = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16) * 257
BANDS = noise(2, 70, 100, 5).astype(np.uint16) * 200


@pytest.fixture
def lower(monkeypatch):
    def lower(most_pixels=3000):
        for name, value in (("LARGE_BYTES", 8000), ("BLOCK_BYTES", 4096), ("CELL", 16)):
            monkeypatch.setattr(scene, name, value)
        monkeypatch.setattr(formats, "MAX_PIXELS", most_pixels)
        large_tiff._header.cache_clear()  # noqa: SLF001

    return lower


def write(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **(options or TILED))


@pytest.fixture
def slides(tmp_path):
    write(tmp_path / "slides/images/a.tif", IMAGE)
    write(tmp_path / "slides/masks/a.tif", MASK)
    return {"name": "segmentation", "root": tmp_path / "slides"}


def hdf5(path, options=(), **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            chunks = {"chunks": (1, *(min(16, n) for n in array.shape)), **dict(options)} if options else {}
            file.create_dataset(name, data=np.stack([array, array[::-1]]), **chunks)
    return {"name": "arrays", "root": path, **{name: name for name in arrays}}


def batches(source, patches=(37, 41), **arguments):
    dm = served(source, patches=patches, **arguments)
    return as_plain([*dm.train_dataloader(), *dm.dataloader("train", "eval")])


@pytest.mark.parametrize(
    ("pixels", "options", "reading"),
    [
        (IMAGE, TILED, {}),
        (IMAGE, {"tile": (32, 16), "compression": "lzw", "predictor": True, "bigtiff": True}, {"color": "gray"}),
        (IMAGE, {"tile": (16, 16), "compression": "jpeg", "subsampling": (1, 1)}, {}),
        (IMAGE, {"rowsperstrip": 70}, {}),
        (IMAGE, {"rowsperstrip": 8, "compression": "zlib"}, {}),
        (IMAGE.transpose(2, 0, 1), {**TILED, "photometric": "rgb", "planarconfig": "separate"}, {}),
        (IMAGE[:, :, 0], {**TILED, "colormap": PALETTE}, {}),
        (IMAGE[:, :, 0], {**TILED, "photometric": "miniswhite"}, {}),
        (noise(0, 70, 100, 4), {**TILED, "photometric": "rgb"}, {"color": "unchanged"}),
        (BANDS[:, :, :3], {"byteorder": ">"}, {"color": "unchanged"}),
        (BANDS, {**TILED, "photometric": "minisblack", "planarconfig": "contig"}, {"bands": [4, 0, 2]}),
        (BANDS.transpose(2, 0, 1), {**TILED, "photometric": "minisblack"}, {"bands": [4, 0, 2]}),
        (BANDS[:, :, 0].astype(np.float32), {**TILED, "predictor": True}, {"color": "unchanged"}),
    ],
)
def test_windows_of_a_tiff_are_those_of_the_whole_image(slides, lower, pixels, options, reading):
    write(slides["root"] / "images/a.tif", pixels, **options)
    whole = batches(slides | reading)
    lower()
    assert batches(slides | reading, storage="memmap") == whole


@pytest.mark.parametrize(
    ("pixels", "options", "reading"),
    [
        (MASK, {**TILED, "colormap": PALETTE}, {}),
        (MASK > 0, {**TILED, "photometric": "minisblack"}, {}),
        (MASK * 100, {"rowsperstrip": 8, "compression": "zlib"}, {"mask_values": {100: 1, 200: 9}, "ignore_index": 9}),
        (np.eye(3, dtype="u1")[MASK], TILED, {"mask_values": {"1,0,0": "a", "0,1,0": "b", "0,0,1": "c"}}),
    ],
)
def test_masks_mean_what_they_mean_whole(slides, lower, pixels, options, reading):
    write(slides["root"] / "masks/a.tif", pixels, **options)
    whole, classes = batches(slides | reading), served(slides | reading).classes
    lower()
    assert (batches(slides | reading), served(slides | reading, patches=32).classes) == (whole, classes)


@pytest.mark.parametrize("storage", ["memmap", "none", "lmdb", "hdf5"])
def test_any_storage_serves_scenes_beside_ordinary_images(slides, lower, storage):
    save_image(slides["root"] / "images/b.png", IMAGE[:40, :50])
    save_image(slides["root"] / "masks/b.png", MASK[:40, :50])
    whole = batches(slides)
    lower()
    assert batches(slides, storage=storage) == whole


def test_a_png_mask_beside_a_scene_is_cached_and_decoded_once(slides, lower, monkeypatch, tmp_path):
    (slides["root"] / "masks/a.tif").unlink()
    save_image(slides["root"] / "masks/a.png", MASK)
    whole = batches(slides)
    lower(10**6)
    dm = served(slides, patches=(37, 41), storage="memmap")
    (slides["root"] / "masks/a.png").unlink()
    assert as_plain(list(dm.train_dataloader())) == whole[:1]
    assert MASK.nbytes < sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*.npy")) < IMAGE.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(("options", "storage"), [((), "none"), ({"compression": "gzip"}, "memmap")])
def test_hdf5_scenes_with_masks_further_images_and_maps(tmp_path, lower, options, storage):
    target = np.kron(BANDS[:, :, 0], np.ones((2, 2)))
    source = hdf5(tmp_path / "a.h5", options, image=IMAGE.transpose(2, 0, 1), mask=MASK.astype("i8"), target=target)
    with h5py.File(source["root"], "a") as file:
        file["after"] = np.stack([IMAGE, ~IMAGE])
    source, kinds = source | {"extra": ["after"]}, {"after": "image"}
    whole = batches(source, kinds=kinds)
    lower(7000 - 1)
    windows, read = [], scene.Scene.__getitem__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scene.Scene, "__getitem__", lambda *given: windows.append(given) or read(*given))
        assert batches(source, kinds=kinds, storage=storage) == whole
    assert len({one.name for one, _ in windows}) == 2 * 4


@pytest.mark.slow
def test_tiff_scenes_as_further_images_masks_and_maps_of_joined_tables(slides, lower):
    root = slides["root"]
    write(root / "after.tif", ~IMAGE)
    write(root / "height.tif", BANDS[:, :, 0].astype(np.int32))
    (root / "t.csv").write_text("before,after,height,roads\nimages/a.tif,after.tif,height.tif,masks/a.tif\n")
    table = {"name": "table", "root": root / "t.csv", "image": ["before", "after"], "target": "height"}
    source, kinds = [table | {"extra": ["roads"]}] * 2, {"roads": "mask"}
    whole = batches(source, kinds=kinds)
    lower()
    assert batches(source, kinds=kinds, storage="memmap") == whole
    assert {"before", "after", "target", "roads"} <= whole[0].keys()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tiff", "hdf5"])
def test_workers_read_scenes_and_inherit_no_open_file(slides, tmp_path, lower, kind):
    source = slides if kind == "tiff" else hdf5(slides["root"] / "a.h5", image=IMAGE, mask=MASK)
    lower()
    dm = served(source, patches=(37, 41), storage="memmap", num_workers=1, multiprocessing_context="fork")
    dataset = dm.dataset("train", "eval")
    assert np.array_equal(pickle.loads(pickle.dumps(dataset.collator)).samples.read(3)["mask"], MASK[33:, :41])
    held = [file.path for file in (*psutil.Process().open_files(), *psutil.Process().memory_maps())]
    assert not [path for path in held if path.startswith(str(slides["root"]))]
    assert as_plain(list(dm.train_dataloader()))[0] == batches(source)[0]


def test_a_changed_scene_is_noticed(slides, lower):
    lower()
    dataset = served(slides, patches=32, storage="memmap").dataset("train", "eval")
    write(slides["root"] / "images/a.tif", ~IMAGE)
    assert np.array_equal(dataset[0]["image"].permute(1, 2, 0), ~IMAGE[:32, :32])
    write(slides["root"] / "images/a.tif", IMAGE[:64])
    with pytest.raises(UnreadableError, match=r"images/a\.tif: a\.tif has changed its size"):
        dataset[0]
    with pytest.raises(UnreadableError, match=r"its image is \(64, 100\) but its mask is \(70, 100\)"):
        served(slides, patches=32, storage="memmap")
    write(slides["root"] / "masks/a.tif", MASK[:64])
    assert len(served(slides, patches=32, storage="memmap").keys()) == 2 * 4


@pytest.mark.parametrize("rescan", [True, False])
def test_a_cache_without_its_scenes_is_not_taken_for_whole_images(slides, lower, monkeypatch, rescan):
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    monkeypatch.setattr("lightning_lazydata.cache.sync.SPOT_CHECKS", 0)
    lower(10**6)
    for source in (slides, hdf5(slides["root"] / "a.h5", image=IMAGE, mask=MASK)):
        served(source, patches=32, storage="memmap", rescan=rescan)
        assert served(source, storage="memmap", rescan=rescan).dataset("train")[0]["image"].shape == (3, 70, 100)


@pytest.mark.parametrize("arguments", [{}, {"patches": 32, "pipeline": Pipeline(fixed=[A.NoOp(p=1)])}])
def test_the_refusal_of_a_whole_scene_names_the_way_to_read_it(slides, lower, arguments):
    lower()
    with pytest.raises((SourceError, UnreadableError), match=r"over the limit.*data\.patches is set and.*no fixed"):
        served(slides, storage="memmap", **arguments)


def test_a_new_pipeline_turns_scenes_off_and_on(slides, lower):
    lower(10**6)
    dm = served(slides, patches=32, storage="memmap")
    dm.pipeline = Pipeline(offline=[A.InvertImg(p=1)], copies=1, normalize=None)
    item = dm.dataset("train")[0]
    top, left = item["window"]
    assert np.array_equal(item["image"].permute(1, 2, 0), ~IMAGE[top : top + 32, left : left + 32])
    dm.pipeline = Pipeline(normalize=None)
    lower()
    assert np.array_equal(dm.dataset("train", "eval")[0]["mask"], MASK[:32, :32])


def test_damage_is_named(slides, lower):
    lower()
    path, source = slides["root"] / "images/a.tif", slides | {"classes": ["a", "b", "c"]}
    with tifffile.TiffFile(path) as file:
        last = file.pages.first.dataoffsets[-1]
    path.write_bytes(path.read_bytes()[:last].ljust(path.stat().st_size, b"x"))
    with pytest.raises(UnreadableError, match=r"images/a\.tif: truncated or damaged"):
        batches(source)
    os.truncate(path, last)
    with pytest.raises(UnreadableError, match=r"a\.tif is truncated"):
        served(source, patches=32, storage="memmap")
    write(path, IMAGE)
    write(slides["root"] / "masks/a.tif", MASK * 255)
    with pytest.raises(SourceError, match=r"If that marks the object, set data\.source\.mask_values"):
        served(slides, patches=32)
    with pytest.raises(UnreadableError, match=r"its mask has 25.*but the class ids are 0 to 2"):
        batches(source)


def test_blank_tiles_of_a_sparse_tiff_are_zeros(slides, lower):
    tiles = (np.ones((16, 16), np.uint8) if number == 0 else None for number in range(35))
    write(slides["root"] / "masks/a.tif", tiles, shape=MASK.shape, dtype="u1", **TILED)
    lower()
    mask = served(slides, patches=32).dataset("train", "eval")[0]["mask"]
    assert mask.sum() == mask[:16, :16].sum() == 256


def test_hdf5_that_is_compressed_as_one_chunk_is_read_whole_with_a_warning(tmp_path, lower):
    source = hdf5(tmp_path / "a.h5", {"chunks": (1, *IMAGE.shape), "compression": "gzip"}, image=IMAGE)
    lower()
    with pytest.warns(LazyDataWarning, match="too large to read by window"):
        served(source, patches=32, storage="memmap")


def test_scenes_take_the_kernels_and_get_no_warning_about_their_storage(slides, lower):
    lower()
    with our_warnings() as messages:
        dm = served(slides, patches=8, pipeline=Pipeline(train=[A.HorizontalFlip()]))
    assert dm.dataset("train").collator.samples.lazy and not messages


@pytest.mark.slow
def test_the_tools_hold_no_whole_scene(slides, lower, tmp_path):
    def results():
        dm = ready(slides, patches=32, pipeline="auto", split={"val": 0, "test": 0})
        info = dm.info()
        return info.splits, info.fields, info.kernels, dm.preview().tobytes()

    whole = results()
    lower()
    assert results() == whole
    for kind in ("images", "masks"):
        (slides["root"] / kind / "b.tif").write_bytes((slides["root"] / kind / "a.tif").read_bytes())
    words = f"data.source.root={slides['root']}", "data/source=segmentation", "data.patches=32", "--json"
    assert lazydata("prepare", "--dry-run", *words, f"data.cache_dir={tmp_path}/new").json["bytes"] < MASK.nbytes
    audit = lazydata("audit", *words, "data.split={val:1,test:0}").json
    assert (audit["unreadable"]["count"], audit["across_splits"]["count"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["memmap", "none"])
def test_an_export_holds_the_scenes(slides, lower, tmp_path, storage):
    ids = np.where(np.arange(70)[:, None] > 60, 300, MASK.astype(np.int64))
    lower()
    for number, source in enumerate((slides, hdf5(tmp_path / "a.h5", image=IMAGE, mask=ids))):
        served(source, patches=32, storage=storage).export(tmp_path / str(number))
        assert batches({"name": "exported", "root": tmp_path / str(number)}, split=None) == batches(source)


@pytest.mark.slow
def test_from_hydra_a_scenes_labelled_pixels_are_counted_once_until_it_changes(slides, lower, tmp_path, monkeypatch):
    def centres():
        words = "data/source=segmentation", f"data.source.root={slides['root']}", "data.source.classes=[a,b]"
        more = "data.split={val:0,test:0}", "data.as_dict=true", "data.num_workers=0"
        dm = from_hydra(tmp_path, *words, *more, "data.patches={size:20,foreground:1}")
        return {tuple(window) for batch in dm.train_dataloader() for window in (batch["window"] + 10).tolist()}

    passes, blocks_of = [], scene.blocks_of
    monkeypatch.setattr(scene, "blocks_of", lambda mask: passes.append(1) or blocks_of(mask))
    monkeypatch.setattr(base, "SETTLED_NS", 0)
    lower()
    for count, pixel in enumerate([(50, 83), (12, 40)], 1):
        mask = np.zeros_like(MASK)
        mask[pixel] = 1
        write(slides["root"] / "masks/a.tif", mask)
        assert centres() == centres() == {pixel} and len(passes) == count

import io
import runpy

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support import annotated
from support.annotated import write_coco, write_segmentation
from support.command import lazydata
from support.common import REPOSITORY, draw_photos, module, noise, ready, save_image
from support.pipelines import EVERYTHING_TRAINS, serve
from support.training import SaveEverywhere, data, fit
from torch.utils.data import Subset
from torchvision.transforms import v2

from lightning_lazydata import Pipeline, Views
from lightning_lazydata.errors import ConfigError, UnreadableError
from lightning_lazydata.tools.preview import batch as batch_preview
from lightning_lazydata.tools.preview import run as preview
from lightning_lazydata.tools.preview import sheet
from lightning_lazydata.tools.preview.picture import colour_of, describe, lettering, picture

CROPS = {"fixed": [A.Resize(44, 44)], "train": [A.RandomCrop(22, 22)], "eval": [A.CenterCrop(22, 22)]}


@pytest.fixture
def shown(monkeypatch):
    """Makes a preview, and gives the titles and rows that went onto its sheet."""

    def run(dm, *arguments, **options):
        seen, sheet = [], preview.sheet
        with monkeypatch.context() as patch:
            patch.setattr(preview, "sheet", lambda *parts: seen.append(parts) or sheet(*parts))
            dm.preview(*arguments, **options)
        return seen[0][:2]

    return run


def enlarged(image, times):
    pixels = image.permute(1, 2, 0).numpy() if isinstance(image, torch.Tensor) else image
    return pixels.repeat(times, 0).repeat(times, 1)


def has_colour(image, colour):
    return (np.asarray(image) == colour).all(axis=2).any()


def test_sheet_holds_the_very_pixels_of_the_cache_and_of_each_epoch(photos):
    options = {"pipeline": Pipeline(**CROPS, normalize=None), "codec": {"name": "jpeg", "quality": 20}, "seed": 3}
    dm = ready(photos, **options)
    train = dm.dataset("train")
    cached = ready(photos, **options | {"pipeline": Pipeline(fixed=CROPS["fixed"], normalize=None)}).dataset("train")
    expected = [enlarged(cached[5][0], 4), enlarged(train[5][0], 8)]
    train.set_epoch(1)
    expected += [enlarged(train[5][0], 8), enlarged(dm.dataset("train", "eval")[5][0], 8)]
    sheet = np.asarray(module(photos, **options).preview(samples=[dm.keys("train")[5]], augmentations=2))
    for from_the_right, image in enumerate(reversed(expected), 1):
        left = sheet.shape[1] - 184 * from_the_right
        np.testing.assert_array_equal(sheet[48:224, left : left + 176], image)


def test_rows_are_of_the_split_and_take_the_classes_in_turn(photos, shown):
    dm = module(photos)
    titles, rows = shown(dm)
    assert titles == ["source", "cached", "train, epoch 0", "train, epoch 1", "train, epoch 2", "eval"]
    assert sorted(row.label for row in rows) == ["cat", "cat", "dog", "dog", "fox", "fox"]
    assert all(row.key in dm.keys("train") and row.key.startswith(row.label) for row in rows)
    assert rows[0].cells[0].caption == "{}×{}".format(*Image.open(photos / rows[0].key).size)
    titles, rows = shown(dm, "val", 100)
    assert titles == ["source", "cached", "eval"] and {row.key for row in rows} == set(dm.keys("val"))
    assert [row.key for row in shown(module(photos, seed=1))[1]] != [row.key for row in shown(dm)[1]]


def test_preview_builds_no_cache_and_leaves_epochs_and_random_state_alone(photos, tmp_path):
    pipeline = Pipeline(train=[v2.RandomCrop(20)], eval=[v2.CenterCrop(20)])
    dm, state = module(photos, pipeline=pipeline, on_error="skip"), torch.get_rng_state()
    dm.preview()
    assert not (tmp_path / "cache").exists() and torch.equal(state, torch.get_rng_state())
    first, untouched = (next(iter(one.train_dataloader())) for one in (dm, module(photos, pipeline=pipeline)))
    assert torch.equal(first[0], untouched[0])


def test_notebook_gets_a_png(photos):
    sheet = module(photos).preview(samples=1)
    assert Image.open(io.BytesIO(sheet._repr_png_())).size == sheet.size


def test_command_writes_the_picture_that_the_module_gives(photos, tmp_path):
    path, key = tmp_path / "new" / "look.png", "dog/dog_003.jpg"
    report = lazydata("preview", photos, "data.pipeline.size=28", "-o", path, "--key", key, "--json").json
    assert report["path"] == str(path)
    np.testing.assert_array_equal(Image.open(path), module(photos).preview(samples=[key]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--key", "dog_003.jpg"], "No sample has the key 'dog_003.jpg'"),
        (["--samples", "0"], "from 1 to 100"),
        (["--augmentations", "99"], "from 0 to 16"),
        (["--split", "tarin"], "Did you mean 'train'"),
        (["--split", "tarin", "--key", "dog/dog_003.jpg"], "Did you mean 'train'"),
        (["-o", "look.txt"], "ends in .png"),
    ],
)
def test_bad_options_get_a_message_and_no_file(photos, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    outcome = lazydata("preview", photos, *words)
    assert outcome.status == 2 and message in outcome.err and not list(tmp_path.iterdir())


def test_data_without_images_gets_a_message():
    with pytest.raises(ConfigError, match="has no images to preview: its samples hold features"):
        module({"name": "arrays", "features": np.ones((9, 2), np.float32)}, pipeline="plain").preview()


def test_unreadable_samples_are_skipped_and_logged(tmp_path, shown, caplog):
    root = draw_photos(tmp_path / "data", {"cat": 3})
    (root / "cat/cat_001.jpg").write_bytes(b"")
    dm = module(root, split={"val": 0, "test": 0})
    assert len(shown(dm)[1]) == 2 and "cat/cat_001.jpg: the file is empty" in caplog.text
    with pytest.raises(UnreadableError, match=r"cat/cat_001\.jpg"):
        dm.preview(samples="cat/cat_001.jpg")


def test_masks_are_drawn_in_every_column_and_follow_a_flip(tmp_path, shown):
    dm = module(write_segmentation(tmp_path, 4), pipeline=Pipeline(train=[A.HorizontalFlip(p=1)]))
    source, cached, flipped, evaluated = shown(dm, samples="images/000.png", augmentations=1)[1][0].cells
    assert source.drawn == cached.drawn == flipped.drawn == evaluated.drawn == {1}
    inside = np.s_[30:120, 20:75]
    for cell, tinted in ((source, True), (flipped, False)):
        pixels = np.asarray(cell.picture)
        left, right = pixels[inside].mean(axis=(0, 1)), pixels[:, ::-1][inside].mean(axis=(0, 1))
        tint = 0.55 * 127.5 + 0.45 * np.array(colour_of(1))
        np.testing.assert_allclose([left, right] if tinted else [right, left], [tint, [127.5] * 3], atol=12)


def test_boxes_are_drawn_in_their_classes_colours_and_images_with_boxes_come_first(tmp_path, shown):
    dm = module(write_coco(tmp_path, 6), pipeline="auto", split={"val": 0, "test": 0})
    rows = shown(dm, augmentations=1)[1]
    assert [bool(row.cells[0].drawn) for row in rows] == [True] * 4 + [False] * 2
    for cell in next(row for row in rows if row.key == "images/001.png").cells:
        assert [has_colour(cell.picture, colour_of(label)) for label in (1, 2, 3)] == [False, True, True]
    legend = np.asarray(dm.preview(samples="images/000.png"))[-26:]
    assert [has_colour(legend, colour_of(label)) for label in (1, 2)] == [True, False]


def test_boxes_and_visible_keypoints_land_at_their_scaled_places():
    sample = {
        "image": np.zeros((50, 50, 3), np.uint8),
        "boxes": np.array([[10, 20, 40, 45]], np.float32),
        "labels": np.array([2]),
        "keypoints": np.array([[[30, 35, 2], [20, 30, 0]]], np.float32),
    }
    image, _ = picture(sample, ["background", "cat", "dog"], (100, 100))
    assert image.getpixel((20, 70)) == image.getpixel((79, 89)) == colour_of(2)
    assert image.getpixel((61, 71)) == colour_of(0) and not has_colour(image, colour_of(1))


def test_background_and_ignored_pixels_stay_unpainted():
    sample = {"image": np.zeros((1, 4, 3), np.uint8), "mask": np.array([[0, 1, 255, -100]])}
    for classes, painted in ((["background", "road"], [1]), (["sky", "road"], [0, 1])):
        assert np.flatnonzero(np.asarray(picture(sample, classes, (4, 4))[0]).any(axis=2)).tolist() == painted


@pytest.mark.parametrize(
    ("dtype", "channels", "scale", "caption"),
    [
        (np.uint8, 1, 1, "256×1×1"),
        (np.uint16, 1, 4, "256×1×1 uint16 0–1020"),
        (np.int16, 2, 1, "256×1×2 int16 0–255"),
        (np.float32, 13, 10, "256×1×13 float32 0–2550"),
        (np.float16, 3, 1 / 255, "256×1 float16 0–1"),
    ],
)
def test_any_depth_and_channel_count_is_shown_from_black_to_white(dtype, channels, scale, caption):
    ramp = (np.arange(256)[None, :, None] * np.full(channels, scale)).astype(dtype)
    pixels = np.asarray(picture({"image": ramp}, [], (256, 256))[0])
    np.testing.assert_allclose(pixels[0].T, [np.arange(256)] * 3, atol=2)
    assert describe(ramp) == caption


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 0, -7, 3e38])
def test_images_without_contrast_or_finite_values_are_drawn(value):
    image = np.full((4, 4, 3), value, np.float32)
    assert picture({"image": image}, [], (8, 8))[0].size == (8, 8) and describe(image).startswith("4×4 float32")


def test_labels_in_any_script_are_drawn_and_stay_distinct():
    names = ["роза", "猫", "犬", "ورد", "🌹", "a\nb", "\udcff", "\0", "x" * 5000]
    dm = module(
        {"name": "arrays", "image": np.stack([noise(0)] * 9), "label": np.arange(9), "classes": names}, accept="copies"
    )
    labels = {dm.preview(None, str(row), 0).crop((0, 26, 48, 46)).tobytes() for row in range(9)}
    assert len(labels) == len({lettering(name, 13, 100)[0] for name in names}) == 9


def test_every_view_is_shown(photos, shown):
    views = Views([[A.RandomCrop(32, 32)], [A.RandomCrop(16, 16)]], count=[2, 4])
    cell = shown(module(photos, pipeline=Pipeline(train=[views])), samples=1)[1][0].cells[2]
    assert cell.caption == "32×32, 16×16" and cell.picture.size == (2 * 178 + 2 * 89 - 2, 176)


def test_patches_are_those_that_the_loader_cuts(photos, shown):
    dm = ready(photos, patches=22, pipeline=Pipeline(normalize=None), split={"val": 0, "test": 0})
    key = "cat/cat_000.jpg"
    windows = [position for position, name in enumerate(dm.keys("train")) if name.startswith(key)]
    _, cached, trained, evaluated = shown(dm, samples=key, augmentations=1)[1][0].cells
    assert cached.caption == "55×40, with eval's patch"
    for cell, stage in ((trained, "train"), (evaluated, "eval")):
        np.testing.assert_array_equal(cell.picture, enlarged(dm.dataset("train", stage)[windows[3]][0], 8))


def test_batch_stage_shows_in_training_with_its_mixed_labels(photos, shown):
    plain, inverted, mixed = (
        shown(module(photos, pipeline=Pipeline(**CROPS, batch=steps)), samples=2)[1]
        for steps in ([], [v2.RandomInvert(p=1)], [v2.MixUp()])
    )
    np.testing.assert_array_equal(inverted[0].cells[2].picture, 255 - np.asarray(plain[0].cells[2].picture))
    np.testing.assert_array_equal(inverted[0].cells[-1].picture, plain[0].cells[-1].picture)
    assert all(f"{row.label} 0." in mixed[0].cells[2].caption for row in mixed)


def test_readme_picture_can_be_drawn_again(tmp_path):
    runpy.run_path(str(REPOSITORY / "docs/draw_preview.py"))["main"](tmp_path / "preview.png")
    assert Image.open(tmp_path / "preview.png").size == Image.open(REPOSITORY / "docs/preview.png").size


def test_real_keypoints_are_drawn(real_data, shown):
    source = {"name": "coco", "root": real_data / "coco", "annotations": "annotations/person_keypoints_{split}.json"}
    cells = shown(module(source, pipeline="auto"), samples="train2017/000000579003.jpg")[1][0].cells
    assert all(has_colour(cell.picture, colour_of(5)) for cell in cells)


def test_each_further_field_gets_a_row_with_the_loaders_pixels(shown):
    image = noise(0, 44, 44)
    sample = {
        "image": image,
        "after": noise(1, 44, 44),
        "target": enlarged(image, 2),
        "edges": image[..., 0] // 128 * 255,
    }
    kinds = {"after": "image", "target": "map", "edges": "mask"}
    dm = serve([sample], Pipeline(train=CROPS["train"], normalize=None), kinds=kinds, as_dict=True)
    item, (_, after, target, edges) = dm.dataset("train")[0], shown(dm, augmentations=1)[1]
    assert [row.label for row in (after, target, edges)] == list(kinds)
    assert [cell.caption for cell in target.cells] == ["88×88", "88×88", "44×44", "88×88"]
    np.testing.assert_array_equal(after.cells[2].picture, enlarged(item["after"], 8))
    np.testing.assert_array_equal(target.cells[2].picture, enlarged((item["target"] * 255).round(), 4))
    tinted = (np.asarray(edges.cells[2].picture) != enlarged(item["image"], 8)).any(axis=2)
    np.testing.assert_array_equal(tinted, enlarged(item["edges"].numpy() > 0, 8))


def test_further_fields_and_landmarks_come_through_the_batch_stage(shown):
    sample = {"before": noise(0, 44, 44), "after": noise(1, 44, 44), "points": np.float32([[9, 9]])}
    kinds = {"before": "image", "after": "image", "points": "keypoints", "target": "map"}
    pipeline = Pipeline(
        train=[lambda sample: {**sample, "target": sample["after"]}],
        batch=[lambda batch: {**batch, "after": 1 - batch["after"]}],
    )
    dm = module(Subset([sample], [0]), kinds=kinds, pipeline=pipeline, split=EVERYTHING_TRAINS)
    first, after, target = shown(dm, augmentations=1)[1]
    assert all(cell.picture.getpixel((38, 38)) == colour_of(0) for cell in first.cells)
    np.testing.assert_array_equal(after.cells[2].picture, 255 - enlarged(sample["after"], 4))
    np.testing.assert_array_equal(target.cells[2].picture, enlarged(sample["after"], 4))
    assert [bool(cell.caption) for cell in target.cells] == [False, False, True, False]


def test_the_mask_of_a_box_is_tinted_in_its_colour():
    masks = np.zeros((1, 100, 100), np.uint8)
    masks[0, 40:90, 10:50] = 1
    sample = {"image": np.zeros((100, 100, 3), np.uint8), "boxes": np.float32([[5, 5, 95, 95]]), "labels": [2]}
    image, _ = picture(sample | {"masks": masks}, [], (100, 100))
    np.testing.assert_allclose(image.getpixel((30, 60)), 0.45 * np.array(colour_of(2)), atol=1)
    assert image.getpixel((70, 60)) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("offline", [{}, {"offline": [A.ColorJitter(p=1)], "copies": 2}])
@pytest.mark.parametrize("step", [A.Mosaic(target_size=(44, 44), cell_shape=(44, 44), p=1), A.FDA(p=1)])
def test_partners_are_those_of_the_loader(photos, shown, step, offline):
    pipeline = Pipeline(fixed=CROPS["fixed"], train=[step], eval=[step], normalize=None, **offline)
    dm = ready(photos, pipeline=pipeline, codec="jpeg", executor=0)
    *_, trained, evaluated = shown(dm, samples=dm.keys("train")[3], augmentations=1)[1][0].cells
    for cell, stage in ((trained, "train"), (evaluated, "eval")):
        np.testing.assert_array_equal(cell.picture, enlarged(dm.dataset("train", stage)[3][0], 4))


def test_patches_get_partners_from_other_images(shown):
    flat = [np.full((30, 30, 3), 20 * (n + 1), np.uint8) for n in range(6)]
    dm = serve(flat, Pipeline(train=[A.Mosaic(target_size=(22, 22), cell_shape=(22, 22), p=1)]), patches=22)
    assert len({shade for cell in shown(dm, samples=1)[1][0].cells for shade in np.unique(cell.picture)} - {255}) > 2


def test_every_named_label_is_shown(tmp_path, shown):
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("path,kind,price\na.png,wren,3.5\n")
    source = {"name": "table", "root": tmp_path / "t.csv", "image": "path"}
    source["label"] = {"price": "regression", "kind": "class"}
    (row,) = shown(module(source, pipeline=Pipeline(batch=[v2.RandomInvert()])))[1]
    assert row.label == "price: 3.5, kind: wren" and {cell.caption for cell in row.cells} == {"48×40"}


def test_the_command_draws_a_runs_batch(photos, tmp_path, monkeypatch):
    drawn, draw = [], sheet.cell
    monkeypatch.setattr(batch_preview, "cell", lambda *given: drawn.append(given) or draw(*given))
    fit(dm := data(photos, seed=3, batch_size=5), max_epochs=2, callbacks=[SaveEverywhere(tmp_path, ["epoch"])])
    words = ("preview", "--epoch", 1, "--batch-idx", 1, "-o", tmp_path / "batch.png")
    lines = lazydata(*words, "--checkpoint", tmp_path / "epoch-6.ckpt").out.splitlines()
    batch = dm.batch_at(1, 1)
    assert lines[:-1] == [f"{number}: {key}" for number, key in enumerate(batch["key"])]
    expected = (dm.denormalize(batch["image"]) * 255).round().permute(0, 2, 3, 1)
    assert np.array_equal([sample["image"][0] for sample, _, _ in drawn], expected)
    assert "Leave out --split" in lazydata(*words, photos, "--samples", 2).err


@pytest.mark.parametrize("kind", ["coco", "segmentation", "views"])
def test_the_command_draws_batches_of_boxes_masks_and_views(photos, tmp_path, kind):
    line = [photos, "data/pipeline=simclr"]
    if kind != "views":
        source = getattr(annotated, f"write_{kind}")(tmp_path / "data")
        line = [source["root"], f"data/source={kind}"]
    outcome = lazydata(
        "preview", *line, "data.pipeline.size=32", "data.batch_size=5", "--epoch", 0, "-o", tmp_path / "b.png"
    )
    assert outcome.status == 0, outcome.err


def test_the_epochs_of_a_preview_follow_the_schedule(photos, monkeypatch):
    drawn, draw = [], preview.cell
    monkeypatch.setattr(
        preview, "cell", lambda sample, *rest: drawn.append(len(sample["image"])) or draw(sample, *rest)
    )
    module(photos, schedule={1: {"size": 12}}).preview(samples=1, augmentations=2)
    assert drawn[2:] == [28, 12, 28]

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image
from support.annotated import write_coco, write_segmentation
from support.command import lazydata
from support.common import module, noise, save_image
from torch.utils.data import Subset

from lightning_lazydata.tools.audit import near_duplicates
from lightning_lazydata.tools.audit.run import audit


def audited(source, limit=20, **arguments):
    return audit(module(source, **({"executor": 0} | arguments)).module_state, limit)


def keys(groups):
    return [[member.key for member in group.samples.listed] for group in groups.listed]


def scene(seed, size=(96, 72)):
    return cv2.resize(noise(seed, 6, 8), size, interpolation=cv2.INTER_CUBIC)


@pytest.fixture
def root(tmp_path):
    """Two scenes of each of two classes in each split, all different."""
    paths = [f"{split}/{name}/{n}.png" for split in ("train", "val", "test") for name in ("cat", "dog") for n in (0, 1)]
    for seed, path in enumerate(paths):
        save_image(tmp_path / "data" / path, scene(seed))
    return tmp_path / "data"


def test_clean_data_passes_and_no_cache_is_built(root, tmp_path):
    outcome = lazydata("audit", root, "data.on_error=skip", "data.patches=16")
    assert outcome.status == 0
    assert outcome.out.splitlines() == [
        "Read 12 samples.",
        "Unreadable: none",
        "Duplicates across splits: none",
        "Duplicates with conflicting labels: none",
        "Missing classes: none",
    ]
    assert not list(tmp_path.glob("cache/**/shards/*"))


def test_command_lists_each_kind_of_fault_as_text_and_json(root):
    shutil.copy(root / "train/cat/0.png", root / "val/cat/same.png")
    shutil.copy(root / "train/cat/1.png", root / "train/dog/misfiled.png")
    for path in root.glob("test/dog/*"):
        path.write_bytes(b"")
    outcome = lazydata("audit", root)
    assert outcome.status == 1
    assert outcome.out.splitlines()[1:] == [
        "Unreadable: 2 samples",
        "  test/dog/0.png: the file is empty",
        "  test/dog/1.png: the file is empty",
        "Duplicates across splits: 1 group",
        "  exact copies (train 1, val 1)",
        "    train  train/cat/0.png   cat",
        "    val    val/cat/same.png  cat",
        "Duplicates with conflicting labels: 1 group",
        "  exact copies (train 2)",
        "    train  train/cat/1.png         cat",
        "    train  train/dog/misfiled.png  dog",
        "Missing classes: 1 split",
        "  test lacks dog",
    ]
    report = lazydata("audit", root, "--json").json
    assert report["missing_classes"] == {"test": {"count": 1, "listed": ["dog"]}}
    leak = report["across_splits"]["listed"][0]
    assert leak["samples"]["listed"][1] == {"key": "val/cat/same.png", "split": "val", "label": "cat"}


@pytest.mark.parametrize(
    ("size", "suffix"), [((96, 72), "bmp"), ((64, 48), "jpg"), ((50, 50), "webp"), ((1600, 1200), "jpg")]
)
def test_resized_or_reencoded_copy_is_a_near_duplicate(root, size, suffix):
    Image.open(root / "train/cat/0.png").resize(size).save(root / f"test/cat/copy.{suffix}", quality=80)
    report = audited(root)
    assert keys(report.across_splits) == [["train/cat/0.png", f"test/cat/copy.{suffix}"]]
    assert (report.across_splits.listed[0].match, report.conflicting_labels.count) == ("near", 0)


def test_another_colour_or_a_small_new_object_makes_another_image(root):
    marked = scene(0)
    marked[20:28, 20:28] = 255 - marked[20:28, 20:28].mean().round() // 128 * 255
    save_image(root / "test/cat/marked.png", marked)
    save_image(root / "test/cat/recoloured.png", scene(0)[:, :, ::-1])
    assert not audited(root).failed


def test_copies_with_one_split_and_label_are_only_counted(root):
    shutil.copy(root / "train/cat/0.png", root / "train/cat/again.png")
    report = audited(root)
    assert (report.other_duplicates, report.failed) == (1, False)


def test_damaged_files_are_listed_and_never_taken_for_copies(root):
    for split in ("train", "test"):
        (root / split / "cat/page.jpg").write_text("<html>")
        (root / split / "cat/cut.png").write_bytes((root / "val/cat/0.png").read_bytes()[:200])
    report = audited(root)
    reasons = {one.key: one.reason for one in report.unreadable.listed}
    assert (
        len(reasons) == 4 and "<html>" in reasons["test/cat/page.jpg"] and "truncated" in reasons["train/cat/cut.png"]
    )
    assert report.across_splits.count == 0


def test_report_is_the_same_from_processes_and_from_an_executor(root):
    Image.open(root / "train/cat/0.png").resize((64, 48)).save(root / "test/dog/copy.jpg")
    (root / "val/dog/0.png").write_bytes(b"")
    alone = audited(root)
    assert (alone.unreadable.count, alone.across_splits.count, alone.conflicting_labels.count) == (1, 1, 1)
    with ThreadPoolExecutor(2) as threads:
        assert audited(root, executor=2) == audited(root, executor=threads) == alone


@pytest.mark.slow
def test_thousands_of_blank_or_alike_images_give_a_short_report_from_few_comparisons(monkeypatch):
    compared, alike = [], near_duplicates.are_alike
    monkeypatch.setattr(
        near_duplicates, "are_alike", lambda pairs, *rest: compared.append(len(pairs)) or alike(pairs, *rest)
    )
    images = np.zeros((4000, 32, 32, 3), np.uint8)
    images[2000:] = scene(0, (32, 32)) // 2 + np.random.default_rng(0).integers(0, 2, (2000, 32, 32, 3))
    labels = np.zeros(4000, int)
    labels[1999] = 1
    report = audited({"name": "arrays", "image": images, "label": labels}, limit=4)
    blank, near = report.across_splits.listed
    assert [(group.match, group.samples.count) for group in (blank, near)] == [("exact", 2000), ("near", 2000)]
    assert {member.split for member in near.samples.listed} == {"train", "val", "test"}
    assert "1999" in keys(report.conflicting_labels)[0]
    assert "and 1,996 more" in str(report) and "--limit" in str(report) and len(str(report).splitlines()) < 30
    assert sum(compared) < 10 * len(images)


def test_lists_are_cut_to_the_limit_and_keep_their_counts(root):
    for number, path in enumerate(sorted(root.glob("train/*/*"))):
        shutil.copy(path, root / "test" / path.parent.name / f"copy{number}.png")
        (root / f"val/cat/empty{number}.png").touch()
    report = audited(root, limit=3)
    assert [(found.count, len(found.listed)) for found in (report.unreadable, report.across_splits)] == [(4, 3)] * 2
    assert str(report).count("and 1 more") == 2


def test_blank_images_of_different_shades_are_not_copies():
    images = np.arange(40, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    report = audited({"name": "arrays", "image": images})
    assert (report.failed, report.other_duplicates) == (False, 0)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_copies_are_found_at_any_depth_and_channel_count(dtype):
    images = np.stack([np.tile(scene(seed), 2)[:, :, :5] for seed in range(10)]).astype(dtype) * 4
    images[:, 0, 0] = np.nan if dtype == np.float32 else 0
    images[7] = images[2] + 1
    report = audited({"name": "arrays", "image": images, "label": np.arange(10) % 2, "channels": "last"})
    assert [sorted(group) for group in keys(report.conflicting_labels)] == [["2", "7"]]


@pytest.mark.parametrize(
    ("labels", "shown"),
    [
        (np.arange(20) % 2, {"0", "1"}),
        (np.arange(20) / 4, {"0.75", "3"}),
    ],
)
def test_data_without_images_has_its_exact_duplicates_found(labels, shown):
    features = np.random.default_rng(0).random((20, 4), np.float32)
    features[12], features[13] = features[3], features[4] + 1e-3
    report = audited({"name": "arrays", "features": features, "label": labels})
    (group,) = report.conflicting_labels.listed
    assert {member.key for member in group.samples.listed} == {"3", "12"} and group.match == "exact"
    assert {member.label for member in group.samples.listed} == shown


def test_several_labels_a_sample_conflict_and_go_missing_by_name(tmp_path):
    rows = ["0,1,1,train", "0,1,0,train", "1,1,0,val", "2,,,test"]
    for number in range(3):
        save_image(tmp_path / f"{number}.png", scene(number))
    (tmp_path / "t.csv").write_text("id,file,red,big,set\n" + "".join(f"{n},{row}\n" for n, row in enumerate(rows)))
    columns = {"image": "{file}.png", "label": ["red", "big"], "key": "id", "split": "set"}
    report = audited({"name": "table", "root": tmp_path / "t.csv", **columns})
    assert [member.label for member in report.conflicting_labels.listed[0].samples.listed] == ["red, big", "red"]
    assert {split: names.listed for split, names in report.missing_classes.items()} == {"val": ["big"]}


def test_masks_conflict_and_go_missing_by_the_classes_in_them(tmp_path):
    source = write_segmentation(tmp_path, 6)
    shutil.copy(tmp_path / "images/000.png", tmp_path / "images/copy.png")
    save_image(tmp_path / "masks/copy.png", np.full((40, 48), 3, np.uint8))
    report = audited(source, split={"val": "*/000.png", "test": 0})
    assert [member.label for member in report.conflicting_labels.listed[0].samples.listed] == ["fox", "background, cat"]
    assert {split: names.listed for split, names in report.missing_classes.items()} == {"val": ["dog", "fox"]}


def test_boxes_conflict_and_go_missing_by_their_classes(tmp_path):
    source = write_coco(tmp_path, 6)
    shutil.copy(tmp_path / "images/000.png", tmp_path / "images/copy.png")
    content = json.loads((tmp_path / "annotations.json").read_text())
    content["images"].append({"id": 1, "file_name": "copy.png"})
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    report = audited(source, split={"val": "*/000.png", "test": 0})
    assert [member.label for member in report.conflicting_labels.listed[0].samples.listed] == ["no boxes", "1 cat"]
    assert {split: names.listed for split, names in report.missing_classes.items()} == {"val": ["dog", "fox"]}


def test_flowers_has_its_twice_filed_photo_and_planted_copies_found_and_nothing_else(real_data, tmp_path):
    planted = []
    for photo in sorted(real_data.glob("flowers/*/*.jpg"))[1::24]:
        with Image.open(photo) as image:
            small = np.asarray(image.resize((image.width * 2 // 5, image.height * 2 // 5)))
        save_image(tmp_path / "test" / photo.parent.name / f"copy_{photo.name}", small, quality=60)
        planted.append([f"{photo.parent.name}/{photo.name}", f"{photo.parent.name}/copy_{photo.name}"])
    report = audited({"train": real_data / "flowers", "test": tmp_path / "test"}, 100, split={"val": 0})
    assert sorted(keys(report.across_splits)) == planted
    ((rose, tulip),) = keys(report.conflicting_labels)
    assert rose.startswith("roses/") and tulip == rose.replace("roses", "tulips")
    assert report.other_duplicates == 0


def test_handwritten_digits_and_street_scenes_raise_no_false_alarm(real_data):
    digits = gzip.decompress((real_data / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    camvid = {"name": "segmentation", "root": real_data / "camvid", "images": "{split}", "masks": "{split}annot"}
    for source in ({"name": "arrays", "image": np.frombuffer(digits, np.uint8, offset=16).reshape(-1, 28, 28)}, camvid):
        report = audited(source)
        assert (report.failed, report.other_duplicates) == (False, 0)


def test_pairs_are_copies_only_if_all_their_images_are():
    pairs = [{"image": scene(0), "other": scene(seed)[..., 0], "label": n} for n, seed in enumerate((1, 2, 2))]
    options = {"kinds": {"other": "image"}, "split": {"val": 0, "test": 0}}
    assert keys(audited(Subset(pairs, range(3)), **options).conflicting_labels) == [["1", "2"]]

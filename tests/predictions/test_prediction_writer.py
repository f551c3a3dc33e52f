"""`PredictionWriter`, under a real Trainer and with a model that predicts the ground truth."""

import csv
import errno
import json
import tracemalloc
from pathlib import Path
from unittest import mock

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import annotated, dense, predicting
from support.common import module, noise, save_image
from support.ddp import launch
from support.predicting import Oracle, write
from support.training import quiet_trainer

from lightning_lazydata import Pipeline, PredictionWriter
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.predictions import results
from lightning_lazydata.predictions.stitching import BoxStitcher, MaskStitcher
from lightning_lazydata.sources.annotated.class_masks import RunCode

WHOLE = {"val": 0, "test": 0}


def loader(source, **arguments):
    return module(source, **({"split": WHOLE, "pipeline": "plain"} | arguments)).dataloader("train")


def rows(file):
    with file.open(encoding="utf-8", newline="") as opened:
        return list(csv.reader(opened))


def pixels(file):
    return np.asarray(Image.open(file))


def contents(folder):
    """The predictions in a folder, without its note and what an unfinished run has left."""
    files = (file for file in folder.rglob("[!.]*") if ".partial" not in str(file))
    return {file.relative_to(folder): file.read_bytes() for file in files if file.is_file()}


def scored(target):
    """A person without keypoints is not looked for, so finding one counts as a mistake unless it ranks last."""
    return target | {"scores": target["keypoints"].any(dim=(1, 2))} if "keypoints" in target else target


def average_precision(truth, file, kind):
    coco = COCO(str(truth))
    scorer = COCOeval(coco, coco.loadRes(str(file)), kind)
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[0]


@pytest.mark.parametrize(
    ("file", "kind", "size"),
    [("instances", "bbox", 200), ("instances", "segm", 800), ("person_keypoints", "keypoints", 200)],
)
def test_ground_truth_scores_a_full_ap_against_the_original_file(real_data, tmp_path, file, kind, size):
    source = {"name": "coco", "root": real_data / "coco", "annotations": f"annotations/{file}_{{split}}.json"}
    source |= {"masks": True} if kind == "segm" else {}
    steps = Pipeline(fixed=[A.LongestMaxSize(size)], eval=[A.PadIfNeeded(size, size), A.HorizontalFlip()])
    pairs = "auto" if kind == "keypoints" else None
    dm = module(source, pipeline=steps, split={"test": 0}, flip_pairs=pairs, storage="none")
    write(tmp_path, dm.val_dataloader(), lambda batch: list(map(scored, batch[1])))
    truth = real_data / f"coco/annotations/{file}_val2017.json"
    assert average_precision(truth, tmp_path / f"{'segmentations' if kind == 'segm' else 'results'}.json", kind) > 0.99


def test_stitched_patches_equal_the_source_masks(real_data, tmp_path):
    source = {"name": "segmentation", "root": real_data / "camvid", "images": "{split}", "masks": "{split}annot"}
    dm = module(source, pipeline="plain", patches={"size": 128, "stride": 100}, executor=0)
    write(tmp_path / "out", dm.val_dataloader())
    truths = sorted((real_data / "camvid/valannot").glob("*.png"))
    assert len(truths) == len(list((tmp_path / "out").rglob("*.png"))) == 4
    for truth in truths:
        np.testing.assert_array_equal(pixels(tmp_path / "out/masks/val" / truth.name), pixels(truth))


def one_hot(batch):
    return torch.nn.functional.one_hot(batch[1], 4).movedim(-1, 1).to(torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("answer", [lambda batch: batch[1], lambda batch: one_hot(batch).log()], ids=["ids", "scores"])
@pytest.mark.parametrize("patches", [None, 16, {"size": [16, 12], "stride": [5, 7]}])
def test_masks_come_back_through_fixed_and_eval(tmp_path, patches, answer):
    source = annotated.write_segmentation(tmp_path / "data", 4)
    steps = Pipeline(
        fixed=[A.PadIfNeeded(45, 55), A.Transpose(p=1)], eval=[A.RandomScale((1, 1), p=1), A.VerticalFlip()]
    )
    write(tmp_path / "out", loader(source, pipeline=steps, patches=patches), answer)
    listed = rows(tmp_path / "out/masks.csv")
    assert listed == [["key", "file"], *([f"images/00{n}.png", f"masks/images/00{n}.png"] for n in range(4))]
    for key, file in listed[1:]:
        truth = pixels(tmp_path / "data" / key.replace("images", "masks"))
        np.testing.assert_array_equal(pixels(tmp_path / "out" / file), truth)


@pytest.mark.parametrize("classes", [1, 2, 3, 4])
@pytest.mark.parametrize("patches", [None, {"size": 16, "stride": 12}])
def test_planes_come_back_equal_as_files_that_a_source_reads_and_as_run_lengths(tmp_path, classes, patches):
    planes = np.random.default_rng(classes).random((20, 48, classes)) < 0.5
    save_image(tmp_path / "images/a.png", noise(0, 20, 48))
    (tmp_path / "planes").mkdir()
    np.save(tmp_path / "planes/a.npy", planes.astype(np.uint8))
    source = {"name": "segmentation", "root": tmp_path, "masks": "planes", "overlap": "planes"}
    dm = module(source, split=WHOLE, patches=patches, pipeline=Pipeline(eval=[A.HorizontalFlip(p=1)]))
    write(tmp_path / "out", dm.dataloader("train", "eval"))
    again = annotated.by_key(annotated.whole(source | {"masks": "out/masks/images"}))["images/a.png"]["target"]
    assert np.array_equal(again.permute(1, 2, 0), planes)
    writer = PredictionWriter(tmp_path / "runs", masks="rle")
    quiet_trainer(callbacks=[writer]).predict(Oracle(lambda batch: batch[1] > 0), dm.dataloader("train", "eval"))
    written = [RunCode().decode(runs.encode(), 48, 20) for _, _, runs in rows(tmp_path / "runs/rle.csv")[1:]]
    assert np.array_equal(np.dstack(written), planes)


def test_a_patch_counts_only_where_the_model_saw_it(tmp_path):
    source = annotated.write_segmentation(tmp_path / "data", 2) | {"ignore_index": -100}
    steps = Pipeline(eval=[A.CenterCrop(8, 8)])
    write(tmp_path / "out", loader(source, pipeline=steps, patches={"size": 16, "stride": 8}))
    expected = np.pad(pixels(tmp_path / "data/masks/001.png")[4:-4, 4:-4], 4, constant_values=255)
    np.testing.assert_array_equal(pixels(tmp_path / "out/masks/images/001.png"), expected)


def test_patches_that_disagree_meet_half_way_and_only_their_overlaps_are_held(tmp_path):
    corners = np.array([(top, left) for top in range(0, 1000, 24) for left in (0, 24)])
    tracemalloc.start()
    stitcher = MaskStitcher(corners, (1016, 56), np.uint8(0), tmp_path)
    for top, left in corners.tolist():
        scores = np.zeros((50, 32, 32), np.float32)
        scores[1 + (left > 0)] = 1
        stitcher.add((top, left), scores, (slice(0, 32), slice(0, 32)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (stitcher.mask == [1] * 28 + [2] * 28).all()
    assert peak < 8 * scores.nbytes


def test_boxes_of_patches_are_those_of_the_whole_image_once_each(tmp_path):
    source = annotated.write_coco(tmp_path / "data", 5)
    write(tmp_path / "out", loader(source, patches={"size": [36, 44], "stride": 2}))
    truth = json.loads((tmp_path / "data/annotations.json").read_text())["annotations"]
    found = json.loads((tmp_path / "out/results.json").read_text())
    fields = ("image_id", "category_id", "bbox")
    assert [[one[name] for name in fields] for one in found] == [[one[name] for name in fields] for one in truth]


def test_the_masks_of_boxes_in_patches_are_those_of_the_whole_image(tmp_path):
    source = annotated.write_coco_masks(tmp_path / "data", 3)
    patches = loader(source, patches={"size": [36, 44], "stride": 2})
    assert contents(write(tmp_path / "cut", patches)) == contents(write(tmp_path / "whole", loader(source)))


def test_an_image_that_lacks_patches_is_refused(tmp_path):
    dm = module(annotated.write_segmentation(tmp_path / "data", 2), split=WHOLE, pipeline="plain", patches=32)
    with pytest.raises(ConfigError, match=r"did not get images/001\.png@9,0"):
        write(tmp_path / "out", dm.dataloader("train", keys=dm.keys("train")[:6]))
    assert not contents(tmp_path / "out")
    with pytest.raises(ConfigError, match="needs all of its patches"):
        write(tmp_path / "out", dm.dataloader("train", keys=dm.keys("train")[::2]))


@pytest.mark.slow
def test_keys_stay_text_and_inside_the_folder(tmp_path):
    keys = ["../../up", "/abs.jpg", "=1+1", "a.jpg", "A.png", "nul", "c:\\d?", "é" * 300, "007", "a~2", "007.png/b"]
    save_image(tmp_path / "a.png", noise(0))
    (tmp_path / "t.csv").write_text("id,path,kind\n" + "".join(f"{key},a.png,@x\n" for key in keys), encoding="utf-8")
    source = {"name": "table", "root": tmp_path / "t.csv", "key": "id", "image": "path", "label": "kind"}
    out = write(tmp_path / "deep/out", loader(source), lambda batch: batch[0][:, 0] > 0.5)
    names = [
        ".%2E/.%2E/up",
        "abs",
        "=1+1",
        "a",
        "A~2",
        "%6Eul",
        "c%3A%5Cd%3F",
        "é" * 100,
        "007",
        "a~2~2",
        "007%2Epng/b",
    ]
    assert [file for _, file in rows(out / "masks.csv")[1:]] == [f"masks/{name}.png" for name in names]
    assert len(list(out.rglob("*.png"))) == len(list((tmp_path / "deep").rglob("*.png"))) == len(keys)
    assert rows(write(out, loader(source)) / "classes.csv")[1:] == [[key.replace("=", "'="), "'@x"] for key in keys]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda labels: labels.tolist(), [["key", "class"], ["000", "cat"], ["001", "dog"]]),
        (lambda labels: {"logits": torch.eye(3)[2 - labels]}, [["key", "class"], ["000", "fox"], ["001", "dog"]]),
        (lambda labels: labels.double() - 0.5, [["key", "value"], ["000", "-0.5"], ["001", "0.5"]]),
        (lambda labels: torch.eye(3)[labels] > 0, [["key", *annotated.NAMES], ["000", *"100"], ["001", *"010"]]),
    ],
    ids=["ids", "scores", "regression", "flags"],
)
def test_each_loader_has_a_table(tmp_path, answer, expected):
    dm = module(annotated.write_table(tmp_path, 3), split=WHOLE, as_dict=True)
    loaders = [dm.dataloader("train", keys=keys) for keys in (["002"], ["000", "001"])]
    assert rows(write(tmp_path / "out", loaders, lambda batch: answer(batch["label"])) / "1/classes.csv") == expected


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda batch: batch[1][:1], "Tensor of 1 for a batch of 2"),
        (lambda batch: (torch.tensor([0, 1]), torch.tensor([0.5, 0.7])), "tuple of several outputs"),
        (lambda batch: (torch.tensor([0, 1]), torch.tensor([1, 1])), "tuple of several outputs"),
        (lambda batch: [torch.tensor([0, 1]), torch.tensor([0.5, 0.7])], "list of several outputs"),
        (lambda batch: batch[1].float(), r"float32 of shape \(32, 32\)"),
        (lambda batch: batch[1][:, :8], "planes of 32x32"),
        (lambda batch: {"depth": batch[1]}, "cannot write a dict"),
        (lambda batch: [9, 9], "class id 9, but there are 4"),
        (lambda batch: [{"boxes": torch.ones(1, 4)}] * 2, "the shapes"),
        (lambda batch: [{"boxes": torch.ones(1, 4) / 0, "labels": [1]}] * 2, "infinity for images/000.png"),
        (lambda batch: one_hot(batch) / 0, "NaN for images/000.png"),
        (lambda batch: torch.zeros(2, 4) / 0, "NaN for images/000.png"),
        (lambda batch: batch[1], "holds files that no PredictionWriter wrote"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, answer, message):
    source = annotated.write_segmentation(tmp_path / "data", 2)
    before = contents(tmp_path / "data")
    with pytest.raises(ConfigError, match=message):
        write(tmp_path / "data", loader(source, pipeline=Pipeline(eval=[A.Resize(32, 32)])), answer)
    assert contents(tmp_path / "data") == before


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("masks.csv", lambda batch: batch[1]),
        ("classes.csv", lambda batch: [0]),
        ("results.json", lambda batch: [{"boxes": [], "labels": []}]),
    ],
)
def test_only_a_writers_own_files_are_replaced(tmp_path, name, answer):
    samples = loader(annotated.write_segmentation(tmp_path / "data", 2), batch_size=1)
    annotated.write(tmp_path / "data" / name, "key,image,mask\n")
    before = contents(tmp_path / "data")
    with pytest.raises(ConfigError, match=f"{name} is a file that no PredictionWriter wrote"):
        write(tmp_path / "data", samples, answer)
    assert contents(tmp_path / "data") == before


@pytest.mark.parametrize(
    "answer",
    [
        lambda number: torch.full((1, 41, 48), number),
        lambda number: [number],
        lambda number: [{"boxes": [[0, 0, 5, 5]], "labels": [number], "masks": np.ones((1, 41, 48))}],
    ],
    ids=["masks", "classes", "boxes"],
)
def test_only_a_complete_run_over_the_same_keys_replaces_files(tmp_path, answer):
    steps = Pipeline(eval=[A.Resize(41, 48)])
    dm = module(annotated.write_segmentation(tmp_path / "data", 3), split=WHOLE, pipeline=steps, batch_size=1)
    first, second = (dm.dataloader("train", keys=dm.keys("train")[start : start + 2]) for start in (0, 1))
    good = contents(out := write(tmp_path / "out", first, lambda _: answer(1)))

    once = [answer(2)]
    with pytest.raises(IndexError):
        write(out, first, lambda _: once.pop())
    for limit in ({"fast_dev_run": True}, {"fast_dev_run": 2}, {"limit_predict_batches": 1}):
        write(out, first, lambda _: answer(2), **limit)
    assert len(list(out.glob("*.partial"))) == 1
    with pytest.raises(ConfigError, match=r"other samples.*overwrite=True"):
        write(out, second, lambda _: 1 / 0)
    assert contents(out) == good

    def replace(file, target, replace=Path.replace):
        if target == out / ".predictions.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(file, target)

    with mock.patch.object(Path, "replace", replace), pytest.raises(ConfigError, match="No space left"):
        write(out, second, lambda _: answer(2), overwrite=True)
    assert contents(out) == good

    assert good != contents(write(out, first, lambda _: answer(2))) and not list(out.glob("*.partial"))
    write(out, second, lambda _: answer(2), overwrite=True)
    assert contents(out) == contents(write(tmp_path / "fresh", second, lambda _: answer(2)))


@pytest.mark.parametrize(("escape", "key"), [(True, "'-a/0.png"), (False, "-a/0.png")])
def test_every_score_is_written_on_request_and_a_submission_needs_no_apostrophe(tmp_path, escape, key):
    for number, name in enumerate(("-a", "b")):
        save_image(tmp_path / "data" / name / "0.png", noise(number))
    trainer = quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out", scores=True, escape=escape)])
    trainer.predict(Oracle(lambda batch: torch.tensor([[0.25, 0.75], [2, -1]])), loader(tmp_path / "data"))
    name = key.partition("/")[0]
    expected = [["key", "class", name, "b"], [key, "b", "0.25", "0.75"], ["b/0.png", name, "2.0", "-1.0"]]
    assert rows(tmp_path / "out/classes.csv") == expected
    with pytest.raises(ConfigError, match="scores=True, but predict_step gave a class"):
        trainer.predict(Oracle(), loader(tmp_path / "data"))


def test_a_second_writer_on_one_folder_is_refused(tmp_path):
    samples = loader(annotated.write_segmentation(tmp_path / "data", 1))

    def meanwhile(batch):
        with pytest.raises(ConfigError, match="Another PredictionWriter is writing"):
            write(tmp_path / "out", samples, lambda _: [2])
        return [1]

    assert len(rows(write(tmp_path / "out", samples, meanwhile) / "classes.csv")) == 2


def test_boxes_that_a_patch_keeps_apart_are_not_merged():
    def seen(*boxes):
        return [{"bbox": [left, 0, 10, 10], "score": score, "category_name": "cat"} for left, score in boxes]

    stitcher = BoxStitcher((32, 32))
    stitcher.add((0, 0), seen((20, 0.9), (21, 0.5)))
    stitcher.add((0, 8), seen((21, 0.6), (20, 0.8)))
    stitcher.add((0, 16), seen((21, 0.95)))
    assert stitcher.results() == seen((20, 0.9), (21, 0.95))


@pytest.mark.parametrize("seed", range(20))
def test_the_runs_of_a_region_are_those_of_the_whole_mask(seed):
    rng, whole = np.random.default_rng(seed), np.zeros((3, 4), np.uint8, order="F")
    region = (slice(rng.integers(2), rng.integers(2, 4)), slice(rng.integers(2), rng.integers(3, 5)))
    whole[region] = rng.random(whole[region].shape) < rng.choice([0, 0.7, 1])
    runs = {"size": [3, 4], "counts": results._run_lengths(whole[region] > 0, region, (3, 4))}  # noqa: SLF001
    assert coco_mask.frPyObjects(runs, 3, 4) == coco_mask.encode(whole)


def test_the_masks_of_boxes_have_their_own_area_for_pycocotools(tmp_path):
    write(tmp_path / "out", loader(annotated.write_coco_masks(tmp_path / "data", 3)))
    (truth := COCO()).dataset = json.loads((tmp_path / "data/annotations.json").read_text()) | {"annotations": []}
    truth.createIndex()
    found = truth.loadRes(str(tmp_path / "out/segmentations.json")).anns
    assert found and all(one["area"] == coco_mask.area(one["segmentation"]) for one in found.values())
    assert "segmentation" not in (tmp_path / "out/results.json").read_text()


def test_several_labels_have_a_column_each(tmp_path):
    source = annotated.write_table(tmp_path, 2) | {"label": {"weight": "regression", "species": "class"}, "extra": None}
    out = write(tmp_path / "out", loader(source, batch_size=1))
    assert rows(out / "classes.csv") == [["key", "weight", "species"], ["000", "1.0", "cat"], ["001", "1.5", "dog"]]
    as_dict = loader(source, batch_size=1, as_dict=True)
    assert contents(write(tmp_path / "dict", as_dict, lambda batch: batch)) == contents(out)


def test_a_checkpoint_tells_what_the_model_predicts_for_new_photos(tmp_path):
    def written(source, output):
        trained, dm = (
            module(one, pipeline="plain", batch_size=1) for one in (source, {"predict": tmp_path / "images"})
        )
        trained.prepare_data()
        dm.load_state_dict(trained.state_dict())
        return rows(write(tmp_path / "out", dm, lambda batch: output, overwrite=True) / "classes.csv")

    table = annotated.write_table(tmp_path, 1) | {"extra": None}
    (tmp_path / "train.csv").write_text("id,a,b,kind\n000,1,1,cat\n")
    assert written(table | {"label": ["a", "b"]}, [[0.5, 1]]) == [["key", "a", "b"], ["000.png", "0.5", "1.0"]]
    several = table | {"label": {"a": "regression", "kind": "class"}}
    assert written(several, {"a": [0.5], "kind": [0]}) == [["key", "a", "kind"], ["000.png", "0.5", "cat"]]
    with pytest.raises(ConfigError, match="writes no maps"):
        written(dense.write_pairs(tmp_path / "pairs", 1), torch.rand(1, 3, 80, 96))


def test_a_datasets_own_image_ids_are_kept(tmp_path):
    target = {"boxes": [[1, 2, 3, 4]], "labels": [1]}
    items = [(noise(0), target | {"image_id": torch.tensor([70])}), {"image": noise(1), "image_id": 71, **target}]
    for item, number in zip(items, (70, 71), strict=True):
        samples = loader({"name": "dataset", "dataset": [item]})
        assert next(iter(samples))[1][0]["image_id"] == number
        assert json.loads((write(tmp_path, samples) / "results.json").read_text())[0]["image_id"] == number


def test_a_loader_without_keys_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="each sample's key"):
        write(tmp_path, torch.utils.data.DataLoader([(0, 1)]))


def test_a_loader_serves_until_the_samples_change(tmp_path):
    dm = module(annotated.write_segmentation(tmp_path / "data", 2), split=WHOLE, pipeline={"size": 16})
    early = dm.dataloader("train")
    dm.prepare_data()
    assert len(rows(write(tmp_path / "out", early) / "masks.csv")) == 3
    (tmp_path / "data/images/000.png").unlink()
    dm.prepare_data()
    with pytest.raises(ConfigError, match="samples have changed"):
        write(tmp_path / "out", early)
    early, dm.pipeline = dm.dataloader("train"), {"size": 8}
    with pytest.raises(ConfigError, match="pipeline has changed"):
        write(tmp_path / "other", early)


def test_a_checkpoint_brings_the_category_ids_to_new_photos(tmp_path):
    trained = module(annotated.write_coco(tmp_path / "data", 3), split=WHOLE)
    trained.prepare_data()
    dm = module({"predict": tmp_path / "data/images"}, pipeline={"name": "detection", "size": 24}, batch_size=1)
    dm.load_state_dict(trained.state_dict())
    write(tmp_path / "out", dm, lambda batch: [{"boxes": [[0, 5, 12, 10]], "labels": [3], "scores": [0.5]}])
    assert json.loads((tmp_path / "out/results.json").read_text())[0] == {
        **{"image_id": 0, "file_name": "000.png", "category_name": "fox", "category_id": 11},
        **{"bbox": [0, 10, 24, 10], "score": 0.5},
    }


@pytest.mark.slow
def test_two_ranks_write_the_files_of_one_process(tmp_path):
    masks = annotated.write_segmentation(tmp_path / "masks", 3)
    # With a batch of one and an odd count, the last step repeats a sample.
    cases = {
        "classes": {"source": annotated.write_table(tmp_path / "table", 5), "pipeline": {"size": 8}, "batch_size": 1},
        "boxes": {"source": annotated.write_coco(tmp_path / "coco", 7), "pipeline": {"size": 24}, "batch_size": 2},
        "masks": {"source": masks, "pipeline": {"size": 16}, "batch_size": 1},
        "scores": {"source": masks, "pipeline": "plain", "patches": {"size": 24, "stride": 16}, "batch_size": 4},
    }
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    predicting.write_cases(tmp_path, 1)
    launch(predicting.__file__, tmp_path)
    assert contents(tmp_path / "2") == contents(tmp_path / "1")
    assert len(contents(tmp_path / "2")) == 10 and len(rows(tmp_path / "2/classes/classes.csv")) == 6

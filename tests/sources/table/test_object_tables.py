"""Tables with a row for each object: boxes and run lengths."""

import csv
import json

import albumentations as A
import numpy as np
import pandas
import pytest
from support.annotated import by_key, save_turned, unchanged, whole, write
from support.common import noise, save_image
from support.predicting import Oracle
from support.training import quiet_trainer

from lightning_lazydata import Pipeline, PredictionWriter, errors
from lightning_lazydata.sources import Table
from lightning_lazydata.sources.annotated.class_masks import RunCode

CORNERS = ["xmin", "ymin", "xmax", "ymax"]


def table(root, text, name="train.csv", **options):
    for number, letter in enumerate("abcd"):
        save_image(root / f"{letter}.png", noise(number, 8, 16))
    return {"name": "table", "root": str(write(root / name, text)), "image": "file", **options}


def boxes_of(dm):
    return {
        key: [(dm.classes[label], *box) for label, box in zip(one["labels"], one["boxes"].tolist(), strict=True)]
        for key, one in by_key(dm).items()
    }


def pixels(mask):
    """The class of each pixel that has one, by its row and column."""
    return {(row, column): int(mask[row, column]) for row, column in np.argwhere(np.asarray(mask)).tolist()}


FOUND = {"a.png": [("nut", 1, 2, 5, 6), ("bolt", 8, 1, 12, 7)], "b.png": [], "c.png": [("nut", 2, 2, 4, 4)]}


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("xmin,ymin,xmax,ymax", ["1,2,5,6", ",,,", "2,2,4,4", "8,1,12,7"], {}),
        ("xmin,ymin,xmax,ymax", ["5,6,1,2", "NA,NA,NA,NA", "2,2,4,4", "12.0,1,8,7"], {}),
        ("x1_px,y1_px,x2_px,y2_px", ["1,2,5,6", "-1,-1,-1,-1", "2,2,4,4", "8,1,12,7"], {}),
        ("bbox", ["[np.int64(1) 2 5 6]", "0 0 0 0", "['2' '2' '4' '4']", "8 1 12 7"], {"box_format": "xyxy"}),
        ("x,y,width,height", ["1,2,4,4", ",,,", "2,2,2,2", "8,1,4,6"], {"box_format": "xywh"}),
        ("bbox", ['"[1, 2, 4, 4]"', "[]", '"(2.0,2,2,2)"', "8 1 4 6"], {"box_format": "xywh"}),
        ("bbox", ["3 4 4 4 0", "no_box", "3 3 2 2 0", "10 4 6 4 90"], {"box_format": "cxcywha"}),
        (
            "bbox",
            [".1875 .5 .25 .5", "", ".1875 .375 .125 .25", ".625 .5 .25 .75"],
            {"box_format": "cxcywh", "unit": "fractions"},
        ),
    ],
)
def test_an_image_s_rows_are_gathered_into_its_boxes(tmp_path, header, cells, options):
    starts = ["a.png,nut", "b.png,", "c.png,nut", "a.png,bolt"]
    text = f"file,class,{header}\n" + "".join(f"{start},{cell}\n" for start, cell in zip(starts, cells, strict=True))
    dm = whole(table(tmp_path, text, boxes=header.split(","), label="class", **options))
    assert dm.classes == ["background", "bolt", "nut"]
    assert boxes_of(dm) == FOUND


def test_a_cell_may_have_several_boxes(tmp_path):
    rows = [{"file": key, "box": [box[1:] for box in own], "c": [box[0] for box in own]} for key, own in FOUND.items()]
    source = table(tmp_path, json.dumps(rows), "rows.json", boxes="box", box_format="xyxy", label="c")
    assert boxes_of(whole(source)) == FOUND
    text = "file,box,c\n" + "".join('{file},"{box}","{c}"\n'.format(**row) for row in rows)
    assert boxes_of(whole(table(tmp_path, text, boxes="box", box_format="xyxy", label="c"))) == FOUND
    source = table(tmp_path, "file,box\na.png,1 2 5 6;8 1 12 7\n", boxes="box", box_format="xyxy")
    assert boxes_of(whole(source)) == {"a.png": [("object", 1, 2, 5, 6), ("object", 8, 1, 12, 7)]}


@pytest.mark.parametrize("name", ["pandas.csv", "json.csv", "rows.json", "rows.parquet"])
def test_a_box_may_be_a_dict(tmp_path, name):
    boxes = [{"width": 4, "height": 4, "x": 1, "y": 2, "ignore": False}, {"x": 8, "y": 1, "width": 4, "height": 6}]
    frame = pandas.DataFrame({"file": ["a.png", "b.png"], "box": [[boxes[0], boxes[1] | {"ignore": True}], []]})
    source = table(tmp_path, frame.to_json(orient="records"), name, boxes="box", box_format="xywh")
    if name.endswith(".csv"):
        frame.assign(box=frame["box"].map(json.dumps if name == "json.csv" else str)).to_csv(tmp_path / name)
    elif name.endswith(".parquet"):
        frame.to_parquet(tmp_path / name)
    assert boxes_of(dm := whole(source)) == {"a.png": [("object", 1, 2, 5, 6), ("object", 8, 1, 12, 7)], "b.png": []}
    assert by_key(dm)["a.png"]["iscrowd"].tolist() == [0, 1]


def test_a_cell_of_run_lengths_may_be_long(tmp_path):
    save_image(tmp_path / "large.png", noise(0, 300, 300))
    source = table(tmp_path, "file,r\nlarge.png," + " ".join(f"{start} 1" for start in range(1, 90_000, 2)), rle="r")
    assert by_key(whole(source))["large.png"]["mask"].sum() == 45_000


def test_columns_that_change_what_a_box_means_are_honoured(tmp_path):
    text = "file,width,height,xmin,ymin,xmax,ymax,difficult\na.png,{},1,2,5,6,0\na.png,{},8,1,12,7,True\n"
    for sizes in (["16,8"] * 2, ["4,4", "4,6"]):
        assert by_key(whole(table(tmp_path, text.format(*sizes), boxes=CORNERS)))["a.png"]["iscrowd"].tolist() == [0, 1]
    resized = table(tmp_path, text.format("32,16", "32,16"), boxes=CORNERS)
    with pytest.raises(errors.UnreadableError, match="its image is 16x8, but its annotations are for 32x16"):
        by_key(whole(resized))
    assert len(by_key(whole(resized | {"image_size": False}))["a.png"]["boxes"]) == 2


@pytest.mark.parametrize("prefix", ["", "objects."])
def test_a_row_of_several_boxes_may_list_the_flag_of_each(tmp_path, prefix):
    row = {"bbox": [[1, 2, 4, 4], [8, 1, 4, 6]], "iscrowd": [0, 1], "bbox_mode": [1, 1]}
    frame = pandas.DataFrame([{"file": "a.png"} | {prefix + name: value for name, value in row.items()}])
    for name, text in {"t.csv": frame.to_csv(), "t.json": frame.to_json(orient="records")}.items():
        source = table(tmp_path, text, name, boxes=f"{prefix}bbox", box_format="xywh")
        assert by_key(whole(source))["a.png"]["iscrowd"].tolist() == [0, 1]


def test_runs_to_ignore_get_the_ignore_index(tmp_path):
    text = "file,runs,ignore,iscrowd\na.png,1 2,0,1\na.png,3 1,1,0\n"
    mask = by_key(whole(table(tmp_path, text, rle="runs", ignore_index=255)))["a.png"]["mask"]
    assert pixels(mask) == {(0, 0): 1, (1, 0): 1, (2, 0): 255}


def test_a_box_to_ignore_is_no_training_target(tmp_path):
    text = "file,xmin,ymin,xmax,ymax,difficult,ignore\na.png,1,2,5,6,1,0\na.png,8,1,12,7,0,1\n"
    dm = whole(table(tmp_path, text, boxes=CORNERS))
    assert [dm.dataset("train", stage)[0]["iscrowd"].tolist() for stage in ("train", "eval")] == [[1], [1, 1]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("file,b\na.png,1 2 3 4", {"boxes": "b"}, "needs data.source.box_format"),
        ("file,x,y,w,h\na.png,1,2,3,4", {"boxes": list("xywh")}, "needs data.source.box_format"),
        ("file\na.png", {"boxes": ["x", "y", "dx", "dy"]}, "needs data.source.box_format"),
        ("file,b\na.png,9 9 30 30\nb.png,20 1 40 5", {"boxes": "b", "box_format": "xyxy"}, "2 of 2 boxes lie outside"),
        ("file\na.png", {"boxes": ["XMin", "XMax", "YMin", "YMax"]}, "not in the order"),
        ("file,x0,y0,x1,y1\na.png,1,,3,4", {"boxes": ["x0", "y0", "x1", "y1"]}, "row 2: .* all of the box's cells"),
        ("file,x0,y0,x1,y1\na.png,.1,.2,.3,.4", {"boxes": ["x0", "y0", "x1", "y1"]}, "unit=fractions"),
        ("file,x0,y0,x1,y1,angle\na.png,1,2,3,4,30", {"boxes": ["x0", "y0", "x1", "y1"]}, "may be rotated"),
        ("file,x0,y0,x1,y1,Rotation_Deg\na.png,1,2,3,4,30", {"boxes": ["x0", "y0", "x1", "y1"]}, "may be rotated"),
        ("file,runs,ignore\na.png,1 2,1", {"rle": "runs"}, "Set data.source.ignore_index"),
        ("file;b;angle\na.png;[1 1 2 2] [3 3 2 2];[0, 9]", {"boxes": "b", "box_format": "xywh"}, "may be rotated"),
        ("file;b;ignore\na.png;1 1 2 2;[0, 1]", {"boxes": "b", "box_format": "xywh"}, "for the row's 1 object"),
        ("file,b,bbox_mode\na.png,1 2 3 4,0.0", {"boxes": "b", "box_format": "xywh"}, "row 2: .*box_format=xyxy"),
        ("file,b,BBox_Format\na.png,0 0 1 1,XYWH_REL", {"boxes": "b", "box_format": "xywh"}, "unit=fractions"),
        ("file,b\na.png,1 2 3", {"boxes": "b", "box_format": "xywh"}, "row 2: b is '1 2 3'. Give 4 numbers"),
        ("file,b\na.png," + "[1 2 3 4 1]" * 4, {"boxes": "b", "box_format": "xyxy"}, "Give 4 numbers"),
        ("file;b\na.png;{'x': 1, 'y': 1, 'w': 2, 'h': 2}", {"boxes": "b", "box_format": "xyxy"}, "the keys xmin"),
        ("file;b\na.png;{'x':1,'y':1,'w':2,'h':2,'angle':9}", {"boxes": "b", "box_format": "xywh"}, "may be rotated"),
        ("file;b\na.png;{'x': 1, 'original_width': 16}", {"boxes": "b", "box_format": "xywh"}, "Label Studio"),
        ("file;b\na.png;{x: 1", {"boxes": "b", "box_format": "xywh"}, "a dict for each box"),
        ("a.png,1,2,5,6", {"boxes": CORNERS}, "if it has no header, set data.source.columns"),
        ("file,r,c\na.png,1 2,", {"rle": "r", "label": "c"}, "row 2: c is empty"),
        ("file,r\na.png,1 2 3", {"rle": "r"}, "row 2: r is '1 2 3'. Give pairs"),
        ("file,r\na.png,1 2", {"rle": "r", "mask_values": {1: 2}}, "set classes instead"),
        ("file,r\na.png,", {"rle": "r"}, "has no object"),
        ("file,r\na.png,0 2", {"rle": "r"}, "rle_start=0"),
        ("file,r\na.png,9 5 4 9", {"rle": "r"}, "rle_start=previous"),
        ("file,r\na.png,120 10", {"rle": "r"}, "pixel 129, but its image is 16x8"),
        ("file,r,c\na.png,1 4,x\na.png,3 4,y", {"rle": "r", "label": "c"}, "overlap=planes"),
        ("file,r,g\na.png,1 2,x\na.png,5 2,y", {"rle": "r", "group": "g"}, "rows 2 and 3: .* differ in group"),
        ("file,r\na.png,1 2", {"mask": "r"}, "set data.source.rle='r'"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_by_its_cause(tmp_path, text, options, message):
    with pytest.raises(errors.LazyDataError, match=message):
        by_key(whole(table(tmp_path, text, **options)))


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("10 2 26 1", "128 1", {}),
        ('"[26, 1, 10, 2]"', "128 1", {}),
        ("9 2 25 1", "127 1", {"rle_start": 0}),
        ("9 2 14 1", "127 1", {"rle_start": "previous"}),
        ("18 1 20 1 34 1", "128 1", {"rle_order": "rows"}),
    ],
)
def test_run_lengths_give_one_mask_with_classes_from_one(tmp_path, first, second, options):
    text = f"file,id,rle\na.png,2.0,{first}\nb.png,,\nc.png,,-1\na.png,10.0,{second}\n"
    dm = whole(table(tmp_path, text, rle="rle", label="id", **options))
    assert dm.classes == ["background", "2", "10"]
    masks = {key: pixels(one["mask"]) for key, one in by_key(dm).items()}
    assert masks == {"a.png": {(1, 1): 1, (2, 1): 1, (1, 3): 1, (7, 15): 2}, "b.png": {}, "c.png": {}}


@pytest.mark.parametrize("code", [RunCode(), RunCode("rows", 0), RunCode("columns", "previous")])
def test_any_plane_comes_back_from_its_runs(code):
    for seed in range(20):
        plane = np.random.default_rng(seed).random((5, 7)) < seed / 19
        assert np.array_equal(code.decode(code.encode(plane).encode(), 7, 5), plane)


OVERLAPPING = "file,c,r\na.png,x,1 3\na.png,y,3 2\nb.png,y,9 1\n"


def test_classes_that_overlap_get_a_plane_each_which_moves_with_the_image(tmp_path):
    source = table(tmp_path, OVERLAPPING, rle="r", label="c", overlap="planes")
    pipeline = Pipeline(fixed=[A.Resize(16, 32)], train=[A.HorizontalFlip(p=1)], eval=[A.HorizontalFlip(p=1)])
    dm = whole(source, pipeline=pipeline, storage="memmap", as_dict=False)
    _, planes = next(iter(dm.dataloader("train", "eval")))
    expected = np.zeros((2, 16, 32), np.float32)
    expected[0, :6, -2:] = expected[1, 4:8, -2:] = 1
    assert dm.classes == ["x", "y"]
    np.testing.assert_array_equal(planes[0], expected, strict=True)
    last = by_key(whole(source | {"overlap": "last"}))["a.png"]["mask"]
    assert last[:5, 0].tolist() == [1, 1, 2, 2, 0]


def test_planes_give_class_weights_patches_and_a_preview(tmp_path):
    source = table(tmp_path, OVERLAPPING.replace("9 1", "9 7"), rle="r", label="c", overlap="planes")
    assert whole(source).class_weights.tolist() == pytest.approx([12 / 2 / 3, 12 / 2 / 9])
    patches = whole(source, patches={"size": 2, "foreground": 1}).dataset("train")
    assert all(patches[number]["target"].any() for number in range(len(patches)))
    assert whole(source).preview().width


def test_groups_splits_and_mappings_of_classes_work_as_for_any_table(tmp_path):
    text = "file,c,r,split,site\na.png,x,1 1,train,7\na.png,y,2 1,train,7\nb.png,y,1 1,val,8\nc.png,,,test,9\n"
    source = table(tmp_path, text, rle="r", label="c", group="site", extra=["site"], classes={"x": None, "y": "z"})
    dm = unchanged(source)
    assert dm.classes == ["background", "z"]
    assert [list(dm.keys(split)) for split in ("train", "val")] == [["a.png"], ["b.png"]]
    assert (pixels((one := by_key(dm)["a.png"])["mask"]), one["site"]) == ({(1, 0): 1}, 7)
    assert "mask" not in by_key(dm, "test")["c.png"]


def test_a_table_for_val_that_lacks_a_class_paints_the_ids_of_train(tmp_path):
    train = table(tmp_path, "file,c,r\na.png,x,1 1\nb.png,y,1 1\n", rle="r", label="c")
    val = table(tmp_path, "file,c,r\nc.png,y,1 1\n", "val.csv", rle="r", label="c")
    assert pixels(by_key(unchanged({"train": train, "val": val}), "val")["c.png"]["mask"]) == {(0, 0): 2}


@pytest.mark.parametrize("options", [{"rle": "cell"}, {"boxes": "cell", "box_format": "xyxy"}])
def test_editing_a_row_redoes_one_image(tmp_path, options, caplog, settled):
    source = table(tmp_path / "data", text := "file,cell\na.png,1 2 5 6\nb.png,1 2 5 6\nc.png,1 2 5 6\n", **options)
    whole(source, storage="memmap")
    write(tmp_path / "data/train.csv", text.replace("b.png,1 2 5 6", "b.png,1 2 5 7"))
    whole(source, storage="memmap")
    assert "reusing 2 samples; 1 changed" in caplog.text


def test_run_lengths_on_a_photo_with_an_orientation_need_drawn_on(tmp_path):
    source = table(tmp_path, "file,r\ne.png,1 1\n", rle="r")
    save_turned(tmp_path / "e.png", noise(0, 8, 16), 6)
    with pytest.raises(errors.UnreadableError, match="drawn_on=upright"):
        by_key(whole(source))
    assert pixels(by_key(whole(source | {"drawn_on": "upright"}))["e.png"]["mask"]) == {(0, 0): 1}
    assert pixels(by_key(whole(source | {"drawn_on": "stored"}))["e.png"]["mask"]) == {(0, 15): 1}


def predicted(folder, source, **options):
    pipeline = Pipeline(fixed=[A.Resize(16, 32)], eval=[A.HorizontalFlip(p=1)])
    loader = whole(source, pipeline=pipeline, as_dict=False).dataloader("train", "eval")
    quiet_trainer(callbacks=[PredictionWriter(folder, **options)]).predict(Oracle(), loader)
    return folder


@pytest.mark.parametrize(
    ("second", "options"), [("9 2", {}), ("9 2", {"rle_order": "rows", "rle_start": 0}), ("3 2", {"overlap": "planes"})]
)
def test_run_lengths_come_back_equal_from_the_writer(tmp_path, second, options):
    rows = [["a.png", "x", "1 3 40 20"], ["a.png", "y", second], ["b.png", "x", ""], ["b.png", "y", "120 8"]]
    source = table(
        tmp_path, "file,c,r\n" + "".join(",".join(row) + "\n" for row in rows), rle="r", label="c", **options
    )
    with (predicted(tmp_path / "out", source, masks="rle") / "rle.csv").open() as file:
        assert list(csv.reader(file)) == [["key", "class", "rle"], *rows]


def test_boxes_come_back_equal_from_the_writer(tmp_path):
    text = "file,c,box\na.png,nut,1 2 4 4\na.png,bolt,8 1 4 6\n"
    source = table(tmp_path, text, boxes="box", box_format="xywh", label="c")
    results = json.loads((predicted(tmp_path / "out", source) / "results.json").read_text())
    assert [(one["category_name"], one["bbox"]) for one in results] == [("nut", [1, 2, 4, 4]), ("bolt", [8, 1, 4, 6])]


@pytest.mark.parametrize("gap", ["\t", " ", ",", ";", "   "])
def test_a_list_with_over_two_columns_takes_their_names(tmp_path, gap):
    lines = "# made up\n" + "".join(
        gap.join(row) + "\n" for row in [("a.png", "n1", "0", "9"), ("b.png", "n2", "1", "8")]
    )
    source = table(tmp_path, lines, "list.txt") | {"image": None}
    with pytest.raises(errors.SourceError, match=r"over two columns.*data\.source\.columns="):
        whole(source)
    dm = whole(source | {"columns": ["path", "label", "x", "y"], "extra": ["y"]})
    assert [(dm.classes[one["label"]], one["y"]) for one in by_key(dm).values()] == [("n1", 9), ("n2", 8)]
    with pytest.raises(errors.SourceError, match=r"has \d cells, where data\.source\.columns has 3"):
        whole(source | {"columns": ["path", "label", "x"]})


def test_a_list_of_several_numbers_is_refused_with_each_way_to_read_it(tmp_path):
    source = table(tmp_path, "a.png 3 7\nb.png 2\n", "list.txt") | {"image": None}
    with pytest.raises(errors.SourceError, match=r"\[path, label\].*label_separator"):
        whole(source)
    assert whole(source | {"label_separator": " "}).classes == ["2", "3", "7"]
    assert whole(source | {"columns": ["path", "label"]}).classes == ["2", "3 7"]


def test_each_row_of_a_list_may_end_with_its_delimiter(tmp_path):
    source = table(tmp_path, "a.png\tx\t1\t\nb.png\ty\t2\t\n", "list.txt", columns=["file", "label", "size"])
    assert whole(source).classes == ["x", "y"]


@pytest.mark.parametrize("columns", [[], ["path", "label"]])
def test_a_list_may_have_empty_cells_from_a_spreadsheet_but_no_title(tmp_path, columns):
    source = table(tmp_path, lines := "a.png,x,\n,,\nb.png,y,\n", "list.txt", columns=columns) | {"image": None}
    assert (list((dm := whole(source)).keys()), dm.classes) == (["a.png", "b.png"], ["x", "y"])
    write(tmp_path / "list.txt", f"My photos\nMay 2024\n{lines}")
    with pytest.raises(errors.SourceError, match="row 1 names no image"):
        whole(source)


def test_a_label_in_a_list_may_end_with_a_mark_that_is_not_its_delimiter(tmp_path):
    assert whole(table(tmp_path, "a.png,x;\nb.png,y\n", "list.txt") | {"image": None}).classes == ["x;", "y"]


def test_a_list_of_names_without_extensions_is_refused_by_its_columns(tmp_path):
    source = table(tmp_path, "a 1 1 1\nb 2 2 1\n", "list.txt", image="{path}.png")
    with pytest.raises(errors.MissingFileError, match=r"data\.source\.columns="):
        whole(source)
    assert list(whole(source | {"columns": ["path", "label", "species", "breed"]}).labels()) == [0, 1]


@pytest.mark.parametrize("lines", ["my a.png golden retriever\nmy b.png shiba inu\n", "my a 1\nmy b 2\n"])
def test_paths_and_labels_with_spaces_need_nothing(tmp_path, lines):
    for number, name in enumerate(["my a.png", "my b.png"]):
        save_image(tmp_path / name, noise(number))
    index = Table(write(tmp_path / "list.txt", lines)).scan()
    assert (list(index.keys), len(index.classes)) == (["my a.png", "my b.png"], 2)

"""What a table's columns come to."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.annotated import by_key, logged, unchanged, whole, write, write_table
from support.common import module, noise, ready, save_image
from support.training import our_warnings

from lightning_lazydata import errors
from lightning_lazydata.errors import SourceError
from lightning_lazydata.sources import Table
from lightning_lazydata.sources.table import file as table_file
from lightning_lazydata.sources.table.delimited import DelimitedTable


@pytest.fixture
def table(tmp_path):
    """Makes the config of a table beside the images a.png to f.png."""
    for number, name in enumerate("abcdef"):
        save_image(tmp_path / "images" / f"{name}.png", noise(number))

    def make(content, name="t.csv", **options):
        return {"name": "table", "root": str(write(tmp_path / name, content)), **options}

    return make


@pytest.fixture
def labelled(table):
    def make(cells, delimiter=",", **options):
        rows = [f"id{delimiter}y", *(f"{name}{delimiter}{cell}" for name, cell in zip("abcdef", cells, strict=False))]
        return table("\n".join(rows), image="images/{id}.png", label="y", key="id", **options)

    return make


CLEAN = "id,species,note\na,NA,x\nb,no,y\nc,010,z\nd,Grüne Ente,w\n"
SAVED = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n,,\n  \nb") + "\n\n",
    "title": "Birds, by species\nid: see the photos\n\n" + CLEAN,
    "padded title": "species;;\n;;\n" + CLEAN.replace(",", ";"),
    "letter case": CLEAN.replace("id,species", "ID,Species"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("NA", '"NA"').replace(",no", ', "no"').replace("x", '"x,\n""x"""'),
    "no last newline": CLEAN.rstrip(),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "macOS accents": CLEAN.replace("ü", "u\u0308").replace("e E", "e\xa0E"),
    "all at once": "\ufeffsep=;\r\nBirds\r\n\r\n"
    + CLEAN.replace(",", ";").replace("id", "Id").replace("\n", "\r\n\r\n"),
}
COLUMNS = {"image": "images/{id}.png", "label": "species"}


def assert_birds(dm):
    assert list(dm.keys("train")) == [f"images/{name}.png" for name in "abcd"]
    assert dm.classes == ["010", "Grüne Ente", "NA", "no"]
    assert list(dm.labels("train")) == [2, 3, 0, 1]


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_however_it_was_saved(table, form):
    assert_birds(whole(table(SAVED[form], **COLUMNS)))


def test_jsonl_and_parquet_give_what_csv_gives(table, tmp_path):
    ids, species = list("abcd"), ["NA", "no", "010", "Grüne Ente"]
    lines = [json.dumps({"id": i, "Species" if i == "b" else "species": s}) for i, s in zip(ids, species, strict=True)]
    assert_birds(whole(table("\ufeff" + "\r\n\r\n".join(lines), "t.jsonl", **COLUMNS)))
    source = table("", "t.parquet", **COLUMNS)
    pq.write_table(pa.table({"ID": ids, "species": pa.array(species).dictionary_encode()}), source["root"])
    assert_birds(whole(source))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("above", [0, 9000])
def test_another_encoding_is_an_option_and_the_error_says_so(table, encoding, above):
    content = CLEAN.replace("\na", "\n" + ",,\n" * above + "a").encode(encoding)
    with pytest.raises(errors.SourceError, match=r"t\.csv is not utf-8 text.*data\.source\.encoding"):
        whole(table(content, **COLUMNS))
    assert_birds(whole(table(content, **COLUMNS, encoding=encoding)))


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("image", ["images/{id}.png", "file"])
def test_a_missing_column_lists_those_that_exist(table, delimiter, image):
    with pytest.raises(errors.SourceError, match=r"has no column '(file|specie)'.*are: id, species, note\."):
        whole(table("Birds\n" + CLEAN.replace(",", delimiter), image=image, label="specie"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"image": None}, "image is not set.*id, species, note"),
        (CLEAN, {"image": None, "label": None}, "image is not set.*id, species, note"),
        (CLEAN + "\ne,cat,big,x\n", {}, "row 7: 'e,cat,big,x' has 4 cells"),
        (CLEAN + 'e,cat,"open\nf,dog,x\n', {}, "row 6: a quote is never closed"),
        (CLEAN + 'e,cat,"open', {}, "row 6: a quote is never closed"),
        (CLEAN + 'e,cat,"5 inch\nf,dog,x\ng,dog,7" nail\n', {}, "row 6: a quote is never closed"),
        (CLEAN + ",cat,x\n", {}, "row 6: id is empty"),
        (CLEAN + "a,cat,x\n", {}, "rows 2 and 6: both are 'images/a.png'"),
        (CLEAN, {"split": "note"}, "row 2: note is 'x'. Give train"),
        (CLEAN, {"classes": ["NA", "no", "010"]}, "'Grüne Ente', which data.source.classes lacks"),
        (CLEAN.replace("note", "species"), {}, "2 columns named 'species'"),
        (CLEAN, {"extra": ["index"]}, "kept for another field"),
        (CLEAN, {"encoding": "nordic"}, "encoding cannot be 'nordic'"),
        (CLEAN, {"image": {"id": None}}, "in YAML, put it in quotes"),
        (CLEAN, {"name": "t.xlsx"}, "Save it as CSV"),
        (CLEAN, {"name": "t.parquet"}, "cannot be read as a table"),
        ('{"id": "a", "species": 1}\n{"id"\n', {"name": "t.jsonl"}, "row 2 is not JSON"),
        ('{"id": "a", "species": [1, "x"]}', {"name": "t.jsonl", "label_type": "regression"}, "row 1: species is"),
        ("id,species", {}, "no rows below its header"),
        ("\n", {}, "is empty"),
    ],
)
def test_a_bad_table_gets_its_row_and_cause(table, content, options, message):
    with pytest.raises(errors.LazyDataError, match=message):
        whole(table(content, **(COLUMNS | options)))


def test_a_missing_file_or_mask_gives_its_row_and_can_be_skipped(table, tmp_path):
    source = table("Birds\n\nid,y\na,p\n\ngone,q\nc,q\n", image="images/{id}.png", label="y")
    with pytest.raises(errors.UnreadableError, match=r"t\.csv, row 6: images/gone\.png does not exist"):
        whole(source, storage="memmap")
    assert list(whole(source, on_error="skip").keys("train")) == ["images/a.png", "images/c.png"]
    save_image(tmp_path / "masks/a.png", np.ones((40, 48), np.uint8))
    with pytest.raises(errors.UnreadableError, match=r"row 3: masks/b\.png does not exist"):
        whole(table("id\na\nb\n", image="images/{id}", mask="masks/{id}.png"), storage="memmap")


def test_rows_keep_their_numbers_across_chunks(table, monkeypatch):
    monkeypatch.setattr(table_file, "CHUNK_ROWS", 64)
    rows = "".join(f"a,{number}\n" + " \n" * (number % 7 == 0) + "\n" * (number % 5 == 0) for number in range(300))
    lines = ["title", "id,y", *rows.split("\n")]
    chunks = list(DelimitedTable(Path(table("\n".join(lines))["root"]), ["y"], "utf-8").chunks(["y"]))
    found = [(row, cell) for chunk in chunks for row, cell in zip(chunk.rows, chunk.cells["y"], strict=True)]
    assert len(chunks) > 3
    assert found == [(number, line[2:]) for number, line in enumerate(lines, 1) if line.startswith("a,")]


def test_paths_may_be_bare_ids_padded_ids_absolute_or_from_windows(table, tmp_path):
    save_image(tmp_path / "images/007.JPG", noise(9))
    cells = ["images\\a.png", ".\\images\\b", "./images/c.png", str(tmp_path / "images/d.png")]
    samples = by_key(whole(table("\n".join(["file.name", *cells]), image="file.name")))
    assert list(samples) == [f"images/{name}.png" for name in "abcd"]
    for number, sample in enumerate(samples.values()):
        assert np.array_equal(sample["image"].permute(1, 2, 0), noise(number))
    assert list(whole(table("dir,n\nimages,7\n", image="{dir}/{n:03d}")).keys("train")) == ["images/007.JPG"]


def test_braces_in_a_cell_stay_text(table, tmp_path):
    save_image(tmp_path / "images/{y}.png", noise(1))
    assert list(whole(table("id,y\n{y},a\n", image="images/{id}.png")).keys("train")) == ["images/{y}.png"]


def test_ids_without_their_folder_get_the_template_to_use(table):
    with pytest.raises(errors.MissingFileError, match=r"row 2.*There is images/a\.png.*'images/\{id\}'"):
        whole(table(CLEAN, image="id"))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("train.txt", "images/a.png big cat\r\n\r\nimages\\my b.png\tdog\n", {}),
        ("train.txt", "a.png big cat\nmy b.png dog\n", {"image": "images/{path}"}),
        ("train.csv", "images/a.png,big cat\nimages/my b.png,dog\n", {}),
    ],
)
def test_a_list_without_a_header_is_paths_and_labels(table, tmp_path, name, content, options):
    save_image(tmp_path / "images/my b.png", noise(9))
    dm = whole(table(content, name, **options))
    assert list(dm.keys("train")) == ["images/a.png", "images/my b.png"]
    assert [dm.classes[label] for label in dm.labels("train")] == ["big cat", "dog"]


def test_a_list_of_bare_paths_is_unlabelled(table):
    assert ready(table("images/a.png\nimages/b.png\n", "all.txt")).fields.keys() == {"image"}


def test_whole_numbers_are_classes_in_numeric_order_and_gaps_are_pointed_out(labelled):
    dm = whole(labelled([2, 0, 1, 0]))
    assert (dm.classes, list(dm.labels("train"))) == (["0", "1", "2"], [2, 0, 1, 0])
    with logged("2, 10, 33 are the classes 0 to 2"):
        dm = whole(labelled([10, 2, 33]))
    assert (dm.classes, list(dm.labels("train"))) == (["2", "10", "33"], [1, 0, 2])


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["0.5", "12", "-2.5e1", "NA"], {}),
        (["0,5", "12", "-25", ""], {"delimiter": ";"}),
        ([".5", "12", "-25", "NaN"], {"label_type": "regression"}),
    ],
)
def test_decimals_are_regression_labels(labelled, cells, options):
    dm = whole(labelled(cells, **options))
    assert dm.classes == []
    assert list(dm.labels("train")) == [0.5, 12, -25]
    assert list(dm.keys("predict")) == ["d"]
    assert dm.fields["label"].dtype == torch.float32


def test_label_type_settles_what_the_cells_cannot(labelled):
    with pytest.raises(errors.SourceError, match=r"y is '0\.0'.*label_type"):
        whole(labelled(["1.0", "0.0"]))
    with pytest.raises(errors.SourceError, match=r"row 4: y is '3 kg'"):
        whole(labelled(["1.5", "2.5", "3 kg"]))
    with pytest.raises(errors.SourceError, match="label_separator"):
        whole(labelled(['"1,3"', "2"]))
    assert whole(labelled(["1.10", "1.1"], label_type="class")).classes == ["1.1", "1.10"]
    assert list(whole(labelled([31, 7], label_type="regression")).labels("train")) == [31.0, 7.0]


def test_several_classes_come_from_a_separator_a_list_or_columns(table, labelled):
    tags = [["haze", "road"], ["cloud"], []]
    records = "\n".join(json.dumps({"id": name, "y": y}) for name, y in zip("abc", tags, strict=True))
    columns = "id,cloud,haze,road\na,0,1,TRUE\nb,1.0,0,FALSE\nc,0,0,FALSE\n"
    for source in (
        labelled(["road haze", "cloud", ""], label_separator=" "),
        table(records, "t.jsonl", image="images/{id}", label="y"),
        table(columns, "flags.csv", image="images/{id}", label=["cloud", "haze", "road"]),
    ):
        dm = whole(source, as_dict=False, shuffle=False)
        assert dm.classes == ["cloud", "haze", "road"]
        expected = torch.tensor([[0.0, 1, 1], [1, 0, 0], [0, 0, 0]])
        torch.testing.assert_close(next(iter(dm.train_dataloader()))[1], expected)


def test_several_quantities_come_from_columns_or_a_list(table):
    for source in (
        table("id,x,y\na,0.5,3\n", image="images/{id}", label=["x", "y"]),
        table('{"id": "a", "at": [0.5, 3]}', "t.jsonl", image="images/{id}", label="at"),
    ):
        dm = whole(source)
        assert (dm.classes, list(dm.labels("train"))) == ([], [[0.5, 3.0]])


def test_extra_columns_ride_along(table):
    content = "id,Age,weight,zip,note\na,31,0.5,01234,NA\nb,7,NA,99999,hello\n"
    dm = whole(table(content, image="images/{id}", extra=["age", "weight", "zip", "note"]), shuffle=False)
    batch = next(iter(dm.train_dataloader()))
    torch.testing.assert_close(batch["age"], torch.tensor([31, 7]))
    torch.testing.assert_close(batch["weight"], torch.tensor([0.5, torch.nan]), equal_nan=True)
    assert (batch["zip"], batch["note"]) == (["01234", "99999"], ["NA", "hello"])


@pytest.mark.parametrize("cell", ["1,401.5", "1,401", "1.401,5", "1\xa0401", "３．２５", "#DIV/0!", "unknown", "?"])
def test_an_extra_column_of_formatted_numbers_does_not_silently_become_text(table, cell):
    source = table(f'id,weight\na,950\nb,"{cell}"\n', image="images/{id}", extra=["weight"])
    with pytest.raises(SourceError, match=r"weight has .* would arrive as text.*accept=\[formatted_numbers\]"):
        whole(source)
    dm = whole(source, shuffle=False, accept=["formatted_numbers"])
    assert next(iter(dm.train_dataloader()))["weight"] == ["950", cell]


def test_one_word_is_found_in_any_row_of_a_long_extra_column(table):
    rows = "".join(f"hi,{'lost' if row == 5001 else row}\n" for row in range(10_002))
    source = table(f"text,weight\n{rows}", text="text", extra=["weight"])
    for _ in ("scanned", "from the cache"):
        with pytest.raises(SourceError, match="weight has 'lost'"):
            whole(source)


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (["16777217", ""], torch.float64),
        (["1700000000.25", "1700000001"], torch.float64),
        (["0.1", "54321.12345"], torch.float32),
        (["31", ""], torch.float32),
        (["0.5", "-inf"], torch.float32),
    ],
)
def test_an_extra_column_is_float64_only_for_numbers_as_large_as_ids_and_times(table, cells, dtype):
    content = "id,at\na,{}\nb,{}\n".format(*cells)
    expected = torch.tensor([float(cell or "nan") for cell in cells], dtype=dtype)
    for options in ({"image": "images/{id}"}, {"features": ["id"]}):
        batch = next(iter(whole(table(content, extra=["at"], **options), shuffle=False).train_dataloader()))
        torch.testing.assert_close(batch["at"], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cells", [["1", "X", "Y"], ["ok", "ok", "1"], ["007", "8", "lost"], [str(2**53 + 1), "", "1"]])
def test_an_extra_column_of_categories_or_long_ids_with_blanks_stays_text(table, cells):
    source = table("id,code\na,{}\nb,{}\nc,{}\n".format(*cells), image="images/{id}", extra=["code"])
    assert next(iter(whole(source, shuffle=False).train_dataloader()))["code"] == cells


@pytest.mark.parametrize("cells", [["192.168.100.1", "10.200.100.20"], ["1.2", "1.2.3"], ["1,401", "B7"], ["007", "8"]])
def test_an_extra_column_of_codes_stays_text(table, cells):
    source = table('id,code\na,"{}"\nb,"{}"\n'.format(*cells), image="images/{id}", extra=["code"])
    assert next(iter(whole(source, shuffle=False).train_dataloader()))["code"] == cells


def test_points_between_thousands_are_refused_in_a_file_with_decimal_commas(table):
    def prices(weight, *cells):
        content = "id;weight;price\na;{};{}\nb;4;{}\n".format(weight, *cells)
        return whole(table(content, image="images/{id}", label="price", label_type="regression")).labels("train")

    with pytest.raises(SourceError, match=r"price has '1\.313'.*also has '3,25'"):
        prices("3,25", "950", "1.313")
    assert list(prices("3.25", "950", "1.313")) == pytest.approx([950, 1.313])
    assert list(prices("3,25", "0.5", "1.313")) == pytest.approx([0.5, 1.313])


def test_a_header_is_no_sample_when_columns_gives_other_names(table):
    options = {"columns": ["text", "label"], "text": "text", "label": "label"}
    with pytest.raises(SourceError, match="row 1 has words above numbers"):
        whole(table("review,stars\ngood,5\nbad,1\n", **options))
    for first in ("text,label", "fine,5", "new,NA"):
        assert whole(table(f"{first}\ngood,5\nbad,1\n", **options)).classes == ["1", "5"]


def test_columns_give_splits_and_groups_and_rows_without_a_label_are_for_predict(table):
    content = "id,y,part\na,p,Train\nb,q,train\nc,,train\nd,p,valid\ne,,test\n"
    dm = unchanged(table(content, image="images/{id}", label="y", key="id", split="part"))
    found = {split: "".join(dm.keys(split)) for split in ("train", "val", "test", "predict")}
    assert found == {"train": "ab", "val": "d", "test": "e", "predict": "ce"}
    content = "id,patient\na,1\nb,2\nc,3\nd,1\ne,2\nf,3\n"
    dm = unchanged(table(content, image="images/{id}", key="id", group="patient"))
    assert {"".join(dm.keys(split)) for split in ("train", "val", "test")} == {"ad", "be", "cf"}


def test_a_mask_column_makes_segmentation(table, tmp_path):
    mask = np.zeros((40, 48), np.uint8)
    mask[5:9] = 255
    save_image(tmp_path / "m/a.png", mask)
    source = table("images/a.png m/a.png\n", "pairs.txt", mask="label", mask_values={255: 1})
    assert np.array_equal(by_key(whole(source))["images/a.png"]["mask"], mask // 255)
    assert ready(source, pipeline="auto").fields["mask"].shape == (256, 256)


def test_a_changed_label_redoes_no_pixels(tmp_path, caplog):
    source = write_table(tmp_path / "data", 6)
    whole(source, storage="memmap")
    path = tmp_path / "data/train.csv"
    path.write_text(path.read_text().replace("000,cat", "000,fox"))
    caplog.clear()
    assert whole(source, storage="memmap").labels("train")[0] == 2
    assert "reusing 6 samples" in caplog.messages


def test_a_missing_table_library_gives_the_install_command(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert len(whole(table(CLEAN, **COLUMNS)).keys()) == 4
    with pytest.raises(errors.MissingExtraError, match="pip install pyarrow"):
        whole(table(CLEAN, name="t.parquet", **COLUMNS))


def test_a_column_of_flags_for_validation_is_not_split_at_random(tmp_path):
    root = write(tmp_path / "t.csv", "text,is_valid\n" + "".join(f"t{n},{n > 15}\n" for n in range(20)))
    with pytest.raises(SourceError, match="splits of its own in the column 'is_valid'"):
        module({"name": "table", "root": root, "text": "text"}).keys()


def test_a_rule_of_dashes_is_no_row_and_quoted_text_stays_as_it_is(tmp_path):
    (root := tmp_path / "t.csv").write_bytes(b'y,text\r\n---,-\r\na, "one,\r\ntwo"\r\n')
    assert list(Table(root, text="text", label="y").scan().columns["_text"]) == ["one,\r\ntwo"]


def test_a_quote_after_a_tab_and_a_space_swallows_no_rows(tmp_path):
    root = write(tmp_path / "t.tsv", 'y\ttext\na\t "one\nb\ttwo\na\t " three\n')
    assert list(Table(root, text="text", label="y").scan().columns["_text"]) == ['"one', "two", '" three']


def test_real_photos_listed_in_a_table_are_those_of_their_rows(real_data, tmp_path):
    files = sorted((real_data / "flowers").glob("*/*.jpg"))[::60]
    rows = "".join(f"{file.stem};{file.parent.name}\r\n" for file in files)
    root = write(tmp_path / "flowers.csv", "Photo;Kind\r\n" + rows)
    dm = whole({"name": "table", "root": root, "image": f"{real_data}/flowers/{{kind}}/{{photo}}", "label": "kind"})
    for file, sample in zip(files, by_key(dm).values(), strict=True):
        assert dm.classes[sample["label"]] == file.parent.name
        assert np.array_equal(sample["image"].permute(1, 2, 0), Image.open(file).convert("RGB"))


@pytest.mark.parametrize("blank", ["NA", "nan", "#N/A"])
def test_a_word_for_no_value_among_whole_numbers_is_no_class(labelled, blank):
    cells = ["1", "0", blank, "1"]
    with logged(f"'{blank}' in y is taken as no label"):
        dm = whole(labelled(cells))
    assert (dm.classes, list(dm.labels("train")), list(dm.keys("predict"))) == (["0", "1"], [1, 0, 1], ["c"])
    with our_warnings() as messages:
        for options in ({"label_type": "class"}, {"classes": ["0", "1"]}):
            assert list(whole(labelled(cells, **options)).keys("predict")) == ["c"]
        assert list(whole(labelled(cells, classes=[blank, "0", "1"])).labels("train")) == [2, 1, 0, 2]
    assert messages == []


def test_a_missing_quantity_does_not_hide_that_the_classes_have_gaps(labelled):
    with logged("950, 3750, 3800 are the classes"):
        assert whole(labelled([3750, "NA", 3800, 950])).classes == ["950", "3750", "3800"]


def test_none_among_numbers_may_be_a_class_and_is_refused(labelled):
    with pytest.raises(SourceError, match=r"row 3: y is 'None'.*classes.*label_type"):
        whole(labelled(["1", "None", "2"]))
    assert list(whole(labelled(["1", "None", "2"], label_type="class")).keys("predict")) == ["b"]


def test_classes_that_are_all_numbers_are_in_numeric_order(labelled):
    assert whole(labelled(["10.5", "2.5", "-1"], label_type="class")).classes == ["-1", "2.5", "10.5"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_tables_that_were_joined_with_their_headers_read_as_one(table, mark):
    parts = [f"{mark}id,y\n{rows}" for rows in ("a,cat\nb,dog\n", "c,cat\n")]
    dm = whole(table("".join(parts), image="images/{id}.png", label="y", key="id"))
    assert (dm.classes, list(dm.keys("train"))) == (["cat", "dog"], ["a", "b", "c"])


@pytest.mark.parametrize("header", ['\ufeff"text","y"', "\ufefft,y", "文,類"])
def test_a_repeated_header_is_no_sample_however_it_is_written(table, header):
    first, second = header.lstrip("\ufeff").replace('"', "").split(",")
    dm = whole(table(f"{header}\nhi,cat\nho,dog\n" * 2, text=first, label=second))
    assert (dm.classes, len(dm.keys("train"))) == (["cat", "dog"], 4)


@pytest.mark.parametrize("again", ["MY TEXT,KIND", "my_text,kind", " My  Text , Kind", "\ufeffmy\xa0text,kind"])
def test_a_header_that_is_repeated_in_another_case_or_spacing_is_no_sample(table, again):
    dm = whole(table(f"My Text,Kind\nhi,cat\n{again}\nmy text,dog\n", text="My Text", label="Kind"))
    assert (dm.classes, len(dm.keys("train"))) == (["cat", "dog"], 2)


@pytest.mark.parametrize(("header", "row"), [("0,1", "0,1"), ("a,b", "a,b"), ("size,y", "si,zey")])
def test_a_repeated_header_that_could_be_data_is_refused(table, header, row):
    first, second = header.split(",")
    source = table(f"{header}\n{row}\nc,d\n", text=first, label=second)
    assert len(whole(source, accept="header_row" if header == row else None).keys("train")) == 2
    if header == row:
        with pytest.raises(SourceError, match="row 2 repeats the header"):
            whole(source)


def test_a_header_above_a_list_of_paths_is_refused(table):
    with pytest.raises(SourceError, match="row 1 names no image"):
        whole(table("file kind\nimages/a.png cat\nimages/b.png dog\n", "t.txt"), on_error="skip")


@pytest.mark.parametrize("end", ["Total,9,", ",Grand total:,\n\nFrom the survey,,", "SUM,9,"])
def test_a_row_of_totals_is_refused_in_every_run(table, end):
    source = table(f"id,size,y\na,4,cat\nb,5,dog\n{end}\n", text="size", label="y")
    assert whole(source, accept="total_row").classes == ["cat", "dog"]
    with pytest.raises(SourceError, match="row 4 looks like a row of totals"):
        whole(source)
    assert whole(table("y,x\nShell,1\nTotal,2\nTotal,3\n", features=["x"], label="y")).classes == ["Shell", "Total"]


@pytest.fixture(params=["images", "text", "lines"])
def with_labels(request, table, tmp_path):
    def make(name, cells):
        rows = "".join(f"{cell}\t{key}\n" for cell, key in zip(cells, "abcdef", strict=False))
        if request.param == "lines":
            return {"name": "lines", "root": str(write(tmp_path / f"{name}.tsv", rows))}
        content = {"text": "id"} if request.param == "text" else {"image": "images/{id}.png"}
        return table(f"y\tid\n{rows}", f"{name}.tsv", label="y", **content)

    return make


def test_a_word_that_is_a_class_of_one_joined_source_is_a_class_of_all(with_labels):
    named, numbered = with_labels("named", ["none", "1", "2", "3+"]), with_labels("numbered", ["none", "1", "2"])
    with our_warnings() as messages:
        dm = module({"train": named, "val": with_labels("val", ["none"]), "test": numbered}, accept="copies")
        assert [dm.classes[label] for label in (*dm.labels("val"), *dm.labels("test"))] == ["none", "none", "1", "2"]
    assert messages == []
    assert len(whole([numbered | {"label_type": "class"}, named]).keys("train")) == 7


@pytest.mark.parametrize("train", [["0", "1"], ["cat", "dog"], ["0.5", "2.5"]])
def test_a_column_of_nothing_but_na_has_no_labels(with_labels, train):
    source = {"train": with_labels("train", train), "predict": with_labels("predict", ["NA", "NA", "NA"])}
    dm = module(source, split={"val": 0, "test": 0})
    assert (dm.classes, len(dm.keys("predict"))) == ([] if "0.5" in train else train, 3)

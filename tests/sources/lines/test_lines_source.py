import csv
import json
import os
import re

import pytest
from support.annotated import logged
from support.configs import from_hydra
from support.texts import ALL, content, lines, rows, tsv, write

from lightning_lazydata import system
from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, UnreadableError
from lightning_lazydata.sources.lines import index, scan

FORMS = {
    "a.tsv": tsv(rows()),
    "a.jsonl": "".join(json.dumps({"id": 1, "text": text, "label": label}) + "\n" for label, text in rows()),
    "a.txt": "".join(f"{text}\n" for _, text in rows()),
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n \t\n" + text.replace("\n", "\n\r\n", 7) + "\n\n",
    "no final newline": lambda text: text[:-1],
    "joined by cat": lambda text: text.replace("\n", "\n\ufeff", 3),
}


@pytest.fixture(params=[1 << 20, 61], ids=["one block", "many blocks"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize("name", FORMS)
def test_how_a_file_was_saved_changes_no_sample_key_or_split(name, tmp_path, any_blocks):
    def read(folder, text):
        dm = lines(write(tmp_path / folder / name, text))
        return list(dm.keys("val")), list(dm.keys()), content(dm), content(dm, "val"), content(dm, "test")

    clean = read("clean", FORMS[name])
    expected = [(None if name == "a.txt" else label, text) for label, text in rows()]
    assert sorted(clean[2] + clean[3] + clean[4], key=str) == sorted(expected, key=str)
    assert clean[1] == [f"{name}:{number}" for number in range(1, 41)]
    for way, save in SAVED.items():
        assert read(way, save(FORMS[name])) == clean, way


def test_a_spreadsheet_s_header_quotes_and_spare_tabs_are_not_data(tmp_path):
    text = 'Label\tText\n"a"\t"say ""hi"", twice"\t\t\n b \t"so" he said "no"\na\tone\ttwo\n'
    assert content(lines(write(tmp_path / "a.tsv", text), split=ALL)) == [
        ("a", 'say "hi", twice'),
        ("b", '"so" he said "no"'),
        ("a", "one\ttwo"),
    ]
    assert content(lines(write(tmp_path / "a.tsv", "Report\t\n\nlabel\ttext\nx\ty\n"))) == [("x", "y")]
    for header in ("text\tlabel", "label\ttext\tnote"):
        with pytest.raises(SourceError, match=r"has the columns .*data/source=table"):
            lines(write(tmp_path / "a.tsv", f"{header}\nx\ty\n")).prepare_data()
    other = write(tmp_path / "b.tsv", "v1\tv2\nx\ty\n")
    assert content(lines(other, {"header": True}, split=ALL)) == [("x", "y")]


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.tsv", b"no tab here", "has no tab"),
        ("a.tsv", b"x" * 300 + b"\ttext", "has too long a label"),
        ("a.tsv", b"h\xe4m\tcaf\xe9", "is not utf-8 text"),
        ("a.txt", b"caf\xe9", "is not utf-8 text"),
        ("a.jsonl", b'{"text": "cut', "is not a JSON object with a string under 'text'"),
        ("a.jsonl", b'{"body": "x"}', "is not a JSON object"),
        ("a.jsonl", b'{"text": "x", "label": [1]}', "is not a JSON object"),
    ],
)
def test_a_malformed_line_is_named_by_file_and_number_or_skipped(name, bad, cause, tmp_path, any_blocks):
    good = FORMS[name].encode().splitlines()
    path = write(tmp_path / name, b"\r\n".join([*good[:30], b"", b"", bad, *good[30:]]))
    with pytest.raises(UnreadableError, match=f"{name}:31: line 33 {cause}.*\n.*on_error=skip"):
        lines(path).prepare_data()
    dm = lines(path, on_error="skip", split=ALL)
    with logged("line 33"):
        assert [text for _, text in content(dm)] == [text for _, text in rows()]
    assert list(dm.skipped) == [f"{name}:31"]
    assert dm.classes == ([] if name == "a.txt" else ["eggs", "ham", "spam"])


def test_a_file_in_another_format_is_refused_without_listing_every_line(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "MOST_MALFORMED", 10)
    with pytest.raises(SourceError, match=r"a\.txt, line 1 has no tab.*over 10 lines"):
        lines(write(tmp_path / "a.txt", FORMS["a.txt"]), {"format": "tsv"}).prepare_data()


@pytest.mark.parametrize("end", [b"", b"\nlast\n"])
def test_a_line_over_the_limit_is_named(end, tmp_path):
    longest = b"x" * scan.MOST_LINE_BYTES
    path = write(tmp_path / "a.txt", b"first\n\n" + longest + end)
    assert len(lines(path, split=ALL).dataset("train")[1]["text"]) == len(longest)
    with pytest.raises(SourceError, match=r"a\.txt, line 3 is longer than 16\.8 MB"):
        lines(write(path, b"first\n\nx" + longest + end)).prepare_data()


def test_other_encodings_are_read_if_named_and_if_lines_can_be_found_in_them(tmp_path):
    path = write(tmp_path / "a.tsv", "thé\tcafé\n".encode("cp1252"))
    assert content(lines(path, {"encoding": "cp1252"})) == [("thé", "café")]
    with pytest.raises(SourceError, match=r"UTF-16.*save it as UTF-8"):
        lines(write(path, "a\tb\n".encode("utf-16"))).prepare_data()
    with pytest.raises(ConfigError, match=r"data.source.encoding cannot be 'utf-16'"):
        lines(path, {"encoding": "utf-16"})


def test_labels_are_classes_in_order_or_numbers(tmp_path):
    path = write(tmp_path / "a.tsv", "10\ta\n9\tb\n\tc\n")
    dm = lines(path, split=ALL)
    assert (dm.classes, content(dm), content(dm, "predict")) == (["9", "10"], [("10", "a"), ("9", "b")], [(None, "c")])
    assert list(lines(path, {"classes": ["10", "9", "8"]}, split=ALL).labels()) == [0, 1, -1]
    assert content(lines(path, {"label_type": "regression"}, split=ALL)) == [(10.0, "a"), (9.0, "b")]
    assert content(lines(path, {"label": None}, split=ALL)) == [(None, "a"), (None, "b"), (None, "c")]
    with pytest.raises(SourceError, match=r"has the class '9', which data.source.classes lacks"):
        lines(path, {"classes": ["10"]}, split=ALL).prepare_data()
    assert content(lines(write(path, "0.5\ta\n2\tb\n"), split=ALL)) == [(0.5, "a"), (2.0, "b")]
    with pytest.raises(SourceError, match="nearly every line has a label of its own"):
        lines(write(path, tsv((text[:9], label) for label, text in rows(200)))).prepare_data()


def test_labels_as_pandas_and_r_write_them_make_no_stray_classes(tmp_path):
    path = write(tmp_path / "a.tsv", "0.5\ta\nNA\tb\n2\tc\nnan\td\n")
    for label_type in ("auto", "regression"):
        dm = lines(path, {"label_type": label_type}, split=ALL)
        assert (content(dm), content(dm, "predict")) == ([(0.5, "a"), (2.0, "c")], [(None, "b"), (None, "d")])
    assert lines(write(path, "EU\ta\nNA\tb\n")).classes == ["EU", "NA"]
    assert lines(write(path, "caf\u00e9\ta\ncafe\u0301\tb\n")).classes == ["caf\u00e9"]
    for labels in (["0", "1", "1.0"], ["0.0", "1.0"]):
        with pytest.raises(SourceError, match="Whole numbers with a decimal mark"):
            lines(write(path, tsv((label, "a") for label in labels))).prepare_data()


def test_a_stray_cell_among_numbers_is_no_class(tmp_path):
    path = write(tmp_path / "a.tsv", tsv(zip(["1", "10", "NA", "2"], "abcd", strict=True)))
    with logged("'NA' in a label is taken as no label"):
        dm = lines(path, split=ALL)
        assert (dm.classes, content(dm, "predict")) == (["1", "2", "10"], [(None, "c")])
    with pytest.raises(SourceError, match=r"a label is '\?'.*label_type=class\.$"):
        lines(write(path, tsv(zip(["1.5", "2.5", "10.1", "?"], "abcd", strict=True)))).prepare_data()


@pytest.mark.parametrize("count", [9, 60])
def test_a_header_with_other_names_or_a_total_does_not_become_a_class(tmp_path, count):
    for name in "ab":
        write(tmp_path / f"data/{name}.tsv", "mood\treview\n" + tsv(rows(count)))
    with pytest.raises(SourceError, match=r"'mood'.*header=true"):
        lines(tmp_path / "data").keys()
    assert ["mood" in lines(tmp_path / "data", {"header": header}).classes for header in (True, False)] == [False, True]
    with pytest.raises(SourceError, match=r"'Total'.*total_row"):
        lines(write(tmp_path / "t.tsv", tsv(rows(count)) + "Total\t60\n")).keys()


def test_labels_are_not_taken_for_text(tmp_path):
    assert lines(write(tmp_path / "sms", tsv(rows()))).classes == ["eggs", "ham", "spam"]
    with pytest.raises(SourceError, match="format=tsv"):
        lines(write(tmp_path / "sms.txt", tsv(rows()))).keys()
    assert lines(tmp_path / "sms", {"format": "plain"}).classes == []
    assert lines(write(tmp_path / "a.txt", "a\tb\n\tindented\n")).classes == []


@pytest.mark.parametrize(
    ("text", "error", "option"),
    [
        ("Report\t\n" + tsv(rows(7)), "'Report'.*header=true", {"header": True}),
        (tsv(rows(7)).replace("\n", "\tnote\n"), "over two columns.*format=tsv", {"format": "tsv"}),
        (tsv((text, label) for label, text in rows(7)), "a label of its own", {"label_type": "class"}),
    ],
    ids=["a title", "a third column", "text first"],
)
def test_a_small_tsv_in_another_layout_is_refused(tmp_path, text, error, option):
    with pytest.raises(SourceError, match=error):
        lines(write(tmp_path / "a.tsv", text)).keys()
    assert len(lines(tmp_path / "a.tsv", option, split=ALL).keys()) == 7


def test_labels_that_differ_in_one_byte_are_told_apart_at_any_width(tmp_path, any_blocks):
    names = ["a" * width + last for width in (0, 6, 7, 8, 15, 16, 254) for last in "ab"]
    pairs = [(names[row * 5 % len(names)], str(row)) for row in range(60)]
    assert content(lines(write(tmp_path / "a.tsv", tsv(pairs)), split=ALL)) == pairs


def test_json_keys_can_be_named_on_the_command_line(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"body": "a\\nb", "stars": 5}\n{"body": "", "stars": true}\n')
    given = ["data/source=lines", f"data.source.root={path}", "data.source.text=body", "data.num_workers=0"]
    assert content(from_hydra(tmp_path, *given, "data.source.label=stars")) == [("5", "a\nb"), ("True", "")]
    with pytest.raises(SourceError, match="has a label under 'star'"):
        from_hydra(tmp_path, *given, "data.source.label=star").prepare_data()


def test_many_files_are_read_from_a_folder_or_a_pattern(tmp_path):
    root = tmp_path / "data"
    write(root / "b/part-1.tsv", tsv(rows()[25:]))
    write(root / "a/part-0.tsv", tsv(rows()[:25]))
    write(root / "a/part-9.tsv", "")
    write(root / "README.txt", "About")
    for given in (root, root / "*/part-*", root / "{a,b}/part-*"):
        dm = lines(given, split=ALL, as_dict=True)
        assert content(dm) == rows()
        assert dm.keys()[25] == "b/part-1.tsv:1"
        for batch in dm.train_dataloader():
            assert batch["text"] == [rows()[row][1] for row in batch["index"]]
    with pytest.raises(MissingFileError, match=r"\*\.jsonl does not exist"):
        lines(root / "*.jsonl").prepare_data()
    write(root / "c.jsonl", "{}")
    with pytest.raises(SourceError, match="two formats"):
        lines(root).prepare_data()


def test_files_named_for_splits_are_those_splits(tmp_path):
    write(tmp_path / "data/train.tsv", tsv(rows()[:30]))
    write(tmp_path / "data/test.tsv", tsv(rows()[30:]))
    dm = lines(tmp_path / "data")
    assert (content(dm, "test"), len(dm.keys("train")), len(dm.keys("val"))) == (rows()[30:], 27, 3)


@pytest.mark.parametrize("form", ["{}.tsv", "{}-00000-of-00001.tsv", "imdb_{}.tsv", "wiki.{}.tsv", "en/{}/0.tsv"])
def test_splits_are_found_in_the_names_that_data_sets_come_with(tmp_path, form):
    parts = {"train": rows()[:30], "dev": rows()[30:35], "test": rows()[35:]}
    for word, pairs in parts.items():
        write(tmp_path / "data" / form.format(word), tsv(pairs))
    dm = lines(tmp_path / "data")
    assert [content(dm, split) for split in ("train", "val", "test")] == list(parts.values())
    write(tmp_path / "data" / form.format("test"), "\n")
    with pytest.raises(SourceError, match=f"{form.format('test')} has no lines"):
        lines(tmp_path / "data").prepare_data()


def test_a_split_s_word_in_only_some_names_is_no_split(tmp_path):
    for name in ("the_night_train", "a_test_of_wills", "emma"):
        write(tmp_path / f"books/{name}.txt", name)
    assert len(lines(tmp_path / "books", split=ALL).keys("train")) == 3


def test_joined_sources_match_classes_by_name_and_keep_keys_apart(tmp_path):
    first, second, val, bare = (
        {"name": "lines", "root": write(tmp_path / name, text)}
        for name, text in {"1/a.tsv": "x\t1\nz\t2\n", "2/a.tsv": "y\t3\n?\n", "v.tsv": "z\t4\n", "p.txt": "5"}.items()
    )
    dm = lines({"train": [first, second], "val": val, "predict": bare}, on_error="skip")
    with logged(r"1:a.tsv:2: line 2 has no tab"):
        assert content(dm) == [("x", "1"), ("z", "2"), ("y", "3")]
    assert (content(dm, "val"), content(dm, "predict")) == ([("z", "4")], [(None, "5")])
    assert list(dm.keys("train")) == ["a.tsv:1", "a.tsv:2", "1:a.tsv:1"]
    assert dm.dataset("train").collator.samples.index.is_lazy


def test_the_index_is_built_once_and_again_only_for_a_changed_file(tmp_path, caplog):
    root = tmp_path / "data"
    write(root / "a.tsv", "gone\tsoon\n")
    write(root / "b.tsv", tsv(rows()))
    # Young files are known by their content, and settled ones by their stamps.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_lazydata.sources.base.SETTLED_NS", 10**15)
        lines(root).prepare_data()
        caplog.clear()
        lines(root, {"classes": ["spam", "ham", "eggs", "gone"]}).prepare_data()
        assert "indexing" not in caplog.text
        write(root / "a.tsv", "spam\tnew\nham\tlines\n")
        dm = lines(root, split=ALL)
        assert content(dm) == [("spam", "new"), ("ham", "lines"), *rows()]
    assert re.search(r"indexing the lines of \S+a\.tsv \(19 B\), new or changed", caplog.text)
    assert dm.classes == ["eggs", "ham", "spam"]
    assert not list((tmp_path / "cache").glob("*/shards"))


def test_a_damaged_index_is_built_again(tmp_path):
    path = write(tmp_path / "a.tsv", tsv(rows()))
    lines(path).prepare_data()
    os.truncate(next((tmp_path / "cache/sources").glob("*.kept")), 500)
    assert content(lines(path, split=ALL)) == rows()


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 10), os.remove])
def test_a_file_that_shrinks_in_use_gives_an_error_and_no_crash(change, tmp_path):
    loader = lines(path := write(tmp_path / "a.tsv", tsv(rows()))).train_dataloader()
    change(path)
    with pytest.raises(SourceError, match=r"a\.tsv has changed since its lines were indexed"):
        list(loader)


def test_the_log_suggests_shards_for_any_data_past_ram(tmp_path, photos, caplog, monkeypatch):
    path = write(tmp_path / "a.tsv", tsv(rows(2000)))

    def suggested(memory, source, **arguments):
        dm = lines(source, **arguments)
        dm.prepare_data()
        with monkeypatch.context() as patch:
            patch.setattr(system, "usable_memory", lambda: memory)
            caplog.clear()
            dm.setup("fit")
        return "data.shuffle=shards" in caplog.text

    assert suggested(50_000, path)
    assert suggested(50_000, {"root": photos}, pipeline={"name": "cifar"})
    assert not suggested(500_000, path)
    assert not suggested(50_000, path, shuffle="shards")


def test_the_sms_collection_is_read_as_a_csv_reader_reads_it(real_data):
    path = real_data / "text/SMSSpamCollection"
    with open(path, encoding="utf-8", newline="") as file:
        expected = [tuple(row) for row in csv.reader(file, delimiter="\t")]
    assert len(expected) == 5574
    assert content(lines(path, {"format": "tsv"}, split=ALL, batch_size=512)) == expected

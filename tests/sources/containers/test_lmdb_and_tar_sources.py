import contextlib
import gzip
import io
import pickle
import tarfile

import lmdb
import numpy as np
import pytest
import webdataset
from PIL import Image
from support.common import ready
from support.containers import column, encoded, pixels, save_lmdb, save_tar, served

from lightning_lazydata.errors import ConfigError, MissingFileError, SourceError, UnreadableError

IMAGES = pixels(12)
PNGS = [encoded(image) for image in IMAGES]
MASKS = IMAGES[..., 0] % 3


def database(folder, values, **options):
    return {"name": "lmdb", "root": save_lmdb(folder / "db", values), "image": "i{index}", **options}


def numbered(prefix, values):
    return {f"{prefix}{number}": value for number, value in enumerate(values)}


def shard(folder, members, **options):
    return {"name": "webdataset", "root": save_tar(folder / "a.tar", members), **options}


def pairs(numbers):
    return {f"{n:02d}.{kind}": data for n in numbers for kind, data in (("png", PNGS[n]), ("cls", b"%d\n" % (n % 3)))}


def test_the_real_lmdb_gives_its_words(real_data):
    root = real_data / "containers" / "words.lmdb"
    source = {"name": "lmdb", "root": root, "image": "image-{index:09d}", "extra": {"word": "label-{index:09d}"}}
    dm = served(source, storage="lmdb")
    words = "GRAND HOTEL HOTEL PACIFIC 03/09/2009 ANING Virgin america ATTACK DAVIDSON"
    assert " ".join(item["word"] for item in dm.dataset("train")) == words
    with lmdb.open(str(root), readonly=True, lock=False) as environment, environment.begin() as transaction:
        for number, image in enumerate(column(dm, "image"), 1):
            expected = Image.open(io.BytesIO(transaction.get(b"image-%09d" % number))).convert("RGB")
            np.testing.assert_allclose(image, np.asarray(expected, int), atol=1)
    assert next(iter(ready(source, pipeline="auto").train_dataloader())).shape == (8, 3, 224, 224)


def test_the_real_gzipped_shard_gives_what_webdataset_reads(real_data):
    path = real_data / "containers" / "sample.tgz"
    dm = served({"name": "webdataset", "root": path, "color": "gray"}, storage="webdataset")
    with open(path, "rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        expected = {sample["__key__"]: sample for sample in webdataset.tariterators.group_by_keys(members)}
    assert len(dm.keys()) == len(expected) == 90
    for key, label, image in zip(dm.keys("train"), dm.labels("train"), column(dm, "image"), strict=True):
        assert label == int(expected[key]["cls"])
        np.testing.assert_array_equal(image[..., 0], Image.open(io.BytesIO(expected[key]["png"])))


def test_lmdb_keys_come_in_numeric_order_and_others_are_passed_over(tmp_path):
    dm = served(database(tmp_path, numbered("i", PNGS) | {"info": b"x", "i007": b"x", "num-samples": b"12"}))
    assert dm.keys() == [f"i{number}" for number in range(12)]
    np.testing.assert_array_equal(column(dm, "image"), IMAGES)


def test_a_one_file_lmdb_with_named_keys(tmp_path):
    values = {"b/é": PNGS[1], "a": PNGS[0], "a.cls": b"cat", "b/é.cls": b"dog"}
    root = save_lmdb(tmp_path / "one.mdb", values, subdir=False)
    dm = served({"name": "lmdb", "root": root, "image": "{key}", "label": "{key}.cls"})
    assert (dm.keys(), dm.labels(), dm.classes) == (["a", "b/é"], [0, 1], ["cat", "dog"])


def test_one_lmdb_serves_two_splits_through_a_link_and_can_be_opened_meanwhile(tmp_path):
    source = database(tmp_path, numbered("i", PNGS[:8]) | numbered("v", PNGS[8:]))
    (tmp_path / "link").symlink_to(source["root"])
    both = {"train": source, "val": source | {"root": tmp_path / "link", "image": "v{index}"}}
    dm = served(both, split=None, num_workers=1, multiprocessing_context="fork")
    np.testing.assert_array_equal(column(dm, "image"), IMAGES[:8])
    np.testing.assert_array_equal(next(iter(dm.val_dataloader()))["image"].permute(0, 2, 3, 1), IMAGES[8:])
    # Before version 2, lmdb opens a file twice.
    refused = contextlib.nullcontext() if lmdb.__version__ < "2" else pytest.raises(SourceError, match="Close it there")
    with lmdb.open(str(source["root"]), lock=False), refused:
        dm.prepare_data()


@pytest.mark.parametrize(
    ("texts", "labels", "classes"),
    [
        (["2", "10", "0"], [2, 10, 0], [str(number) for number in range(11)]),
        (["010", "10", "2"], [0, 1, 2], ["010", "10", "2"]),
        (["0.5", "-1", "2e0"], [0.5, -1, 2], []),
        (["no", "NA", "nan"], [2, 0, 1], ["NA", "nan", "no"]),
        (["\ufeffb\r\n", "a\n", "b"], [1, 0, 1], ["a", "b"]),
    ],
)
def test_labels_that_are_stored_as_text(tmp_path, texts, labels, classes):
    dm = served(database(tmp_path, numbered("i", PNGS[:3]) | numbered("l", map(str.encode, texts)), label="l{index}"))
    assert (dm.labels(), dm.classes) == (labels, classes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PNG", "npy"])
def test_masks_and_npy_members_in_both_containers(tmp_path, kind):
    images, masks = ([encoded(array, kind) for array in arrays] for arrays in (IMAGES, MASKS))
    members = {f"{n:02d}.{name}": data[n] for name, data in (("x", images), ("seg.x", masks)) for n in range(12)}
    for source in (
        database(tmp_path, numbered("i", images) | numbered("m", masks), mask="m{index}"),
        shard(tmp_path, members, image="x", mask="seg.x"),
    ):
        dm = served(source)
        np.testing.assert_array_equal(column(dm, "image"), IMAGES)
        np.testing.assert_array_equal(column(dm, "mask"), MASKS)
        assert dm.num_classes == (3 if kind == "PNG" else 0)
        assert ready(source, pipeline={"size": 32}).fields["mask"].shape == (32, 32)


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ({}, {"image": "image-{index}"}, SourceError, r"first keys are \[b'i0', b'i1'\]"),
        ({}, {"image": "image"}, ConfigError, "Give a key pattern"),
        ({}, {"image": "i{index.real}"}, ConfigError, "Give a key pattern"),
        ({"l0": b"a"}, {"label": "l{index}"}, SourceError, "no key b'l1' for data.source.label"),
        ({"l0": pickle.dumps(1)}, {"label": "l{index}"}, SourceError, "label of i0 is a pickle"),
        ({"l0": b"\1\0\0\0"}, {"label": "l{index}"}, SourceError, "not UTF-8 text"),
        ({"i1": pickle.dumps(IMAGES[0])}, {}, UnreadableError, "i1: its image is a pickle"),
        ({"i1": encoded(np.array([{}]), "npy")}, {}, UnreadableError, "i1: its image is not a plain npy"),
    ],
)
def test_bad_lmdb_input_names_the_cause(tmp_path, values, options, error, message):
    with pytest.raises(error, match=message):
        served(database(tmp_path, numbered("i", PNGS[:2]) | values) | options, storage="memmap")


def test_a_mistyped_or_truncated_lmdb_is_an_error_and_creates_nothing(tmp_path):
    source = database(tmp_path, numbered("i", PNGS))
    with pytest.raises(MissingFileError, match="Did you mean 'db'"):
        served(source | {"root": tmp_path / "db2"})
    assert not (tmp_path / "db2").exists()
    file = tmp_path / "db" / "data.mdb"
    file.write_bytes(file.read_bytes()[:32768])
    with pytest.raises(SourceError, match="cut short"):
        served(source)


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_members_may_lie_in_any_order_among_litter(tmp_path, mode):
    members = [(f"./{name}".replace(".png", ".PNG"), data) for name, data in pairs(range(12)).items()]
    members += [("._00.png", b"x"), ("README.md", b"x"), ("LICENSE", b"x")]
    shuffled = [members[at] for at in np.random.default_rng(0).permutation(len(members))]
    dm = served({"name": "webdataset", "root": save_tar(tmp_path / "a.tar", shuffled, mode)})
    assert (dm.keys(), dm.labels()) == ([f"{n:02d}" for n in range(12)], [0, 1, 2] * 4)
    np.testing.assert_array_equal(column(dm, "image"), IMAGES)


@pytest.mark.parametrize("pattern", ["s-{08..10}.tar", "s-{08,09,10}.tar", "s-*.tar", ""])
def test_shards_are_named_by_braces_a_glob_or_their_folder(tmp_path, pattern):
    (folder := tmp_path / "set [1] {a,b}").mkdir()
    for part in range(3):
        save_tar(folder / f"s-{part + 8:02d}.tar", pairs(range(4 * part, 4 * part + 4)))
    np.testing.assert_array_equal(column(served({"name": "webdataset", "root": folder / pattern}), "image"), IMAGES)
    with pytest.raises(MissingFileError, match=r"s-11.tar does not exist"):
        served({"name": "webdataset", "root": folder / "s-{08..11}.tar"})


def test_shards_that_number_alike_keep_their_samples_apart(tmp_path):
    save_tar(tmp_path / "a.tar", {"0.png": PNGS[0]})
    save_tar(tmp_path / "b.tar", {"0.png": PNGS[1]})
    dm = served({"name": "webdataset", "root": tmp_path / "{a,b}.tar"}, storage="memmap")
    assert dm.keys() == ["0", "b.tar/0"]
    np.testing.assert_array_equal(column(dm, "image"), IMAGES[:2])


def test_several_extensions_json_entries_and_hard_links(tmp_path):
    members = {"a.png": PNGS[0], "a.txt": b"one", "b.txt": b"two"}
    source = shard(tmp_path, members | {"a.json": b'{"kind": "x"}', "b.json": b'{"kind": "y"}'})
    with tarfile.open(source["root"], "a") as tar:
        link = tarfile.TarInfo("b.img")
        link.type, link.linkname = tarfile.LNKTYPE, "a.png"
        tar.addfile(link)
    dm = served(source | {"image": "png;img", "label": "json:kind", "extra": {"caption": "txt"}})
    assert [(dm.classes[item["label"]], item["caption"]) for item in dm.dataset("train")] == [
        ("x", "one"),
        ("y", "two"),
    ]
    np.testing.assert_array_equal(column(dm, "image"), IMAGES[[0, 0]])


def test_a_gzipped_shard_is_inflated_and_listed_once_however_it_is_read(tmp_path, monkeypatch, settled):
    path = save_tar(tmp_path / "a.tgz", pairs(range(12)), "w:gz")
    opened = []
    for kind in (gzip.GzipFile, tarfile.TarFile):

        def counting(self, *args, start=kind.__init__, **options):
            opened.append(type(self).__name__)
            start(self, *args, **options)

        monkeypatch.setattr(kind, "__init__", counting)
    for storage in ("none", "memmap", "none"):
        assert len(list(served({"name": "webdataset", "root": path}, storage=storage).train_dataloader())) == 2
    assert opened == ["GzipFile", "TarFile"]
    save_tar(path, pairs(range(5)), "w:gz")
    assert len(served({"name": "webdataset", "root": path}).keys()) == 5
    assert len(list((tmp_path / "cache").rglob("*.unpacked"))) == 1


@pytest.mark.parametrize(("mode", "kept"), [("w", 0), ("w", 1000), ("w", 6656), ("w", 6700), ("w:gz", 9000)])
def test_a_shard_that_is_cut_short_is_refused_wherever_the_cut_is(tmp_path, mode, kept):
    path = save_tar(tmp_path / "a.tar", pairs(range(3)), mode)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SourceError, match=r"a.tar is (not a whole tar|damaged or cut short)"):
        served({"name": "webdataset", "root": path})


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ({"img.v2.wav": PNGS[0]}, {}, "no member for data.source.image=auto; it has v2.wav"),
        ({"a.png": PNGS[0], "a.cls": b"1"}, {"image": "jpg"}, "a has no member for data.source.image=jpg; it has png"),
        ({"a.png": PNGS[0], "a.cls": b"1", "b.png": PNGS[1]}, {}, "b has no cls member"),
        ([("a.png", PNGS[0]), ("a.png", PNGS[1])], {}, "a.png twice"),
        ({"a.png": PNGS[0], "a.pyd": pickle.dumps(1)}, {"label": "pyd"}, "a.pyd is a pickle"),
        ({"a.png": PNGS[0], "a.json": b"{}"}, {"label": "json:kind"}, "not JSON with an entry 'kind'"),
    ],
)
def test_bad_shards_name_the_member_and_the_cause(tmp_path, members, options, message):
    with pytest.raises(SourceError, match=message):
        served(shard(tmp_path, members, **options))

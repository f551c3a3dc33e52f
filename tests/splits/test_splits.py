"""Splits of an index made in memory, as seeded properties and as cases."""

import unicodedata
import zlib
from collections import Counter

import numpy as np
import pytest
from support.annotated import logged

from lightning_lazydata.errors import ConfigError, MissingFileError
from lightning_lazydata.sources import Index
from lightning_lazydata.splits import SplitSpec, assign

SEEDS = range(25)


def keys_of(*counts):
    return [f"c{label}/img_{label}_{number}.jpg" for label, count in enumerate(counts) for number in range(count)]


def class_of(key):
    return int(key.split("/")[-2][1:])


def split(keys, folder=None, index=None, **spec):
    index = Index(keys, **{"labels": [class_of(key) for key in keys], **(index or {})})
    rows = assign(index, SplitSpec.parse(spec), folder).rows
    return {name: {keys[row] for row in chosen} for name, chosen in rows.items()}


def sizes(splits):
    return {name: len(keys) for name, keys in splits.items()}


def random_keys(seed):
    rng = np.random.default_rng(seed)
    return keys_of(*rng.integers(20, 120, rng.integers(2, 9)))


def moved(before, after):
    return sum(len(keys - after[name]) for name, keys in before.items())


def assert_partition(splits, keys):
    assert sorted(key for part in splits.values() for key in part) == sorted(keys)


@pytest.mark.parametrize("seed", SEEDS)
def test_fractions_are_exact_and_each_class_is_within_one_of_its_share(seed):
    keys = random_keys(seed)
    val, test = np.random.default_rng(seed).uniform(0.05, 0.4, 2).tolist()
    splits = split(keys, val=val, test=test, seed=seed)
    assert_partition(splits, keys)
    for name, share in (("val", val), ("test", test)):
        assert len(splits[name]) == round(share * len(keys))
        found = Counter(map(class_of, splits[name]))
        for label, count in Counter(map(class_of, keys)).items():
            assert abs(found[label] - count * len(splits[name]) / len(keys)) < 1


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, {"train": 80, "val": 10, "test": 10}),
        ({"val": 0.2}, {"train": 70, "val": 20, "test": 10}),
        ({"val": 7, "test": 1}, {"train": 92, "val": 7, "test": 1}),
        ({"val": None, "test": 0}, {"train": 100}),
        ({"val": 0.001}, {"train": 89, "val": 1, "test": 10}),
        ({"train": 0.25}, {"train": 25, "val": 10, "test": 10}),
        ({"train": np.float32(0.8), "val": np.int64(10)}, {"train": 80, "val": 10, "test": 10}),
        ({"train": np.float32(0.8)}, {"train": 80, "val": 10, "test": 10}),
        ({"train": 1}, {"train": 1, "val": 10, "test": 10}),
        ({"train": 1.0}, {"train": 80, "val": 10, "test": 10}),
        ({"train": 0.7, "val": 0.2, "test": 0.1}, {"train": 70, "val": 20, "test": 10}),
        ({"train": 0.75, "val": 0.125, "test": 0.125}, {"train": 76, "val": 12, "test": 12}),
        ({"train": 0, "val": 0.875, "test": 0.125}, {"val": 88, "test": 12}),
        ({"val": 0, "test": 1.0}, {"test": 100}),
        ({"folds": 5}, {"train": 80, "val": 20}),
        ({"folds": 4, "test": 0.2}, {"train": 60, "val": 20, "test": 20}),
        ({"folds": 5, "train": 0.4}, {"train": 40, "val": 20}),
    ],
)
def test_sizes(spec, expected):
    assert sizes(split(keys_of(60, 40), **spec)) == expected


def test_halves_of_an_odd_number_leave_no_sample_out():
    assert sizes(split(keys_of(5), train=0, val=0.5, test=0.5)) == {"val": 3, "test": 2}


def test_the_default_split_never_changes_between_releases():
    splits = split(keys_of(10, 10))
    assert splits["val"] == {"c0/img_0_7.jpg", "c1/img_1_5.jpg"}
    assert splits["test"] == {"c0/img_0_4.jpg", "c1/img_1_9.jpg"}


@pytest.mark.parametrize(
    ("spec", "checksum"),
    [
        ({"stable": True}, 84268298),
        ({"folds": 3, "fold": 1}, 3916537321),
        ({"folds": 3, "fold": 1, "stable": True}, 1784717939),
        ({"train": 0.3}, 1805464842),
        ({"train": 0.3, "stable": True}, 3600745722),
        ({"group": r"_(\d+)\."}, 2221607589),
        ({"stratify": False, "seed": 7, "val": 5}, 2720583256),
    ],
)
def test_no_other_draw_changes_between_releases(spec, checksum):
    splits = {name: sorted(keys) for name, keys in split(keys_of(30, 20, 10), **spec).items()}
    assert zlib.crc32(repr(splits).encode()) == checksum


@pytest.mark.parametrize(
    "spec", [{}, {"stable": True}, {"folds": 3, "fold": 1}, {"train": 0.3}, {"group": r"_(\d+)\."}]
)
def test_listing_order_plays_no_part(spec):
    for seed in range(5):
        keys = random_keys(seed)
        assert split(np.random.default_rng(seed).permutation(keys).tolist(), **spec) == split(keys, **spec)


def test_every_sample_has_the_same_chance_over_seeds():
    keys = keys_of(20, 10)
    held_out = Counter(key for seed in range(300) for key in split(keys, val=0.3, seed=seed)["val"])
    assert all(60 < held_out[key] < 120 for key in keys)


def test_without_stratify_the_split_is_exact_but_blind_to_labels():
    keys = keys_of(50, 50)
    blind = split(keys, stratify=False)
    assert sizes(blind) == {"train": 80, "val": 10, "test": 10}
    assert blind == split(keys, index={"labels": np.arange(100) % 7}, stratify=False)
    assert blind != split(keys)


def test_a_rare_class_stays_in_training():
    for seed in SEEDS:
        train = split(keys_of(30, 1, 2, 1, 2), val=0.3, test=0.3, seed=seed)["train"]
        assert set(map(class_of, train)) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("seed", SEEDS)
def test_added_samples_move_only_a_few(seed):
    before = split(keys_of(400, 300, 200), seed=seed)
    assert moved(before, split(keys_of(410, 305, 205), seed=seed)) <= 20


@pytest.mark.parametrize("spec", [{}, {"train": 0.3}, {"folds": 4, "fold": 2, "test": 0.2}, {"group": r"_(\d+)\."}])
def test_with_stable_no_sample_ever_moves(spec):
    for seed in range(5):
        few, many = keys_of(200, 100), keys_of(1500, 900, 1600)
        before, after = (split(keys, stable=True, seed=seed, **spec) for keys in (few, many))
        assert before == {name: keys & set(few) for name, keys in after.items()}
        nominal = sizes(split(many, **spec))
        assert sizes(after) == pytest.approx(nominal, rel=0.25)


def test_a_larger_val_leaves_test_alone():
    keys = random_keys(0)
    assert split(keys, val=0.1)["test"] == split(keys, val=0.5)["test"] == split(keys, folds=3, test=0.1)["test"]


@pytest.mark.parametrize("seed", SEEDS)
def test_train_subsets_are_nested_and_stratified_and_leave_val_and_test_alone(seed):
    keys = random_keys(seed)
    whole, smaller = split(keys, seed=seed), set()
    for share in (0.1, 0.11, 0.3, 0.6):
        splits = split(keys, train=share, seed=seed)
        assert (splits["val"], splits["test"]) == (whole["val"], whole["test"])
        assert smaller <= splits["train"] < whole["train"]
        smaller = splits["train"]
        assert len(smaller) == round(share * len(keys))
        found = Counter(map(class_of, smaller))
        for label, count in Counter(map(class_of, whole["train"])).items():
            assert abs(found[label] - count * len(smaller) / len(whole["train"])) < 1.5


@pytest.mark.parametrize("seed", SEEDS)
def test_folds_are_even_and_stratified_and_validate_each_sample_once(seed):
    keys, folds = random_keys(seed), 2 + seed % 6
    runs = [split(keys, folds=folds, fold=fold, seed=seed) for fold in range(folds)]
    assert_partition({fold: run["val"] for fold, run in enumerate(runs)}, keys)
    for run in runs:
        assert_partition(run, keys)
        assert abs(len(run["val"]) - len(keys) / folds) < 1
        found = Counter(map(class_of, run["val"]))
        assert all(abs(found[label] - count / folds) < 1.5 for label, count in Counter(map(class_of, keys)).items())


def patients(seed, count=30):
    """Groups of 1 to 40 samples, which span classes."""
    rng = np.random.default_rng(seed)
    return [f"c{rng.integers(3)}/p{p}_{n}.jpg" for p in range(count) for n in range(rng.integers(1, 41))]


def patient_of(key):
    return key.split("/")[1].split("_")[0]


@pytest.mark.parametrize(
    "spec", [{}, {"train": 0.4}, {"folds": 3, "fold": 2, "test": 0.2}, {"stable": True, "val": 0.3, "test": 0.3}]
)
def test_a_group_never_straddles_splits(spec):
    for seed in range(10):
        keys = patients(seed)
        for splits in (
            split(keys, group=r"/(p\d+)_", seed=seed, **spec),
            split(keys, index={"groups": map(patient_of, keys)}, seed=seed, **spec),
        ):
            groups = [patient for part in splits.values() for patient in set(map(patient_of, part))]
            assert len(groups) == len(set(groups))
            assert spec or abs(len(splits["test"]) - len(keys) / 10) <= 20


@pytest.mark.parametrize("seed", range(10))
def test_as_many_folds_as_groups_leave_one_group_out(seed):
    keys = patients(seed, 6)
    held_out = [set(map(patient_of, split(keys, group=r"p\d+", folds=6, fold=fold)["val"])) for fold in range(6)]
    assert sorted(map(sorted, held_out)) == [[f"p{number}"] for number in range(6)]


def test_a_list_that_cuts_a_group_is_refused():
    with pytest.raises(ConfigError, match=r"One group has 'c0/p1_1.jpg' in train and 'c1/p1_0.jpg' in val"):
        split(["c1/p1_0.jpg", "c0/p1_1.jpg", "c0/p2_0.jpg"], group=r"p\d", val=["p1_0.jpg"], test=0)


def own_splits(**counts):
    keys = [f"{name}/{key}" for name, count in counts.items() for key in keys_of(count // 2, count // 2)]
    return {"keys": keys, "index": {"splits": [key.split("/")[0] for key in keys]}}


@pytest.mark.parametrize(
    ("own", "spec", "expected"),
    [
        ({"train": 40, "val": 6, "test": 8}, {}, {"train": 40, "val": 6, "test": 8}),
        ({"train": 40, "test": 8}, {}, {"train": 36, "val": 4, "test": 8}),
        ({"train": 40, "val": 6}, {}, {"train": 40, "val": 6}),
        ({"train": 40}, {}, {"train": 36, "val": 4}),
        ({"train": 40, "val": 6}, {"test": 0.25}, {"train": 30, "val": 6, "test": 10}),
        ({"train": 40, "val": 6}, {"train": 0.95}, {"train": 38, "val": 6}),
        ({"train": 40, "test": 8}, {"folds": 4}, {"train": 30, "val": 10, "test": 8}),
        ({"test": 8}, {}, {"test": 8}),
    ],
)
def test_the_sources_own_splits_win(own, spec, expected):
    splits = split(**own_splits(**own), **spec)
    assert sizes(splits) == expected
    assert all(key.startswith(name if name in own else "train") for name, keys in splits.items() for key in keys)


def test_a_share_that_the_source_overrules_is_reported():
    with logged("data.split.val=0.5 is not used"):
        assert sizes(split(**own_splits(train=40, val=6), val=0.5)) == {"train": 40, "val": 6}


def test_samples_to_predict_need_no_group():
    keys = [*patients(0), "c0/new.jpg"]
    own = {"splits": ["train"] * (len(keys) - 1) + ["predict"]}
    assert split(keys, index=own, group=r"p\d+_")["predict"] == {"c0/new.jpg"}


def test_unlabelled_samples_among_labelled_ones_are_only_predicted():
    keys, labels = keys_of(50, 50, 30), [0] * 50 + [1] * 50 + [-1] * 30
    assert split(keys, index={"labels": labels}) == {**split(keys[:100]), "predict": set(keys[100:])}


def test_unlabelled_samples_leave_the_sources_own_splits_too():
    labels = np.tile([0, 1, -1, 0], 10)
    splits = split(keys_of(40), index={"labels": labels, "splits": ["train"] * 32 + ["val"] * 8})
    assert sizes(splits) == {"train": 24, "val": 6, "predict": 10}


def test_a_pattern_takes_the_keys_that_match():
    keys = keys_of(40, 40, 20)
    splits = split(keys, test="c2/*")
    assert splits["test"] == set(keys[80:])
    assert sizes(splits) == {"train": 72, "val": 8, "test": 20}
    assert split(keys, train="c[01]/*", val="*_1.jpg", test=0)["train"] == set(keys[:80]) - {keys[1], keys[41]}


LISTED = ["c0/a b.jpg", "c1/café.jpg", "c1/x.v2.png"]
OTHERS = ["c0/same.jpg", "c1/same.jpg", "c0/z.jpg", "c0/z.png"]


@pytest.mark.parametrize(
    "text",
    [
        "c0/a b.jpg\nc1/café.jpg\nc1/x.v2.png",
        "\ufeffc0\\a b.jpg\r\nc1\\café.jpg\r\n\r\nc1\\x.v2.png\r\n",
        "a b.jpg\rcafé.jpg\rx.v2.png\r",
        '  "c0/a b.jpg"\t\n./c1/café.jpg \n\n./c1/x.v2.png\nx.v2.png\n',
        unicodedata.normalize("NFD", "a b.jpg\ncafé.jpg\nx.v2.png\n"),
        "c0/a b\ncafé\nx.v2\n",
        "ROOT/c0/a b.jpg\ndata/c1/café.jpg\n./data/c1/x.v2.png\n",
    ],
)
def test_list_files_as_people_write_them(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "data"
    (tmp_path / "val.txt").write_bytes(text.replace("ROOT", str(root)).encode())
    assert split(LISTED + OTHERS, root, val="val.txt", test=0) == {"train": set(OTHERS), "val": set(LISTED)}


def test_keys_that_differ_only_in_unicode_form_are_told_apart():
    composed, decomposed = (unicodedata.normalize(form, "c0/é.jpg") for form in ("NFC", "NFD"))
    assert split([composed, decomposed], val=[composed], test=0) == {"train": {decomposed}, "val": {composed}}


def test_a_list_file_is_found_at_the_root_but_not_in_two_places(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (root := tmp_path / "data").mkdir()
    (root / "val.txt").write_text("z.jpg")
    assert split(OTHERS, root, val="val.txt", test=0)["val"] == {"c0/z.jpg"}
    (tmp_path / "val.txt").write_text("z.png")
    with pytest.raises(ConfigError, match=r"could be .* Give its full path"):
        split(OTHERS, root, val="val.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"z.jpg\n\nnone.jpg", r"val.txt, line 3: 'none.jpg' is not a sample.*such as 'c0/same.jpg'"),
        (b"same.jpg", r"line 1: several samples are named 'same.jpg'. Give the whole key"),
        (b"c0/z", r"several samples are named 'c0/z'"),
        (b"\n\n", "lists no samples"),
        ("z.jpg".encode("utf-16"), "not UTF-8 text. Save it as UTF-8"),
    ],
)
def test_a_bad_list_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "val.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        split(OTHERS, val=tmp_path / "val.txt")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"val": 1.5}, r"data.split.val cannot be 1.5. Give a fraction up to 1"),
        ({"val": -1}, "data.split.val cannot be -1"),
        ({"val": True}, "data.split.val cannot be True"),
        ({"val": float("nan")}, "data.split.val cannot be nan"),
        ({"val": 0.6, "test": 0.6}, r"add up to 1.2 \(val=0.6, test=0.6\). Lower one"),
        ({"train": 0.8, "val": 0.2}, r"add up to 1.1 \(train=0.8, val=0.2, test=0.1 by default\).*set it to 0"),
        ({"train": 0.9, "folds": 5}, r"train=0.9 is more than the 0.8 that val and test leave"),
        ({"train": 0.6, "val": 10}, r"train=0.6 is more than the 0.4 that"),
        ({"val": 0.5, "test": 0.5}, "leaves train empty"),
        ({"val": 30}, "val=30 asks for more than the 18 samples left"),
        ({"train": 17}, "train=17 asks for more than the 16 samples left"),
        ({"val": 1e-6, "stable": True, "test": 0}, "leaves val empty"),
        ({"val": "*", "test": 0.1}, "data.split.test finds no samples to take"),
        ({"train": "c0/*", "val": "c0/*"}, "data.split.train finds no samples to take"),
        ({"val": "cat/*"}, r"matches no key. Write it for keys such as 'c0/img_0_0.jpg'"),
        ({"val": "c0/*", "test": "*_0.jpg"}, r"'c0/img_0_0.jpg' is in both data.split.val and test"),
        ({"vall": 0.1}, "data.split.vall is not a known option. Did you mean 'val'"),
        ({"validation": 0.1}, "data.split.validation is not a known option.*val"),
        ({"folds": 1}, "data.split.folds cannot be 1"),
        ({"folds": 21}, "more than the 20 samples"),
        ({"folds": 5, "fold": 5}, "data.split.fold cannot be 5. Give a whole number from 0 to 4"),
        ({"fold": 1}, "without data.split.folds"),
        ({"folds": 5, "val": 0.1}, "both val and folds"),
        ({"stable": True, "val": 3}, "cannot meet a count"),
        ({"group": "("}, "not a regular expression"),
        ({"group": "patient"}, "does not match 'c0/img_0_0.jpg'"),
        ({"group": r"c\d"}, "leaves train empty, with 2 groups to share"),
    ],
)
def test_a_bad_split_is_refused_with_cause_and_fix(spec, message):
    with pytest.raises(ConfigError, match=message):
        split(keys_of(10, 10), **spec)


def test_a_missing_list_file_is_not_taken_for_a_pattern():
    with pytest.raises(MissingFileError, match=r"data.split.val='val.txt' is not a file"):
        split(keys_of(10), val="val.txt")


@pytest.mark.parametrize(
    ("own", "spec", "message"),
    [
        ({"test": 8}, {"val": 0.5}, "data.split.val finds no samples to take, because the source has no train"),
        ({"test": 8}, {"folds": 2}, "data.split.folds finds no samples"),
        ({"train": 8, "val": 8}, {"folds": 2}, "the source has its own val"),
    ],
)
def test_a_split_that_the_source_cannot_give_is_refused(own, spec, message):
    with pytest.raises(ConfigError, match=message):
        split(**own_splits(**own), **spec)

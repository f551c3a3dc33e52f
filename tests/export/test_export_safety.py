"""An export is never seen half-written, harms no other file, and is not trusted when it is read."""

import io
import os
import signal

import numpy as np
import pytest
import xxhash
from support.annotated import logged
from support.caches import Child
from support.command import files_in
from support.common import module
from support.exports import PLAIN, Noise, assert_equal, edit_manifest, everything, from_export, manifest

from lightning_lazydata.errors import ConfigError, ExportError, MissingFileError, SourceError
from lightning_lazydata.shards.transfer import ExportLocation


def original(seed=0):
    return module(Noise(30, seed), pipeline=PLAIN, executor=0)


@pytest.fixture
def out(tmp_path):
    original().export(tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["notes.txt", "export.json"])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text('{"mine": 1}')
    with pytest.raises(ExportError, match=rf"holds other files \({name}\)"):
        original().export(folder, overwrite=True)
    with pytest.raises(ExportError, match="it is a file"):
        original().export(folder / name, overwrite=True)
    assert files_in(folder) == {name: b'{"mine": 1}'}


def test_an_export_is_replaced_only_when_asked_and_only_its_own_files_go(out):
    (out / "README.md").write_text("mine")
    before = files_in(out)
    with pytest.raises(ExportError, match="holds an export already"):
        original(1).export(out)
    with pytest.raises(ExportError, match="is the source itself"):
        from_export(out).export(out, overwrite=True)
    assert files_in(out) == before
    running = from_export(out)
    original(1).export(out, overwrite=True)
    assert_equal(everything(from_export(out)), everything(original(1)))
    named = {name for pair in manifest(out)["shards"] for name in pair} | {manifest(out)["index"]}
    assert set(files_in(out)) == named | {"README.md", "export.json"}
    with pytest.raises(ExportError, match="If the export was replaced, start again"):
        everything(running)


def killed_at_the_manifest(dm, folder):
    put = ExportLocation.put

    def export():
        ExportLocation.put = lambda self, file, name: (
            os.kill(os.getpid(), signal.SIGKILL) if name == "export.json" else put(self, file, name)
        )
        dm.export(folder, overwrite=True)

    child = Child(export)
    child.process.join(120)
    assert child.process.exitcode == -signal.SIGKILL


def test_a_killed_export_is_not_an_export_and_the_next_goes_on_from_it(tmp_path):
    killed_at_the_manifest(original(), out := tmp_path / "out")
    with pytest.raises(MissingFileError, match="one that is not finished"):
        from_export(out)
    rotten, *sound = out.iterdir()
    rotten.write_bytes(bytes(rotten.stat().st_size))
    inodes = [file.stat().st_ino for file in sound]
    original().export(out)
    assert len(sound) > 3 and [file.stat().st_ino for file in sound] == inodes
    assert_equal(everything(from_export(out)), everything(original()))


def test_a_killed_replacement_leaves_the_old_export_whole(out):
    killed_at_the_manifest(original(1), out)
    assert_equal(everything(from_export(out)), everything(original()))


@pytest.mark.parametrize("which", ["shard", "table", "index"])
@pytest.mark.parametrize(("harm", "said"), [("flip", "fails its checksum"), ("cut", "cut short"), ("remove", "lacks")])
def test_a_damaged_file_is_named(out, tmp_path, which, harm, said):
    shard, table = manifest(out)["shards"][0]
    file = out / {"shard": shard, "table": table, "index": manifest(out)["index"]}[which]
    if which != "index":
        everything(from_export(out))
    content = file.read_bytes()
    file.rename(tmp_path / "old")
    if harm != "remove":
        file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if harm == "flip" else b""))
    with pytest.raises(ExportError, match=said) as raised:
        everything(from_export(out))
    assert file.name in str(raised.value)


def test_a_manifest_that_is_cut_short_or_of_a_later_format_is_refused(out):
    content = (out / "export.json").read_bytes()
    edit_manifest(out, format=3, shards="anything")
    with pytest.raises(SourceError, match="format 3, from a later release"):
        from_export(out)
    (out / "export.json").write_bytes(content[:200])
    with pytest.raises(SourceError, match=r"export\.json is damaged"):
        from_export(out)


@pytest.mark.parametrize("form", ["../{}", "{folder}/{}", "{}/../{}", "..\\{}", "{}\n"])
def test_no_name_leads_out_of_the_folder(out, form):
    shard, table = manifest(out)["shards"][0]
    edit_manifest(out, shards=[[form.format(shard, shard, folder=out), table]])
    with pytest.raises(SourceError, match=r"is damaged .*shards"):
        from_export(out)


def test_a_link_is_not_followed(out, tmp_path):
    file = out / manifest(out)["shards"][0][0]
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    with pytest.raises(ExportError, match="is a link"):
        everything(from_export(out))


def test_a_target_in_an_export_is_not_run(out, tmp_path):
    step = {"_target_": "pathlib.Path", "_args_": [str(tmp_path)]}
    for pipeline in ({"train": {"Mine": step}}, {"batch": [step]}, {"eval": {"Blur": {"p": step}}}):
        edit_manifest(out, pipeline=pipeline)
        with pytest.raises(ConfigError, match="has a _target_, which is never taken from an export"):
            from_export(out)
    assert_equal(everything(from_export(out, pipeline=PLAIN)), everything(original()))


def test_the_exporter_is_told_that_a_target_will_not_be_run(tmp_path):
    pipeline = {"train": {"Flip": {"_target_": "torchvision.transforms.v2.RandomHorizontalFlip"}}}
    with logged("has a _target_, so whoever trains"):
        module(Noise(9), pipeline=pipeline).export(tmp_path / "out")


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def planted(folder, array, ending):
    """A file with the name that its content calls for."""
    np.save(file := io.BytesIO(), array)
    name = f"{xxhash.xxh3_64_hexdigest(file.getvalue())}-{file.tell()}{ending}"
    (folder / name).write_bytes(file.getvalue())
    return name


def test_nothing_is_unpickled_and_no_record_is_made_of_pointers(out, tmp_path):
    whole, pickled = manifest(out), np.array([Tripwire(tmp_path / "tripped")], object)
    (shard, table), *others = whole["shards"]
    pointers, outside = np.load(out / table), np.load(out / table)
    pointers["image:dtype"], outside["image:offset"] = "|O", 1 << 30
    changes = [{"shards": [[shard, planted(out, rows, ".rows.npy")], *others]} for rows in (pickled, pointers, outside)]
    for change in (*changes, {"index": planted(out, pickled, ".index")}):
        edit_manifest(out, **whole | change)
        with pytest.raises(ExportError, match=r"is not as dm\.export writes one"):
            everything(from_export(out))
    assert not (tmp_path / "tripped").exists()


def test_bad_arguments_name_their_key(tmp_path):
    with pytest.raises(MissingFileError, match=r"data\.source\.root.* does not exist"):
        from_export(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"data\.source\.cache_gb cannot be '5GB'"):
        from_export(tmp_path, {"cache_gb": "5GB"})
    with pytest.raises(ConfigError, match="Give a path, or an fsspec URL"):
        from_export("s4://bucket/flowers")

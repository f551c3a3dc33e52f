"""Which members of a tar file make a sample."""

import bz2
import json
import tarfile

import numpy as np
import pytest
from support.annotated import by_key, logged, whole, write
from support.common import no_warning, noise, save_image
from support.containers import encoded, save_tar

from lightning_lazydata.errors import LazyDataError
from lightning_lazydata.sources import WebDataset

IDS = np.arange(48, dtype=np.uint8).reshape(6, 8) % 3


def test_a_link_in_a_tar_gives_the_member_that_it_names(tmp_path):
    save_tar(tmp_path / "a.tar", {"d/a.png": encoded(noise(0))})
    link = tarfile.TarInfo("d/b.png")
    link.type, link.linkname = tarfile.SYMTYPE, "a.png"
    with tarfile.open(tmp_path / "a.tar", "a") as tar:
        tar.addfile(link)
    assert np.array_equal(by_key(whole(WebDataset(tmp_path / "a.tar")))["d/b"]["image"].permute(1, 2, 0), noise(0))


def test_tar_members_with_dots_are_samples_and_metadata_is_not(tmp_path):
    image, names = encoded(noise(0)), ["a", "a.1", "Take 2.0", "Take 2.B", "v1.0/b"]
    members = {f"{name}.{kind}": data for name in names for kind, data in (("png", image), ("cls", b"1"))}
    save_tar(tmp_path / "a.tar", members | {"__meta__/logo.png": image})
    with no_warning():
        assert sorted(whole(WebDataset(tmp_path / "a.tar")).keys()) == sorted(names)
    save_tar(tmp_path / "b.tar", dict.fromkeys(["a.png", "a.1.png", "b.png", "c.5.png"], image))
    with logged(r"skipping 1 image.*a\.1\.png"):
        assert list(WebDataset(tmp_path / "b.tar").scan().keys) == ["a", "b", "c.5"]
    save_tar(tmp_path / "c.tar", dict.fromkeys(["a.png", "a.depth.png", "b.png", "b.depth.png"], image))
    with no_warning():
        assert list(WebDataset(tmp_path / "c.tar").scan().keys) == ["a", "b"]


@pytest.mark.parametrize("pack", [bytes, lambda data: bz2.compress(data, 1)], ids=["plain", "bzip2"])
@pytest.mark.parametrize("gap", [0, 2 << 20])
def test_joined_tars_are_read_to_their_end(tmp_path, pack, gap):
    for seed, name in enumerate("ab"):
        save_tar(tmp_path / name, {f"{name}.png": encoded(noise(seed))})
    path = write(tmp_path / "all.tar", b"".join(pack((tmp_path / name).read_bytes() + bytes(gap)) for name in "ab"))
    assert np.array_equal(by_key(whole(WebDataset(path)))["b"]["image"].permute(1, 2, 0), noise(1))


@pytest.mark.parametrize(
    ("entry", "options", "message"),
    [
        (None, {"label": "json:y"}, "null as its y"),
        ([1, 2], {"label": "json:y"}, r"\[1, 2\] as its y"),
        (0, {"mask": "npy", "mask_values": {2: 1}}, "mask_values cannot map"),
    ],
)
def test_a_shard_s_values_are_not_misread_in_silence(tmp_path, entry, options, message):
    save_image(tmp_path / "a.png", IDS)
    write(tmp_path / "a.json", json.dumps({"y": entry}))
    np.save(tmp_path / "a.npy", IDS)
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        for name in ("a.png", "a.json", "a.npy"):
            tar.add(tmp_path / name, name)
    with pytest.raises(LazyDataError, match=message):
        by_key(whole({"name": "webdataset", "root": tmp_path / "s.tar", **options}))

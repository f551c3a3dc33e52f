"""Videos from files and from folders of frames."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from support.common import no_warning, save_image
from support.stacks import draw_davis, draw_videos, frame_numbers, numbered_frames, save_video, stacks

from lightning_lazydata import LazyDataError
from lightning_lazydata.storage.parse import STORAGES

AS_THEY_ARE = {"name": "plain", "normalize": None}


def clips(source, frames=4, **arguments):
    return stacks(source, **({"clip": {"frames": frames}, "pipeline": AS_THEY_ARE} | arguments))


def first_clip(dm):
    return dm.dataset("train", stage="eval")[0]


def test_a_table_lists_videos(tmp_path):
    draw_videos(tmp_path)
    (tmp_path / "t.csv").write_text("file,action\nclass0/0.mkv,run\nclass1/1.mkv,jump\n")
    dm = clips({"name": "table", "root": tmp_path / "t.csv", "image": "file", "label": "action"})
    clip, label = first_clip(dm)
    np.testing.assert_array_equal(clip.movedim(0, -1), numbered_frames(20)[:4])
    assert dm.classes[label] == "run"


def test_a_table_names_folders_of_frames_beside_files(tmp_path):
    save_video(tmp_path / "videos/3.mkv", numbered_frames(5))
    (tmp_path / "videos/4").mkdir()
    for seed in (1, 2):
        for number, frame in enumerate(numbered_frames(12, seed)):
            save_image(tmp_path / f"videos/{seed}/{number}.png", frame)
    table = {"name": "table", "root": tmp_path / "t.csv", "image": "videos/{id}", "label": "action"}
    (tmp_path / "t.csv").write_text("id,action\n1,run\n2,jump\n3,run\n4,run\n")
    dm = clips(table, 12, on_error="skip")
    assert list(dm.keys("train")) == ["videos/1@0", "videos/2@0", "videos/3.mkv@0"]
    assert dm.skipped == {"videos/4": "its folder has no frames"}
    np.testing.assert_array_equal(first_clip(dm)[0].movedim(0, -1), numbered_frames(12, 1))
    (tmp_path / "t.csv").write_text("id,action\n1,run\n2,jump\n")
    save_image(tmp_path / "videos/1/1.png", numbered_frames(1)[0])
    assert frame_numbers(first_clip(clips(table, 12))[0])[:3] == [0, 0, 2]


def test_gifs_and_files_of_another_extension_are_videos_and_not_frames(tmp_path):
    (tmp_path / "gifs/a").mkdir(parents=True)
    for seed in range(2):
        first, *rest = (Image.fromarray(frame[..., 0]) for frame in numbered_frames(6, seed))
        first.save(tmp_path / f"gifs/a/{seed}.gif", save_all=True, append_images=rest)
        save_video(tmp_path / f"others/a/{seed}.nut", numbered_frames(6, seed))
    for options in ({"root": tmp_path / "gifs"}, {"root": tmp_path / "others", "extensions": [".nut"]}):
        dm = clips({"name": "video", **options}, 6)
        assert len(dm.keys("train")) == 2 and frame_numbers(first_clip(dm)[0]) == list(range(6))


def test_a_loader_reads_a_whole_video(tmp_path):
    source = draw_videos(tmp_path) | {"loader": lambda path: numbered_frames(9)[::-1]}
    assert frame_numbers(first_clip(clips(source, 9))[0]) == list(range(9))[::-1]


def test_a_folder_of_frames_is_a_video_in_the_order_of_its_numbers(tmp_path):
    for seed, video in enumerate(("jump/a", "run/b")):
        for number, frame in enumerate(numbered_frames(12, seed)):
            save_image(tmp_path / video / f"frame{number}.png", frame)
    dm = clips(tmp_path, 12)
    assert list(dm.keys("train")) == ["jump/a@0", "run/b@0"] and dm.classes == ["jump", "run"]
    assert frame_numbers(first_clip(dm)[0]) == list(range(12))
    save_image(tmp_path / "jump/a/frame3.png", numbered_frames(1)[0])
    assert frame_numbers(first_clip(clips(tmp_path, 12))[0])[:5] == [0, 1, 2, 0, 4]


def test_davis_gives_clips_with_masks_in_its_own_splits(tmp_path):
    with no_warning():
        dm = clips(draw_davis(tmp_path), split=None)
        images, masks = next(iter(dm.val_dataloader()))
    assert list(dm.keys("val")) == ["JPEGImages/480p/swan@0", "JPEGImages/480p/swan@3"]
    assert images.shape == (2, 3, 4, 32, 48) and masks.shape == (2, 4, 32, 48)
    assert (images[:, 1] % 3 == masks).all()


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotation_tag_is_honoured(tmp_path, turns):
    frames = numbered_frames(4)
    save_video(tmp_path / "a/0.mov", frames, "png", rotation=90 * turns)
    clip, _ = first_clip(clips({"name": "video", "root": tmp_path}))
    np.testing.assert_array_equal(clip.movedim(0, -1), np.rot90(frames, turns, (1, 2)))


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = save_video(tmp_path / "a/0.avi", frames := numbered_frames(4))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    clip, _ = first_clip(clips({"name": "video", "root": tmp_path}))
    np.testing.assert_array_equal(clip.movedim(0, -1), frames)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "faststart"}),
        ("avi", "mpeg4", {}),
        ("mkv", "libx264", {}),
        ("webm", "libvpx", {}),
    ],
)
def test_a_truncated_video_is_an_unreadable_sample(tmp_path, name, codec, options):
    data = save_video(tmp_path / f"a/whole.{name}", numbered_frames(30), codec, **options).read_bytes()
    (tmp_path / f"a/cut.{name}").write_bytes(data[: len(data) * 2 // 3])
    (tmp_path / f"a/empty.{name}").touch()
    dm = clips({"name": "video", "root": tmp_path}, 30, on_error="skip")
    assert list(dm.skipped) == [f"a/cut.{name}", f"a/empty.{name}"]
    assert np.abs(np.subtract(frame_numbers(first_clip(dm)[0]), range(30))).max() <= 2


def test_a_playlist_opens_no_other_file(tmp_path):
    save_video(tmp_path / "a/0.mkv", numbered_frames(4))
    (tmp_path / "a/list.mp4").write_text("ffconcat version 1.0\nfile 0.mkv\n")
    with pytest.raises(LazyDataError, match=r"1 sample .* cannot be read:\n  a/list\.mp4"):
        clips({"name": "video", "root": tmp_path})


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "storage"), [("jpeg", "memmap"), *(("raw", name) for name in STORAGES)])
def test_no_build_warm_start_or_clip_holds_a_video_in_memory(tmp_path, monkeypatch, codec, storage):
    monkeypatch.setattr("lightning_lazydata.fields.frames.MOST_IN_MEMORY", 1 << 16)
    monkeypatch.setattr("lightning_lazydata.fields.sample._COMPARED_AT_ONCE", 1 << 16)
    monkeypatch.setattr("lightning_lazydata.cache.build.trial._MOST_TRIED_BYTES", 1 << 16)

    def peak(length):
        save_video(tmp_path / f"{length}/a/0.mkv", numbered_frames(length, size=(64, 96)))
        tracemalloc.start()
        try:
            dm = clips({"name": "video", "root": tmp_path / str(length)}, codec=codec, storage=storage)
            clips({"name": "video", "root": tmp_path / str(length)}, codec=codec, storage=storage)
            assert np.diff(frame_numbers(next(iter(dm.train_dataloader()))[0][0])).max() == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(5)
    assert peak(320) - peak(20) < 30 * 64 * 96 * 3

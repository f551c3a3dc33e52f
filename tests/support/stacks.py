"""Tiny scans and videos, in which every voxel and every frame tells where it came from."""

import av
import nibabel
import numpy as np
from support.common import ready, save_image

ONLY_TRAIN = {"val": 0, "test": 0}
#: In millimetres, to the right, the front and the head.
SPACING = np.diag([1.0, 2.0, 3.0, 1.0])


def anatomy(seed, size=(12, 10, 8)):
    """A scan and its mask, with the axes x, y and z. A voxel's class is its value modulo 3."""
    scan = np.random.default_rng(seed).integers(-300, 300, size).astype(np.int16)
    return scan, (scan % 3).astype(np.uint8)


def save_scan(path, voxels, affine=SPACING, axes="RAS"):
    """Saves the same thing in space, with the file's axes running as `axes` says."""
    turn = nibabel.orientations.ornt_transform(nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(axes))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine).as_reoriented(turn), path)
    return path


def draw_scans(root, orientations=("RAS", "LPS", "SLA"), affine=SPACING):
    for number, axes in enumerate(orientations):
        for folder, voxels in zip(("imagesTr", "labelsTr"), anatomy(number), strict=True):
            save_scan(root / folder / f"{number}.nii.gz", voxels, affine, axes)
    return {"name": "segmentation", "root": root, "images": "imagesTr", "masks": "labelsTr"}


def stacks(source, **arguments):
    return ready(source, **({"pipeline": "auto", "split": ONLY_TRAIN, "batch_size": 4, "executor": 0} | arguments))


def numbered_frames(count, seed=0, size=(32, 48)):
    """Noise, whose top left corner has four times the frame's number."""
    frames = np.random.default_rng(seed).integers(0, 256, (count, *size, 3), np.uint8)
    frames[:, :16, :16] = 4 * np.arange(count)[:, None, None, None] % 256
    return frames


def frame_numbers(clip):
    """The numbers of the frames in a clip of channels x time x height x width, in uint8."""
    return (clip[0, :, 4, 4] / 4).round().int().tolist()


def save_video(path, frames, codec="ffv1", rotation=0, **options):
    """By default, without loss."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as file:
        stream = file.add_stream(codec, 25, width=frames.shape[2], height=frames.shape[1])
        stream.pix_fmt, stream.thread_count = {"ffv1": "bgr0", "png": "rgb24"}.get(codec, "yuv420p"), 1
        if rotation:
            stream.set_display_rotation(rotation)
        converter = av.video.reformatter.VideoReformatter()
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            file.mux(stream.encode(converter.reformat(frame, format=stream.pix_fmt, threads=1)))
        file.mux(stream.encode())
    return path


def draw_videos(root, lengths=(20, 13, 3, 9)):
    for number, length in enumerate(lengths):
        save_video(root / f"class{number % 2}" / f"{number}.mkv", numbered_frames(length, number))
    return {"name": "video", "root": root}


def write_videos(root, edited=None):
    """For the sources' contract."""
    for number in range(20):
        save_video(root / f"class{number % 3}/{number}.avi", numbered_frames(2, 99 if number == edited else number))
    return {"name": "video", "root": str(root)}


def draw_davis(root, lengths=(("bear", 11), ("swan", 7))):
    """Folders of frames with masks, in DAVIS's layout. A pixel's class is its green value modulo 3."""
    (root / "ImageSets/2017").mkdir(parents=True)
    for seed, ((name, length), split) in enumerate(zip(lengths, ("train", "val"), strict=True)):
        (root / f"ImageSets/2017/{split}.txt").write_text(name)
        for number, frame in enumerate(numbered_frames(length, seed)):
            save_image(root / f"JPEGImages/480p/{name}/{number}.png", frame)
            save_image(root / f"Annotations/480p/{name}/{number}.png", frame[..., 1] % 3)
    return {"name": "segmentation", "root": root}

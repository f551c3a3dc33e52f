"""Decodes video files with PyAV, a frame at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import Array, with_channels
from lightning_lazydata.files.user_files import open_file
from lightning_lazydata.sources.decoding.formats import decoding

VIDEOS = (
    *(".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".3gp"),
    *(".mts", ".m2ts", ".ts"),
)
# An intact file may end a little before its header says. One that lacks more than both of these is truncated.
_MISSING_SHARE, _MISSING_FRAMES = 0.05, 3
_MICROSECOND = 1e-6


def video_frames(path: str, color: str) -> Iterator[Array]:
    """Each frame, upright and of the first one's size, as height x width x channels. Raises UnreadableError."""
    av = config.extra("av", "video")
    # A playlist under a video's name would have FFmpeg open other files, or the network.
    options = {"protocol_whitelist": "none"}
    # Before version 19, PyAV refuses a title that is not UTF-8.
    any_title = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with decoding(0, 0), open_file(path) as file, av.open(file, container_options=options, **any_title) as container:
        # Builds run in many processes, and threads would not survive a fork.
        converter, size = av.video.reformatter.VideoReformatter(), None
        for frame in _decoded(container):
            size = size or (frame.width, frame.height)
            pixels = converter.reformat(frame, *size, "gray" if color == "gray" else "rgb24", threads=1).to_ndarray()
            yield np.ascontiguousarray(with_channels(np.rot90(pixels, round(frame.rotation / 90))))
        if size is None:
            raise UnreadableError("it has no frames")


def _decoded(container: Any) -> Iterator[Any]:
    if (stream := container.streams.best("video")) is None:
        raise UnreadableError("it has no video stream")
    stream.thread_count, end = 1, 0.0
    for packet in container.demux():
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
        for frame in packet.decode() if packet.stream.index == stream.index else ():
            if frame.is_corrupt or packet.is_corrupt:
                raise UnreadableError(f"truncated or damaged, at about {end:.1f} s")
            yield frame
    # FFmpeg ends a truncated file without an error. It also shortens an AVI's duration, but not its count of frames.
    promised = max((container.duration or 0) * _MICROSECOND, float(stream.frames * stream.time_base))
    if end and promised - end > max(_MISSING_SHARE * promised, _MISSING_FRAMES / float(stream.guessed_rate or 1)):
        raise UnreadableError(f"truncated: it ends after {end:.1f} of {promised:.1f} s")

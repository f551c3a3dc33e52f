"""CPU time of JPEG decoders on 256x256 photos at quality 90."""

import argparse
import io
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision
from PIL import Image

from lightning_lazydata.storage import Jpeg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="any folder with .jpg photos below it")
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    photos = (cv2.imread(str(path)) for path in sorted(parser.parse_args().folder.rglob("*.jpg"))[:300])
    files = [Jpeg().encode(cv2.resize(photo, (256, 256), interpolation=cv2.INTER_AREA)) for photo in photos]
    decoders = {
        "simplejpeg (ours)": Jpeg().decode,
        "OpenCV": lambda file: cv2.imdecode(file, cv2.IMREAD_COLOR_RGB),
        "Pillow": lambda file: np.asarray(Image.open(io.BytesIO(file))),
        "torchvision": lambda file: torchvision.io.decode_jpeg(torch.from_numpy(file)),
    }
    times: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(7):
        for name, decode in decoders.items():
            started = time.process_time()
            for file in files:
                decode(file)
            times[name].append((time.process_time() - started) / len(files))
    for name, seconds in times.items():
        print(f"{name:<20}{statistics.median(seconds) * 1e6:.0f} us")


if __name__ == "__main__":
    main()

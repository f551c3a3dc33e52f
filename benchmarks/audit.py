"""The time that `lazydata audit` takes on 10,000 and 100,000 images, and how many planted copies it finds.

The data is synthetic: 320x240 JPEGs of blurred noise under a sky, in ten classes. Of each hundred, five are blank, five
are one and the same picture, and one is a copy of a training image, made smaller, saved at a lower quality and placed
in test. 100,000 files take 1.2 GB of disk.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from lightning_lazydata import LazyDataModule
from lightning_lazydata.tools.audit.run import audit

SIZE, COPY_SIZE = (320, 240), (213, 160)
SKY = np.linspace(110, 0, 9).astype(np.uint8)[:, None, None]
BLANK, SAME, COPY = range(10, 15), range(15, 20), 99


def picture(number: int) -> np.ndarray:
    if number % 100 in BLANK:
        return np.zeros((*SIZE[::-1], 3), np.uint8)
    seed = SAME[0] if number % 100 in SAME else number
    return cv2.resize(np.random.default_rng(seed).integers(0, 145, (9, 12, 3), np.uint8) + SKY, SIZE)


def draw_folder(root: Path, count: int) -> Path:
    """Writes the synthetic images. Files from an earlier run are kept."""
    for number in range(count):
        copy = number % 100 == COPY
        shown = number - 50 if copy else number
        path = root / ("test" if copy or number % 20 == 0 else "train") / f"class{shown // 100 % 10}" / f"{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = cv2.resize(picture(shown), COPY_SIZE) if copy else picture(shown)
            cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 60 if copy else 90])
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "lazydata-audit"))
    args = parser.parse_args()
    print("| Images | Seconds | µs an image | Planted copies found | False alarms |\n|--:|--:|--:|--:|--:|")
    for count in args.counts:
        data = LazyDataModule(draw_folder(args.folder / str(count), count)).module_state
        started = time.perf_counter()
        report = audit(data, limit=count)
        seconds = time.perf_counter() - started
        listed = (*report.across_splits.listed, *report.conflicting_labels.listed)
        groups = {frozenset(int(Path(member.key).stem) for member in group.samples.listed) for group in listed}
        planted = {frozenset((number - 50, number)) for number in range(COPY, count, 100)}
        identical = {frozenset(number for number in range(count) if number % 100 in kind) for kind in (BLANK, SAME)}
        false = len(groups - planted - identical) + report.other_duplicates
        found = f"{len(groups & planted):,} of {len(planted):,}"
        print(f"| {count:,} | {seconds:.1f} | {seconds / count * 1e6:.0f} | {found} | {false} |")


if __name__ == "__main__":
    main()

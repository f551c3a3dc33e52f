"""Prints the main tables of speed, by running each of their benchmarks in turn."""

import argparse
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="any folder with JPEG photos below it, some of them 500 pixels wide")
    folder = parser.parse_args().folder
    photos = [folder, "--width", "500", "--turns", "3"]
    for script, *arguments in (
        ["every_recipe.py", folder],
        ["compare.py", *photos, "--count", "2560", "--match", "photos", "raw", "jpeg", "colour"],
        ["ways_in.py", *photos],
        ["patches.py"],
        ["stitching.py", "6400", "25600"],
    ):
        print(f"\n## {script}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)


if __name__ == "__main__":
    main()

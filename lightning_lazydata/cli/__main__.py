"""Runs the `lazydata` command as `python -m lightning_lazydata.cli`."""

import sys

from lightning_lazydata.cli import main

if __name__ == "__main__":
    sys.exit(main())

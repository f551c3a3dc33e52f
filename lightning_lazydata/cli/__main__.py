import sys

from lightning_lazydata.cli import main

if __name__ == "__main__":
    sys.exit(main())

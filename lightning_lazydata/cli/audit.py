"""`lazydata audit`: finds unreadable files, duplicates and missing classes."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_lazydata.tools.audit.report import Audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="the most entries in a list (default: 20)")


def run(args: argparse.Namespace) -> "Audit":
    from lightning_lazydata.cli.settings import datamodule
    from lightning_lazydata.tools.audit.run import audit

    return audit(datamodule(args).module_state, args.limit)

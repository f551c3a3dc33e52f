"""`lazydata prepare`: builds or updates the cache."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="give the work to do, its size and its time")


def run(args: argparse.Namespace) -> object:
    from lightning_lazydata.cli.settings import datamodule

    dm = datamodule(args)

    from lightning_lazydata.tools.prepare import plan, prepare

    return plan(dm.module_state) if args.dry_run else prepare(dm.module_state)

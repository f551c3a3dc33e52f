"""`lazydata info`: shows the splits, classes, sizes, steps and cache."""

import argparse


def run(args: argparse.Namespace) -> object:
    from lightning_lazydata.cli.settings import datamodule

    dm = datamodule(args)

    from lightning_lazydata.tools.info.summary import summarize

    return summarize(dm.module_state)

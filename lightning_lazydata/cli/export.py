"""`lazydata export`: writes a self-contained copy of the data to train from elsewhere."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", required=True, metavar="FOLDER|URL", help="where to write, such as s3://bucket/flowers")
    parser.add_argument("--overwrite", action="store_true", help="replace an export that is there")


def run(args: argparse.Namespace) -> object:
    from lightning_lazydata.cli.settings import datamodule

    return datamodule(args).export(args.to, overwrite=args.overwrite)

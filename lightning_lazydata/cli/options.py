"""The subcommands of `lazydata`, and their options."""

import argparse
import math

COMMANDS = {
    "prepare": "Build or update the cache.",
    "info": "Show the splits, classes, sizes, steps and cache.",
    "preview": "Write a picture of samples, as they are cached and augmented.",
    "audit": "Find unreadable files, duplicates and missing classes.",
    "tune": "Time each step of loading, and find faster settings.",
    "export": "Write a self-contained copy to train from elsewhere.",
    "cache": "List, verify, clean or remove caches.",
}
CLEAN_DAYS = 30.0


def parse(words: list[str]) -> argparse.Namespace:
    """The command's name is parsed by itself, since subparsers cannot take options among the overrides."""
    overview = argparse.ArgumentParser(
        "lazydata",
        description="See your data, and learn why loading is slow. Commands take the Hydra overrides of training.",
        epilog="example: lazydata info data/flowers data.pipeline.size=160",
    )
    names = overview.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        names.add_parser(name, help=summary)
    args = overview.parse_args(words[:1] or ["--help"])
    parser = argparse.ArgumentParser(f"lazydata {args.command}", description=COMMANDS[args.command], allow_abbrev=False)
    _add_own_options(parser, args.command)
    add, overrides = parser.add_argument, "Hydra overrides, such as data/storage=hdf5; a bare path is data.source.root"
    add("overrides", nargs="*", default=[], metavar="PATH|OVERRIDE", help=overrides)
    add("--config-dir", "-cd", metavar="FOLDER", help="the folder of your own Hydra configs")
    add("--config-name", "-cn", metavar="NAME", help="your primary config (default: config)")
    add("--json", action="store_true", help="report as JSON")
    add("--traceback", action="store_true", help="show where an error came from")
    return parser.parse_intermixed_args(words[1:], args)


def _add_own_options(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command == "prepare":
        add("--dry-run", action="store_true", help="give the work to do, its size and its time")
    elif command == "audit":
        add("--limit", type=int, default=20, metavar="N", help="the most entries in a list (default: 20)")
    elif command == "tune":
        add("--seconds", type=seconds, default=45.0, help="how long to measure (default: %(default)g)")
    elif command == "export":
        add("--to", required=True, metavar="FOLDER|URL", help="where to write, such as s3://bucket/flowers")
        add("--overwrite", action="store_true", help="replace an export that is there")
    elif command == "cache":
        parser.epilog = "All caches in data.cache_dir are meant, unless a path or your config names a source."
        add("action", choices=("list", "verify", "clean", "remove"), help="remove takes names that list gives")
        add("--repair", action="store_true", default=None, help="verify: remove damaged files")
        add("--dry-run", action="store_true", default=None, help="clean, remove: only say what would go")
        unused = f"clean: remove caches unused for so long; 0 for all that are not in use (default: {CLEAN_DAYS:g})"
        add("--older-than", type=days, metavar="DAYS", help=unused)
    elif command == "preview":
        add("--output", "-o", default="preview.png", metavar="FILE", help="default: preview.png")
        add("--split", metavar="NAME", help="default: train, the only one that is augmented")
        add("--augmentations", type=int, metavar="N", help="how many epochs of train to show (default: 3)")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--samples", type=int, metavar="N", help="how many rows (default: 6)")
        add("--key", dest="samples", action="append", metavar="KEY", help="show this sample; may be repeated")
        add = parser.add_argument_group("one training batch, in place of samples").add_argument
        add("--batch-idx", type=int, metavar="N", help="its number in its epoch (default: 0)")
        add("--epoch", type=int, metavar="N", help="default: 0")
        add("--rank", type=int, metavar="N", help="default: 0")
        add("--world-size", type=int, metavar="N", help="the run's ranks (default: the checkpoint's, or 1)")
        add("--checkpoint", metavar="FILE", help="the run's; without overrides, it gives the data too")


def days(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def seconds(text: str) -> float:
    if not days(text):
        raise ValueError(text)
    return float(text)

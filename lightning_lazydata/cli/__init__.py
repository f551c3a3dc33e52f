"""The `lazydata` command.

A subcommand is a line in COMMANDS and the file of that name, with `run(args)` and, if it has options,
`add_arguments(parser)`. `run` returns a dataclass: its `str` is the text, and its `JSON_KEYS`, which are public, name
what `--json` gives. If it has a true `failed`, the status is 1. The files import the library inside `run`, so that
`--help` does not wait for torch.
"""

import argparse
import contextlib
import dataclasses
import datetime
import importlib
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_lazydata.errors import LazyDataError, printable

COMMANDS = {
    "prepare": "Build or update the cache.",
    "info": "Show the splits, classes, sizes, steps and cache.",
    "preview": "Write a picture of samples, as they are cached and augmented.",
    "audit": "Find unreadable files, duplicates and missing classes.",
    "tune": "Time each step of loading, and find faster settings.",
    "export": "Write a self-contained copy to train from elsewhere.",
    "cache": "List, verify, clean or remove caches.",
}
_FOUND_FAULTS, _ERROR, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = _overview().parse_args(words[:1] or ["--help"]).command
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"lazydata {name}", description=COMMANDS[name], allow_abbrev=False)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    _add_shared_arguments(parser)
    args = parser.parse_intermixed_args(words[1:])
    try:
        # Whatever a user's step prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_stderr(f"warning: {message}")
            report = command.run(args)
        _print_stdout(json.dumps(report, default=_to_json, indent=2) if args.json else str(report))
    except KeyboardInterrupt:
        _print_stderr("interrupted")
        return _INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        expected = isinstance(error, LazyDataError | OSError)
        _print_stderr(
            f"error: {error}" if expected else f"error: {type(error).__name__}: {error}\nAdd --traceback to see where."
        )
        return _ERROR
    return _FOUND_FAULTS if getattr(report, "failed", False) else 0


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lazydata",
        description="See your data, and learn why loading is slow. Commands take the Hydra overrides of training.",
        epilog="example: lazydata info data/flowers data.pipeline.size=160",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="PATH|OVERRIDE",
        help="Hydra overrides, such as data/storage=hdf5; a bare path is data.source.root",
    )
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="the folder of your own Hydra configs")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="your primary config (default: config)")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")


def _to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {key: getattr(value, key) for key in value.JSON_KEYS}  # type: ignore[union-attr]
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _print_stderr(message: str) -> None:
    print(f"lazydata: {printable(message)}", file=sys.stderr)


def _print_stdout(text: str) -> None:
    # A file's name may hold what the terminal's encoding cannot.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(printable(text), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

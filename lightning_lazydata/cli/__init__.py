"""The `lazydata` command.

A subcommand has its options in `options.py`, and a function of its name in `commands.py`; `cache` has its own file. It
returns a dataclass: its `str` is the text, and its fields, which are public, are what `--json` gives. If it has a true
`failed`, the status is 1. Imports come as late as they can, so that `--help` and a mistake do not wait for torch.
"""

import argparse
import contextlib
import dataclasses
import datetime
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_lazydata.cli.options import parse
from lightning_lazydata.errors import LazyDataError, printable

_FOUND_FAULTS, _ERROR, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        # Whatever a user's step prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_stderr(f"warning: {message}")
            report = _run(args)
        _print_stdout(json.dumps(dataclasses.asdict(report), default=_to_json, indent=2) if args.json else str(report))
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


def _run(args: argparse.Namespace) -> Any:
    from lightning_lazydata.cli import cache, settings

    if args.command == "cache":
        return cache.run(args)
    data = settings.compose(args)
    if not getattr(args, "checkpoint", None):
        settings.require_source(data)

    from lightning_lazydata.cli import commands

    return getattr(commands, args.command)(data, args)


def _to_json(value: Any) -> Any:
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

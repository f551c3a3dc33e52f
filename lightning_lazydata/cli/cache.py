"""`lazydata cache`: lists, verifies, cleans or removes the caches."""

import argparse
import math
from typing import Any

_DAYS = 30.0
_OPTIONS = {"repair": ["verify"], "dry_run": ["clean", "remove"], "older_than": ["clean"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "All caches in data.cache_dir are meant, unless a path or your config names a source."
    parser.add_argument(
        "action", choices=("list", "verify", "clean", "remove"), help="remove takes names that list gives"
    )
    parser.add_argument("--repair", action="store_true", default=None, help="verify: remove damaged files")
    parser.add_argument("--dry-run", action="store_true", default=None, help="clean, remove: only say what would go")
    parser.add_argument(
        "--older-than",
        type=days,
        metavar="DAYS",
        help=f"clean: remove caches unused for so long; 0 for all that are not in use (default: {_DAYS:g})",
    )


def days(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def run(args: argparse.Namespace) -> object:
    from lightning_lazydata.cli import settings
    from lightning_lazydata.errors import ConfigError

    for option, actions in _OPTIONS.items():
        if getattr(args, option) is not None and args.action not in actions:
            raise ConfigError(f"--{option.replace('_', '-')} is an option of `cache {actions[0]}`. Leave it out.")
    names = [word for word in args.overrides if args.action == "remove" and "=" not in word]
    args.overrides = [word for word in args.overrides if word not in names]
    data = settings.compose(args)

    from lightning_lazydata.files.cache_paths import cache_folder
    from lightning_lazydata.tools.cache import admin

    folder = cache_folder(data.get("cache_dir"))
    if args.action == "remove":
        if not names:
            raise ConfigError("`cache remove` needs a cache's name. `lazydata cache list` gives them.")
        return admin.remove(folder, names, bool(args.dry_run))
    if args.action == "list":
        return admin.list_caches(folder, _place(data))

    from lightning_lazydata.tools.cache import clean, verify

    if args.action == "verify":
        return verify.verify(folder, _place(data), bool(args.repair))
    return clean.clean(folder, _place(data), _DAYS if args.older_than is None else args.older_than, bool(args.dry_run))


def _place(data: dict[str, Any]) -> str | None:
    """Where the config's source is, or None if it names none. A mere path needs no DataModule, and so no torch."""
    from lightning_lazydata import config
    from lightning_lazydata.cli import settings

    if not settings.names_data(data):
        return None
    if isinstance(source := data.get("source"), dict) and source.get("name") == "image_folder":
        return str(config.absolute(source.get("root"), "data.source.root"))
    return settings.build(data).module_state.settings.any_source.place()

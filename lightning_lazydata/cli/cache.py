"""`lazydata cache`: lists, verifies or cleans the caches."""

import argparse
import math

_DAYS = 30.0
_OPTIONS = {"repair": "verify", "dry_run": "clean", "older_than": "clean"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "All caches in data.cache_dir are meant, unless a path or your config names a source."
    parser.add_argument("action", choices=("list", "verify", "clean"))
    parser.add_argument("--repair", action="store_true", default=None, help="verify: remove damaged files")
    parser.add_argument("--dry-run", action="store_true", default=None, help="clean: only say what would go")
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

    for option, action in _OPTIONS.items():
        if getattr(args, option) is not None and args.action != action:
            raise ConfigError(f"--{option.replace('_', '-')} is an option of `cache {action}`. Leave it out.")
    data = settings.compose(args)
    place = settings.build(data).module_state.settings.any_source.place() if settings.names_data(data) else None

    from lightning_lazydata.samples.cache import cache_folder
    from lightning_lazydata.tools.cache import admin, verify

    folder = cache_folder(data.get("cache_dir"))
    if args.action == "list":
        return admin.list_caches(folder, place)
    if args.action == "verify":
        return verify.verify(folder, place, bool(args.repair))
    return admin.clean(folder, place, _DAYS if args.older_than is None else args.older_than, bool(args.dry_run))

"""`lazydata cache`: lists, verifies, cleans or removes the caches. `list` and `remove` do not wait for torch."""

import argparse
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.cli import settings
from lightning_lazydata.cli.options import CLEAN_DAYS
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.files.cache_paths import cache_folder
from lightning_lazydata.tools.cache import admin

_ACTIONS_OF = {"repair": ["verify"], "dry_run": ["clean", "remove"], "older_than": ["clean"]}


def run(args: argparse.Namespace) -> object:
    for option, actions in _ACTIONS_OF.items():
        if getattr(args, option) is not None and args.action not in actions:
            raise ConfigError(f"--{option.replace('_', '-')} is an option of `cache {actions[0]}`. Leave it out.")
    names = [word for word in args.overrides if args.action == "remove" and "=" not in word]
    args.overrides = [word for word in args.overrides if word not in names]
    data = settings.compose(args)
    folder = cache_folder(data.get("cache_dir"))
    if args.action == "remove":
        if not names:
            raise ConfigError("`cache remove` needs a cache's name. `lazydata cache list` gives them.")
        return admin.remove(folder, names, bool(args.dry_run))
    place = _place(data) if settings.has_source(data) else None
    if args.action == "list":
        return admin.list_caches(folder, place)

    from lightning_lazydata.tools.cache import clean, verify

    if args.action == "verify":
        return verify.verify(folder, place, bool(args.repair))
    return clean.clean(folder, place, CLEAN_DAYS if args.older_than is None else args.older_than, bool(args.dry_run))


def _place(data: dict[str, Any]) -> str:
    """Where the config's source is. One with a root needs no DataModule to tell."""
    source = data.get("source")
    if isinstance(root := source.get("root") if isinstance(source, dict) and "_target_" not in source else source, str):
        root = root.removeprefix("file://")
        return root.rstrip("/") if "://" in root else str(config.absolute(root, "data.source.root"))
    return settings.build(data).module_state.settings.any_source.place()

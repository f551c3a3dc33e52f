"""Saves splits as list files, and notices when the rows of a saved list of positions have changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lazydata.accept import Check
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.files.atomic import atomic_write, read_json, write_json
from lightning_lazydata.files.user_files import text_lines
from lightning_lazydata.index.columns import Texts
from lightning_lazydata.index.index import Index
from lightning_lazydata.splits.assign import Splits
from lightning_lazydata.splits.contents import SampleSet
from lightning_lazydata.splits.named import find_list, load_whole
from lightning_lazydata.splits.names import LABELLED_SPLITS
from lightning_lazydata.splits.spec import SplitSpec

#: Beside a list of positional keys lies a file with this after its name, which has a hash of the rows' contents.
_ROWS, _ROWS_FORMAT = ".rows", 1


def save(index: Index, contents: Any, splits: Splits, folder: Path, overwrite: bool) -> dict[str, Any]:
    """Writes a list file for each split, and returns the `split` argument that reads them.

    With `contents`, it notes beside each list which contents its keys stand for.
    """
    index = load_whole(index, "save_split", "The same files and data.split always give the same split.")
    if folder.is_file():
        raise ConfigError(f"save_split: {folder} is a file. Give a folder for the lists.")
    files = {name: folder / f"{name}.txt" for name in LABELLED_SPLITS}
    lists = {
        file: _text(index.keys.take(splits[name])) if name in splits.rows else None for name, file in files.items()
    }
    shares = [name for name in files if name == "train" or name not in splits.from_source]
    try:
        _replace_lists(lists, index.keys, overwrite)
        for name in splits.rows.keys() & shares if contents is not None else ():
            write_json(Path(f"{files[name]}{_ROWS}"), _rows_note(index, contents, splits[name]))
    except OSError as error:
        raise ConfigError(f"save_split: {folder} cannot be written ({error}). Choose another folder.") from error
    return {name: str(files[name]) if name in splits.rows else 0 for name in shares}


def check_rows(data: SampleSet, splits: Splits, spec: SplitSpec, folder: Path | None) -> None:
    """Raises if the keys of a saved list now stand for other contents. A list that was edited since is not checked."""
    for name in splits.rows.keys() & spec.by_key:
        path = isinstance(share := spec.shares[name], str) and find_list(share, folder, f"data.split.{name}")
        if not path or (saved := read_json(Path(f"{path}{_ROWS}"))).get("format") != _ROWS_FORMAT:
            continue
        now = _rows_note(data.index, data.contents, splits[name])
        if saved.get("keys") == now["keys"] and saved.get("contents") != now["contents"]:
            Check.CHANGED_SPLIT.refuse(
                f"{path} lists rows by their numbers, and other samples are in those rows than when it was saved. "
                "Restore the data. To keep a split while rows come and go, give a table a key column, or set "
                "data.split.stable.",
                error=ConfigError,
            )


def _rows_note(index: Index, contents: Any, rows: Array) -> dict[str, int]:
    keys = SampleSet(index, index.hashes, rows).fingerprint(keys=False)
    return {"format": _ROWS_FORMAT, "keys": keys, "contents": SampleSet(index, contents, rows).fingerprint()}


def _replace_lists(wanted: Mapping[Path, bytes | None], known: Texts, overwrite: bool) -> None:
    """Writes each file. For None it removes the file, as an old list would overlap the new ones.

    `known` is every key of the data. A file that lists none of them is never replaced.
    """
    # Each file is read only once, since other ranks may be saving the same split. Git on Windows changes line ends.
    existing = {path: "".join(text_lines(path, "latin-1")).encode("latin-1") for path in wanted if path.exists()}
    replaced = {path: content for path, content in existing.items() if content != wanted[path]}
    for path, content in replaced.items():
        # The data itself is often called train.txt.
        lines = set(content.decode("utf-8-sig", "replace").split("\n")) - {""}
        if lines and lines.isdisjoint(known):
            raise ConfigError(f"{path} lists no key of this data, so it is never replaced. Choose another folder.")
    if replaced and not overwrite:
        raise ConfigError(f"{next(iter(replaced))} holds another split. Choose another folder, or pass overwrite=True.")
    # All old lists are removed before any is written, so that a crash leaves no mix of two splits.
    for path in replaced:
        path.unlink(missing_ok=True)
    for path, text in wanted.items():
        if text is not None and text != existing.get(path):
            with atomic_write(path) as file:
                file.write(text)


def _text(keys: Texts) -> bytes:
    if broken := next((key for key in keys if "\n" in key or "\r" in key), None):
        raise ConfigError(f"The key {broken!r} has a line break, so a list file cannot hold it. Rename the sample.")
    return "".join(f"{key}\n" for key in keys).encode("utf-8", "backslashreplace")

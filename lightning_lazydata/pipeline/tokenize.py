"""`Tokenize`: the step that turns a sample's text into token ids."""

import copy
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.pipeline.step import Step
from lightning_lazydata.sample import Sample

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


class Tokenize:
    """Replaces `text` with `input_ids`. In `fixed` the ids are cached; in `train` and `eval` they are made live.

    Args:
        tokenizer: a name on the Hugging Face Hub, a `tokenizer.json` or its folder, a tokenizer of `tokenizers` or
            `transformers`, or a function from a text to its ids, or to a mapping with `input_ids`. A name is loaded
            when it is first needed.
        max_length: the most ids that a text keeps. A Hugging Face tokenizer's special tokens are among them.
        pad_id: what batches are padded with. By default the tokenizer's padding token, or else 0.
    """

    def __init__(self, tokenizer: Any, max_length: int | None = None, pad_id: int | None = None) -> None:
        if not (isinstance(tokenizer, str | os.PathLike) or callable(tokenizer) or _is_rust(tokenizer)):
            raise ConfigError(f"Tokenize.tokenizer cannot be {tokenizer!r}. Give a tokenizer, its name, or a function.")
        self._given = tokenizer
        self.max_length = None if max_length is None else config.whole_number(max_length, "Tokenize.max_length")
        self._pad_id = None if pad_id is None else config.whole_number(pad_id, "Tokenize.pad_id", 0)

    @functools.cached_property
    def _loaded(self) -> tuple[Any, int]:
        """The function or the tokenizer of `tokenizers`, and the id to pad with."""
        given = self._given
        pad_id = getattr(given, "pad_token_id", None)
        if not self.runs_user_code:
            named = isinstance(given, str | os.PathLike)
            given = _load(os.fspath(given)) if named else copy.deepcopy(getattr(given, "backend_tokenizer", given))
            known = [pad_id, (given.padding or {}).get("pad_id"), *map(given.token_to_id, _PAD_TOKENS)]
            pad_id = next((one for one in known if one is not None), None)
            # Some files set these, for batches of a fixed length.
            given.no_padding()
            given.no_truncation()
            if self.max_length:
                given.enable_truncation(self.max_length)
        return given, (pad_id or 0) if self._pad_id is None else self._pad_id

    @property
    def runs_user_code(self) -> bool:
        given = self._given
        return not (isinstance(given, str | os.PathLike) or _is_rust(getattr(given, "backend_tokenizer", given)))

    @property
    def pad_id(self) -> int:
        return self._loaded[1]

    @property
    def vocab_size(self) -> int:
        """How many ids there are, to size a model by."""
        if not _is_rust(tokenizer := self._loaded[0]):
            raise ConfigError("Only a Hugging Face tokenizer tells its vocab_size. Take it from your own.")
        return int(tokenizer.get_vocab_size())

    def __call__(self, sample: Sample) -> Sample:
        if not isinstance(text := sample.get("text"), str):
            raise TypeError("the sample has no text, or has been tokenized already")
        tokenizer = self._loaded[0]
        made = tokenizer.encode(text).ids if _is_rust(tokenizer) else tokenizer(text)
        fields = {name: value for name, value in sample.items() if name != "text"}
        for name, values in (made if isinstance(made, Mapping) else {"input_ids": made}).items():
            array = np.asarray(values)
            if array.ndim != 1 or (len(array) and array.dtype.kind not in "biu"):
                raise TypeError(f"the tokenizer gave {name} as {array.dtype} of shape {array.shape}, not a row of ids")
            fields[name] = array[: self.max_length].astype(np.int32 if np.abs(array).max(initial=0) < 2**31 else int)
        if "input_ids" not in fields:
            raise TypeError("the tokenizer gave a mapping without input_ids")
        return fields

    def __getstate__(self) -> dict[str, Any]:
        # The tokenizer itself, not its name: workers then need no network, and the cache notices a new vocabulary.
        tokenizer, pad_id = self._loaded
        return {"tokenizer": tokenizer, "max_length": self.max_length, "pad_id": pad_id}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._given, self.max_length, self._pad_id = state["tokenizer"], state["max_length"], state["pad_id"]
        self.__dict__["_loaded"] = self._given, self._pad_id

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokenize":
        if not self.runs_user_code:
            return self
        return Tokenize(copy.deepcopy(self._given, memo), self.max_length, self._pad_id)


def _is_rust(tokenizer: Any) -> bool:
    return type(tokenizer).__module__ == "tokenizers"


def _load(name: str) -> Any:
    kind = config.extra("tokenizers", "text").Tokenizer
    path = config.absolute(name, "Tokenize.tokenizer")
    try:
        if path.exists():
            return kind.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        return kind.from_pretrained(name)
    # The library raises plain Exceptions.
    except Exception as error:
        raise ConfigError(
            f"Tokenize cannot load the tokenizer {name!r} ({str(error).strip().splitlines()[0]}). Give the name of a "
            "Hub model that has a tokenizer.json, the path of such a file, or a tokenizer that you have loaded."
        ) from error


def pad_id_of(steps: Iterable[Step]) -> int:
    """What the batches of a way through these steps are padded with."""
    return next((step.transform.pad_id for step in steps if isinstance(step.transform, Tokenize)), 0)

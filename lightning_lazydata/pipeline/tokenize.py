"""`Tokenize`: the step that turns a sample's text into token ids."""

import copy
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.libraries.step import Step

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
        if not (isinstance(tokenizer, str | os.PathLike) or callable(tokenizer) or _backend_tokenizer(tokenizer)):
            raise ConfigError(f"Tokenize.tokenizer cannot be {tokenizer!r}. Give a tokenizer, its name, or a function.")
        self._tokenizer = tokenizer
        self.max_length = None if max_length is None else config.whole_number(max_length, "Tokenize.max_length")
        self._pad_id = None if pad_id is None else config.whole_number(pad_id, "Tokenize.pad_id", 0)

    @property
    def runs_user_code(self) -> bool:
        """Internal: whether the tokenizer is a function, and not a Hugging Face tokenizer or its name."""
        return not (isinstance(self._tokenizer, str | os.PathLike | bytes) or _backend_tokenizer(self._tokenizer))

    @functools.cached_property
    def _definition(self) -> bytes:
        """The Hugging Face tokenizer, as the bytes of its `tokenizer.json`."""
        if isinstance(given := self._tokenizer, bytes):
            return given
        return str((_backend_tokenizer(given) or _load(os.fspath(given))).to_str()).encode()

    @functools.cached_property
    def pad_id(self) -> int:
        known = [self._pad_id, getattr(self._tokenizer, "pad_token_id", None)]
        if not self.runs_user_code:
            known += map(_encoder(self._definition, self.max_length).token_to_id, _PAD_TOKENS)
        return int(next((one for one in known if one is not None), 0))

    @property
    def vocab_size(self) -> int:
        """The number of token ids, for the size of a model's embedding."""
        if self.runs_user_code:
            raise ConfigError("Only a Hugging Face tokenizer tells its vocab_size. Take it from your own.")
        return int(_encoder(self._definition, self.max_length).get_vocab_size())

    def __call__(self, sample: Sample) -> Sample:
        if not isinstance(text := sample.get("text"), str):
            raise TypeError("the sample has no text, or has been tokenized already")
        fields = {name: value for name, value in sample.items() if name != "text"}
        if not self.runs_user_code:
            ids = np.array(_encoder(self._definition, self.max_length).encode(text).ids, np.int32)
            return {"input_ids": ids, **fields}
        encoded = self._tokenizer(text)
        for name, values in (encoded if isinstance(encoded, Mapping) else {"input_ids": encoded}).items():
            array = np.asarray(values)
            if array.ndim != 1 or (len(array) and array.dtype.kind not in "biu"):
                raise TypeError(f"the tokenizer gave {name} as {array.dtype} of shape {array.shape}, not a row of ids")
            fields[name] = array[: self.max_length].astype(np.int32 if np.abs(array).max(initial=0) < 2**31 else int)
        if "input_ids" not in fields:
            raise TypeError("the tokenizer gave a mapping without input_ids")
        return fields

    def __getstate__(self) -> dict[str, Any]:
        # The tokenizer itself, not its name: workers then need no network, and the cache notices a new vocabulary.
        # This is also the step's fingerprint, so its keys may never change.
        state = {"tokenizer": self._tokenizer, "max_length": self.max_length, "pad_id": self.pad_id}
        if self.runs_user_code:
            return state
        return {**state, "tokenizer": self._definition, "tokenizers": _tokenizers().__version__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._tokenizer, self.max_length, self._pad_id = state["tokenizer"], state["max_length"], state["pad_id"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tokenize":
        # A copy goes through `__getstate__`, which would download a named tokenizer in every rank's constructor.
        if isinstance(self._tokenizer, str | os.PathLike | bytes):
            return self
        clone = Tokenize.__new__(Tokenize)
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone


def _tokenizers() -> Any:
    return config.extra("tokenizers", "text")


def _backend_tokenizer(given: Any) -> Any:
    """The `tokenizers.Tokenizer` that this is, or that a tokenizer of `transformers` wraps; or else None."""
    inner = getattr(given, "backend_tokenizer", given)
    return inner if type(inner).__module__ == "tokenizers" and hasattr(inner, "to_str") else None


@functools.lru_cache(maxsize=4)
def _encoder(definition: bytes, max_length: int | None) -> Any:
    """Builds the tokenizer, with `max_length` in place of any padding and truncation that its file sets."""
    library = _tokenizers()
    tokenizer = library.Tokenizer.from_str(definition.decode())
    # Release 1.0 of tokenizers changed how these are set.
    if hasattr(tokenizer, "compile"):
        tokenizer.padding, tokenizer.truncation = None, max_length and library.Truncation(max_length)
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length) if max_length else tokenizer.no_truncation()
    return tokenizer


def _load(name: str) -> Any:
    kind = _tokenizers().Tokenizer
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
    """The padding id of the first `Tokenize` among the steps, or 0 if there is none."""
    return next((step.transform.pad_id for step in steps if isinstance(step.transform, Tokenize)), 0)

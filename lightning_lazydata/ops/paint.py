"""The ops that change an image's values and move nothing: colour, blur and holes. No other kind of field gets them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_lazydata.fields.sample import Array


class Paint(NamedTuple):
    """A call of `kernel(image, out, *arguments)`, which returns the result. `out` is the image itself, or None.

    The kernel may write to the image only if it is `out`.
    """

    kernel: Callable[..., Array]
    arguments: tuple[Any, ...] = ()

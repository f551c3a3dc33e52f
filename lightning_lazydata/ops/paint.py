"""The ops that change an image's values and move nothing: colour, blur and holes. No other kind of field gets them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.tables import look_up


class Paint(NamedTuple):
    """A call of `kernel(image, out, *arguments)`, which returns the result. `out` is the image itself, or None.

    The kernel may write to the image only if it is `out`.
    """

    kernel: Callable[..., Array]
    arguments: tuple[Any, ...] = ()
    #: Whether a pixel's new value depends on nothing but its old one, so that a crop may come first.
    is_pointwise: bool = False

    @classmethod
    def table(cls, levels: Array) -> "Paint":
        """The op that looks up each level of a uint8 image: in one table of 256, or in a row for each channel."""
        return cls(look_up, (levels,), is_pointwise=True)

    def size_after(self, size: tuple[int, ...]) -> tuple[int, ...]:
        return size

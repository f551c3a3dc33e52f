"""The table of rules. A rule stands in for one class of transform, and gives the same pixels without calling it.

It draws from the library's generator in the library's order, never sees a pixel, and returns ops. To add one:

    @rule("albumentations.RandomRotate90", {})
    def _rotate90(transform, form):
        return Rule(lambda size: QUARTER_TURNS[transform.get_params()["factor"]])

Masks, boxes, extra images and `to_source` then follow. The arguments after the name are examples. The first is compared
with the library on first use, and a property test compares them all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.libraries.step import Step, Takes, Traits
from lightning_lazydata.ops.geometry import Crop, Flip, Pad, Resize, Size
from lightning_lazydata.ops.simplify import PixelOp
from lightning_lazydata.seeds import Uniforms

#: The ops that a batch can be drawn as.
BatchOp = Crop | Pad | Flip | Resize


class Unsupported(Exception):
    """A fast way to run a step does not hold for this case, so a slower one is taken. The message says why."""


def require(holds: object, why: str = "it has no rule for these arguments or fields") -> None:
    if not holds:
        raise Unsupported(why)


class Form(NamedTuple):
    """What a rule may know of the samples that it is made for."""

    dtype: np.dtype[Any]
    channels: int
    #: What moves with the image: `mask` for any field that takes the nearest value, `map` for one that is
    #: interpolated, `scaled` if one is larger than the image, `boxes` and `keypoints`.
    fields: frozenset[str] = frozenset()
    takes: Takes = "keywords"
    #: 3 for a volume or a clip.
    axes: int = 2

    @property
    def is_rgb(self) -> bool:
        return self.dtype == np.uint8 and self.channels == 3

    @property
    def has_coordinates(self) -> bool:
        return "boxes" in self.fields or "keypoints" in self.fields


RGB = Form(np.dtype(np.uint8), 3)


class Rule(NamedTuple):
    """Draws one transform's ops."""

    #: For one image of this size. Where the step has the trait `fires`, that has been drawn already.
    draw: Callable[[Size], Sequence[PixelOp]]
    #: For a batch. It gets the images' sizes, each sample's random numbers, and which samples the step runs on.
    draw_many: Callable[[Array, Uniforms, Array], Sequence[BatchOp]] | None = None
    #: The most random numbers that `draw_many` takes for a sample.
    most_draws: int = 0
    #: The form after the ops, if they change the image's dtype or its number of channels.
    gives: Form | None = None
    #: Replaces `draw` for a crop whose place depends on the sample's boxes. It gets them as x0, y0, x1, y1.
    draw_by_boxes: Callable[[Size, Array], Sequence[PixelOp]] | None = None


class Choice(NamedTuple):
    """The rule of a container, such as OneOf. It draws which of the container's `transforms` run, in which order."""

    #: It takes `forced`, which tells the container to run whatever its own `p`.
    draw: Callable[[bool], Sequence[int]]
    #: Whether the chosen transforms run whatever their `p`, as in a OneOf.
    forces: bool = False


#: Makes the rule of a transform for samples of one form, or raises Unsupported.
MakeRule = Callable[[Any, Form], Rule | Choice]
_M = TypeVar("_M", bound=MakeRule)
#: The arguments for a class, or a function that takes the class and makes a transform.
Example = dict[str, Any] | Callable[[Any], Any]


class Entry(NamedTuple):
    make: MakeRule
    examples: tuple[Example, ...]

    def example(self, kind: type, number: int = 0) -> Any:
        example = self.examples[number]
        return example(kind) if callable(example) else kind(**example)


#: By the library's and the class's name. torchvision's v1 and v2 share an entry.
RULES: dict[str, Entry] = {}


def rule_of(step: Step, traits: Traits) -> MakeRule | None:
    """The function that makes a step's rule, if its class has one. `checked_rule` also tests it first."""
    return RULES[traits.rule_name].make if traits.rule_name in RULES else None


def rule(name: str, *examples: Example) -> Callable[[_M], _M]:
    """Enters a function in the table."""

    def enter(make: _M) -> _M:
        RULES[name] = Entry(make, examples)
        return make

    return enter

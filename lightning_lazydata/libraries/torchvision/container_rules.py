"""Rules for torchvision's containers. Each draws which of its transforms run, and those take their own way."""

from collections.abc import Callable
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_lazydata.libraries.rules import Choice, Form, require, rule
from lightning_lazydata.libraries.torchvision import draws, traits


def _holding(*names: str, **arguments: Any) -> Callable[[Any], Any]:
    """The example of a container that holds default transforms of its own version."""
    return lambda kind: kind([getattr(v2 if ".v2." in kind.__module__ else v1, name)() for name in names], **arguments)


def _check(container: Any, form: Form, runs_one: bool) -> None:
    """Raises unless its transforms give the same, one by one, as they do inside it."""
    draws.require_unconverted(form)
    inside = list(container.transforms)
    require(all(traits.form(inner, form.takes) == form.takes for inner in inside))
    require(not any(traits.conversion(part) for part in traits.nested(container)))
    # Otherwise each expects just what the one before it returns.
    require(runs_one or not traits.may_return_anything(container))
    if form.fields and not traits.leaves_annotations(container):
        # The library hands its transforms every field, marks lost keypoints once, and checks scaled maps first.
        require(all(map(traits.is_v2, traits.nested(container))) and "scaled" not in form.fields)
        require(runs_one or "keypoints" not in form.fields)


@rule(
    "torchvision.RandomApply", _holding("RandomVerticalFlip"), _holding("RandomInvert", "RandomHorizontalFlip", p=0.8)
)
def _random_apply(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=len(container.transforms) == 1)
    fires, every = draws.coin(container), range(len(container.transforms))
    return Choice(lambda forced: every if fires() else ())

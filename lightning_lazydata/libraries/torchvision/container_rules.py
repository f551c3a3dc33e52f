"""Rules for torchvision's containers. Each draws which of its transforms run, and those take their own way."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from lightning_lazydata.libraries.containers import nested
from lightning_lazydata.libraries.rules import Choice, Form, require, rule
from lightning_lazydata.libraries.torchvision import draws, traits


def _example(*names: str, **arguments: Any) -> Callable[[Any], Any]:
    """The example of a container that holds default transforms of its own version."""
    return lambda kind: kind([getattr(v2 if ".v2." in kind.__module__ else v1, name)() for name in names], **arguments)


def _check(container: Any, form: Form, runs_one: bool) -> None:
    """Raises Unsupported if its transforms, run as steps of their own, would not give what they give inside it."""
    draws.require_unconverted(form)
    require(all(traits.input_type(inner, form.takes) == form.takes for inner in container.transforms))
    require(not any(traits.conversion(part) for part in nested(container)))
    # Otherwise each expects just what the one before it returns.
    require(runs_one or not traits.may_return_anything(container))
    if form.fields and not traits.leaves_annotations(container):
        # The library hands its transforms every field, marks lost keypoints once, and checks scaled maps first.
        require(all(map(traits.is_v2, nested(container))) and "scaled" not in form.fields)
        require(runs_one or "keypoints" not in form.fields)


@rule(
    "torchvision.RandomApply", _example("RandomVerticalFlip"), _example("RandomInvert", "RandomHorizontalFlip", p=0.8)
)
def _random_apply(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=len(container.transforms) == 1)
    fires, every = draws.coin(container), range(len(container.transforms))
    return Choice(lambda forced: every if fires() else ())


@rule("torchvision.RandomChoice", _example("RandomInvert", "RandomVerticalFlip", "RandomGrayscale", p=[1, 2, 3]))
def _random_choice(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=True)
    if not traits.is_v2(container):
        every = range(len(container.transforms))
        return Choice(lambda forced: random.choices(every, container.p))
    weights = torch.tensor(container.p, device="cpu")
    return Choice(lambda forced: torch.multinomial(weights, 1).tolist())


@rule("torchvision.RandomOrder", _example("RandomInvert", "RandomHorizontalFlip", "RandomAutocontrast"))
def _random_order(container: Any, form: Form) -> Choice:
    _check(container, form, runs_one=False)

    def shuffled(forced: bool) -> list[int]:
        random.shuffle(order := list(range(len(container.transforms))))
        return order

    in_v2 = traits.is_v2(container)
    return Choice((lambda forced: torch.randperm(len(container.transforms)).tolist()) if in_v2 else shuffled)


@rule("torchvision.Compose", _example("RandomInvert", "RandomVerticalFlip"))
def _compose(container: Any, form: Form) -> Choice:
    """A Compose is a step only inside another container."""
    _check(container, form, runs_one=False)
    return Choice(lambda forced: range(len(container.transforms)))

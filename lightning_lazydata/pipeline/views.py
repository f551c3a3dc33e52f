"""`Views`: a step that makes several views of an image."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.libraries.step import Step

MOST_VIEWS = 1000


class Views:
    """A step that turns the image into a list of independently drawn views, as SimCLR and multi-crop need.

    `Views(steps)` runs one list of steps twice, or `count` times. `Views([weak, strong])` gives one view for each list
    of steps, and `Views([large, small], count=[2, 6])` gives eight. Later steps run on each view.
    """

    def __init__(self, transforms: Any, count: int | Sequence[int] | None = None) -> None:
        transforms = config.plain(transforms)
        counts: Any = count
        if isinstance(count, str) or not isinstance(count, Sequence):
            if _has_several_lists(transforms, count):
                counts = [1] * len(transforms)
            else:
                transforms, counts = [transforms], [2 if count is None else count]
        elif not isinstance(transforms, list | tuple | dict):
            raise ConfigError("Views has a list of counts for one transform. Give one count, or a list of transforms.")
        # In a config the lists have names, so that Hydra can edit them.
        self.transforms = list(transforms.values() if isinstance(transforms, dict) else transforms)
        self.count = [config.whole_number(number, "Views.count") for number in counts]
        if sum(self.count) > MOST_VIEWS:
            raise ConfigError(
                f"Views.count asks for {sum(self.count):,} views of each image. Give {MOST_VIEWS:,} at most."
            )
        if not self.count or len(self.count) != len(self.transforms):
            raise ConfigError(
                f"Views has {len(self.count)} counts for {len(self.transforms)} lists of steps. Give one each."
            )

    def __call__(self, sample: Any) -> Any:
        raise TypeError("Views works only as a step of a Pipeline's train or eval stage.")


def _has_several_lists(transforms: Any, count: Any) -> bool:
    """Whether `transforms` is a list of steps for each view, and not one list of steps. Raises if that is unclear."""
    items = list(transforms.values()) if isinstance(transforms, dict) else transforms
    if not isinstance(items, list | tuple) or len(items) < 2:
        return False
    names = list(map(str, transforms)) if isinstance(transforms, dict) else [""] * len(items)
    lists = list(map(_is_list_of_steps, names, items))
    composes = [type(item).__name__ == "Compose" for item in items]
    if not (any(lists) or all(composes)):
        return False
    # In a list, a mapping with one step may be a step or a list of steps, so it goes by the other items.
    could_be = [isinstance(item, dict) and "_target_" not in item and not names[0] for item in items]
    if count is None and any(lists) and all(map(any, zip(lists, composes, could_be, strict=True))):
        return True
    raise ConfigError(
        "Views has several lists of steps, which could be chained or give a view each. For one view from each, "
        f"give count={[1] * len(items)}. To chain them, put their steps in one list."
    )


def _is_list_of_steps(name: str, item: Any) -> bool:
    """`name` is its key in a config, if it has one. A step's key is its class's name, unless it has a `_target_`."""
    if isinstance(item, dict) and "_target_" not in item:
        return name[:1].islower() if name else len(item) != 1
    return isinstance(item, list | tuple)


def is_function(step: Step) -> bool:
    """Whether the step is a function of the sample dict."""
    return step.takes == "sample" and not isinstance(step.transform, Views)


def every_step(steps: Iterable[Step], with_views: bool = False) -> Iterator[Step]:
    """The steps, with those inside each `Views` in its place. `with_views` gives the `Views` itself too."""
    for step in steps:
        is_views = isinstance(step.transform, Views)
        if with_views or not is_views:
            yield step
        for branch in step.transform.transforms if is_views else ():
            yield from every_step(branch)

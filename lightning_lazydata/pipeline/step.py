"""`Step`, one transform of a stage, and `Views`, a step that makes several views of an image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_lazydata import config
from lightning_lazydata.errors import ConfigError

# What a step is called with: albumentations' keywords, the sample dict, or the image in the form that it would have
# had at this place in a torchvision Compose.
Takes = Literal["keywords", "sample", "pil", "tensor", "float"]


@dataclass(frozen=True)
class Step:
    """One transform of a stage, with its name and the type of input that it takes."""

    name: str
    transform: Any
    takes: Takes
    #: The limits below which a box is dropped, from the albumentations Compose that the step was in.
    box_limits: Mapping[str, float] = field(default_factory=dict)


class Views:
    """A step that turns the image into a list of independently drawn views, as SimCLR and multi-crop need.

    `Views(steps, count=2)` runs the steps twice. With a count for each of several lists of steps,
    `Views([large, small], count=[2, 6])` gives eight views. Later steps run on each view.
    """

    def __init__(self, transforms: Any, count: int | Sequence[int] = 2) -> None:
        several = isinstance(count, Sequence) and not isinstance(count, str)
        transforms = config.plain(transforms)
        if not several:
            transforms = [transforms]
        elif not isinstance(transforms, list | tuple | dict):
            raise ConfigError("Views has a list of counts for one transform. Give one count, or a list of transforms.")
        # In a config the lists have names, so that Hydra can edit them.
        self.transforms = list(transforms.values() if isinstance(transforms, dict) else transforms)
        counts: Any = count if several else [count]
        self.count = [config.whole_number(number, "Views.count") for number in counts]
        if not self.count or len(self.count) != len(self.transforms):
            raise ConfigError(
                f"Views has {len(self.count)} counts for {len(self.transforms)} lists of steps. Give one each."
            )

    def __call__(self, sample: Any) -> Any:
        raise TypeError("Views works only as a step of a Pipeline's train or eval stage.")


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, and those inside each `Views`."""
    for step in steps:
        yield step
        if isinstance(step.transform, Views):
            for branch in step.transform.transforms:
                yield from every_step(branch)

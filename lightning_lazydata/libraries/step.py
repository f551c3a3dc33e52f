"""`Step`, one transform of a stage, and `Traits`, what is known of it without running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.fields.sample import ResizePlan, Sample
from lightning_lazydata.ops.replay import Replay

MOST_ENLARGED_ASPECT = 200

#: What a step is called with: albumentations' keywords, the sample dict, or the image in the form that it would have
#: had at this place in a torchvision Compose.
Takes = Literal["keywords", "sample", "pil", "tensor", "float"]


@dataclass(frozen=True)
class Step:
    """One transform of a stage, with its name and the type of input that it takes. All four identify caches."""

    name: str
    transform: Any
    takes: Takes
    #: The limits below which a box is dropped, from the albumentations Compose that the step was in.
    box_limits: Mapping[str, float] = field(default_factory=dict)


class Call(Protocol):
    """Runs a step in its library, on a sample with one image.

    It adds what it did to `replays`, if that is given. `forced` is albumentations' `force_apply`.
    """

    def __call__(self, sample: Sample, replays: list[Replay] | None = None, forced: bool = False) -> Sample: ...


class PartnerNeed(NamedTuple):
    """The other samples that a transform needs, as Mosaic does."""

    samples: int
    #: Whether it takes samples, and not only their images.
    whole: bool


@dataclass(frozen=True)
class Traits:
    """What a step does, as far as its classes and arguments tell. The defaults are those of a function."""

    #: The transforms that it is made of, itself first.
    parts: tuple[Any, ...]
    #: Its key in the table of rules, such as `albumentations.RandomCrop`.
    rule_name: str | None = None
    #: Whether it runs code of which nothing is known, such as the user's own.
    is_opaque: bool = True
    #: What it may draw from: the stage's own generators, torch's global one, or any that Python can reach.
    generators: Literal["stage", "torch", "any"] = "any"
    #: Draws whether the step runs on a sample, given `forced`. None unless that is the library's first draw.
    fires: Callable[[bool], bool] | None = None
    #: The chance with which `fires` says yes.
    p: float = 1
    #: The first of its parts whose `p` is between 0 and 1: its path within the step, such as `.Blur`, and that `p`.
    chance: tuple[str, float] | None = None

    #: Whether one of its parts works on all three axes of a volume.
    is_3d: bool = False
    #: Whether it is known to change the image's geometry.
    moves: bool = False
    #: The parts that do more than crop, pad, flip, turn by right angles or resize.
    warping: tuple[str, ...] = ()
    #: Whether it may cut off a part of the image, or warp it.
    cuts: bool = False
    #: Whether it may trim a box to the part that its holes do not cover, although instance masks stay whole.
    trims_boxes: bool = False
    #: Whether its border shows copies of objects, to which its library gives no boxes.
    repeats_unboxed: bool = False
    #: Whether it may interpolate between pixels.
    blends: bool = False
    #: Whether it may swap left and right.
    mirrors: bool = False
    #: Whether its call can record what it did.
    records: bool = False
    #: Whether masks, boxes and keypoints come out as they went in.
    leaves_annotations: bool = False
    #: Whether it leaves every box in full view.
    keeps_boxes: bool = False
    #: Whether it resizes the whole image by a fixed rule, and does nothing else.
    only_resizes: bool = False
    #: If a large JPEG may be decoded at a reduced scale for it, the function that gives the size after it.
    resize_plan: ResizePlan | None = None
    #: The length that it scales an image's shorter side to, or 0.
    shorter_side: int = 0

    #: Whether there is a Normalize among its parts.
    normalizes: bool = False
    #: Whether one of its parts converts the image to another dtype.
    converts: bool = False
    #: If it is a plain Normalize, its mean, its std, and the level that it takes for white, if it names one.
    normalization: tuple[Any, Any, float | None] | None = None
    #: Whether it is what `weights.transforms()` gives, which resizes, crops and normalizes in one.
    is_weights_preset: bool = False

    #: The other samples that it needs, by the field in which it looks for them.
    partners: Mapping[str, PartnerNeed] = field(default_factory=dict)
    #: The fields without a kind that it is called with. `metadata_fields` are those that it only reads.
    extra_fields: frozenset[str] = frozenset()
    metadata_fields: frozenset[str] = frozenset()

    @property
    def mosaic_field(self) -> str | None:
        """The field that holds the other samples of a mosaic, if it makes one."""
        return next((name for name, need in self.partners.items() if need.whole), None)

    @property
    def may_normalize(self) -> bool:
        return self.normalizes or self.is_weights_preset or self.is_opaque

    @property
    def may_rescale(self) -> bool:
        return self.may_normalize or self.converts


def refuse_sliver(height: int, width: int, shorter_side: float) -> None:
    """Raises if scaling the image's shorter side to this length would make a few pixels into a huge image."""
    if min(height, width) < shorter_side and max(height, width) > MOST_ENLARGED_ASPECT * min(height, width):
        raise UnreadableError(
            f"it is {height} by {width} pixels, and an image that is over {MOST_ENLARGED_ASPECT} times as long as it "
            "is wide is not enlarged by its shorter side (to keep it, resize by the longer side)"
        )

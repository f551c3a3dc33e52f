"""Thirty recipes of the kinds that libraries' tutorials and competition write-ups use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import albumentations as A
import cv2
from torchvision import transforms as v1
from torchvision.transforms import v2


@dataclass(frozen=True)
class Published:
    """A training recipe less its normalization, and the form of its stored samples."""

    stored: int
    steps: Callable[[], list[Any]]
    #: `mask` or `boxes`, if the samples have either.
    target: str | None = None
    channels: int = 3
    dtype: str = "uint8"


def _flips() -> list[Any]:
    return [A.HorizontalFlip(), A.VerticalFlip()]


def _crop_and_flip(library: Any) -> list[Any]:
    return [library.RandomResizedCrop(224), library.RandomHorizontalFlip()]


def _turn(**options: Any) -> Any:
    return A.Affine(scale=(0.9, 1.1), translate_percent=(-0.0625, 0.0625), rotate=(-15, 15), **options)


#: The ten whose mean is the headline.
HEADLINE = {
    "A competition's: turns, warp, hue, dropout": Published(
        256,
        lambda: [
            *(A.RandomResizedCrop((224, 224)), A.Transpose(), *_flips(), A.ShiftScaleRotate()),
            *(A.HueSaturationValue(), A.RandomBrightnessContrast(), A.CoarseDropout()),
        ],
    ),
    "torchvision v1 with rotation and jitter": Published(
        256,
        lambda: [*_crop_and_flip(v1), v1.RandomRotation(15), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandomGrayscale()],
    ),
    "v1 with AutoAugment": Published(256, lambda: [*_crop_and_flip(v1), v1.AutoAugment()]),
    "v2 on tensors with RandAugment": Published(256, lambda: [v2.ToImage(), *_crop_and_flip(v2), v2.RandAugment()]),
    "Grey X-rays with Affine": Published(
        512,
        lambda: [A.RandomResizedCrop((448, 448), (0.8, 1)), _turn(), A.RandomBrightnessContrast(), A.RandomGamma()],
        channels=1,
    ),
    "Masks with Affine and noise": Published(
        512,
        lambda: [
            *(A.HorizontalFlip(), _turn(), A.RandomCrop(384, 384)),
            *(A.RandomBrightnessContrast(), A.HueSaturationValue(), A.GaussNoise(p=0.2)),
        ],
        "mask",
    ),
    "Masks with RandomScale": Published(
        512,
        lambda: [A.RandomScale((-0.5, 1), p=1), A.PadIfNeeded(384, 384), A.RandomCrop(384, 384), A.HorizontalFlip()],
        "mask",
    ),
    "v2 with masks": Published(
        512, lambda: [v2.RandomResize(400, 800), v2.RandomCrop(384), v2.RandomHorizontalFlip()], "mask"
    ),
    "12 bands of uint16": Published(256, lambda: [A.RandomCrop(224, 224), A.D4()], channels=12, dtype="uint16"),
    "Boxes with Affine": Published(640, lambda: [_turn(), A.HueSaturationValue(), A.HorizontalFlip()], "boxes"),
}

#: Ten more that were profiled while the rules were written.
PROFILED = {
    "albumentations' classification": Published(
        256,
        lambda: [
            A.ShiftScaleRotate(0.05, 0.05, 15),
            A.RandomCrop(224, 224),
            A.RGBShift(),
            A.RandomBrightnessContrast(),
        ],
    ),
    "Skin lesions, with OneOf": Published(
        256,
        lambda: [
            *(A.Transpose(), *_flips(), A.RandomBrightnessContrast(p=0.75)),
            A.OneOf([A.MotionBlur(5), A.MedianBlur(5), A.GaussianBlur(5), A.GaussNoise((0.02, 0.1))], p=0.7),
            *(A.HueSaturationValue(10, 20, 10), _turn(p=0.85), A.Resize(224, 224), A.CoarseDropout(p=0.7)),
        ],
    ),
    "CIFAR with torchvision": Published(32, lambda: [v1.RandomCrop(32, 4), v1.RandomHorizontalFlip()]),
    "v2 on tensors with jitter": Published(
        256, lambda: [v2.ToImage(), *_crop_and_flip(v2), v2.RandomRotation(20), v2.ColorJitter(0.3, 0.3, 0.3, 0.1)]
    ),
    "v1 with RandomAffine, grey": Published(
        256, lambda: [v1.Resize(224), v1.RandomAffine(10, (0.1, 0.1), (0.9, 1.1)), v1.ColorJitter(0.2, 0.2)], channels=1
    ),
    "Aerial masks": Published(
        512, lambda: [A.RandomCrop(256, 256), *_flips(), A.RandomRotate90(), A.RandomGamma(), A.RGBShift()], "mask"
    ),
    "Masks with distortions": Published(
        256,
        lambda: [
            *(A.VerticalFlip(), A.RandomRotate90()),
            A.OneOf([A.GridDistortion(), A.OpticalDistortion()], p=0.3),
            *(A.CLAHE(p=0.2), A.RandomBrightnessContrast(), A.RandomGamma()),
        ],
        "mask",
    ),
    "v2 on tensors with masks": Published(
        512,
        lambda: [
            *(v2.ToImage(), v2.RandomResizedCrop(384, (0.3, 1)), v2.RandomHorizontalFlip()),
            *(v2.RandomRotation(10), v2.RandomPhotometricDistort()),
        ],
        "mask",
    ),
    "v2 with boxes": Published(
        640,
        lambda: [v2.RandomHorizontalFlip(), v2.RandomShortestSize([480, 560, 640]), v2.ColorJitter(0.2, 0.2)],
        "boxes",
    ),
    "4 bands of float32": Published(
        256, lambda: [*_flips(), A.RandomRotate90(), A.Rotate(30), A.RandomCrop(224, 224)], "mask", 4, "float32"
    ),
}

#: Ten that were first timed when the rules were finished.
HELD_OUT = {
    "Leaves, with SomeOf": Published(
        320,
        lambda: [
            *(A.RandomResizedCrop((256, 256), (0.5, 1)), A.D4()),
            A.SomeOf([A.RandomGamma(), A.ColorJitter(), A.Blur(3), A.ToGray(), A.Sharpen()], 2),
            A.CoarseDropout((1, 8), (8, 24), (8, 24)),
        ],
    ),
    "Rotate with a reflecting border": Published(
        256,
        lambda: [
            *(A.Rotate(30, border_mode=cv2.BORDER_REFLECT_101), A.RandomResizedCrop((224, 224)), A.HorizontalFlip()),
            A.OneOf([A.HueSaturationValue(), A.RandomBrightnessContrast(), A.RandomToneCurve()], p=0.8),
        ],
    ),
    "v2 on tensors with TrivialAugmentWide": Published(
        256, lambda: [v2.ToImage(), *_crop_and_flip(v2), v2.TrivialAugmentWide()]
    ),
    "v1 with RandomChoice": Published(
        256,
        lambda: [
            *(v1.RandomRotation(30), *_crop_and_flip(v1), v1.RandomVerticalFlip()),
            v1.RandomChoice([v1.RandomAutocontrast(), v1.RandomAdjustSharpness(2), v1.RandomPosterize(4)]),
        ],
    ),
    "v2 with RandomPerspective": Published(
        256, lambda: [*_crop_and_flip(v2), v2.RandomPerspective(0.3, 0.3), v2.RandomApply([v2.GaussianBlur(5)], 0.3)]
    ),
    "Grey scans with masks": Published(
        384,
        lambda: [A.HorizontalFlip(), A.ShiftScaleRotate(), A.RandomBrightnessContrast(), A.GaussianBlur(p=0.2)],
        "mask",
        channels=1,
    ),
    "Street scenes": Published(
        512,
        lambda: [
            *(A.RandomScale((-0.5, 1), p=1), A.PadIfNeeded(448, 448, fill_mask=255), A.RandomCrop(448, 448)),
            *(A.HorizontalFlip(), A.ColorJitter(0.3, 0.3, 0.3, 0.05, p=0.8)),
        ],
        "mask",
    ),
    "v2 with ScaleJitter and masks": Published(
        512,
        lambda: [
            v2.ScaleJitter((512, 512), (0.5, 2)),
            v2.RandomCrop(448, pad_if_needed=True),
            v2.RandomHorizontalFlip(),
        ],
        "mask",
    ),
    "6 bands of uint16 with masks": Published(
        320, lambda: [A.RandomResizedCrop((224, 224), (0.5, 1)), *_flips(), A.RandomRotate90()], "mask", 6, "uint16"
    ),
    "Boxes with a safe crop": Published(
        640,
        lambda: [
            A.RandomSizedBBoxSafeCrop(512, 512),
            A.HorizontalFlip(),
            A.RandomBrightnessContrast(),
            A.RGBShift(p=0.3),
        ],
        "boxes",
    ),
}

GROUPS = {"headline": HEADLINE, "profiled": PROFILED, "held-out": HELD_OUT}

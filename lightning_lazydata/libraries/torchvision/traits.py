"""Inspects torchvision's transforms, and others that take the image alone."""

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.libraries.containers import children, nested
from lightning_lazydata.libraries.rules import RULES
from lightning_lazydata.libraries.step import Step, Takes, Traits

_NEEDS_TENSOR = {"RandomErasing", "JPEG"}
_NEEDS_FLOATS = {"GaussianNoise", "LinearTransformation", "Normalize"}
# v1 transforms see only the image, but these move no pixels, so masks and boxes stay valid.
_PIXELS_ONLY = {"ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize"}
_PIXELS_ONLY |= {"RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomApply"}
_PIXELS_ONLY |= {"Compose", "RandomChoice", "RandomOrder", "RandomErasing", "Normalize", "ToPILImage"}
_PIXELS_ONLY |= {"ConvertImageDtype", "ToDtype"}
_V2_PIXELS_ONLY = {"GaussianNoise", "JPEG", "RGB", "RandomPhotometricDistort", "RandomChannelPermutation", "Identity"}
_CLIPPING = {"ColorJitter", "RandomPhotometricDistort", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"}
_CLIPPING |= {"RandomPosterize", "RandomSolarize", "AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"}
_WARPING = {"RandomAffine", "RandomRotation", "RandomPerspective", "ElasticTransform"}
# In v1, these draw from Python's generator.
_CHOOSING = {"RandomChoice", "RandomOrder"}
_KEEPS_ALL = {"Resize", "RandomResize", "RandomShortestSize", "ScaleJitter", "Pad", "RandomZoomOut"}
_KEEPS_ALL |= {"RandomHorizontalFlip", "RandomVerticalFlip", "SanitizeBoundingBoxes", "ClampBoundingBoxes"}
_PADDING = {"Pad", "RandomZoomOut", "RandomCrop", "CenterCrop", *_WARPING}
_TIMM_KEEPS_FORM = {"RandomResizedCropAndInterpolation", "RandAugment", "AutoAugment", "RandomErasing"}


def stock_name(transform: Any) -> str | None:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.") else None


def is_v2(transform: Any) -> bool:
    return type(transform).__module__.startswith("torchvision.transforms.v2")


def descends_from(transform: Any, module: str) -> bool:
    return any(kind.__module__.startswith(module) for kind in type(transform).__mro__)


def is_transform(value: Any) -> bool:
    return descends_from(value, "torchvision.") or bool(timm_name(value)) or is_processor(value)


def _called_class(transform: Any) -> type:
    """The class whose code runs when the transform is called, which is the user's own if it overrides that."""
    caller = "forward" if isinstance(transform, torch.nn.Module) else "__call__"
    return next((kind for kind in type(transform).__mro__ if caller in vars(kind)), type(transform))


def timm_name(transform: Any) -> str | None:
    kind = _called_class(transform)
    return kind.__name__ if kind.__module__.startswith("timm.") else None


def is_processor(value: Any) -> bool:
    is_one = any(kind.__name__ == "BaseImageProcessor" for kind in type(value).__mro__)
    return is_one and _called_class(value).__module__.startswith("transformers")


def unpack(transform: Any) -> list[Any] | None:
    """The transforms of a Compose or an `nn.Sequential`. None for anything else."""
    return children(transform) if type(transform) is torch.nn.Sequential or stock_name(transform) == "Compose" else None


def is_users(transform: Any) -> bool:
    return stock_name(transform) in (None, "Lambda")


def may_return_anything(transform: Any) -> bool:
    """Whether its result may be something other than one image of the type that it was given."""
    return any(
        (is_users(inner) and timm_name(inner) not in _TIMM_KEEPS_FORM) or stock_name(inner) in ("FiveCrop", "TenCrop")
        for inner in nested(transform)
    )


def check(transform: Any, where: str) -> None:
    for inner in nested(transform):
        name = stock_name(inner)
        if name in ("MixUp", "CutMix"):
            raise ConfigError(f"{where}: {name} mixes whole batches. Move it to data.pipeline.batch.")
        if name == "ConvertBoundingBoxFormat" and str(inner.format).rpartition(".")[2].upper() != "XYXY":
            raise ConfigError(
                f"{where}: boxes are xyxy pixels in every stage. Remove {name}, and convert in the model."
            )


def conversion(transform: Any) -> Takes | None:
    """For a mere conversion such as ToTensor, the image type that it produces. For any other transform, None."""
    name = stock_name(transform)
    if name == "ToTensor":
        return "float"
    if name == "ConvertImageDtype" or (name == "ToDtype" and transform.scale):
        dtypes = transform.dtype.values() if isinstance(transform.dtype, dict) else [transform.dtype]
        return "float" if torch.float32 in dtypes else "tensor" if transform.dtype == torch.uint8 else None
    if name in ("ToImage", "PILToTensor"):
        return "tensor"
    return "pil" if name == "ToPILImage" else None


def is_redundant(transform: Any) -> bool:
    """Whether it would do nothing here: batches are plain tensors, boxes are xyxy, and lost keypoints are marked."""
    return stock_name(transform) in ("ToPureTensor", "SanitizeKeyPoints", "ConvertBoundingBoxFormat")


def input_type(transform: Any, offered: Takes) -> Takes:
    """The image type to call the transform with, given the type that a Compose would have passed it."""
    names = {stock_name(inner) for inner in nested(transform)}
    if names & {"ToTensor", "ToImage", "PILToTensor"}:
        return offered
    # A fill that is given for tv_tensors.Image would not apply to a PIL image.
    for_tensors = any(tv_tensors.Image in fills(inner) for inner in nested(transform))
    if names & _NEEDS_FLOATS or (offered == "pil" and timm_name(transform) == "RandomErasing"):
        return "float"
    return "tensor" if offered == "pil" and (for_tensors or names & _NEEDS_TENSOR) else offered


def fills(transform: Any) -> dict[Any, Any]:
    """A transform's `fill` in v2's form: by type of input, with the key "others" for any type that is not named."""
    given = getattr(transform, "fill", {})
    return given if isinstance(given, dict) else {"others": given}


def fill_for(transform: Any, kind: type) -> Any:
    """What a transform pads this type of input with."""
    return fills(transform).get(kind, fills(transform).get("others")) or 0


def leaves_annotations(transform: Any) -> bool:
    return all(stock_name(inner) in _PIXELS_ONLY for inner in nested(transform))


def clips(part: Any) -> bool:
    """Whether a transform takes floats to be in 0-1, and cuts them down to that."""
    return stock_name(part) in _CLIPPING or (stock_name(part) == "GaussianNoise" and part.clip)


def traits_of(step: Step) -> Traits:
    transform, parts = step.transform, tuple(nested(step.transform))
    names, p = list(map(stock_name, parts)), getattr(transform, "p", None)
    has_rules = all(_rule_name(part) in RULES and stock_name(part) for part in parts)
    resizes = (part for part in parts if stock_name(part) == "Resize" and not part.max_size)
    movers = [part for part in parts if stock_name(part) not in (None, "Lambda", *_PIXELS_ONLY, *_V2_PIXELS_ONLY)]
    return Traits(
        parts,
        rule_name=_rule_name(transform),
        is_opaque=any(map(is_users, parts)),
        generators="torch" if has_rules and _CHOOSING.isdisjoint(names) else "any",
        chance=("", p) if names[0] and isinstance(p, float) and 0 < p < 1 else None,
        moves=bool(movers),
        cuts=any(stock_name(part) not in _KEEPS_ALL for part in movers),
        blends=any("nearest" not in str(getattr(part, "interpolation", "nearest")).lower() for part in movers),
        warping=tuple(name for name in names if name in _WARPING),
        records=is_v2(transform),
        leaves_annotations=leaves_annotations(transform),
        only_resizes=names[0] == "Resize",
        shorter_side=max((int(np.max(part.size)) for part in resizes if np.size(part.size) == 1), default=0),
        normalizes="Normalize" in names,
        converts=not {"ToDtype", "ConvertImageDtype", "LinearTransformation"}.isdisjoint(names),
        normalization=(transform.mean, transform.std, None) if names[0] == "Normalize" else None,
        is_weights_preset=any(map(_is_weights_preset, parts)),
    )


def _rule_name(transform: Any) -> str | None:
    kind = type(transform)
    is_hooked = any(getattr(transform, hooks, None) for hooks in ("_forward_hooks", "_forward_pre_hooks"))
    return None if is_hooked else f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def pad_masks_with(transform: Any, ignore_index: int) -> None:
    """Gives masks a fill of their own, unless the user has. Otherwise the library pads them with the image's."""
    for part in filter(_pads, nested(transform)):
        # CenterCrop has no fill. It gets one here, which our call and our rule read.
        given = getattr(part, "_fill", {"others": 0})
        if tv_tensors.Mask not in given and given.get("others") != ignore_index:
            part.fill = part._fill = {**given, tv_tensors.Mask: ignore_index}  # noqa: SLF001


def _pads(part: Any) -> bool:
    if not any(kind.__name__ in _PADDING and ".transforms.v2." in kind.__module__ for kind in type(part).__mro__):
        return False
    may_pad = getattr(part, "padding", None) or getattr(part, "pad_if_needed", True)
    return bool(may_pad) and getattr(part, "padding_mode", "constant") == "constant"


def _is_weights_preset(transform: Any) -> bool:
    return type(transform).__module__ == "torchvision.transforms._presets" and hasattr(transform, "mean")

"""The torchvision adapter: checks, inspects and runs its transforms, and others that take the image alone.

Those are timm's transforms and Hugging Face's image processors. Neither library is imported.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array, Sample, keep_boxes, mask_dtype, move_keypoints, with_channels
from lightning_lazydata.pipeline.adapters import vision_moves
from lightning_lazydata.pipeline.moves import Move
from lightning_lazydata.pipeline.step import Step, Takes

_NEEDS_TENSOR = {"RandomErasing", "JPEG"}
_NEEDS_FLOATS = {"GaussianNoise", "LinearTransformation", "Normalize"}
# v1 transforms see only the image, but these move no pixels, so masks and boxes stay valid.
_PIXELS_ONLY = {"ColorJitter", "GaussianBlur", "Grayscale", "RandomGrayscale", "RandomInvert", "RandomPosterize"}
_PIXELS_ONLY |= {"RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomApply"}
_PIXELS_ONLY |= {"Compose", "RandomChoice", "RandomOrder", "RandomErasing", "Normalize", "ToPILImage"}
_PIXELS_ONLY |= {"ConvertImageDtype", "ToDtype"}
_V2_PIXELS_ONLY = {"GaussianNoise", "JPEG", "RGB", "RandomPhotometricDistort", "RandomChannelPermutation", "Identity"}
_TIMM_KEEPS_FORM = {"RandomResizedCropAndInterpolation", "RandAugment", "AutoAugment", "RandomErasing"}


def stock_name(transform: Any) -> str | None:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.") else None


def _descends_from(transform: Any, module: str) -> bool:
    return any(kind.__module__.startswith(module) for kind in type(transform).__mro__)


def is_transform(value: Any) -> bool:
    return _descends_from(value, "torchvision.") or bool(timm_name(value)) or _is_processor(value)


def _called_class(transform: Any) -> type:
    """The class whose code runs when the transform is called, which is the user's own if it overrides that."""
    caller = "forward" if isinstance(transform, torch.nn.Module) else "__call__"
    return next((kind for kind in type(transform).__mro__ if caller in vars(kind)), type(transform))


def timm_name(transform: Any) -> str | None:
    kind = _called_class(transform)
    return kind.__name__ if kind.__module__.startswith("timm.") else None


def _is_processor(value: Any) -> bool:
    is_one = any(kind.__name__ == "BaseImageProcessor" for kind in type(value).__mro__)
    return is_one and _called_class(value).__module__.startswith("transformers")


def is_class_name(name: str) -> bool:
    from torchvision.transforms import v2

    return isinstance(getattr(v2, name, None), type)


def nested(transform: Any) -> Iterator[Any]:
    """The transform and all those inside it."""
    yield transform
    inside = transform if isinstance(transform, torch.nn.Sequential) else getattr(transform, "transforms", ())
    for inner in inside if isinstance(inside, list | tuple | torch.nn.ModuleList | torch.nn.Sequential) else ():
        yield from nested(inner)


def unpack(transform: Any) -> list[Any] | None:
    """The transforms of a Compose."""
    if type(transform) is torch.nn.Sequential:
        return list(transform)
    return list(transform.transforms) if stock_name(transform) == "Compose" else None


def in_turn(first: Any, second: Any) -> Any:
    from torchvision.transforms import Compose

    return Compose([first, second])


def is_users(transform: Any) -> bool:
    return stock_name(transform) in (None, "Lambda")


def may_return_anything(transform: Any) -> bool:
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


def chance(transform: Any) -> float | None:
    """The p of a transform that runs only sometimes."""
    p = getattr(transform, "p", None) if stock_name(transform) else None
    return p if isinstance(p, float) and 0 < p < 1 else None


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


def does_nothing_here(transform: Any) -> bool:
    """Whether a transform is redundant: batches are plain tensors, boxes are xyxy, and lost keypoints are marked."""
    return stock_name(transform) in ("ToPureTensor", "SanitizeKeyPoints", "ConvertBoundingBoxFormat")


def form(transform: Any, offered: Takes) -> Takes:
    """The image type to call the transform with, given the type that a Compose would have passed it."""
    names = {stock_name(inner) for inner in nested(transform)}
    if names & {"ToTensor", "ToImage", "PILToTensor"}:
        return offered
    # A fill that is given for tv_tensors.Image would not apply to a PIL image.
    for_tensors = any(issubclass(kind, torch.Tensor) and kind.__name__ == "Image" for kind in _filled_types(transform))
    if names & _NEEDS_FLOATS or (offered == "pil" and timm_name(transform) == "RandomErasing"):
        return "float"
    return "tensor" if offered == "pil" and (for_tensors or names & _NEEDS_TENSOR) else offered


def _fills(transform: Any) -> Iterator[tuple[Any, Any]]:
    for inner in nested(transform):
        fill = getattr(inner, "fill", None)
        yield from fill.items() if isinstance(fill, dict) else [("others", fill)]


def moves_pixels(transform: Any) -> bool:
    return any(
        stock_name(inner) not in (None, "Lambda", *_PIXELS_ONLY, *_V2_PIXELS_ONLY) for inner in nested(transform)
    )


def pads_mask_with_zero(transform: Any) -> bool:
    def pads(inner: Any) -> bool:
        if not hasattr(inner, "fill") or getattr(inner, "padding_mode", "constant") != "constant":
            return False
        fills = inner.fill if isinstance(inner.fill, dict) else {"others": inner.fill}
        fill = next((v for kind, v in fills.items() if getattr(kind, "__name__", "") == "Mask"), fills.get("others"))
        return not fill and bool(stock_name(inner) != "RandomCrop" or inner.padding or inner.pad_if_needed)

    return is_transform(transform) and any(map(pads, nested(transform)))


def shorter_side(transform: Any) -> int:
    """The length that the transform scales an image's shorter side to, or 0 if it does no such thing."""
    resizes = (inner for inner in nested(transform) if stock_name(inner) == "Resize" and not inner.max_size)
    return max((int(np.max(inner.size)) for inner in resizes if np.size(inner.size) == 1), default=0)


def is_weights_preset(transform: Any) -> bool:
    """Whether it is what `weights.transforms()` gives, which resizes, crops and normalizes in one."""
    return type(transform).__module__ == "torchvision.transforms._presets" and hasattr(transform, "mean")


def _filled_types(transform: Any) -> list[type]:
    return [kind for kind, _ in _fills(transform) if isinstance(kind, type)]


class TorchvisionRunner:
    """Runs a torchvision step on a sample. A v2 transform also gets the mask, boxes and keypoints."""

    mosaic_field: str | None = None

    def __init__(self, step: Step, spatial: frozenset[str] = frozenset()) -> None:
        self._step, self._spatial = step, spatial
        self.warping = [name for name in map(stock_name, nested(step.transform)) if name in vision_moves.WARPING]
        self._takes_all = _descends_from(step.transform, "torchvision.transforms.v2")
        #: Whether masks, boxes and keypoints come out as they went in.
        self.leaves_annotations = all(stock_name(inner) in _PIXELS_ONLY for inner in nested(step.transform))
        self._is_processor = _is_processor(step.transform)
        self._mask_fills = [fill for _, fill in _fills(step.transform)]

    def __call__(self, sample: Sample, moves: list[Move] | None = None) -> Sample:
        if stock_name(self._step.transform) == "SanitizeBoundingBoxes":
            return self._sanitized(sample) if "boxes" in sample else sample
        image = self._offer(sample["image"])
        annotated = not (self.leaves_annotations or self._spatial.isdisjoint(sample))
        if annotated and self._takes_all:
            return self._with_annotations(sample, image, moves)
        if annotated:
            raise TypeError(
                "it sees only the image, so masks, maps and boxes would not follow; use torchvision.transforms.v2, "
                "or a function of the sample dict"
            )
        if self._is_processor:
            return {**sample, "image": _to_array(self._step.transform(image, return_tensors="pt")["pixel_values"][0])}
        # Floats that came with their channels apart stay so, since each transposition costs more than most steps.
        in_planes = sample["image"].dtype == np.float32 and sample["image"].transpose(2, 0, 1).flags.c_contiguous
        return {**sample, "image": _to_array(self._step.transform(image), in_planes)}

    def _sanitized(self, sample: Sample) -> Sample:
        # The transform itself would look for labels where the user's old Dataset kept them.
        sides, limits = sample["boxes"][:, 2:] - sample["boxes"][:, :2], self._step.transform
        rows = np.flatnonzero((sides >= limits.min_size).all(axis=1) & (sides.prod(axis=1) >= limits.min_area))
        return keep_boxes(sample, sample["boxes"][rows], rows)

    def _offer(self, image: Array) -> Any:
        if self._step.takes == "pil" and image.dtype == np.uint8 and image.shape[2] in (1, 3):
            return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)
        tensor = torch.from_numpy(image.transpose(2, 0, 1).copy())
        if self._step.takes == "float" and not tensor.is_floating_point():
            return tensor.float() / np.iinfo(image.dtype).max
        return tensor

    def _with_annotations(self, sample: Sample, image: Any, moves: list[Move] | None) -> Sample:
        canvas = sample["image"].shape[:2]
        data = {"image": tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image}
        if "mask" in sample:
            data["mask"] = tv_tensors.Mask(
                sample["mask"].astype(np.float32 if sample["mask"].dtype.kind == "f" else np.int32)
            )
        if "boxes" in sample:
            data["boxes"] = tv_tensors.BoundingBoxes(sample["boxes"].copy(), format="XYXY", canvas_size=canvas)
        if "keypoints" in sample:
            data["points"] = tv_tensors.KeyPoints(sample["keypoints"][..., :2].copy(), canvas_size=canvas)
        if moves is not None:
            data["witness"] = vision_moves.witness(canvas, moves)
        result = self._step.transform(data)
        if moves is not None and getattr(result["witness"], "moves", None) is not moves:
            raise TypeError(
                "it changes masks by code of its own, which maps and further masks cannot follow; call v2.functional "
                "in it, let it skip all but images, or use a function of the sample dict"
            )
        if moves:
            fill = vision_moves.mask_fill(list(nested(self._step.transform)))
            moves[:] = [vision_moves.with_fill(move, fill) for move in moves]
        moved = {**sample, "image": _to_array(result["image"])}
        if "mask" in sample:
            moved["mask"] = result["mask"].numpy().astype(mask_dtype(sample["mask"].dtype, self._mask_fills))
        if "keypoints" in sample:
            moved["keypoints"] = move_keypoints(moved, result["points"].numpy())
        return (
            keep_boxes(moved, result["boxes"].numpy(), np.arange(len(sample["boxes"]))) if "boxes" in sample else moved
        )


def _to_array(image: Any, in_planes: bool = False) -> Any:
    if isinstance(image, list | tuple) or (isinstance(image, torch.Tensor) and image.ndim == 4):
        return [_to_array(view) for view in image]
    if isinstance(image, torch.Tensor):
        image = (image.movedim(0, -1) if image.ndim == 3 else image).detach().cpu()
        image = (image if in_planes else image.contiguous()).numpy()
    array = np.asarray(image)
    if array.ndim not in (2, 3):
        raise TypeError(f"it returned the shape {array.shape}, which is not an image; reshape in the model")
    return with_channels(array)

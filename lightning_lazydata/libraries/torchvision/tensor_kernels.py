"""What torchvision's v2 does to a uint8 tensor, on arrays, under the names that `kernels/pillow.py` has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F
from torchvision.transforms.v2.functional import _geometry

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels import pillow
from lightning_lazydata.kernels.available import TORCH, TORCH_FUSED, native
from lightning_lazydata.kernels.operation import Operation
from lightning_lazydata.kernels.tables import FLOAT_LEVELS, as_table, look_up

# Up to here, float32 adds whole numbers exactly, in any order.
_EXACT_SUM = 2**24
# On fewer pixels, torch multiplies matrices by other code.
_FEWEST_PIXELS = 100


def _on_tensor(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    def call(image: Array, *arguments: Any) -> Array:
        return function(torch.from_numpy(image.transpose(2, 0, 1).copy()), *arguments).permute(1, 2, 0).numpy()

    return call


def _always_fuses() -> bool:
    """Whether torch's blend fuses its product and sum past a tensor's last whole vector. On Windows it does not."""
    almost_one, one = 1 + 2**-12, torch.ones(1, dtype=torch.float32, device="cpu")
    return (-one).add(one * almost_one, alpha=almost_one).item() != 2**-11


def _brightness(image: Array, out: Array, factor: float) -> Array:
    return look_up(image, out, as_table(FLOAT_LEVELS * np.float32(factor)))


def _contrast(image: Array, out: Array, factor: float) -> Array:
    if (total := native.sum_grey(image, TORCH)) < _EXACT_SUM:
        mean = float(np.float32(total) / np.float32(image.size // 3))
    else:
        native.saturate(image, grey := np.empty_like(image), 0.0, TORCH)
        mean = torch.from_numpy(grey[None, :, :, 0].astype(np.float32)).mean(dim=(-3, -2, -1)).item()
    # The second product and the sum round once, together.
    fused = (FLOAT_LEVELS * np.float32(factor)).astype(float) + mean * float(np.float32(1 - factor))
    return look_up(image, out, as_table(fused.astype(np.float32)))


def _autocontrast(image: Array, out: Array) -> Array:
    tables = []
    for counts in pillow.histograms(image):
        low, high = counts.nonzero()[0][[0, -1]].astype(np.float32)
        tables.append((FLOAT_LEVELS - low) / ((high - low) * np.float32(1 / 255)) if high > low else FLOAT_LEVELS)
    return look_up(image, out, as_table(tables))


def _enhancement(name: str, by_kernel: Callable[..., Any], needs: Callable[[], bool] = _always_fuses) -> Operation:
    by_library = _on_tensor(getattr(F, f"adjust_{name}"))
    return Operation(f"torchvision's {name}", by_library, by_kernel, pillow.TRIAL_FACTORS, needs=needs)


brightness = _enhancement("brightness", _brightness, needs=lambda: True)
contrast = _enhancement("contrast", _contrast)
saturation = _enhancement("saturation", lambda image, out, factor: native.saturate(image, out, factor, TORCH))
sharpness = _enhancement("sharpness", lambda image, out, factor: native.sharpen(image, out, factor, TORCH))
autocontrast = Operation("torchvision's autocontrast", _on_tensor(F.autocontrast), _autocontrast, [()])
#: Its argument is in turns.
hue = Operation(
    "torchvision's hue",
    _on_tensor(F.adjust_hue),
    lambda image, out, turns: native.shift_hsv(image, out, turns, (0, 0, 0), TORCH, 0),
    [(0.0,), (-0.31,), (0.07,)],
)


def _sampled(image: torch.Tensor, matrix: Sequence[float], filter: int, fill: Sequence[float]) -> torch.Tensor:
    height, width = image.shape[1:]
    grid = _geometry._affine_grid(torch.tensor(matrix, dtype=torch.float32).reshape(1, 2, 3), *[width, height] * 2)  # noqa: SLF001
    own = np.resize(fill, len(image)).tolist()
    made: torch.Tensor = _geometry._apply_grid_transform(image, grid, "nearest", own if any(own) else None)  # noqa: SLF001
    return made


@functools.cache
def _matmul_arithmetic() -> int:
    """Whose arithmetic torch's matrix product has here. Its library fuses each product and sum on some CPUs only."""
    # Only a fused step keeps the square's last bits.
    almost_one, rows = 1 + 2**-12, torch.ones(1, 1024, 3, dtype=torch.float32, device="cpu")
    weights = rows.new_tensor([[[-1, -1], [almost_one, almost_one], [0, 0]]])
    return TORCH if (rows * rows.new_tensor([1, almost_one, 1])).bmm(weights)[0, 0, 0] == 2**-11 else TORCH_FUSED


def _affine(image: Array, out: Array, matrix: Sequence[float], filter: int, fill: Sequence[int]) -> None:
    height, width = image.shape[:2]
    if height * width < _FEWEST_PIXELS:
        raise NotImplementedError
    halves = np.array([width / 2] * 3 + [height / 2] * 3, np.float32)
    native.affine(image, out, (np.array(matrix, np.float32) / halves).tolist(), filter, _matmul_arithmetic(), fill)


# The last two land on halves, where the order of the roundings shows.
_MATRICES = ((0.9, 0.31, -5.2, -0.4, 0.87, 9.1), (1, 0.2, 0.2, 0, 1, 0.5), (0.3, 0.6, 0.2, 0.1, 0.2, -0.4))
#: Its matrix takes a place in the result to one in the image, both counted from the centre. Its filter is NEAREST.
affine = Operation(
    "torchvision's affine transform",
    _on_tensor(_sampled),
    _affine,
    [(matrix, pillow.NEAREST, (1, 2, 3)) for matrix in _MATRICES],
)

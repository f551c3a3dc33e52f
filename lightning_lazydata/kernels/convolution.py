"""torch's convolution, which torchvision blurs with, on uint8 RGB arrays."""

import cv2
import numpy as np
import torch

from lightning_lazydata.fields.sample import Array
from lightning_lazydata.kernels.available import native
from lightning_lazydata.kernels.operation import Operation


def _convolved(image: Array, down: Array, across: Array) -> Array:
    planes = torch.from_numpy(image.transpose(2, 0, 1).astype(np.float32, order="C"))[None]
    planes = torch.nn.functional.pad(planes, [len(across) // 2] * 2 + [len(down) // 2] * 2, mode="reflect")
    weights = torch.from_numpy(np.outer(down, across)).expand(3, 1, -1, -1)
    return torch.conv2d(planes, weights, groups=3)[0].round().byte().permute(1, 2, 0).contiguous().numpy()


def _convolve(image: Array, out: Array, down: Array, across: Array) -> None:
    rows, columns = len(down) // 2, len(across) // 2
    if rows >= image.shape[0] or columns >= image.shape[1]:
        raise NotImplementedError
    padded = cv2.copyMakeBorder(image, rows, rows, columns, columns, cv2.BORDER_REFLECT_101)
    native.convolve(padded, out, cv2.sepFilter2D(image, cv2.CV_32F, across, down), down, across)


# With these, one sum in a hundred is a half but for its rounding errors, which shows any change in their order.
_TENTHS = np.array([0.1, 0.3, 0.2, 0.3, 0.1], np.float32)
#: Its arguments are the float32 weights down and across. Each list is of odd length, and adds up to 1.
blur = Operation("torch's convolution", _convolved, _convolve, [(_TENTHS, _TENTHS)])

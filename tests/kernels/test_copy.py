"""The strided copy against NumPy, for views in every orientation."""

import random

import numpy as np
import pytest
from test_warps import EACH_BUILD, each_build, guarded  # noqa: F401

from lightning_lazydata.kernels import store
from lightning_lazydata.kernels.available import native


def any_view(draw, shape, dtype):
    values = np.frombuffer(draw.randbytes(int(np.prod(shape))), np.uint8).astype(dtype).reshape(shape)
    steps = tuple(slice(None, None, draw.choice([1, -1, 1, -1, 2])) for _ in shape)
    return guarded(values, draw.random() < 0.5)[steps].transpose(draw.sample(range(len(shape)), len(shape)))


@EACH_BUILD
@pytest.mark.parametrize(("dtype", "made"), [("u1", "u1"), ("u1", "i8"), ("i2", "i2"), ("f4", "f4")])
def test_any_view_is_copied_as_numpy_does(dtype, made):
    draw = random.Random(0)
    for _ in range(150):
        axes = draw.randint(1, 4)
        sides = [[1, 5, 33, 64, 130, 270], [1, 4, 17, 32, 40], [1, 3, 4, 9, 33]][max(0, axes - 2)]
        view = any_view(draw, draw.choices(sides, k=axes), dtype)
        native.copy(view, out := guarded(np.zeros(view.shape, made), draw.random() < 0.5), draw.random() < 0.5)
        np.testing.assert_array_equal(out, view)


@pytest.mark.parametrize("kernels", "01")
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_a_stack_is_written_in_any_orientation_and_memory_order(monkeypatch, kernels, dtype):
    monkeypatch.setenv("LAZYDATA_KERNELS", kernels)
    draw = random.Random(0)
    for _ in range(60):
        channels = draw.choice([1, 1, 3, 4, 6])
        planes = any_view(draw, draw.choices([1, 3, 9, 33], k=3), dtype)
        stack = planes[..., None] if channels == 1 else np.stack([planes // (1 + at) for at in range(channels)], -1)
        scaling = draw.choice([None, store.Scaling(7, (0.5, 2) * 3, (3, 0.1) * 3)])
        scaling = scaling and scaling._replace(mean=scaling.mean[:channels], std=scaling.std[:channels])
        expected = np.moveaxis(scaling(stack[::-1]) if scaling else stack[::-1], -1, 0)
        last = np.moveaxis(np.zeros(stack.shape, expected.dtype), -1, 0)
        store.write_stack(stack[::-1], out := draw.choice([last, last.copy()]), scaling)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "out", [np.zeros((4, 7), "u1"), np.zeros(32, "u1"), np.zeros((4, 8), "f4"), np.zeros((8, 4), "u1").T]
)
def test_an_output_that_does_not_fit_is_refused(out):
    with pytest.raises((ValueError, NotImplementedError)):
        native.copy(np.ones((4, 8), np.uint8), out, False)
    assert not out.any()

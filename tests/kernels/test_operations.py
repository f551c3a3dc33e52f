"""Each operation's kernel against its library, and against arguments that would take it outside its arrays."""

import random

import numpy as np
import pytest
from test_warps import any_side, guarded

from lightning_lazydata.errors import LazyDataWarning
from lightning_lazydata.kernels import convolution, opencv, operation, pillow
from lightning_lazydata.kernels.available import native
from lightning_lazydata.kernels.operation import Operation


def factor(draw):
    return (draw.choice([0.0, 1.0, 0.5, 1.1, draw.uniform(0, 2), draw.uniform(0, 2), draw.uniform(0, 40)]),)


def filter_and_fill(draw):
    return draw.choice([0, 2, 3]), tuple(draw.randbytes(3))


def matrix(draw):
    amount, shift = draw.uniform(-1, 1), draw.choice([draw.randint(-40, 40), draw.uniform(-40, 40)])
    anything = [draw.uniform(-2, 2) for _ in range(6)]
    return draw.choice([(1, amount, 0, 0, 1, 0), (1, 0, 0, amount, 1, 0), (1, 0, shift, 0, 1, 0), anything])


def bell(draw):
    reach = draw.choice([0, 1, 2, 4, 11])
    weights = np.exp(-((np.arange(-reach, reach + 1) / draw.uniform(0.2, 4)) ** 2))
    return (weights / weights.sum()).astype(np.float32)


ARGUMENTS = {
    pillow.resize: lambda draw: ((any_side(draw), any_side(draw)), draw.choice([2, 3])),
    pillow.affine: lambda draw: (matrix(draw), *filter_and_fill(draw)),
    pillow.rotate: lambda draw: (draw.choice([0, 90, -90, 180, draw.uniform(-200, 200)]), *filter_and_fill(draw)),
    pillow.look_up: lambda draw: (np.frombuffer(draw.randbytes(256), np.uint8),),
    pillow.hue: lambda draw: (draw.randint(-127, 127),),
    opencv.hue: lambda draw: (draw.choice([0.1, 0.35, -0.5, draw.uniform(-0.5, 0.5), draw.uniform(-0.5, 0.5)]),),
    convolution.blur: lambda draw: (bell(draw), bell(draw)),
    **dict.fromkeys((pillow.autocontrast, pillow.equalize), lambda draw: ()),
    **dict.fromkeys((pillow.brightness, pillow.contrast, pillow.saturation, pillow.sharpness), factor),
    **dict.fromkeys((opencv.brightness, opencv.contrast, opencv.saturation), factor),
}


def any_image(draw):
    """Noise in all levels or in a few, black and white, or stripes, which blur to halves."""
    rng, shape = np.random.default_rng(draw.getrandbits(32)), (any_side(draw), any_side(draw), 3)
    low = draw.randint(0, 250)
    stripes = np.broadcast_to(low + np.arange(shape[1])[:, None] % 2, shape)
    kinds = [rng.integers(0, 256, shape), rng.integers(low, low + draw.randint(1, 6), shape), stripes]
    return draw.choice([*kinds, kinds[0], kinds[0] // 128 * 255]).astype(np.uint8)


def test_every_operation_is_tested_and_on():
    found = {
        value for module in (pillow, opencv, convolution) for value in vars(module).values() if type(value) is Operation
    }
    assert found == set(ARGUMENTS) and all(each.matches for each in found)


@pytest.mark.parametrize("tested", ARGUMENTS, ids=lambda tested: tested.name)
def test_a_kernel_gives_its_librarys_pixels_and_stays_inside_its_arrays(tested):
    draw, compared = random.Random(tested.name), 0
    for _ in range(120):
        image, arguments = any_image(draw), ARGUMENTS[tested](draw)
        if draw.random() < 0.3:
            image = image[draw.randrange(len(image)) :, draw.randrange(image.shape[1]) :]
        for at_end in (False, True):
            source = guarded(image, at_end) if image.flags.c_contiguous else image
            try:
                shape = tested.by_kernel(source, None, *arguments).shape
            except NotImplementedError:
                continue
            expected = np.asarray(tested.by_library(image, *arguments))
            out = guarded(np.zeros(shape, np.uint8), at_end)
            assert tested.by_kernel(source, out, *arguments) is out
            np.testing.assert_array_equal(out, expected, str((image.shape, arguments)))
            same = image.copy()
            np.testing.assert_array_equal(tested.by_kernel(same, same, *arguments), expected)
            compared += 1
    assert compared > 80


@pytest.mark.slow
@pytest.mark.parametrize(("tested", "shift"), [(pillow.hue, 37), (opencv.hue, -0.13)])
def test_every_colours_hue_is_shifted_as_the_library_does(tested, shift):
    for red in range(0, 256, 32):
        colours = np.stack(np.meshgrid(np.arange(red, red + 32), *[np.arange(256)] * 2), axis=-1)
        image = colours.astype(np.uint8).reshape(-1, 256, 3)
        assert np.array_equal(tested.by_kernel(image, None, shift), tested.by_library(image, shift))


def test_a_kernel_that_differs_is_turned_off_alone(monkeypatch):
    monkeypatch.setattr(operation, "DIFFERING", [])
    changed = Operation("a new invert", lambda image: 254 - image, lambda image, out: np.invert(image, out), [()])
    with pytest.warns(LazyDataWarning, match="a new invert differs"):
        assert (changed(np.zeros((2, 2, 3), np.uint8), None) == 254).all()
    assert operation.DIFFERING == ["a new invert"] and pillow.resize.matches


def test_what_no_kernel_matches_goes_to_the_library():
    image = np.random.default_rng(0).integers(0, 256, (404, 4, 3), np.uint8)
    for tested, arguments in [
        (pillow.resize, ((9, 9), 3)),
        (pillow.affine, ((1, 0, 0.5, 0, 1, 0), 0, (0, 0, 0))),
        (pillow.affine, ((1, 99, 0, 0, 1, 0), 0, (0, 0, 0))),
        (pillow.saturation, (1e9,)),
    ]:
        with pytest.raises(NotImplementedError):
            tested.by_kernel(image, None, *arguments)
        np.testing.assert_array_equal(tested(image, None, *arguments), np.asarray(tested.by_library(image, *arguments)))


def test_wrong_arrays_are_refused():
    good, floats = np.zeros((12, 12, 3), np.uint8), np.ones(1, np.float32)
    calls = [
        lambda image, out: native.resample(image, out, 2, False),
        lambda image, out: native.convolve(image, out, np.zeros(good.shape, np.float32), floats, floats),
        lambda image, out: native.affine(image, out, (1, 0, 0, 0, 1, 0), 0, (0, 0, 0)),
        lambda image, out: native.sharpen(image, out, 1.5),
        lambda image, out: native.look_up(image, out, bytes(256)),
        lambda image, out: native.saturate(image, out, 1.5, False),
        lambda image, out: native.shift_hue(image, out, 1, 32),
    ]
    wrong = [
        good[..., :2],
        good[0],
        good[:0],
        good.astype(np.int16),
        good[:, ::2],
        np.zeros((2**14 + 1, 1, 3), np.uint8),
    ]
    read_only = np.frombuffer(good.tobytes(), np.uint8).reshape(good.shape)
    for call in calls:
        call(good, good.copy())
        pairs = [*((bad, good) for bad in wrong), *((good, bad) for bad in (*wrong, read_only, good[::-1]))]
        for image, out in pairs + [(good, good[1:].copy()), (good[1:], good.copy())] * (call is not calls[0]):
            with pytest.raises((ValueError, NotImplementedError)):
                call(image, out)
    for call in (
        *(lambda bad=bad: native.sum_grey(bad, True) for bad in wrong),
        *(lambda bad=bad: native.count_levels(bad) for bad in wrong),
        lambda: native.look_up(good, good, bytes(255)),
        lambda: native.resample(good, good.copy(), 0, False),
        lambda: native.affine(good, good, (1, 0, float("nan"), 0, 1, 0), 3, (0, 0, 0)),
        lambda: native.convolve(good, good.copy(), floats, floats, floats),
    ):
        with pytest.raises((ValueError, NotImplementedError)):
            call()

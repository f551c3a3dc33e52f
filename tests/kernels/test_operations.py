"""Each operation's kernel against its library, and against arguments that would take it outside its arrays."""

import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from test_warps import EACH_BUILD, IS_REFERENCE, any_side, each_build, guarded, use_build  # noqa: F401

from lightning_lazydata.errors import LazyDataWarning
from lightning_lazydata.kernels import _plain, checks, convolution, opencv, pillow, resizing, store, tables
from lightning_lazydata.kernels.available import native
from lightning_lazydata.kernels.operation import Operation
from lightning_lazydata.libraries.torchvision import tensor_kernels as tensors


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


def part_and_filter(draw):
    size = any_side(draw), any_side(draw)
    kept = [draw.choice([side, draw.randint(1, side)]) for side in size]
    return kept, [draw.randint(0, side - own) for side, own in zip(size, kept, strict=True)], size, draw.choice([2, 3])


def hsv_shifts(draw):
    hue = draw.choice([18, 63, -90, 0, draw.uniform(-90, 90), draw.uniform(-90, 90)])
    return hue, *(draw.choice([0, draw.randint(-255, 255), draw.randint(-30, 30)]) for _ in range(2))


ARGUMENTS = {
    **dict.fromkeys((pillow.resize, resizing.torch_resize), part_and_filter),
    resizing.area_resize: lambda draw: ((draw.randint(1, 24), draw.randint(1, 24)),),
    pillow.affine: lambda draw: (matrix(draw), *filter_and_fill(draw)),
    tensors.affine: lambda draw: (matrix(draw), 0, tuple(draw.randbytes(3))),
    pillow.rotate: lambda draw: (draw.choice([0, 90, -90, 180, draw.uniform(-200, 200)]), *filter_and_fill(draw)),
    **dict.fromkeys((pillow.hue, tensors.hue), lambda draw: (draw.uniform(-0.5, 0.5),)),
    opencv.shift_hsv: hsv_shifts,
    convolution.blur: lambda draw: (bell(draw), bell(draw)),
    **dict.fromkeys((pillow.autocontrast, pillow.equalize, tensors.autocontrast), lambda draw: ()),
    **dict.fromkeys((pillow.brightness, pillow.contrast, pillow.saturation, pillow.sharpness), factor),
    **dict.fromkeys((tensors.brightness, tensors.contrast, tensors.saturation, tensors.sharpness), factor),
    **dict.fromkeys((opencv.contrast, opencv.saturation), factor),
}


def any_image(draw):
    """Noise in all levels or in a few, black and white, or stripes, which blur to halves."""
    rng, shape = np.random.default_rng(draw.getrandbits(32)), (any_side(draw), any_side(draw), 3)
    low = draw.randint(0, 250)
    stripes = np.broadcast_to(low + np.arange(shape[1])[:, None] % 2, shape)
    kinds = [rng.integers(0, 256, shape), rng.integers(low, low + draw.randint(1, 6), shape), stripes]
    return draw.choice([*kinds, kinds[0], kinds[0] // 128 * 255]).astype(np.uint8)


def reference(tested, image, *arguments):
    """The library's result. Where that has other arithmetic, and so is called, the result of the plain build."""
    if tested.check:
        return np.atleast_3d(tested.by_library(image, *arguments))
    with pytest.MonkeyPatch.context() as patch:
        use_build(patch, _plain)
        return tested.by_kernel(image.copy(), None, *arguments)


def test_every_operation_is_tested_and_on():
    modules = pillow, opencv, convolution, resizing, tensors
    found = {value for module in modules for value in vars(module).values() if type(value) is Operation}
    assert found == set(ARGUMENTS) and (all(each.check for each in found) or not IS_REFERENCE)


@pytest.mark.parametrize("tested", ARGUMENTS, ids=lambda tested: tested.name)
@EACH_BUILD
def test_a_kernel_gives_its_librarys_pixels_and_stays_inside_its_arrays(tested):
    draw, compared = random.Random(tested.name), 0
    for _ in range(120):
        image, arguments = any_image(draw), ARGUMENTS[tested](draw)
        if draw.random() < 0.2:
            image = image[:, :, :1].copy()
        if draw.random() < 0.3:
            image = image[draw.randrange(len(image)) :, draw.randrange(image.shape[1]) :]
        for at_end in (False, True):
            source = guarded(image, at_end) if image.flags.c_contiguous else image
            try:
                shape = tested.by_kernel(source, None, *arguments).shape
            except NotImplementedError:
                continue
            expected = reference(tested, image, *arguments)
            out = guarded(np.zeros(shape, np.uint8), at_end)
            np.testing.assert_array_equal(
                tested.by_kernel(source, out, *arguments), expected, str((image.shape, arguments))
            )
            same = image.copy()
            np.testing.assert_array_equal(tested.by_kernel(same, same, *arguments), expected)
            compared += 1
    assert compared > 80


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tested", "shift"), [(pillow.hue, [0.15]), (tensors.hue, [-0.13]), (opencv.shift_hsv, [-23.4, 9, -7])]
)
def test_every_colours_hue_is_shifted_as_the_library_does(tested, shift):
    for red in range(0, 256, 32):
        colours = np.stack(np.meshgrid(np.arange(red, red + 32), *[np.arange(256)] * 2), axis=-1)
        image = colours.astype(np.uint8).reshape(-1, 256, 3)
        assert np.array_equal(tested.by_kernel(image, None, *shift), reference(tested, image, *shift))


@EACH_BUILD
def test_torchs_contrast_has_its_mean_where_float32_cannot_add_exactly():
    image = np.random.default_rng(0).integers(99, 256, (400, 500, 3), np.uint8)
    for factor in np.linspace(0.1, 1.9, 9).tolist():
        assert np.array_equal(
            tensors.contrast.by_kernel(image, None, factor), reference(tensors.contrast, image, factor)
        )


@pytest.mark.parametrize("offset", [0, 0.5], ids=["truncating", "rounding"])
@pytest.mark.parametrize("precision", [np.float32, np.float64], ids=["unfused", "fused"])
@EACH_BUILD
def test_kernels_follow_the_blend_of_each_version_and_build_of_pillow(offset, precision, monkeypatch):
    def blend(first, second, factor):
        base, value = np.asarray(first, precision), np.asarray(second, precision)
        blended = (base + np.float32(factor) * (value - base)).astype(np.float32) + np.float32(offset)
        return Image.fromarray(blended.clip(0, 255).astype(np.uint8))

    monkeypatch.setattr(Image, "blend", blend)
    monkeypatch.setattr(pillow, "_blend", pillow._blend.__wrapped__)  # noqa: SLF001
    image = np.random.default_rng(0).integers(0, 256, (90, 107, 3), np.uint8)
    for tested in (pillow.brightness, pillow.contrast, pillow.saturation, pillow.sharpness):
        for factor in (0.3, 0.5, 1.1, 1.9):
            assert np.array_equal(tested.by_kernel(image, None, factor), tested.by_library(image, factor))


def test_autocontrast_is_pillows_for_every_width_of_range():
    for low in (0, 9, 100):
        for high in range(low, 256):
            image = np.arange(low, high + 1).astype(np.uint8).repeat(3).reshape(1, -1, 3)
            assert np.array_equal(pillow.autocontrast.by_kernel(image, None), pillow.autocontrast.by_library(image))


def any_view(draw, array):
    view = array[draw.randrange(len(array)) :, draw.randrange(array.shape[1]) :]
    return view[:: draw.choice([1, -1]), :: draw.choice([1, -1])].swapaxes(0, draw.choice([0, 1]))


@pytest.mark.parametrize("kernels", ["1", "0"])
@EACH_BUILD
def test_any_view_of_any_image_is_stored_and_looked_up_as_numpy_does_it(kernels, monkeypatch):
    monkeypatch.setenv("LAZYDATA_KERNELS", kernels)
    draw, rng = random.Random(0), np.random.default_rng(0)
    for _ in range(400):
        dtype, channels = draw.choice(["u1", "u1", "u2", "i2", "f4"]), draw.choice([1, 2, 3, 3, 4, 12])
        whole = guarded(
            rng.integers(0, 30000, (any_side(draw), any_side(draw), channels)).astype(dtype), draw.random() < 0.5
        )
        image = any_view(draw, whole if draw.random() < 0.8 else whole.transpose(2, 0, 1).copy().transpose(1, 2, 0))
        scaling = draw.choice([None, store.Scaling(255.0, *map(tuple, rng.random((2, channels)) + 0.1))])
        expected = scaling(image) if scaling else image
        if draw.random() < 0.5:
            out = guarded(np.zeros(image.shape, expected.dtype), True).transpose(2, 0, 1)
        else:
            out = guarded(np.zeros((channels, *image.shape[:2]), expected.dtype), True)
        store.write_image(image, out, scaling, draw.random() < 0.5)
        assert np.array_equal(out.transpose(1, 2, 0), expected), (image.shape, image.strides, dtype)
        if dtype == "u1" and channels <= 4:
            first, second = (rng.integers(0, 256, (draw.choice([1, channels]), 256), np.uint8) for _ in range(2))
            twice = tables.look_up(tables.look_up(image, None, first), None, second)
            assert np.array_equal(tables.look_up(image, None, first), first[np.arange(channels) % len(first), image])
            assert np.array_equal(tables.look_up(image, None, tables.combined(first, second)), twice)


def test_any_part_of_a_resized_mask_is_what_torch_gives():
    draw = random.Random(0)
    for _ in range(300):
        mask, (kept, corner, size, _) = guarded(any_image(draw)[:, :, 0].copy(), True), part_and_filter(draw)
        whole = torch.nn.functional.interpolate(torch.tensor(mask)[None, None].float(), size)[0, 0].numpy()
        for array in (mask, mask.astype(np.int32)):
            made = resizing.resize(array, size, resizing.Filter("torch", 0), (corner, kept))
            assert np.array_equal(made, whole[corner[0] : corner[0] + kept[0], corner[1] : corner[1] + kept[1]])


@pytest.mark.parametrize(("instructions", "warnings"), [("AVX2", 1), ("NEON", 0), ("plain C", 0)])
def test_a_kernel_that_differs_is_turned_off_alone_and_silently_where_that_is_normal(
    instructions, warnings, monkeypatch, recwarn
):
    monkeypatch.setattr(checks, "DIFFERING", [])
    monkeypatch.setattr(native, "INSTRUCTIONS", instructions)
    changed = Operation(instructions, lambda image: 254 - image, lambda image, out: np.invert(image, out), [()])
    assert (changed(np.zeros((2, 2, 3), np.uint8), None) == 254).all()
    assert [instructions] == checks.DIFFERING and pillow.resize.check
    assert sum(one.category is LazyDataWarning for one in recwarn) == warnings * (sys.platform == "linux")


def test_what_no_kernel_matches_goes_to_the_library():
    image = np.random.default_rng(0).integers(0, 256, (404, 4, 3), np.uint8)
    for tested, arguments in [
        (pillow.resize, ((9, 9), (0, 0), (9, 9), 3)),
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
        lambda image, out: native.resample(image, out, (12, 12), (0, 0), 2, 0, False),
        lambda image, out: native.convolve(image, out, np.zeros(good.shape, np.float32), floats, floats),
        lambda image, out: native.affine(image, out, (1, 0, 0, 0, 1, 0), 0, 0, (0, 0, 0)),
        lambda image, out: native.sharpen(image, out, 1.5, 0),
        lambda image, out: native.look_up(image, out, bytes(768)),
        lambda image, out: native.saturate(image, out, 1.5, False),
        lambda image, out: native.shift_hsv(image, out, 0, (1, 2, 3), 1, 32),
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
        lambda: native.resample(good, good.copy(), (12, 12), (0, 0), 0, 0, False),
        lambda: native.resample(good, good.copy(), (12, 12), (1, 0), 2, 0, False),
        lambda: native.resample(good, good.copy(), (20, 20), (0, -1), 2, 0, False),
        lambda: native.store_floats(good, good.copy(), 1, np.ones(24, np.float32), False),
        lambda: native.store_floats(good, good.astype(np.float32), 1, np.ones(23, np.float32), False),
        lambda: native.store_floats(good, good[1:].astype(np.float32), 1, np.ones(24, np.float32), False),
        lambda: native.affine(good, good, (1, 0, float("nan"), 0, 1, 0), 3, 0, (0, 0, 0)),
        lambda: native.convolve(good, good.copy(), floats, floats, floats),
    ):
        with pytest.raises((ValueError, NotImplementedError)):
            call()

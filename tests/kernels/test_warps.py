"""The compiled module against the libraries, and against arguments that would take it outside its arrays."""

import ctypes
import mmap
import random
import sys

import cv2
import numpy as np
import pytest
import simplejpeg

from lightning_lazydata.kernels import _plain, available, checks, warp_images
from lightning_lazydata.kernels.available import NO_FILL, native
from lightning_lazydata.kernels.store import Scaling
from lightning_lazydata.kernels.warp import Warps, resize_table

PROT_NONE, PAGE_NOACCESS = 0, 1
#: Where the libraries have the arithmetic that the kernels copy. Elsewhere some checks fail, and that is normal.
IS_REFERENCE = sys.platform == "linux" and native.INSTRUCTIONS == "AVX2"
EACH_BUILD = pytest.mark.usefixtures("each_build")


def use_build(patch, module):
    for name, function in vars(module).items():
        if callable(function):
            patch.setattr(native, name, function)


@pytest.fixture(params=[native, _plain], ids=["vectors", "plain"])
def each_build(request, monkeypatch):
    use_build(monkeypatch, request.param)


def test_the_kernels_are_built_and_on():
    assert available.why_absent() is None
    assert checks.NEAREST_RESIZE and checks.PYTHON_DRAWS and checks.TORCH_DRAWS and checks.JPEG_TILES
    assert checks.LINEAR_RESIZE or not IS_REFERENCE


def forbid(address):
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(address, mmap.PAGESIZE, PAGE_NOACCESS, (ctypes.c_ulong * 1)())
    else:
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, PROT_NONE) == 0


def guarded(array, at_end):
    """A copy that touches an unreadable page, as the first or last record of a mapped shard may."""
    pages = -(-array.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        forbid(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE))
    start = len(memory) - mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def any_side(draw):
    return draw.choice([draw.randint(1, 6), draw.randint(1, 70), draw.randint(1, 70), 32, 64, draw.randint(1, 300)])


def any_ops(draw, size):
    """Crops, a resize, and then crops, pads and flips, as (name, pair, pair)."""
    for name in ("crop", "resize", *draw.choices(["crop", "pad", "flip"], k=3)):
        if draw.random() < 0.4:
            continue
        if name == "crop":
            window = [draw.randint(1, side) for side in size]
            yield (
                name,
                [draw.choice([0, a - b, draw.randint(0, a - b)]) for a, b in zip(size, window, strict=True)],
                window,
            )
            size = window
        elif name == "resize":
            size = draw.choice([[any_side(draw), any_side(draw)], [max(1, side // 2) for side in size]])
            yield name, size
        elif name == "pad":
            before, after = ([draw.randint(0, 9), draw.randint(0, 9)] for _ in range(2))
            size = np.add(size, before) + after
            yield name, before, after
        else:
            yield name, draw.choice([(0, 1), (1, 0)])


def resized_here(image, size, interpolation):
    return np.atleast_3d(cv2.resize(image, size[::-1], interpolation=interpolation))


def resized(image, size, interpolation):
    """OpenCV's resize. Where its linear one has other arithmetic, that of the plain build, which x86-64 has tested."""
    if interpolation == cv2.INTER_LINEAR and not checks.LINEAR_RESIZE:
        out, table = np.empty((*size, image.shape[2]), np.uint8), resize_table(image.shape, size)
        _plain.warp_images([image], [out.transpose(2, 0, 1)], table, NO_FILL, None, False)
        return out
    return resized_here(image, size, interpolation)


def by_opencv(image, ops, interpolation, fill, resize=resized):
    for name, first, *second in ops:
        if name == "crop":
            image = image[first[0] :, first[1] :][: second[0][0], : second[0][1]]
        elif name == "resize":
            image = resize(image, [int(side) for side in first], interpolation)
        elif name == "pad":
            sides = first[0], second[0][0], first[1], second[0][1]
            image = np.atleast_3d(cv2.copyMakeBorder(image, *sides, cv2.BORDER_CONSTANT, value=fill))
        else:
            image = np.flip(image, first.index(1)).copy()
    return image


def warps_of(size, ops):
    warps = Warps.whole(np.array([size]))
    for name, *pairs in ops:
        warps = getattr(warps, name)(*(np.array([pair]) for pair in pairs))
    return warps


def any_image(draw, channels):
    """Noise or the extremes, with rows that may be apart, or in reverse."""
    rng, shape = np.random.default_rng(draw.getrandbits(32)), (any_side(draw), any_side(draw), channels)
    image = rng.integers(0, 256, shape, np.uint8) if draw.random() < 0.8 else rng.integers(0, 2, shape, np.uint8) * 255
    image = guarded(image, draw.random() < 0.7)
    return draw.choice([image, image, image[::2], image[::-1], image[:, image.shape[1] // 2 :]])


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 1, 4])
@EACH_BUILD
def test_any_warp_of_an_image_gives_opencvs_pixels_in_every_format(channels):
    draw = random.Random(channels)
    for _ in range(1200):
        image, fill = any_image(draw, channels), [draw.randrange(256) for _ in range(4)]
        ops = list(any_ops(draw, image.shape[:2]))
        expected, constants = by_opencv(np.ascontiguousarray(image), ops, cv2.INTER_LINEAR, fill), None
        if draw.random() < 0.5:
            white, mean, std = (
                draw.choice([255, 100]),
                *np.float32([[draw.uniform(0.01, 1) for _ in fill] for _ in "ms"]),
            )
            constants = white, mean.tolist(), std.tolist()
            expected = (expected.astype(np.float32) / np.float32(white) - mean[:channels]) / std[:channels]
        if draw.random() < 0.5:
            out = guarded(np.zeros_like(expected), draw.random() < 0.5).transpose(2, 0, 1)
        else:
            out = guarded(np.zeros_like(expected).transpose(2, 0, 1), draw.random() < 0.5)
        warps = warps_of(image.shape[:2], ops)
        warps = draw.choice([warps, warps.tightened()])
        native.warp_images([image], [out], warps.table(), fill, constants, draw.random() < 0.5)
        assert np.array_equal(out.transpose(1, 2, 0), expected), (image.shape, ops, constants)


@pytest.mark.parametrize("channels", [3, 1, 4])
def test_without_kernels_a_warp_gives_the_same_pixels(channels):
    draw = random.Random(channels)
    for _ in range(400):
        image, fill = np.ascontiguousarray(any_image(draw, channels)), tuple(draw.randrange(256) for _ in range(4))
        ops = list(any_ops(draw, image.shape[:2]))
        scaling = draw.choice([None, Scaling(255, (0.4,) * channels, (0.3,) * channels)])
        expected = by_opencv(image, ops, cv2.INTER_LINEAR, fill, resized_here)
        expected = (scaling(expected) if scaling else expected).transpose(2, 0, 1)
        out = np.zeros_like(expected, order=draw.choice("CK"))
        warp_images.by_opencv([image], [out], warps_of(image.shape[:2], ops).table(), fill, scaling)
        assert np.array_equal(out, expected), (image.shape, ops, scaling)


@EACH_BUILD
def test_constants_that_vectors_cannot_divide_by_exactly_give_the_same_floats():
    image, std = np.arange(256, dtype=np.uint8).reshape(4, 64, 1), np.float32(3e38)
    out = np.empty((1, 4, 64), np.float32)
    native.warp_images([image], [out], resize_table((4, 64), (4, 64)), NO_FILL, (1.0, [0] * 4, [std] * 4), False)
    assert np.array_equal(out[0], image[:, :, 0].astype(np.float32) / std)


@pytest.mark.slow
@pytest.mark.parametrize("interpolation", [cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT])
@EACH_BUILD
def test_any_warp_of_a_mask_gives_opencvs_values(interpolation):
    if interpolation == cv2.INTER_NEAREST_EXACT and cv2.__version__ < "5":
        pytest.skip("OpenCV 4 rounds in another way, so it is called")
    draw = random.Random(interpolation)
    for _ in range(1200):
        mask = any_image(draw, 1)
        ops = list(any_ops(draw, mask.shape[:2]))
        expected = by_opencv(mask.astype(np.int32), ops, interpolation, -100)[:, :, 0]
        out = guarded(np.zeros(expected.shape, np.int64), draw.random() < 0.5)
        centred = interpolation == cv2.INTER_NEAREST_EXACT
        native.warp_masks([mask[:, :, 0]], [out], warps_of(mask.shape[:2], ops).table(), -100, centred)
        assert np.array_equal(out, expected), (mask.shape, ops)


@EACH_BUILD
def test_a_damaged_warp_is_refused_or_stays_inside_its_arrays():
    draw, refused = random.Random(0), 0
    image, out = guarded(np.ones((20, 30, 3), np.uint8), True), guarded(np.zeros((3, 16, 16), np.uint8), True)
    mask, wide = guarded(np.ones((20, 30), np.uint8), True), guarded(np.zeros((16, 16), np.int64), True)
    for _ in range(3000):
        table = resize_table(image.shape, (16, 16))
        for _ in range(draw.randint(1, 3)):
            table.flat[draw.randrange(16)] = draw.choice([-1, 0, 1, 15, 17, 21, 31, 2**20, 2**31, 2**63 - 1, -(2**63)])
        try:
            native.warp_images([image], [out], table, NO_FILL, None, False)
            native.warp_masks([mask], [wide], table, 0, True)
        except ValueError:
            refused += 1
        assert out.max() <= 1 and wide.max() <= 1
    assert 1500 < refused < 3000


IMAGE, OUT = np.zeros((8, 8, 3), np.uint8), np.zeros((3, 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("sources", "outs", "error"),
    [
        ([IMAGE.astype(np.int8)], [OUT], NotImplementedError),
        ([IMAGE[:, ::-1]], [OUT], NotImplementedError),
        ([IMAGE[:, :, :2]], [OUT], NotImplementedError),
        ([IMAGE[0]], [OUT], NotImplementedError),
        ([IMAGE[:7]], [OUT], ValueError),
        ([IMAGE], [OUT[:2]], ValueError),
        ([IMAGE], [OUT[:, :, ::-1]], ValueError),
        ([IMAGE], [OUT.astype(np.float32)], ValueError),
        ([IMAGE], [np.broadcast_to(OUT, OUT.shape)], ValueError),
        ([IMAGE], [], ValueError),
        ([IMAGE, IMAGE], [OUT, OUT], ValueError),
        ([None], [OUT], TypeError),
    ],
)
def test_arrays_that_do_not_fit_are_refused(sources, outs, error):
    with pytest.raises(error):
        native.warp_images(sources, outs, resize_table((8, 8), (8, 8)), NO_FILL, None, False)


@EACH_BUILD
def test_uniforms_are_those_of_pythons_generator():
    draw = random.Random(0)
    seeds = [0, 1, 2**32 - 1, 2**32, 2**64 - 1, *(draw.getrandbits(draw.choice([20, 64])) for _ in range(30))]
    native.uniforms(np.array(seeds, np.uint64), out := np.empty((len(seeds), 700)))
    assert out.tolist() == [[rng.random() for _ in range(700)] for rng in map(random.Random, seeds)]


def any_jpeg(draw):
    image, interval = np.ascontiguousarray(any_image(draw, draw.choice([1, 3, 3]))), draw.choice([1, 1, 2, 3])
    sampling = draw.choice([0x221111, 0x221111, 0x211111, 0x111111])
    options = [cv2.IMWRITE_JPEG_RST_INTERVAL, interval, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
    (top, bottom), (left, right) = (sorted(draw.sample(range(side + 1), 2)) for side in image.shape[:2])
    return cv2.imencode(".jpg", image, options)[1].reshape(-1), (top, bottom, left, right)


@pytest.mark.slow
def test_the_tiles_under_a_box_decode_to_the_pixels_of_the_whole():
    draw, smaller = random.Random(0), 0
    for _ in range(1500):
        jpeg, (top, bottom, left, right) = any_jpeg(draw)
        if cut := native.cut_jpeg(guarded(jpeg, True), top, bottom, left, right):
            data, y, x = cut
            part = simplejpeg.decode_jpeg(data)[top - y : bottom - y, left - x : right - x]
            assert np.array_equal(part, simplejpeg.decode_jpeg(jpeg)[top:bottom, left:right])
            smaller += len(data) < len(jpeg)
    assert smaller > 500


@pytest.mark.slow
def test_a_jpeg_without_tiles_is_not_cut_and_a_damaged_one_is_not_overrun():
    for options in ([], [cv2.IMWRITE_JPEG_PROGRESSIVE, 1, cv2.IMWRITE_JPEG_RST_INTERVAL, 1]):
        assert native.cut_jpeg(cv2.imencode(".jpg", np.zeros((64, 64, 3), np.uint8), options)[1], 0, 8, 0, 8) is None
    draw, refused = random.Random(1), 0
    for _ in range(1500):
        jpeg, box = any_jpeg(draw)
        for _ in range(draw.randint(1, 6)):
            jpeg[draw.randrange(min(len(jpeg), draw.choice([200, 700, 10**6])))] = draw.choice([0, 1, 0xD0, 0xD9, 0xFF])
        cut = native.cut_jpeg(guarded(jpeg[: draw.choice([None, draw.randint(1, len(jpeg))])], True), *box)
        assert cut is None or len(cut[0]) <= len(jpeg)
        refused += cut is None
    assert 500 < refused < 1500

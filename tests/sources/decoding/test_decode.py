"""Expected pixels come from the arrays that were saved, or from the small PNG reader below."""

import io
import struct
import threading
import warnings
import zlib

import albumentations as A
import cv2
import numpy as np
import pytest
from PIL import Image
from support.common import noise, ready

from lightning_lazydata import Pipeline
from lightning_lazydata.errors import UnreadableError
from lightning_lazydata.sources import ImageFile
from lightning_lazydata.sources.decoding import formats
from lightning_lazydata.sources.paired.masks import MaskOptions


def encoded(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def decoded(data, color="rgb"):
    return ImageFile(data, color).decode()


def blocks(seed=0, height=32, width=48):
    """Six flat colours, which every format keeps well and which no turn or mirror leaves in place."""
    return cv2.resize(noise(seed, 2, 3), (width, height), interpolation=cv2.INTER_NEAREST)


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def exif(turn):
    tags = Image.Exif()
    tags[0x0112] = turn
    return tags.tobytes()


def images_of(root, **arguments):
    """Each image of a folder by its key, through the cache."""
    arguments = {"pipeline": Pipeline(normalize=None), "executor": 0, **arguments}
    dm = ready(root, split={"val": 0, "test": 0}, batch_size=1, as_dict=True, **arguments)
    return {
        key: item["image"].permute(1, 2, 0).numpy()
        for key, item in zip(dm.keys("train"), dm.dataset("train"), strict=True)
    }


# What a camera stores for an upright scene under each orientation, from the table in the EXIF standard.
STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "RGB", {"quality": 98, "subsampling": 0}),
        ("JPEG", "RGB", {"quality": 98, "subsampling": 0, "progressive": True}),
        ("JPEG", "CMYK", {"quality": 98}),
        ("JPEG", "L", {"quality": 98}),
        ("PNG", "RGB", {}),
        ("PNG", "P", {}),
        ("PNG", "RGBA", {}),
        ("WEBP", "RGB", {"lossless": True}),
        ("AVIF", "RGB", {"quality": 98, "subsampling": "4:4:4", "speed": 10}),
        ("TIFF", "RGB", {}),
        ("TIFF", "L", {}),
        ("TIFF", "CMYK", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    ],
)
def test_every_orientation_comes_out_upright(format, mode, options):
    scene = Image.fromarray(blocks()).convert("L" if mode == "L" else "RGB")
    for turn, store in STORED.items():
        stored = Image.fromarray(store(np.asarray(scene))).convert(mode, palette=Image.Palette.ADAPTIVE)
        pixels = decoded(encoded(stored, format, exif=exif(turn), **options))
        assert pixels.dtype == np.uint8
        assert distance(pixels, np.asarray(scene.convert("RGB"))) < 2, turn


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_images_come_out_upright_with_their_depth(format):
    scene = blocks().astype(np.uint16) * 250 + 3
    for turn, store in STORED.items():
        grey = encoded(np.ascontiguousarray(store(scene[:, :, 0])), format, exif=exif(turn))
        np.testing.assert_array_equal(decoded(grey, "unchanged"), scene[:, :, :1])
    colour = cv2.imencode(f".{format.lower()}", scene[:, :, ::-1])[1].tobytes()
    np.testing.assert_array_equal(decoded(colour, "unchanged"), scene)
    assert np.abs(decoded(colour) - scene / 257).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_does_not_make_a_photo_unreadable(format):
    whole, plain = exif(1), decoded(encoded(blocks(), format))
    for tags in (*(whole[:cut] for cut in range(6, len(whole))), exif(0), exif(9), b"Exif\0\0" + b"\xff" * 30):
        with warnings.catch_warnings(action="error"):
            np.testing.assert_array_equal(decoded(encoded(blocks(), format, exif=tags)), plain)


def test_real_photos_come_out_upright(real_data):
    images = images_of(
        real_data / "exif",
        pipeline=Pipeline(fixed=[A.SmallestMaxSize(120, interpolation=cv2.INTER_AREA)], normalize=None),
    )
    scene = np.asarray(Image.open(real_data / "exif/Landscape_1.jpg").resize((180, 120), Image.Resampling.BOX))
    assert len(images) == 9
    # Each photo has its own number drawn in the middle.
    assert max(distance(image, scene) for image in images.values()) < 4
    assert min(distance(STORED[turn](scene), scene) for turn in (2, 3, 4)) > 20


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000"])
def test_each_format_gives_rgb_gray_or_what_it_holds(format):
    scene = blocks()
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
    data = encoded(scene, format, **options)
    assert distance(decoded(data), scene) < 1
    assert distance(decoded(data, "unchanged"), scene) < 1
    assert distance(decoded(data, "gray"), scene @ [[0.299], [0.587], [0.114]]) < 1


def test_an_ordinary_jpeg_has_the_pixels_that_pillow_gives_torchvision():
    data = encoded(noise(0), "JPEG")
    np.testing.assert_array_equal(decoded(data), Image.open(io.BytesIO(data)).convert("RGB"))


def test_an_animation_gives_its_first_frame():
    data = encoded(blocks(0), "GIF", save_all=True, append_images=[Image.fromarray(blocks(1))])
    np.testing.assert_array_equal(decoded(data), blocks(0))


def test_alpha_is_dropped_unless_color_is_unchanged():
    pixels = noise(0, channels=4)
    np.testing.assert_array_equal(decoded(encoded(pixels, "PNG")), pixels[:, :, :3])
    np.testing.assert_array_equal(decoded(encoded(pixels, "PNG"), "unchanged"), pixels)


@pytest.mark.parametrize(("format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2"), ("PPM", "<u2")])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(format, dtype):
    ramp = np.arange(256).reshape(16, 16, 1)
    data = encoded((ramp[:, :, 0] * 257).astype(dtype), format)
    np.testing.assert_array_equal(decoded(data), ramp.repeat(3, 2))
    np.testing.assert_array_equal(decoded(data, "unchanged"), (ramp * 257).astype(np.uint16), strict=True)


def test_floats_need_a_known_white_point():
    assert decoded(encoded(np.float32([[0, 0.2, 1]]), "TIFF"), "gray").ravel().tolist() == [0, 51, 255]
    heights = encoded(np.float32([[-3, 900]]), "TIFF")
    assert decoded(heights, "unchanged").ravel().tolist() == [-3, 900]
    with pytest.raises(UnreadableError, match=r"set data\.source\.color=unchanged"):
        decoded(heights)


def read_png(data):
    """Samples from 0 to 1, as height x width x channels, by the PNG standard alone."""
    chunks, at = {}, 8
    while at < len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunks[kind] = chunks.get(kind, b"") + data[at + 8 : at + 8 + length]
        at += length + 12
    width, height, depth, color, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    channels, stream = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color], io.BytesIO(zlib.decompress(chunks[b"IDAT"]))
    samples, step = np.zeros((height, width, channels), int), max(1, channels * depth // 8)
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    for top, left, down, across in adam7 if interlaced else [(0, 0, 1, 1)]:
        part = samples[top::down, left::across]
        length = -(-part.shape[1] * channels * depth // 8)
        above = bytearray(step + length)
        for row in part if length else ():
            method, line = stream.read(1)[0], bytearray(step) + stream.read(length)
            for i in range(step, len(line)) if method else ():
                a, b, c = line[i - step], above[i], above[i - step]
                paeth = min((abs(b - c), 0, a), (abs(a - c), 1, b), (abs(a + b - 2 * c), 2, c))[2]
                line[i] = (line[i] + (0, a, b, (a + b) // 2, paeth)[method]) % 256
            bits = np.unpackbits(np.frombuffer(line, np.uint8)[step:])[: row.size * depth]
            row[:], above = bits.reshape(*row.shape, depth) @ 2 ** np.arange(depth)[::-1], line
    if color == 3:
        return np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[:, :, 0]] / 255
    return samples / (2**depth - 1)


def test_all_of_pngsuite_has_the_right_tones(real_data):
    images = images_of(real_data / "pngsuite")
    assert len(images) == 161
    for key, image in images.items():
        data = (real_data / "pngsuite" / key).read_bytes()
        tones, whole = read_png(data), decoded(data, "unchanged")
        rgb = tones[:, :, [0, 1, 2] if tones.shape[2] > 2 else [0, 0, 0]]
        np.testing.assert_allclose(image, rgb * 255, atol=1 if key.endswith("16.png") else 1e-6, err_msg=key)
        # A palette's transparency, which the reader above leaves out, is a fourth channel.
        whole = whole[:, :, :3] if key[4:6] == "3p" else whole
        np.testing.assert_allclose(whole / np.iinfo(whole.dtype).max, tones, atol=1e-9, err_msg=key)


@pytest.mark.parametrize(
    "step",
    [
        A.SmallestMaxSize(37, interpolation=cv2.INTER_AREA),
        A.LongestMaxSize(150, interpolation=cv2.INTER_AREA),
        A.Resize(200, 90, interpolation=cv2.INTER_AREA),
    ],
)
def test_a_large_jpeg_is_decoded_at_reduced_size_into_the_same_shape(tmp_path, monkeypatch, step):
    (root := tmp_path / "large").mkdir()
    expected, rng = {}, np.random.default_rng(0)
    for number, turn in enumerate([1, 6, 3, 5, 1, 8]):
        scene = blocks(number, *rng.integers(1001, 1400, 2).tolist())
        stored = Image.fromarray(STORED[turn](scene)).convert("L" if number == 4 else "RGB")
        stored.save(root / f"{number}.jpg", exif=exif(turn), quality=90)
        expected[f"{number}.jpg"] = step(image=decoded((root / f"{number}.jpg").read_bytes()))["image"]
    lengths, imdecode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *given: lengths.append(len(pixels := imdecode(*given))) or pixels)
    cached, live = (
        images_of(root, pipeline=Pipeline(fixed=[step], normalize=None), storage=s) for s in ("memmap", "none")
    )
    assert max(lengths) <= 700
    for key, image in expected.items():
        assert distance(cached[key], image) < 2
        np.testing.assert_array_equal(cached[key], live[key])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b"<html>Not found</html>", "not in an image format.*<html>"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC photo; convert it to JPEG"),
        (encoded(noise(0), "JPEG")[:-300], "truncated or damaged"),
        (encoded(noise(0), "PNG")[:-300], "truncated or damaged"),
        (b"P5 30000 30000 255 ", "30000x30000 is over the limit of 500,000,000 pixels"),
    ],
    ids=["empty", "html", "heic", "cut-jpeg", "cut-png", "huge"],
)
def test_what_cannot_be_decoded_says_why(data, message):
    with pytest.raises(UnreadableError, match=message):
        decoded(data)


def test_pillows_own_limit_does_not_apply_and_is_restored_after_overlapping_threads(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    data, filters = encoded(blocks(), "TIFF"), list(warnings.filters)
    entered, first_left, found = threading.Event(), threading.Event(), []

    def second():
        with formats.opened(data) as image:
            entered.set()
            first_left.wait(60)
            found.append(np.asarray(image))

    with formats.opened(data):
        (thread := threading.Thread(target=second)).start()
        entered.wait(60)
    first_left.set()
    thread.join()
    np.testing.assert_array_equal(found, [blocks()])
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (100, filters)


def test_pillows_switch_for_truncated_files_changes_nothing_and_is_kept(monkeypatch):
    monkeypatch.setattr(formats.pillow_files, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(UnreadableError, match="truncated"):
        decoded(encoded(noise(0), "PNG")[:3000])
    assert formats.pillow_files.LOAD_TRUNCATED_IMAGES is True


@pytest.mark.parametrize("most", [3, 100, 255, 4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_a_pnm_keeps_its_values_as_a_map_or_mask_and_is_scaled_as_a_picture(magic, most):
    ids = np.array([[0, 1], [most // 4, most]])
    values = ids[:, :, None].repeat(3 if magic in ("P3", "P6") else 1, axis=2)
    body = (
        " ".join(map(str, values.flat)).encode()
        if magic < "P4"
        else values.astype(">u2" if most > 255 else "u1").tobytes()
    )
    data = f"{magic}\n# 7 bits\n2 2\n{most}\n".encode() + body + b"\n" * (magic < "P4")
    assert np.array_equal(ImageFile(data, "unchanged").decode(), values)
    assert np.array_equal(MaskOptions(None, None, None).file(data, 65536).decode(), ids)
    assert ImageFile(data).decode()[1, 1].tolist() == [255] * 3

"""Draws the files of `data/`. They are committed, so that their bytes do not depend on the installed encoders."""

import json

import h5py
import numpy as np
from PIL import ExifTags, Image
from tokenizers import Tokenizer, models, pre_tokenizers

COUNT = 12
CLASSES = ("cat", "dog", "fox")
WORDS = ("a", "small", "red", "né", "runs", "sleeps", "far", "away")
# Whole multiples of the cached size, 12, so that shrinking is plain averaging in every release of OpenCV.
SHAPES = ((24, 36), (36, 24), (24, 24), (24, 48))


def picture(number, height, width):
    """Blocks of colour under noise, so that a window which is a pixel off has other values."""
    rng = np.random.default_rng(number)
    blocks = rng.integers(0, 200, (height // 4, width // 4, 3)).repeat(4, 0).repeat(4, 1)
    return (blocks + rng.integers(0, 56, (height, width, 3))).astype(np.uint8)


def sentence(number):
    return " ".join(WORDS[(number + 3 * at) % len(WORDS)] for at in range(1 + number * 5 % 12))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def draw_photos(root):
    """Class folders of JPEGs, among them a grey one, one that EXIF turns, and a PNG."""
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for number in range(COUNT):
        image = Image.fromarray(picture(number, *SHAPES[number % 4])).convert("L" if number == 4 else "RGB")
        name = f"{number:02d}.{'png' if number == 7 else 'jpg'}"
        save(root / CLASSES[number % 3] / name, image, **({"exif": turned} if number == 5 else {}))


def draw_large(root):
    """A JPEG that is large enough to be decoded at a reduced scale."""
    pixels = picture(50, 24, 24)[::4, ::4].repeat(192, 0).repeat(192, 1)
    save(root / "cat" / "large.jpg", Image.fromarray(pixels), quality=50, optimize=True)


def draw_scenes(root):
    """Photos with none, one or two objects, as masks, as boxes and as boxes with keypoints."""
    images, boxes, people = [], [], []
    for number in range(COUNT):
        height, width = SHAPES[number % 4]
        mask = np.zeros((height, width), np.uint8)
        for at in range((number + 1) % 3):
            left, top, kind = 1 + 11 * at, 2 + number % 5 + 4 * at, 1 + (number + at) % 3
            mask[top : top + 12, left : left + 9] = kind
            box = {"image_id": number, "category_id": 5 * kind, "bbox": [left, top, 9, 12], "iscrowd": int(number == 4)}
            boxes.append(box)
            people.append({**box, "keypoints": [left + 2, top + 3, 2, left + 7, top + 10, 1, 0, 0, 0]})
        save(root / "images" / f"{number:02d}.jpg", Image.fromarray(picture(100 + number, height, width)))
        save(root / "masks" / f"{number:02d}.png", Image.fromarray(mask))
        images.append({"id": number, "file_name": f"{number:02d}.jpg", "width": width, "height": height})
    categories = [{"id": 5 * kind, "name": name} for kind, name in enumerate(CLASSES, 1)]
    for name, annotations in (("boxes", boxes), ("keypoints", people)):
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"{name}.json").write_text(json.dumps(content) + "\n")


def write_table(file):
    rows = [
        f"{n:02d},{n * 1.5 if n % 5 else ''},{'uvwxyz'[n // 2]},{CLASSES[n % 3]},{n / 4},{1 + n % 4},{sentence(n)},"
        f"{' '.join(CLASSES[n % 3 :])}\n"
        for n in range(COUNT)
    ]
    file.write_text("id,size,kind,species,price,weight,words,tags\n" + "".join(rows), encoding="utf-8")


def write_texts(root):
    lines = "".join(f"{CLASSES[number % 3]}\t{sentence(number)}\n" for number in range(COUNT))
    (root / "texts.tsv").write_text(lines, encoding="utf-8")
    vocabulary = {word: number for number, word in enumerate(("[UNK]", "[PAD]", *WORDS[:-1]))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (root / "tokenizer.json").write_text(tokenizer.to_str() + "\n", encoding="utf-8")


def write_arrays(root):
    images = np.stack([picture(200 + number, 12, 12) for number in range(COUNT)])
    arrays = {"image": images, "label": np.arange(COUNT) % 3, "mask": images[..., 0] // 86}
    arrays |= {"deep": images[..., :2].astype(np.uint16) * 251, "features": images[:, 0, :5, 0] / np.float32(7)}
    with h5py.File(root / "arrays.h5", "w") as file:
        file.update(arrays)
    np.save(root / "images.npy", images)
    np.save(root / "labels.npy", arrays["label"])


def draw_all(root):
    draw_photos(root / "photos")
    draw_large(root / "large")
    draw_scenes(root / "scenes")
    write_table(root / "table.csv")
    write_texts(root)
    write_arrays(root)

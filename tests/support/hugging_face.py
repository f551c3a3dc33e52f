"""Tiny Hugging Face data sets. `datasets` is imported late, since that takes seconds."""

from support.common import noise
from support.containers import encoded

NAMES = ["tulip", "daisy", "rose"]


def flowers(seeds, column="image", labelled=True):
    import datasets

    features = datasets.Features({column: datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    pictures = [{"bytes": encoded(noise(seed)), "path": None} for seed in seeds]
    labels = [seed % 3 if labelled else -1 for seed in seeds]
    return datasets.Dataset.from_dict({column: pictures, "label": labels}, features)


def reviews():
    import datasets

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [2, 1]}, features)

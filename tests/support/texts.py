"""Files of lines, and modules that read them."""

import os

from lightning_lazydata import LazyDataModule

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

TOKENIZER = "distilbert/distilbert-base-uncased"
ALL = {"val": 0, "test": 0}


def rows(count=40):
    """Labels, and texts of many lengths that are all different."""
    return [(("ham", "spam", "eggs")[i % 3], f"né{i}" + " word" * (i * 7 % 23)) for i in range(count)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tsv(pairs):
    return "".join(f"{label}\t{text}\n" for label, text in pairs)


def write_lines(root, edited=None):
    """For the source contract."""
    pairs = [(label, text + " edited" * (i == edited)) for i, (label, text) in enumerate(rows(20))]
    return {"name": "lines", "root": str(write(root / "texts.tsv", tsv(pairs)))}


def letters(text):
    return [ord(letter) for letter in text]


def lines(root, options=None, **arguments):
    source = root if isinstance(root, dict | list) else {"name": "lines", "root": root, **(options or {})}
    return LazyDataModule(source, **({"batch_size": 8, "num_workers": 0} | arguments))


def content(dm, split="train"):
    """Each sample's class, or else its label, and its text."""
    found = []
    for batch in dm.dataloader(split):
        labels = batch["label"].tolist() if "label" in batch else [None] * len(batch["text"])
        names = [dm.classes[label] if dm.classes and label is not None else label for label in labels]
        found += zip(names, batch["text"], strict=True)
    return found

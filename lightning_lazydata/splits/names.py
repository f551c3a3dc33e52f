"""The names of the splits, and the ways in which files, folders and tables spell them."""

#: Every split, in the order in which splits are listed.
SPLITS = ("train", "val", "test", "predict")
#: The splits whose samples have targets, and for which `split` takes a share.
LABELLED_SPLITS = ("train", "val", "test")
#: The splits that are held out of training. Each may have several named sets, as in `val/a` and `val/b`.
HELD_OUT_SPLITS = ("val", "test")

#: The split that a lower-case word stands for, in the name of a file or folder or as a key of a YOLO `data.yaml`.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
#: The same for the top folders of an image folder. These may also be classes, so fewer words count as splits.
SPLIT_FOLDERS = {word: SPLIT_WORDS[word] for word in ("train", "val", "valid", "validation", "test")}
#: The same for the cells of a table's split column.
SPLIT_CELLS = {**SPLIT_WORDS, "predict": "predict"}
#: A regular expression for a split in a name, such as `valid` or `train2017`. Its one group is the word.
SPLIT_WORD = rf"(?i:({'|'.join(sorted(SPLIT_WORDS, key=len, reverse=True))})(?:[-_]?\d+)?)"


def split_of(name: str) -> str:
    """The split that a set belongs to: `val` for both `val` and `val/a`."""
    return name.partition("/")[0]


def stage_of(split: str) -> str:
    """The live stage that a split goes through by default."""
    return "train" if split == "train" else "eval"

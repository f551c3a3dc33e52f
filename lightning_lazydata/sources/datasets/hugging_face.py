"""Reads the columns, class names and splits of Hugging Face's datasets, without importing that library."""

from collections.abc import Mapping
from typing import Any

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.sources.folders.paths import words_in
from lightning_lazydata.splits.names import HELD_OUT_SPLITS, SPLIT_CELLS


def _is(value: Any, name: str) -> bool:
    """`isinstance` for the class of the `datasets` library that has this name."""
    return any(kind.__name__ == name and kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def _features(dataset: Any, kind: str) -> dict[str, Any]:
    features = dataset.features if _is(dataset, "Dataset") else {}
    return {name: feature for name, feature in features.items() if _is(feature, kind)}


def usual_fields(dataset: Any) -> dict[str, str] | None:
    """The `fields` of a Dataset that has no `image` or `features`, from the types of its columns."""
    if not _is(dataset, "Dataset") or not dataset.features.keys().isdisjoint(("image", "features")):
        return None
    images, labels = list(_features(dataset, "Image")), list(_features(dataset, "ClassLabel"))
    labels = [name for name in ("label", "labels") if name in dataset.features][:1] or labels
    inputs = {"image": images[0]} if len(images) == 1 else {"text": "text"} if "text" in dataset.features else {}
    return inputs | ({"label": labels[0]} if labels else {}) if inputs and len(labels) <= 1 else None


def label_names(dataset: Any, fields: Mapping[str, Any] | None) -> list[str]:
    """The names of the `ClassLabel` that the label comes from, unless a transform may have changed the ids."""
    columns = [fields.get("label")] if fields else ["label", "labels"]
    labels = _features(dataset, "ClassLabel")
    names: list[str] = next((labels[column].names for column in columns if column in labels), [])
    return list(names) if names and dataset.format["type"] != "custom" else []


def by_split(spec: Any, where: str) -> Any:
    """A `DatasetDict`, bare or as the `dataset` of a config, as a dict of splits. Anything else stays as it is."""
    sets: Any = spec.get("dataset") if type(spec) is dict and spec.get("name") == "dataset" else spec
    if not (_is(sets, "DatasetDict") or _is(sets, "IterableDatasetDict")):
        return spec
    splits: dict[str, dict[str, Any]] = {}
    for name, dataset in sets.items():
        found = {SPLIT_CELLS[word] for word in words_in(str(name)) if word in SPLIT_CELLS}
        if len(found) != 1:
            raise ConfigError(
                f"{where} has the split {name!r}, which is not train, val or test. Give each by name, as in "
                "source={'train': ..., 'val': ...}."
            )
        splits.setdefault(found.pop(), {})[str(name)] = dataset if sets is spec else {**spec, "dataset": dataset}
    return {
        split: own if split in HELD_OUT_SPLITS and len(own) > 1 else list(own.values()) for split, own in splits.items()
    }

"""What is measured on the training split: image statistics, a table's feature encoding, and class weights."""

from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.cache.build.trial import evenly_spaced
from lightning_lazydata.data_state import DataState
from lightning_lazydata.errors import ConfigError, warn
from lightning_lazydata.fields.kinds import MAP
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import CategoryId, Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sampling.epochs import EpochTracker

MEASURED_SAMPLES = 2048
#: The classes of each of several named labels, the labels that have a row of values, and the fields that are maps.
TARGETS = ("label_classes", "row_labels", "maps")


class FittedState:
    """The values that a model's inputs depend on. Each is measured on first use, unless a checkpoint has set it."""

    def __init__(self, data: DataState, epochs: EpochTracker) -> None:
        self._data, self._epochs = data, epochs
        #: For `normalize: dataset`.
        self.statistics: Normalization | None = None
        self.encoding: Encoding | None = None
        self.restored_category_ids: list[CategoryId] = []
        self.restored_targets: dict[str, Any] = {}

    def targets(self, index: Index | None) -> dict[str, Any]:
        """Those of `TARGETS` that this data has, or else that the model was trained with."""
        own: dict[str, Any] = {"maps": [name for name, kind in self._data.pipeline.schema.named.items() if kind == MAP]}
        if index is not None:
            fields = index.meta.label_fields or {"label": "label"}
            own["row_labels"] = [name for name in fields if getattr(index.columns.get(fields[name]), "ndim", 1) > 1]
            own["label_classes"] = index.meta.label_classes
        return self.restored_targets | {name: value for name, value in own.items() if value}

    def category_ids(self) -> list[CategoryId]:
        """Each class's id in the source's COCO files, or else in those that the model was trained on. May be empty."""
        own = self._data.listed()[0].index.meta.category_ids if self._data.has_index else ()
        return list(own or self.restored_category_ids)

    def normalization(self) -> Normalization | None:
        """The pipeline's `normalize`, with `dataset` replaced by the measured statistics."""
        if not isinstance(setting := self._data.pipeline.normalization, str):
            return setting
        self.statistics = self.statistics or self._measure()
        return self.statistics

    def _measure(self) -> Normalization:
        """The mean and deviation of the images that evaluation would make of a fair part of the training split."""
        if "train" in self._data.streams:
            raise ConfigError("data.pipeline.normalize=dataset cannot be measured on a stream. Give {mean, std}.")
        samples, splits = self._data.prepared().samples, self._data.prepared().splits
        if "train" not in splits.rows:
            raise ConfigError(
                "data.pipeline.normalize=dataset is measured on the training split, and there is none. Pass the "
                "checkpoint as ckpt_path, or give {mean, std}."
            )
        rows = splits["train"]
        if "image" not in samples.read(int(rows[0])):
            raise ConfigError(
                "data.pipeline.normalize=dataset measures images, and this data has none. Leave it out. For a "
                "table's features, set data.source.standardize=true."
            )
        collator = Collator.of(samples, rows, self._data.pipeline.stage("eval"), self.feature_encoding())
        rows = np.sort(rows[np.argsort(samples.index.hashes[rows])[:MEASURED_SAMPLES]])
        with collator.stage.isolated():
            images = (sample["image"] for sample in collator.arrays(BatchRequest.once(rows)))
            return Normalization.measure(image[0] if isinstance(image, list) else image for image in images)

    def feature_encoding(self) -> Encoding | None:
        """How a table's features are encoded, or None for data without features."""
        samples, splits = self._data.listed()
        if self.encoding is None and samples.index.meta.features:
            if "train" not in splits.rows:
                raise ConfigError(
                    "Features are fitted on the training split, and there is none. Pass the checkpoint as ckpt_path, "
                    "or give the training table too: source={'train': ..., 'predict': ...}."
                )
            if self._epochs.trainer and not self._epochs.fitting and not samples.index.labelled(splits["train"]).any():
                warn(
                    "Features are being fitted on rows without labels, so their codes and statistics may not be those "
                    "that the model was trained with. Pass the checkpoint as ckpt_path."
                )
            self.encoding = Encoding.fit(samples.index, splits["train"])
        if self.encoding is not None:
            self.encoding.check(samples.index)
        return self.encoding


def class_weights(samples: Samples, rows: Array, classes: int) -> torch.Tensor:
    """Weights that give each class the same total, and average 1 over the labels. A class with none gets 0."""
    index = samples.index
    counts: Any
    if index.box_labels is not None:
        counts = np.bincount(index.box_labels.take(rows).values, minlength=classes)
    elif (ids := index.class_ids) is not None and classes:
        counts = sum(np.bincount(ids[rows[block]] + 1, minlength=classes + 1)[1:] for block in blocks(len(rows)))
    elif "label" in index.columns and classes:
        counts = np.nansum(index.columns["label"][rows], axis=0)
    elif classes and "mask" in samples.read(int(rows[0])):
        masks = (samples.read(row)["mask"].ravel() for row in evenly_spaced(rows, MEASURED_SAMPLES).tolist())
        counts = sum(np.bincount(mask[(mask >= 0) & (mask < classes)], minlength=classes) for mask in masks)
    else:
        raise ConfigError("This data has no classes, so it has no class weights. Give the source labels.")
    weights = np.divide(counts.sum() / np.count_nonzero(counts), counts, out=np.zeros(classes), where=counts > 0)
    return torch.tensor(weights, dtype=torch.float32)

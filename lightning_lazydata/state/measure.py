"""What is measured on the training split: image statistics, a table's feature encoding, and class weights."""

import contextlib
from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.batching.encoding import Encoding
from lightning_lazydata.cache.build.trial import evenly_spaced
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.index.lazy_columns import blocks
from lightning_lazydata.pipeline.normalize import Normalization
from lightning_lazydata.samples.stored import Samples
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sources.base import Source
from lightning_lazydata.sources.decoding.images import SourceImage
from lightning_lazydata.splits import Splits
from lightning_lazydata.state.prepared import Prepared
from lightning_lazydata.state.settings import Settings

MEASURED_SAMPLES, _HEADERS_READ = 2048, 8


def image_statistics(settings: Settings, prepared: Prepared, encoding: Encoding | None) -> Normalization:
    """The mean and deviation of a fixed random sample of the training images, as `eval` gives them."""
    samples, splits = prepared.samples, prepared.splits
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
    collator = Collator.of(samples, rows, settings.pipeline.stage("eval"), encoding)
    rows = np.sort(rows[np.argsort(samples.index.hashes[rows])[:MEASURED_SAMPLES]])
    with collator.stage.isolated():
        images = (sample["image"] for sample in collator.arrays(BatchRequest.once(rows)))
        firsts = (image[0] if isinstance(image, list) else image for image in images)
        return Normalization.measure(firsts, _blank(settings.source, samples.index, rows))


def _blank(source: Source, index: Index, rows: Array) -> float | None:
    """The value of pixels that have no data, if the files of some of these rows mark any, as a GeoTIFF may."""
    for row in map(index.row, evenly_spaced(rows, _HEADERS_READ).tolist()):
        # A cache can outlive its source.
        with contextlib.suppress(OSError):
            is_tiff = str(row.get("_image", row["key"])).lower().endswith((".tif", ".tiff"))
            image = source.read(row).get("image") if is_tiff else None
            if isinstance(image, SourceImage) and (blank := image.blank()) is not None:
                return blank
    return None


def feature_encoding(index: Index, splits: Splits) -> Encoding:
    """The category codes and the statistics of a table's features."""
    if "train" not in splits.rows:
        raise ConfigError(
            "Features are fitted on the training split, and there is none. Pass the checkpoint as ckpt_path, "
            "or give the training table too: source={'train': ..., 'predict': ...}."
        )
    return Encoding.fit(index, splits["train"])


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
    elif "_mask_classes" in index.columns and "target" in samples.read(int(rows[0])):
        planes = (samples.read(row)["target"] for row in evenly_spaced(rows, MEASURED_SAMPLES).tolist())
        counts = sum(np.count_nonzero(own, axis=(0, 1)) for own in planes)
    else:
        raise ConfigError("This data has no classes, so it has no class weights. Give the source labels.")
    weights = np.divide(counts.sum() / np.count_nonzero(counts), counts, out=np.zeros(classes), where=counts > 0)
    return torch.tensor(weights, dtype=torch.float32)

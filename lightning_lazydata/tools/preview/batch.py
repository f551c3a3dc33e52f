"""Draws a batch from `batch_at`: its images in a grid, numbered, with their labels, masks and boxes."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from PIL import Image

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import VALUE, Schema, with_own_names
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.index.index import IndexMeta
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.tools.preview.sheet import BLANK, Row, cell, sheet
from lightning_lazydata.tools.single_images import denormalize
from lightning_lazydata.tools.text import labels_text

_COLUMNS = 4


def draw_batch(state: ModuleState, batch: dict[str, Any], title: str) -> Image.Image:
    meta, cells = state.prepared().samples.index.meta, []
    if (images := batch.get(meta.image_name or "image")) is None:
        raise ConfigError("This data has no images to preview. To see the batch, print dm.batch_at(epoch, batch_idx).")
    fields = batch | {"image": apply_to_collection(denormalize(state, images), torch.Tensor, _as_uint8)}
    if meta.labels:
        fields |= {meta.label_fields[name]: label for name, label in fields.pop("label").items()}
    for at, key in enumerate(batch["key"]):
        sample = sample_in(fields, at, state.settings.pipeline.schema, meta)
        cells.append(cell(sample, meta.classes, f"{at}: {labels_text(sample, meta) or key}"))
    cells += [BLANK] * (-len(cells) % _COLUMNS)
    rows = [Row("", "", cells[first : first + _COLUMNS]) for first in range(0, len(cells), _COLUMNS)]
    return sheet([title, *[""] * (_COLUMNS - 1)], rows, meta.classes)


def sample_in(batch: dict[str, Any], at: int, schema: Schema, meta: IndexMeta) -> Sample:
    """The fields to draw of one sample of a dict batch, as arrays with their channels last. `image` is a list."""
    batch = with_own_names(batch, schema.declared)
    # A list holds each image of a detection batch, or else each view of the whole batch.
    views = batch["image"] if isinstance(batch["image"], list) and "boxes" not in batch else [batch["image"]]
    sample: Sample = {"image": [view[at].movedim(0, -1).numpy() for view in views]}
    for name in batch.keys() & {"label", "labels", "masks", *meta.label_fields.values(), *schema.spatial} - {"image"}:
        value = batch[name][at]
        sample[name] = (value.movedim(0, -1) if schema.named.get(name, VALUE).has_channels else value).numpy()
    return sample


def _as_uint8(images: torch.Tensor) -> torch.Tensor:
    """Floats in 0-1 as uint8, which is drawn as it is and not stretched."""
    is_unit = images.is_floating_point() and bool(((images > -0.01) & (images < 1.01)).all())
    return (images.clamp(0, 1) * 255).round().to(torch.uint8) if is_unit else images

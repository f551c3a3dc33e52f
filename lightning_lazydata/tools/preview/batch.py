"""Draws a batch from `batch_at`: its images in a grid, numbered, with their labels, masks and boxes."""

from typing import Any

import torch
from PIL import Image

from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.kinds import with_own_names
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.tools.labels import labels_text
from lightning_lazydata.tools.preview.picture import WHITE
from lightning_lazydata.tools.preview.sheet import Cell, Row, cell, sheet
from lightning_lazydata.tools.single_images import denormalize

_COLUMNS = 4
_DRAWN = ("mask", "boxes", "labels", "masks", "keypoints")


def draw_batch(state: ModuleState, batch: dict[str, Any], title: str) -> Image.Image:
    meta, keys = state.prepared().samples.index.meta, batch["key"]
    batch = with_own_names(batch, state.settings.pipeline.schema.declared)
    if (images := batch.get(meta.image_name or "image")) is None:
        raise ConfigError("This data has no images to preview. To see the batch, print dm.batch_at(epoch, batch_idx).")
    images = denormalize(state, images)
    # A list holds each image of a detection batch, or else each view of the whole batch.
    views = images if isinstance(images, list) and "boxes" not in batch else [images]
    labels = {meta.label_fields[name]: batch["label"][name] for name in meta.labels} if meta.labels else batch

    def sample(at: int) -> Sample:
        fields = {name: batch[name][at].numpy() for name in _DRAWN if name in batch}
        return fields | {"image": [_pixels(view[at]) for view in views]}

    def label(at: int) -> str:
        return labels_text(
            {name: labels[name][at] for name in labels.keys() & {"label", *meta.label_fields.values()}}, meta
        )

    rows, blank = [], Cell(Image.new("RGB", (1, 1), WHITE), "", set())
    for first in range(0, len(keys), _COLUMNS):
        places = range(first, min(first + _COLUMNS, len(keys)))
        cells = [cell(sample(at), meta.classes, f"{at}: {label(at) or keys[at]}") for at in places]
        rows.append(Row("", "", cells + [blank] * (_COLUMNS - len(cells))))
    return sheet([title, *[""] * (_COLUMNS - 1)], rows, meta.classes)


def _pixels(image: torch.Tensor) -> Any:
    """An image with its channels last. Floats in 0-1 become uint8, which is drawn as it is and not stretched."""
    image = image.movedim(0, -1)
    is_unit = image.is_floating_point() and bool(((image > -0.01) & (image < 1.01)).all())
    return ((image.clamp(0, 1) * 255).round().to(torch.uint8) if is_unit else image).numpy()

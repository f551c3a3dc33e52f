"""Collates the values of each field, as the stage left them, into the field of a batch."""

from typing import Any

import numpy as np
import torch

from lightning_lazydata.batching.allocator import Allocator
from lightning_lazydata.batching.images import ImageFormat, ImageList, ImageStack
from lightning_lazydata.fields.kinds import MASK, Schema, Tokens, token_mask
from lightning_lazydata.fields.sample import Sample
from lightning_lazydata.kernels.store import stacked_masks

#: Each field's values, in the order of a batch's samples.
Columns = dict[str, Any]


def image_collector(
    name: str, schema: Schema, image_format: ImageFormat, allocator: Allocator, count: int
) -> ImageList | ImageStack:
    """What collects a field's images: in a list for detection, and else in one tensor."""
    return ImageList(image_format, allocator) if schema.detection else ImageStack(name, image_format, allocator, count)


def collate_columns(
    columns: Columns, made: Sample, schema: Schema, image_format: ImageFormat, allocator: Allocator
) -> Sample:
    """A batch of the fields that are `made` already, and the other columns. The image comes first, and then tokens."""
    kinds = schema.kinds(columns)
    collated = {}
    for name, kind in kinds.items():
        if name in made:
            collated[name] = made[name]
        elif own_format := image_format.for_kind(kind):
            images = image_collector(name, schema, own_format, allocator, len(columns[name]))
            for image in columns[name]:
                images.append(image)
            collated[name] = images.result()
        elif kind == MASK and _are_bytes_of_one_shape(columns[name]):
            dtype = np.uint8 if image_format.finish_later else np.int64
            collated[name] = torch.from_numpy(stacked_masks(columns[name], dtype, allocator.empty))
        else:
            collated[name] = kind.collate(name, columns[name], allocator.empty)
    first: Sample = {"image": made["image"]} if "image" in made else {}
    if "input_ids" in columns:
        first |= {name: collated[name] for name, kind in kinds.items() if type(kind) is Tokens}
        first["attention_mask"] = torch.from_numpy(token_mask(columns["input_ids"]).astype(np.int64))
    return first | collated


def _are_bytes_of_one_shape(masks: list[Any]) -> bool:
    return all(type(mask) is np.ndarray and mask.dtype == np.uint8 and mask.shape == masks[0].shape for mask in masks)

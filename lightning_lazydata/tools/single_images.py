"""`dm.transform` and `dm.denormalize`: preprocess one image as evaluation does, and undo the normalization."""

import dataclasses
import io
import os
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from PIL import Image, ImageOps

from lightning_lazydata import config
from lightning_lazydata.batching.collate import Collator
from lightning_lazydata.cache.preprocess import Preprocessor, with_sample_key
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.fields.sample import Array
from lightning_lazydata.index.index import Index
from lightning_lazydata.pipeline.normalize import IMAGENET
from lightning_lazydata.samples.in_memory import InMemorySamples
from lightning_lazydata.samples.partners import Partners
from lightning_lazydata.sampling.batch_sampler import BatchRequest
from lightning_lazydata.sources.base import require
from lightning_lazydata.sources.datasets.items import ItemForm
from lightning_lazydata.sources.datasets.map_style import Dataset
from lightning_lazydata.sources.datasets.stream import Stream
from lightning_lazydata.sources.decoding.images import ImageFile, SourceImage
from lightning_lazydata.sources.exported import Exported
from lightning_lazydata.sources.folders.single_images import ImageFiles, color_of, files_of
from lightning_lazydata.sources.joined import Joined
from lightning_lazydata.state import loaders
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.storage.codecs import Codec

# The presets of sources whose images come with annotations, and are therefore never decoded at a reduced size.
_ANNOTATED = ("segmentation", "detection", "keypoints")


def transform(state: ModuleState, image: Any) -> Any:
    """Decodes an image as the source would, and puts it through `fixed`, the codec, `eval` and `normalize`."""
    settings = state.settings
    if isinstance(settings.indexed, Exported):
        raise ConfigError("An export does not hold its fixed steps. Call transform on a module with the originals.")
    if settings.schema.axes == 3:
        raise ConfigError(
            f"transform takes one image. Give a {settings.schema.image_kind} as source={{'predict': file}}."
        )
    if settings.grid:
        raise ConfigError("With data.patches, an image is many samples. Give it as source={'predict': file}.")
    source = settings.indexed.parts[0][0] if isinstance(settings.indexed, Joined) else settings.any_source
    key = os.fspath(image) if isinstance(image, str | os.PathLike) else "the image"
    codec = settings.cache.codec if settings.cache.storage else Codec()
    preprocessor = Preprocessor(ImageFiles([]), settings.pipeline.stage("fixed"), codec)
    with with_sample_key(key):
        given = _as_source_gives(image, source)
        if isinstance(given, ImageFile) and getattr(source, "preset", None) in _ANNOTATED:
            given = given.decode()
        sample = codec.to_sample(preprocessor.record({"image": given}))
    rows = np.arange(1)
    collator = Collator.of(InMemorySamples(Index([key]), [sample]), rows, settings.pipeline.stage("eval"))
    if collator.partners:
        samples, splits = state.listed()
        collator = dataclasses.replace(collator, partners=Partners(samples, splits["train"]))
    return collator.items(BatchRequest.once(rows, state.epochs.seed), loaders.image_format(state))[0]["image"]


def _as_source_gives(image: Any, source: object) -> ImageFile | Array:
    color = color_of(source)
    form = source.form if isinstance(source, Dataset | Stream) else ItemForm("transform", None, "unchanged", "auto")
    if isinstance(image, str | os.PathLike):
        path = require(config.absolute(image, "image"), "image")
        files = files_of(source)
        return SourceImage(files.read(path.parent, path.name), color or form.color, files.bands)
    if not isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        raise ConfigError(f"transform cannot take a {type(image).__name__}. Give a path, a PIL image or an array.")
    if color is None or (color == "unchanged" and not isinstance(image, Image.Image)):
        return form.image(image)
    if not isinstance(image, Image.Image):
        pixels = form.image(image)
        if pixels.dtype != np.uint8 or pixels.shape[2] > 4:
            raise ConfigError(
                f"transform got {pixels.dtype} of shape {pixels.shape}, but the source's images are {color} in 8 bits. "
                "Give uint8 with 1, 3 or 4 channels."
            )
        image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    # As a file, it gets the same conversion of colours as the source's own files.
    ImageOps.exif_transpose(image).save(file := io.BytesIO(), "PNG" if image.mode == "P" else "TIFF", compression=None)
    return ImageFile(file.getvalue(), color)


def statistics(state: ModuleState) -> tuple[tuple[float, ...], tuple[float, ...]] | tuple[None, None]:
    """The mean and standard deviation that images are normalized with."""
    if (normalization := state.normalization()) is None:
        return None, None
    # ImageNet's have another form for grey images. The source's files are looked at only if its color does not tell.
    color = color_of(state.settings.any_source) if normalization.mean == IMAGENET.mean else "rgb"
    if color == "gray" or (color != "rgb" and _channels(state) == 1):
        _, mean, std = normalization.scaling("float32", 1)
        return mean, std
    return normalization.mean, normalization.std


def _channels(state: ModuleState) -> int | None:
    fields = loaders.fields(state)
    # The first image may have the user's name.
    return next(fields[name] for name in ("image", *state.settings.pipeline.schema.images) if name in fields).shape[0]


def denormalize(state: ModuleState, images: Any) -> Any:
    """Undoes the mean and standard deviation, in a tensor or in each of a list."""
    normalization = state.normalization()

    def undone(tensor: torch.Tensor) -> torch.Tensor:
        if normalization is None:
            return tensor
        mean, std = normalization.tensors(tensor, False, state.settings.schema.axes)
        return tensor * std + mean

    tensors = images if isinstance(images, list | tuple) else [images]
    if not all(isinstance(tensor, torch.Tensor) and tensor.ndim >= 3 for tensor in tensors):
        raise ConfigError("denormalize takes images as a loader gives them: tensors of (..., channels, height, width).")
    return apply_to_collection(images, torch.Tensor, undone)

"""The members of `LazyDataModule` that answer questions about its data, or write it out."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lightning_lazydata import config
from lightning_lazydata.batching import dry_run
from lightning_lazydata.errors import ConfigError
from lightning_lazydata.export.write import ExportReport, export
from lightning_lazydata.index.columns import Selection
from lightning_lazydata.index.index import CategoryId
from lightning_lazydata.predictions.to_source import InverseTransform
from lightning_lazydata.state import loaders, measure
from lightning_lazydata.state.listing import save_split
from lightning_lazydata.state.module_state import ModuleState
from lightning_lazydata.tools import single_images
from lightning_lazydata.tools.info.summary import Summary, summarize
from lightning_lazydata.tools.preview.run import preview


class _Replaceable(functools.cached_property[tuple[float, ...] | None]):
    """A property that gives way to an attribute, since subclasses often keep a `mean` and `std` of their own."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        return self if module is None else self.func(module)


class DataQueries:
    """A base of `LazyDataModule`, with the members that Lightning never calls and that leave a run as it is."""

    #: Internal, and free to change in any release.
    module_state: ModuleState

    @property
    def classes(self) -> list[str]:
        """The class names, in id order. Like the other members, it needs no `setup`, so it can size a model."""
        return self.module_state.classes

    @property
    def num_classes(self) -> int:
        """The number of `classes`."""
        return len(self.classes)

    @property
    def category_ids(self) -> list[CategoryId] | None:
        """For a COCO source, its files' own id for each of `classes`, or None where they have none. Else None."""
        return self.module_state.category_ids() or None

    @property
    def label_classes(self) -> dict[str, list[str]]:
        """The classes of each of several named labels. A regression label has none."""
        return self.module_state.index().meta.label_classes

    @property
    def class_weights(self) -> torch.Tensor:
        """Inverse class frequencies of the training split, for a loss's `weight`."""
        self.module_state.settings.require_index("train")
        samples, splits = self.module_state.listed()
        return measure.class_weights(samples, splits["train"], self.num_classes)

    @property
    def fields(self) -> dict[str, dry_run.Field]:
        """The shape, dtype and category count of each field of a training sample."""
        return loaders.fields(self.module_state)

    @property
    def skipped(self) -> dict[str, str]:
        """The keys that `on_error="skip"` left out, each with its reason."""
        return self.module_state.skipped

    @_Replaceable
    def mean(self) -> tuple[float, ...] | None:
        """What `normalize` subtracts, for each channel or for all. None if it is off."""
        return single_images.statistics(self.module_state)[0]

    @_Replaceable
    def std(self) -> tuple[float, ...] | None:
        """What `normalize` then divides by."""
        return single_images.statistics(self.module_state)[1]

    def denormalize(self, images: Any) -> Any:
        """Undoes `mean` and `std`, on the images' device, which gives floats in 0-1 to show."""
        return single_images.denormalize(self.module_state, images)

    def transform(self, image: Any) -> Any:
        """The tensor that evaluation would make of one image: a path, a PIL image or an array."""
        return single_images.transform(self.module_state, image)

    def to_source(
        self, index: Any, *, mask: Any = None, boxes: Any = None, keypoints: Any = None, masks: Any = None
    ) -> dict[str, Any]:
        """Takes predictions for one evaluated sample back through `eval` and `fixed`, to its source's coordinates.

        `index` is the sample's value of a batch's `index`. The result has an entry for each other argument given.
        """
        given = {"mask": mask, "boxes": boxes, "keypoints": keypoints, "masks": masks}
        return InverseTransform.of(self.module_state)(index, {name: v for name, v in given.items() if v is not None})

    def info(self) -> Summary:
        """The report of `lazydata info`, to print. No cache is built."""
        return summarize(self.module_state)

    def keys(self, split: str | None = None) -> Sequence[str]:
        """A split's keys in evaluation order. With no split, item i is the key of a batch's `index` value i."""
        return self._column("key", split)

    def labels(self, split: str | None = None) -> Sequence[Any]:
        """The labels that go with `keys(split)`."""
        return self._column("label", split)

    def _column(self, name: str, split: str | None) -> Sequence[Any]:
        self.module_state.settings.require_index(split)
        samples, splits = self.module_state.listed()
        if name not in samples.index.columns:
            place = self.module_state.settings.source.place()
            raise ConfigError(f"{place} has no {name}s for whole samples. Read them from a loader.")
        return Selection(samples.index.columns[name], range(len(samples.index)) if split is None else splits[split])

    def save_split(self, folder: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
        """Writes train.txt, val.txt and test.txt, and returns the `split` argument that reads them back.

        `overwrite` replaces the lists of another split that are there.
        """
        state = self.module_state
        listing = state.prepared().listing if state.is_prepared else state.list_anew()
        return save_split(state.settings, listing, config.absolute(folder, "folder"), overwrite)

    def export(self, destination: str | Path, *, overwrite: bool = False) -> ExportReport:
        """Writes the samples after `fixed`, with their labels, splits and pipeline, to a folder or an fsspec URL.

        The source `exported` trains from it without the originals. `overwrite` replaces an export that is there.
        """
        return export(self.module_state, destination, overwrite)

    def preview(
        self, split: str | None = None, samples: int | Sequence[str] = 6, augmentations: int = 3
    ) -> Image.Image:
        """A picture with a row for each sample: as in the source, as cached, in the first epochs of train, and in eval.

        `samples` is a count, or keys. A notebook shows the result, and `.save("preview.png")` writes it. No cache is
        built.
        """
        return preview(self.module_state, split, samples, augmentations)
